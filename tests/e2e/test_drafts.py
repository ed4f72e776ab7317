import io
import re
import shutil
import sys
from collections import Counter

import jax
import numpy as np
import pytest
import scipy.stats
import tiny
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from oracle import Oracle

import blockzoo
from blockzoo import BlockzooError
from blockzoo.adapters.lora import Adapter
from blockzoo.checkpoints.draft_head import DraftHead, checksum, export_draft_head
from blockzoo.data.batch import collate
from blockzoo.data.canvases import lay_out
from blockzoo.data.example import Example
from blockzoo.data.row_builder import RowBuilder
from blockzoo.generation.generator import Generator
from blockzoo.generation.drafters.ngram import BONUS, LONGEST_MATCH, ngram_bonus
from blockzoo.models.language_model import LanguageModel
from blockzoo.models.registry import ARCHITECTURES
from blockzoo.options.generation import GENERATION_GROUPS
from blockzoo.options.keywords import Keywords
from blockzoo.training.optimizer import orthogonalised

SCHEDULES = ["separate", "fused"]
PROMPTS = [tiny.token_ids(1, length, length)[0].tolist() for length in (1, 2, 5, 33)]
QUESTIONS = [tiny.chat(question) for question in ("Tea?", "Hi", "One latte")]
LEARNING = {"objective": "block_draft", "draft_slots": 3, "lora_rank": 8, "learning_rate": 0.02, "row_length": 128}


def with_random_head(folder, slots=3):
    model, rng = tiny.with_head(folder, slots), np.random.default_rng(0)
    for _, variable in nnx.to_flat_state(nnx.state(model, Adapter)):
        variable[...] = jax.numpy.asarray(rng.normal(0, 0.2, variable.shape), "float32")
    return model


def written(model, prompts=PROMPTS, **options):
    return [answer.token_ids for answer in blockzoo.generate(model, prompts, **{"max_new_tokens": 14} | options)]


@pytest.fixture(scope="module")
def random_head(llama, tmp_path_factory):
    return tiny.saved_head(with_random_head(llama), tmp_path_factory.mktemp("heads") / "random")


@pytest.fixture(scope="module")
def parrot(checkpoint, tmp_path_factory):
    """A base that writes only a few letters, so that drafts are often right, and a head trained on its answers."""
    made = {}

    def make(case):
        if case not in made:
            folder = tmp_path_factory.mktemp(case)
            model = blockzoo.load(checkpoint(case))
            table = (model.lm_head or model.model.embed_tokens).weight
            is_kept = np.isin(np.arange(tiny.VOCAB), tiny.byte_tokenizer().encode("abcdef").ids)
            table[...] *= np.where(is_kept, 1, 0.05).astype("f")[:, None]
            blockzoo.save(model, folder / "base")
            answers = blockzoo.generate(model, [row["messages"] for row in QUESTIONS], max_new_tokens=24)
            rows = [tiny.chat(row["messages"][0]["content"], a.text) for row, a in zip(QUESTIONS, answers, strict=True)]
            result = blockzoo.train(folder / "base", rows, folder / "head", max_steps=150, **LEARNING)
            assert result.loss_fell
            made[case] = folder / "base", folder / "head"
        return made[case]

    return make


def test_every_architecture_is_tried():
    assert {tiny.CASES[case][0] for case in tiny.ONE_OF_EACH} == set(ARCHITECTURES)


@pytest.mark.parametrize("case", tiny.ONE_OF_EACH)
def test_greedy_output_is_the_bases_with_trained_and_random_heads(parrot, case, tmp_path):
    base, trained = parrot(case)
    prompts = [row["messages"] for row in QUESTIONS] + PROMPTS
    plain = blockzoo.generate(base, prompts, max_new_tokens=24)
    model = blockzoo.load(base)
    untrained = DraftHead(str(trained), model.origin).attached(model)
    rng = np.random.default_rng(0)
    for _, variable in nnx.to_flat_state(nnx.state(untrained, Adapter)):
        variable[...] = jax.numpy.asarray(rng.normal(0, 0.2, variable.shape), "float32")
    export_draft_head(untrained, tmp_path / "random", "float32", rank=8, alpha=16.0)
    for schedule in SCHEDULES:
        passes = {}
        for head in (trained, tmp_path / "random"):
            drafted = blockzoo.generate(model, prompts, max_new_tokens=24, draft=head, schedule=schedule)
            assert [answer.token_ids for answer in drafted] == [answer.token_ids for answer in plain]
            passes[head] = sum(answer.forwards for answer in drafted[:3])
        assert passes[trained] < passes[tmp_path / "random"] <= sum(answer.forwards for answer in plain[:3])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_counts_and_stop_ids_cut_inside_a_run_of_accepted_drafts(parrot, schedule, tmp_path):
    base, head = parrot("llama-tied-biased")
    prompts = [row["messages"] for row in QUESTIONS]
    whole = written(base, prompts)
    for count in range(1, 8):
        assert written(base, prompts, max_new_tokens=count, draft=head, schedule=schedule) == [x[:count] for x in whole]
    for stop in set(whole[0]):
        stopping = tiny.edited(base, tmp_path / str(stop), eos_token_id=stop)
        expected = [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in whole]
        assert written(stopping, prompts, draft=head, schedule=schedule) == expected


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_samples_have_the_bases_distribution(parrot, schedule):
    """Every continuation of four tokens, against its chance under uncached passes of the base."""
    base, head = parrot("llama-tied-biased")
    model, count, options = blockzoo.load(base), 3000, {"temperature": 1.5, "top_k": 3, "max_new_tokens": 4}
    prompt = blockzoo.generate(model, "Hi", max_new_tokens=1).prompt_token_ids
    chances = {(): 1.0}
    for _ in range(4):
        logits = np.asarray(model([[*prompt, *ids] for ids in chances]), np.float64)[:, -1] / 1.5
        chances = {
            (*ids, int(token)): chance * np.exp(row[token]) / np.exp(np.sort(row)[-3:]).sum()
            for (ids, chance), row in zip(chances.items(), logits, strict=True)
            for token in np.argsort(row)[-3:]
        }
    answers = blockzoo.generate(model, [prompt] * count, batch_size=250, draft=head, schedule=schedule, **options)
    assert 0.05 < np.mean([answer.forwards < 3 for answer in answers]) < 0.95  # drafts were both kept and refused
    found = Counter(tuple(answer.token_ids) for answer in answers)
    common = [ids for ids in chances if chances[ids] * count >= 5]
    observed, expected = [found[ids] for ids in common], [chances[ids] * count for ids in common]
    assert found.keys() <= chances.keys() and len(common) > 20
    rest = [count - sum(observed)], [count - sum(expected) + 1e-9]
    assert scipy.stats.chisquare(observed + rest[0], expected + rest[1]).pvalue > 0.01
    assert [answer.token_ids for answer in answers[:250]] == written(model, [prompt] * 250, batch_size=250, **options)


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_forwards_counts_every_model_call_and_eval_agrees(parrot, schedule):
    (base, head), calls = parrot("llama-tied-biased"), []

    class Counted(LanguageModel):
        def run(self, *arguments):
            jax.debug.callback(lambda: calls.append(1))
            return super().run(*arguments)

    model = blockzoo.load(base)
    object.__setattr__(model, "__class__", Counted)
    result = blockzoo.evaluate(model, QUESTIONS[:1], max_new_tokens=20, draft=head, schedule=schedule)
    jax.effects_barrier()
    assert (result.new_tokens, result.tokens_per_pass, result.loss) == (20, 20 / len(calls), None)

    # A pass writes the drafts that it accepts and one more token, which only the last pass may have no room for.
    options = Keywords({"max_new_tokens": 20, "draft": head, "schedule": schedule}, *GENERATION_GROUPS)
    generator = Generator(model, options)
    (answer,) = generator.answer([generator.request("Tea?", 0)])
    accepted, offered = generator.runner.accepted, generator.runner.offered
    assert accepted.sum() > 0 and 1 + answer.forwards + accepted.sum() in (20, 21)
    assert result.acceptance == pytest.approx(accepted / offered)


@given(st.lists(st.integers(0, 3), min_size=12, max_size=12), st.integers(1, 11))
def test_the_echo_bonus_follows_the_longest_earlier_match(row, position):
    expected = np.zeros(5)
    for length in range(1, LONGEST_MATCH + 1):
        for place in range(length, position):
            if row[place - length : place] == row[position - length : position]:
                expected[row[place]] = BONUS * length
    np.testing.assert_array_equal(ngram_bonus(jax.numpy.array(row), position, 5), expected)


@pytest.mark.parametrize(("schedule", "forwards"), [("separate", 8), ("fused", 6)])
def test_an_undecided_head_drafts_what_the_text_repeats(llama, tmp_path, schedule, forwards):
    """The base counts round in sevens, and the head's logits are all zero. Every draft is then right."""
    tensors = {
        name: np.zeros_like(x) if "proj" in name else np.ones_like(x) for name, x in tiny.read_tensors(llama).items()
    }
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] *= 0
    for step in range(7):
        tensors["model.embed_tokens.weight"][10 + step, step] = tensors["lm_head.weight"][10 + (step + 1) % 7, step] = 1
    model = tiny.with_head(base := tiny.edited(llama, tmp_path / "counting", tensors))
    model.model.embed_tokens.masks[...] *= 0
    text, head = [10 + step % 7 for step in range(29)], tiny.saved_head(model, tmp_path / "head")
    (answer,) = blockzoo.generate(base, [text[:8]], max_new_tokens=21, draft=head, schedule=schedule)
    assert (answer.token_ids, answer.forwards) == (text[8:], forwards)


def test_a_head_that_is_never_right_makes_one_token_a_pass(llama, random_head):
    result = blockzoo.evaluate(llama, tiny.CHATS[:1], max_new_tokens=9, draft=random_head)
    assert (result.tokens_per_pass, result.acceptance) == (1, [0, 0, 0])
    assert result.loss == pytest.approx(blockzoo.evaluate(llama, tiny.CHATS[:1]).loss)


def slow_draft_logits(folder, model, history):
    """On transformers, with hooks that add the adapters to the canvas's rows."""
    import torch

    reference, size = Oracle(folder).model, model.draft_slots
    tensors = {".".join(map(str, p)): torch.tensor(np.array(v[...])) for p, v in nnx.to_flat_state(nnx.state(model))}
    for name, module in reference.named_modules():
        if (down := tensors.get(f"{name}.adapter.down")) is not None:

            def adapt(_, inputs, output, matrix=2 * tensors[f"{name}.adapter.up"] @ down):
                output[..., -size:, :] += inputs[0][..., -size:, :] @ matrix.T

            module.register_forward_hook(adapt)
    inputs = torch.cat([tensors["model.embed_tokens.weight"][history], tensors["model.embed_tokens.masks"]])
    block = np.minimum(np.arange(len(inputs)), len(history))
    bias = torch.tensor(np.where(np.less.outer(block, block), -1e30, 0), dtype=torch.float32)
    with torch.no_grad():
        return reference(inputs_embeds=inputs[None], attention_mask=bias[None, None]).logits[0, -size:]


@pytest.mark.parametrize("case", ["llama", "qwen3-moe", "deepseek"])
def test_the_loss_equals_a_slow_spelling_for_packed_and_shuffled_slots(checkpoint, case):
    base, model, rng = Oracle(checkpoint(case)), with_random_head(checkpoint(case)), np.random.default_rng(0)
    examples = [Example(np.array(ids), tuple(spans)) for ids, spans in map(tiny.encoded_chat, tiny.CHATS[:3])]
    segments = [lay_out(example, RowBuilder(diffusion=None, drafts=True), rng) for example in examples]
    expected = canvases = 0
    for example, segment in zip(examples, segments, strict=True):
        ids = example.token_ids.tolist()
        teacher = (base.logits(ids).detach() / 0.5).log_softmax(-1)
        for start in np.flatnonzero(segment["targets_loss_mask"]):
            drafts = slow_draft_logits(checkpoint(case), model, ids[:start]).log_softmax(-1)
            (end,) = (end for first, end in example.answers if first <= start < end)
            for slot, wanted in enumerate(teacher[start : min(start + 3, end - 1)]):
                expected += 0.6**slot / 1.96 * float((wanted.exp() * (wanted - drafts[slot])).sum())
            canvases += 1
    order = rng.permutation(90)
    batch = {name: field[:, order] for name, field in collate([segments], 2, 90).items()}
    total, weight = nnx.jit(blockzoo.loss)(model, batch)
    assert canvases > 10 and (float(total), weight) == (pytest.approx(expected, rel=1e-4), canvases)


def test_clean_tokens_are_exactly_the_base(llama):
    ids = tiny.token_ids(2, 9)
    np.testing.assert_array_equal(with_random_head(llama)(ids), blockzoo.load(llama)(ids))


def test_muons_direction_keeps_the_singular_vectors_and_evens_out_the_values():
    rng = np.random.default_rng(0)
    wide, other, tall = rng.normal(size=(3, 4, 64)).astype("f") * np.float32([[1], [0.3], [0.1], [0.02]])
    matrices = {"wide": wide, "tall": tall.T, "small": other * 1e-6}
    directions = orthogonalised(matrices | {"zero": 0 * wide})
    assert not directions["zero"].any()
    for name, matrix in matrices.items():
        left, _, right = np.linalg.svd(matrix, full_matrices=False)
        core = left.T @ directions[name] @ right.T / (0.5 * 64**0.5)
        np.testing.assert_allclose(core, np.diag(np.diag(core)), atol=1e-3)
        assert 0.65 < np.diag(core).min() <= np.diag(core).max() < 1.25


def test_adapters_take_muons_step_and_masks_take_adams(llama, tmp_path):
    options = LEARNING | {"lora_rank": 2, "max_steps": 1, "warmup_steps": 1, "weight_decay": 0}
    blockzoo.train(llama, tiny.CHATS, tmp_path / "head", **options)
    head, rate = tiny.read_tensors(tmp_path / "head"), options["learning_rate"]
    moved = head["model.embed_tokens.masks"] - blockzoo.load(llama).model.embed_tokens.weight[...].mean(0)
    np.testing.assert_allclose(np.abs(moved), rate, rtol=1e-2)
    # Each `up` started from zero. The first layer's are left out: its inputs are all alike, which gives rank one.
    ups = [tensor for name, tensor in head.items() if re.fullmatch(r"model\.layers\.1\..*\.adapter\.up", name)]
    assert len(ups) == 7
    for up in ups:
        values = np.linalg.svdvals(up) / (rate * 0.5 * len(up) ** 0.5)
        assert 0.65 < values.min() <= values.max() < 1.25


def test_a_run_resumes_and_microbatches_and_remat_change_nothing(llama, tmp_path):
    def run(name, steps, **options):
        options |= LEARNING | {"batch_size": 2, "warmup_steps": 9, "row_length": 48}
        result = blockzoo.train(llama, tiny.CHATS, tmp_path / name, eval_data=tiny.CHATS, max_steps=steps, **options)
        assert result.eval_loss < result.initial_eval_loss
        return tiny.read_tensors(tmp_path / name)

    run("resumed", 2)
    whole = run("whole", 4)
    tiny.assert_same_tensors(run("resumed", 4), whole)
    assert all("adapter" in name or name.endswith("masks") for name in whole)
    for name, tensor in run("split", 4, micro_batch_size=1, remat=True).items():
        np.testing.assert_allclose(tensor, whole[name], atol=1e-4)


def test_the_commands_and_chat(parrot, cli, tmp_path, monkeypatch):
    base, head = parrot("llama-tied-biased")
    outputs = []
    for flags in ({}, {"draft": head}):
        monkeypatch.setattr(sys, "stdin", io.StringIO("Tea?\nMore\n"))
        outputs.append(cli("chat", model=base, max_new_tokens=24, **flags).out)
    assert outputs[0] == outputs[1] and len(outputs[0]) > 40
    data = tiny.write_rows(tmp_path / "questions.jsonl", QUESTIONS)
    assert "accepted, by slot" in cli("eval", model=base, draft=head, data=data, max_new_tokens=24).out


def test_another_base_is_refused(llama, checkpoint, random_head, tmp_path):
    tensors = tiny.read_tensors(llama)
    tensors["model.layers.1.mlp.up_proj.weight"][-1, -1] += 0.1
    for other, message in [(tiny.edited(llama, tmp_path / "x", tensors), "weights"), (checkpoint("qwen2"), "size")]:
        with pytest.raises(BlockzooError, match=f"trained for another base.*{message}"):
            blockzoo.generate(other, "Hi", draft=random_head)
    with pytest.raises(BlockzooError, match="needs a causal base"):
        blockzoo.generate(blockzoo.to_block_diffusion(blockzoo.load(llama)), "Hi", draft=random_head)
    assert checksum(blockzoo.load(llama, "bfloat16")) == checksum(blockzoo.load(llama))


def test_format_1_keeps_its_names_and_its_checksum(llama, random_head):
    model = blockzoo.load(llama)
    for _, variable in nnx.to_flat_state(nnx.state(model)):
        variable[...] = jax.numpy.asarray(np.arange(variable.size).reshape(variable.shape) % 97 - 9, "float32")
    assert checksum(model)[:16] == "7975bca63ca07b95"
    record = tiny.read_json(random_head / "config.json")["block_draft"]
    assert record.keys() == {"format", "slots", "rank", "alpha", "base", "base_outline", "base_checksum"}
    assert {"model.embed_tokens.masks", "model.layers.1.mlp.up_proj.adapter.down"} < tiny.read_tensors(
        random_head
    ).keys()


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"format": 2}, "Upgrade"), ({"rank": 3}, "do not fit"), ({"slots": 0}, "'slots'"), (None, "holds no draft head")],
)
def test_a_damaged_head_is_refused(llama, random_head, tmp_path, changes, message):
    config = shutil.copytree(random_head, tmp_path / "head") / "config.json"
    tiny.edit_json(config, block_draft=changes and tiny.read_json(config)["block_draft"] | changes)
    with pytest.raises(BlockzooError, match=message):
        blockzoo.generate(llama, "Hi", draft=config.parent)


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("train", {"draft_slots": 3}, "Add --objective block_draft"),
        ("train", {"objective": "block_draft", "block_size": 4}, "--draft-slots"),
        ("train", {"objective": "block_draft", "router_bias_rate": 0.1}, "frozen"),
        ("train", {"objective": "block_draft", "from_scratch": True}, "trained base"),
        ("generate", {"schedule": "fused"}, "Add --draft"),
        ("eval", {"max_new_tokens": 4}, "Add --draft"),
    ],
)
def test_flags_that_make_no_sense_are_refused(llama, cli, chats, tmp_path, command, flags, message):
    result = cli(
        command, model=llama, data=chats, **flags, **({"output_dir": tmp_path / "x"} if command == "train" else {})
    )
    assert result.status == 2 and message in result.err


def test_a_head_that_is_not_finite_is_refused(llama, tmp_path):
    model = with_random_head(llama)
    model.model.embed_tokens.masks[...] *= np.nan
    with pytest.raises(BlockzooError, match="not finite"):
        blockzoo.generate(llama, "Hi", draft=tiny.saved_head(model, tmp_path / "head"))


def test_data_and_plan_describe_the_run_that_train_makes(llama, cli, chats, tmp_path):
    flags = {"model": llama, "objective": "block_draft", "max_length": 48}
    trained = cli("train", data=chats, output_dir=tmp_path / "head", lora_alpha=8, max_steps=1, **flags)
    slots = int(re.search(r"1 x (\d+) slots", trained.err)[1])
    shown, causal = (cli("data", data=chats, **flags | change).out for change in ({}, {"objective": "causal_lm"}))
    assert f"rows of {slots} slots" in shown and re.search(r"which \d+ are in scope", causal)[0] in shown
    assert cli("plan", json=True, **flags).records[0]["row_length"] == 96 >= slots


def test_of_an_answered_file_only_the_models_own_answers_are_taught(llama, cli, tmp_path):
    data, output = tiny.write_rows(tmp_path / "chats.jsonl", tiny.CHATS[2:3]), tmp_path / "answers.jsonl"
    cli("generate", model=llama, data=data, output=output, max_new_tokens=3)
    (example,) = cli("data", model=llama, data=output, json=True).records
    assert example["completion_mask"].index(True) == tiny.encoded_chat(tiny.CHATS[2])[1][-1][0]


def test_a_head_is_no_model(random_head):
    with pytest.raises(BlockzooError, match="Pass it as --draft"):
        blockzoo.load(random_head)
