import asyncio
import json
import shutil
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import tiny
from released import FIXTURES
from runs import assert_same_run, saved_steps, stopped

import blockzoo
from blockzoo import BlockzooError
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.data.batches.prompt_loader import TrainingPrompt
from blockzoo.generation.request import Request
from blockzoo.generation.training_sampler import TrainingSampler
from blockzoo.objectives.on_policy.rewards import Reward
from blockzoo.options.generation import SamplingOptions
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import PostTrainingOptions

BASE, EXPORT = FIXTURES / "base", FIXTURES / "export"
ROWS = [{"prompt": text, "level": level} for level, text in enumerate(["Hi", "Tea?", "abc"])]


def odd_ids(completion_ids, **_):
    return [np.mean(np.array(ids) % 2) for ids in completion_ids]


GRPO = {"objective": "grpo", "reward": odd_ids, "group_size": 4, "batch_size": 2, "max_new_tokens": 6}
DISTILL = {"objective": "distill", "teacher": BASE, "batch_size": 2, "max_new_tokens": 6, "temperature": 1}


@pytest.fixture(scope="module")
def joint(tmp_path_factory):
    record = {"format": 1, "slots": 2, "mask_token_id": tiny.MASK}
    return tiny.edited(BASE, tmp_path_factory.mktemp("post") / "joint", self_draft=record)


@pytest.mark.parametrize("kind", ["causal", "joint", "diffusion"])
def test_grpo_raises_the_reward_and_the_model_stays_of_its_kind(joint, tmp_path, kind):
    source = {"causal": BASE, "joint": joint, "diffusion": EXPORT}[kind]
    result = blockzoo.train(source, ROWS, tmp_path / "out", max_steps=30, learning_rate=0.03, **GRPO)
    rewards = [line["reward"] for line in result.metrics]
    assert np.mean(rewards[-5:]) > 0.75 > 0.55 > np.mean(rewards[:3]) and result.loss_fell
    assert not any(line["clipped"] for line in result.metrics)  # the engine had the newest weights in every step
    assert ("draft_loss" in result.metrics[0]) == (kind == "joint")
    assert kind != "causal" or {line["tokens_per_pass"] for line in result.metrics} == {1}
    assert CheckpointMetadata.read(source).masking == CheckpointMetadata.read(tmp_path / "out").masking


def test_the_tokens_of_a_rollout_are_fair_samples():
    """Or the policy gradient is biased. Under fair draws, a token's mean log-probability is minus the entropy."""
    model, options = blockzoo.load(EXPORT), SamplingOptions(temperature=1, threshold=2, trace=True)
    requests = [Request([9] * 5, 3, number, options) for number in range(1200)]
    plain = blockzoo.generate(model, [[9] * 5] * 1200, max_new_tokens=3, temperature=1, threshold=2, trace=True)

    def bias(answers):
        batch = blockzoo.replay(model, answers)
        logprobs = np.asarray(jax.nn.log_softmax(blockzoo.logits(model, batch)))
        gaps = (batch["logprobs"] - (np.exp(logprobs) * logprobs).sum(-1))[batch["targets_loss_mask"] > 0]
        return gaps.mean() / gaps.std() * len(gaps) ** 0.5  # in standard errors

    assert abs(bias(TrainingSampler(model.origin, options, 8)(model, requests))) < 3 and bias(plain) > 6


def test_distillation_comes_nearer_to_the_teacher(tmp_path):
    result = blockzoo.train(EXPORT, ROWS, tmp_path / "out", max_steps=30, learning_rate=0.02, **DISTILL)
    first, last = (np.mean([line["kl"] for line in part]) for part in (result.metrics[:3], result.metrics[-3:]))
    assert last < 0.8 * first
    assert result.metrics[0].keys() >= {"reward", "answer_length", "tokens_per_pass"}


@pytest.mark.parametrize(
    "options",
    [GRPO | {"kl_weight": 0.1, "updates_per_step": 2, "lora_rank": 2}, DISTILL, DISTILL | {"lora_rank": 2}],
    ids=["grpo-lora", "distill", "distill-lora"],
)
def test_a_run_resumes_exactly(tmp_path, options):
    options = options | {"max_steps": 4, "learning_rate": 0.05, "eval_data": tiny.CHATS}
    result = blockzoo.train(EXPORT, ROWS, tmp_path / "whole", **options)
    folder = stopped(EXPORT, ROWS, tmp_path / "stopped", 2, **options)
    if "teacher" in options:  # it is known by its weights, and not by its place
        other = tiny.edited(BASE, tmp_path / "other", {name: 2 * x for name, x in tiny.read_tensors(BASE).items()})
        with pytest.raises(BlockzooError, match="the teacher differs"):
            blockzoo.train(EXPORT, ROWS, folder, **options | {"teacher": other})
        blockzoo.train(EXPORT, ROWS, folder, export_only=True, **options | {"teacher": tmp_path / "gone"})
        options["teacher"] = shutil.copytree(BASE, tmp_path / "moved")
    else:
        assert result.metrics[-1]["kl"] > 0 and any(line["clipped"] for line in result.metrics)
    with pytest.raises(BlockzooError, match="the data differs"):
        blockzoo.train(EXPORT, [row | {"level": 9} for row in ROWS], folder, **options)
    blockzoo.train(EXPORT, ROWS, folder, **options)
    assert_same_run(folder, tmp_path / "whole")
    assert (folder / "adapter").exists() == ("lora_rank" in options)
    assert result.eval_loss == pytest.approx(blockzoo.evaluate(folder, tiny.CHATS).loss, rel=1e-4)


def test_a_reward_that_fails_names_its_row_and_loses_nothing(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_rewards.py").write_text(
        "fails = False\n"
        "def score(completion_ids, level, trainer_state, **_):\n"
        "    if fails and trainer_state.global_step >= 2 and level[0] == 1:\n"
        "        raise KeyError('oops')\n"
        "    return [ids[0] for ids in completion_ids]\n"
    )
    flags = GRPO | {"model": EXPORT, "data": tiny.write_rows(tmp_path / "rows.jsonl", ROWS), "max_steps": 5}
    flags["reward"] = "own_rewards:score"
    assert "The reward was" in cli("train", output_dir="whole", **flags).out
    sys.modules["own_rewards"].fails = True
    result = cli("train", output_dir="stopped", **flags)
    assert result.status == 2 and "line 2: --reward own_rewards:score raised KeyError('oops')" in " ".join(
        result.err.split()
    )
    assert saved_steps(tmp_path / "stopped") == [str(len(tiny.read_rows(tmp_path / "stopped/metrics.jsonl")))]
    sys.modules["own_rewards"].fails = False
    assert cli("train", config="stopped/train_config.yaml").status == 0
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


def test_equal_rewards_change_no_weight_and_the_run_says_so(tmp_path, caplog):
    blockzoo.train(EXPORT, ROWS, tmp_path / "out", max_steps=2, **GRPO | {"reward": "json"})
    tiny.assert_same_tensors(tiny.read_tensors(tmp_path / "out"), tiny.read_tensors(EXPORT))
    assert "all answers got the same reward" in caplog.text


def test_a_reward_is_called_as_trl_calls_it(tmp_path):
    calls = []

    async def reward(**arguments):
        calls.append(arguments | {"loop": asyncio.get_running_loop()})
        return np.arange(4)

    rows = [ROWS[1], {"prompt": tiny.chat("Hi")["messages"], "answer": "42"}]
    result = blockzoo.train(EXPORT, rows, tmp_path / "out", max_steps=1, **GRPO | {"reward": reward})
    text, chat = sorted(calls, key=lambda call: call["level"][0] is None)
    assert (text["prompts"], text["level"], text["answer"]) == (["Tea?"] * 4, [1] * 4, [None] * 4)
    assert (chat["prompts"], chat["answer"]) == ([rows[1]["prompt"]] * 4, ["42"] * 4)
    assert all(isinstance(completion, str) for completion in text["completions"])
    assert [message["role"] for (message,) in chat["completions"]] == ["assistant"] * 4
    assert text["loop"] is chat["loop"]
    lengths = [len(ids) for call in calls for ids in call["completion_ids"]]
    assert (result.metrics[0]["reward"], result.metrics[0]["answer_length"]) == (1.5, np.mean(lengths))


def judged(reward, *texts, reference=None, pattern=None):
    prompt = TrainingPrompt("row 7", [1], 4, "Hi", reference, {})
    answers = [SimpleNamespace(text=text, token_ids=[1]) for text in texts]
    judge = Reward(Keywords({"reward": reward}, PostTrainingOptions).flat["reward"], pattern)
    return judge(prompt, answers, 1, 1).tolist()


def test_the_built_in_rewards():
    assert judged("json", '{"a": 1}', " [] ", "1", '{"a": NaN}', "{", "[" * 10**5) == [1, 1, 0, 0, 0, 0]
    assert judged("exact_match", " Yes\n", "yes", "<think>No</think>Yes", reference="Yes") == [1, 0, 1]
    assert judged("exact_match", "so #### 4", "#### 5", "4", reference="2+2 #### 4", pattern=r"#### (\d)") == [1, 0, 0]


@pytest.mark.parametrize("result", [[0, np.nan], [np.inf, 0], [None, 1], [1], 1.0, "12", [[1, 2], [3]], None])
def test_a_reward_must_be_a_finite_number_for_each_answer(result):
    with pytest.raises(BlockzooError, match=r"row 7: --reward .* gave"):
        judged(lambda **_: result, "a", "b")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (GRPO | {"reward": None}, "needs a --reward"),
        (GRPO | {"reward": "jsno"}, "Did you mean 'json'"),
        (GRPO | {"reward": "exact_match"}, "row 1: --reward exact_match needs an answer"),
        (GRPO | {"reward": lambda completions: [0]}, "cannot be called as TRL calls it"),
        (GRPO | {"context": "noisy"}, "Leave --context out"),
        (GRPO | {"model": BASE, "threshold": 0.5}, "--threshold is a diffusion setting"),
        (GRPO | {"answer_pattern": "a"}, "is for --reward exact_match"),
        (GRPO | {"temperature": 0}, "all the same"),
        (GRPO | {"group_size": 1}, "--group-size cannot be 1"),
        (GRPO | {"teacher": BASE}, "Add --objective distill"),
        (GRPO | {"draft_weight": 1}, "is for a joint model"),
        (GRPO | {"row_length": 16}, "--row-length is 16"),
        (GRPO | {"max_length": 3}, "no prompt to answer.*too long"),
        (GRPO | {"eval_every": 1}, "--eval-data"),
        (GRPO | {"scope": "all"}, "Leave --scope out"),
        (GRPO | {"data": iter(ROWS)}, "takes no stream"),
        (GRPO | {"data": [{"text": "Once"}]}, "row 1: This is plain text"),
        (GRPO | {"data": [{"prompt": "a", "completions": "b"}]}, "Rename that column"),
        (GRPO | {"model": BASE, "block_size": 4}, "Convert the model"),
        (DISTILL | {"teacher": None}, "needs a --teacher"),
        (DISTILL | {"teacher": EXPORT}, "Name a causal one"),
        (DISTILL | {"model": BASE}, "trains a diffusion student"),
        ({"temperature": 1}, "Add --objective distill or grpo"),
    ],
)
def test_a_refused_run_leaves_nothing_behind(tmp_path, options, message):
    with pytest.raises(BlockzooError, match=message):
        blockzoo.train(**{"model": EXPORT, "data": ROWS, "output_dir": tmp_path / "out"} | options)
    assert not list(tmp_path.iterdir())


def test_a_teacher_with_another_vocabulary_is_refused(tmp_path):
    teacher = tiny.edited(BASE, tmp_path / "teacher")
    tokenizer = tiny.read_json(teacher / "tokenizer.json")
    vocab = tokenizer["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    (teacher / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(BlockzooError, match=r"another vocabulary: its token \d+ is 'b', and the student's is 'a'"):
        blockzoo.train(EXPORT, ROWS, tmp_path / "out", **DISTILL | {"teacher": teacher})


def test_a_plan_counts_the_teacher(cli):
    plain, taught = (cli("plan", model=EXPORT, max_length=16, json=True, **x).records[0] for x in ({}, DISTILL))
    assert taught["weight_bytes"] == 2 * plain["weight_bytes"]
