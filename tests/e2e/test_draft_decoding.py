import io
import sys
from collections import Counter

import jax
import numpy as np
import pytest
import scipy.stats
import tiny
from counting import count_calls
from flax import nnx
from heads import LEARNING

import blockzoo
from blockzoo.adapters.lora import Adapter
from blockzoo.checkpoints.heads.adapter import export_draft_head
from blockzoo.checkpoints.heads.stored import open_head
from blockzoo.generation.generator import GenerationSetup
from blockzoo.options.generation import GENERATION_GROUPS
from blockzoo.options.keywords import Keywords

CHAINS = ["separate", "fused"]
SCHEDULES = [*CHAINS, "tree"]
# With the longest, every batch of these gets a cache of the same capacity.
PROMPTS = [tiny.token_ids(1, length, length)[0].tolist() for length in (1, 2, 5, 33, 63)]
QUESTIONS = [tiny.chat(question) for question in ("Tea?", "Hi", "One latte")]
ALL_PROMPTS = [row["messages"] for row in QUESTIONS] + PROMPTS  # batches of one shape share their programs


def written(model, prompts=PROMPTS, **options):
    return [answer.token_ids for answer in blockzoo.generate(model, prompts, **{"max_new_tokens": 14} | options)]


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
            answers = blockzoo.generate(model, ALL_PROMPTS, max_new_tokens=24)[: len(QUESTIONS)]
            rows = [tiny.chat(row["messages"][0]["content"], a.text) for row, a in zip(QUESTIONS, answers, strict=True)]
            result = blockzoo.train(folder / "base", rows, folder / "head", max_steps=150, **LEARNING)
            assert result.loss_fell
            made[case] = folder / "base", folder / "head"
        return made[case]

    return make


@pytest.mark.parametrize("case", [*tiny.ONE_OF_EACH, "gemma3"])
def test_greedy_output_is_the_bases_with_trained_and_random_heads(parrot, case, tmp_path):
    base, trained = parrot(case)
    prompts = ALL_PROMPTS
    plain = blockzoo.generate(base, prompts, max_new_tokens=24)
    model = blockzoo.load(base)
    untrained = open_head(str(trained), model.origin).attached(model)
    rng = np.random.default_rng(0)
    for _, variable in nnx.to_flat_state(nnx.state(untrained, Adapter)):
        variable[...] = jax.numpy.asarray(rng.normal(0, 0.2, variable.shape), "float32")
    export_draft_head(untrained, tmp_path / "random", "float32", rank=8, alpha=16.0)
    for schedule in CHAINS:
        passes = {}
        for head in (trained, tmp_path / "random"):
            drafted = blockzoo.generate(model, prompts, max_new_tokens=24, draft=head, schedule=schedule)
            assert [answer.token_ids for answer in drafted] == [answer.token_ids for answer in plain]
            passes[head] = sum(answer.forwards for answer in drafted[:3])
        assert passes[trained] < passes[tmp_path / "random"] <= sum(answer.forwards for answer in plain[:3])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_counts_and_stop_ids_cut_inside_a_run_of_accepted_drafts(parrot, schedule, tmp_path):
    base, head = parrot("llama-tied-biased")
    prompts = ALL_PROMPTS
    whole = written(base, prompts)
    for count in range(1, 8):
        assert written(base, prompts, max_new_tokens=count, draft=head, schedule=schedule) == [x[:count] for x in whole]
    for stop in set(whole[0]):
        stopping = tiny.edited(base, tmp_path / str(stop), eos_token_id=stop)
        expected = [ids[: ids.index(stop) + 1] if stop in ids else ids for ids in whole]
        assert written(stopping, prompts, draft=head, schedule=schedule) == expected


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.7, "top_k": 4}])
@pytest.mark.parametrize("penalty", [0.7, 1.5])
def test_output_under_a_repetition_penalty_is_the_bases(parrot, schedule, sampling, penalty):
    base, head = parrot("llama-tied-biased")
    options = sampling | {"repetition_penalty": penalty, "max_new_tokens": 24}
    plain = blockzoo.generate(base, ALL_PROMPTS, **options)
    drafted = blockzoo.generate(base, ALL_PROMPTS, draft=head, schedule=schedule, **options)
    expected = [answer.token_ids for answer in plain]
    assert [answer.token_ids for answer in drafted] == expected
    assert expected != written(base, ALL_PROMPTS, max_new_tokens=24, **sampling)
    assert sum(answer.forwards for answer in drafted) < sum(answer.forwards for answer in plain)


@pytest.mark.parametrize(("schedule", "forwards"), [("separate", 8), ("fused", 6)])
def test_each_draft_and_each_choice_is_penalised_for_the_drafts_before_it(llama, tmp_path, schedule, forwards):
    """Base and head rank the tokens alike at every position, so the penalty alone moves them on to the next."""
    tensors = {
        name: np.zeros_like(x) if "proj" in name else np.ones_like(x) for name, x in tiny.read_tensors(llama).items()
    }
    tensors["lm_head.weight"] *= np.linspace(0.02, 0.01, tiny.VOCAB, dtype="f")[:, None]
    model = tiny.with_head(base := tiny.edited(llama, tmp_path / "ranking", tensors))
    model.model.embed_tokens.masks[...] = jax.numpy.ones_like(model.model.embed_tokens.masks[...])
    options = {"draft": tiny.saved_head(model, tmp_path / "head"), "schedule": schedule, "repetition_penalty": 100}
    (answer,) = blockzoo.generate(base, [list(range(8))], max_new_tokens=21, **options)
    assert (answer.token_ids, answer.forwards) == (list(range(8, 29)), forwards)


@pytest.mark.parametrize("schedule", CHAINS)
def test_samples_have_the_bases_distribution(parrot, schedule):
    """Every continuation of four tokens, against its chance under uncached passes of the base."""
    base, head = parrot("llama-tied-biased")
    model, count, options = blockzoo.load(base), 3000, {"temperature": 1.5, "top_k": 3, "max_new_tokens": 4}
    prompt = tiny.byte_tokenizer().encode("<turn>u:Hi<end>\n<turn>a:").ids
    chances = {(): 1.0}
    for length in range(4):
        rows = np.zeros((27, len(prompt) + 3), int)  # one shape for all lengths; a token never sees what follows it
        rows[: len(chances), : len(prompt) + length] = [[*prompt, *ids] for ids in chances]
        logits = np.asarray(model(rows), np.float64)[: len(chances), len(prompt) + length - 1] / 1.5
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
    base, head = parrot("llama-tied-biased")
    model = blockzoo.load(base)
    calls = count_calls(model)
    result = blockzoo.evaluate(model, QUESTIONS[:1], max_new_tokens=20, draft=head, schedule=schedule)
    jax.effects_barrier()
    assert (result.new_tokens, result.tokens_per_pass, result.loss) == (20, 20 / len(calls), None)

    # A pass writes the drafts that it accepts and one more token, which only the last pass may have no room for.
    options = Keywords({"max_new_tokens": 20, "draft": head, "schedule": schedule}, *GENERATION_GROUPS)
    setup = GenerationSetup(model, options)
    (answer,) = (generator := setup.generator(model)).answer([setup.requests.build("Tea?", 0)])
    accepted, offered = generator.runner.policy.accepted, generator.runner.policy.offered
    assert accepted.sum() > 0 and 1 + answer.forwards + accepted.sum() in (20, 21)
    assert result.acceptance == pytest.approx(accepted / offered)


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


def test_the_commands_and_chat(parrot, cli, tmp_path, monkeypatch):
    base, head = parrot("llama-tied-biased")
    outputs = []
    for flags in ({}, {"draft": head}):
        monkeypatch.setattr(sys, "stdin", io.StringIO("Tea?\nMore\n"))
        outputs.append(cli("chat", model=base, max_new_tokens=24, **flags).out)
    assert outputs[0] == outputs[1] and len(outputs[0]) > 40
    data = tiny.write_rows(tmp_path / "questions.jsonl", QUESTIONS)
    assert "accepted, by slot" in cli("eval", model=base, draft=head, data=data, max_new_tokens=24).out
