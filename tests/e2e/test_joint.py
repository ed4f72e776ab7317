"""The joint objective, from training to a stock export that drafts for itself."""

import io
import sys
from dataclasses import replace

import jax
import numpy as np
import pytest
import tiny
from counting import count_calls
from oracle import Oracle
from runs import assert_same_run, stopped

import blockzoo
from blockzoo import BlockzooError
from blockzoo.contracts.slots import Slots
from blockzoo.generation.decoders.policy import DefaultSchedule
from blockzoo.verification.self_draft import self_draft_errors

SCHEDULES = ["separate", "tail", "fused", "tree"]
ROWS = [tiny.chat("Tea?", "Green tea, no milk."), tiny.chat("Hi", "Hello!", "Bye", "See you on Monday")]
ASKED = [row["messages"][:-1] for row in ROWS]
PROMPTS = ASKED + [tiny.token_ids(1, length, length)[0].tolist() for length in (1, 5, 33)]
DRAFT_WEIGHT = 0.3
JOINT = {"objective": "joint", "batch_size": 2, "row_length": 96, "learning_rate": 0.02}


def written(model, **options):
    return [answer.token_ids for answer in blockzoo.generate(model, PROMPTS, **{"max_new_tokens": 24} | options)]


@pytest.fixture(scope="module")
def joint(llama, tmp_path_factory):
    """It knows both chats by heart."""
    blockzoo.train(llama, ROWS, folder := tmp_path_factory.mktemp("joint"), max_steps=300, **JOINT)
    return folder


def test_the_export_is_a_stock_causal_model_that_records_how_it_drafts(joint, cli):
    assert tiny.read_json(joint / "config.json")["self_draft"] == {"format": 1, "slots": 3, "mask_token_id": tiny.MASK}
    assert cli("inspect", model=joint, json=True).records[0]["self_draft"]["slots"] == 3
    answers, reference = blockzoo.generate(joint, PROMPTS, max_new_tokens=24), Oracle(joint)
    for answer in answers:
        assert answer.token_ids == reference.own_generate(answer.prompt_token_ids, max_new_tokens=24, do_sample=False)
    assert [answer.text for answer in answers[:2]] == [row["messages"][-1]["content"] for row in ROWS]
    assert answers[0].forwards < len(answers[0].token_ids) / 2


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("sampling", [{}, {"temperature": 2.0, "top_k": 5, "seed": 3}, {"repetition_penalty": 2.0}])
def test_drafts_never_change_the_tokens(joint, schedule, sampling):
    assert written(joint, schedule=schedule, **sampling) == written(joint, schedule="plain", **sampling)


@pytest.mark.parametrize(("schedule", "forwards"), [("plain", 19), ("separate", 8), ("tail", 6), ("fused", 6)])
def test_right_drafts_take_the_passes_that_the_schedule_promises(joint, schedule, forwards):
    """After the prefill, 19 tokens remain. Separate passes write 1, 4, 1, 4..., and the others 1, 4, 4..."""
    calls = count_calls(model := blockzoo.load(joint))
    answer = blockzoo.generate(model, "Tea?", max_new_tokens=24, schedule=schedule)
    jax.effects_barrier()
    assert (len(answer.token_ids), answer.forwards, len(calls)) == (20, forwards, 1 + forwards)


def test_stream_and_chat_draft_too(joint, cli, monkeypatch):
    updates = list(blockzoo.stream(joint, "Tea?", max_new_tokens=24))
    assert "".join(update.text for update in updates) == "Green tea, no milk." and len(updates) < 10
    monkeypatch.setattr(sys, "stdin", io.StringIO("Tea?\n"))
    assert cli("chat", model=joint, max_new_tokens=24, json=True).records[0]["forwards"] == updates[-1].result.forwards


@pytest.mark.parametrize("case", tiny.ONE_OF_EACH[1:])
def test_every_family_drafts_and_passes_the_check(checkpoint, case, tmp_path):
    settings = {"format": 1, "slots": 2, "mask_token_id": tiny.MASK}
    model = blockzoo.load(tiny.edited(checkpoint(case), tmp_path / "joint", self_draft=settings))
    assert written(model, schedule="tail") == written(model, schedule="plain")
    errors = self_draft_errors(model, model.origin.self_draft)
    assert [name for name, _, tolerance, error in errors if error > tolerance] == []


def test_check_finds_a_canvas_that_sees_past_its_anchor(joint, cli, monkeypatch):
    assert "joint" in cli("check", model=joint).out and blockzoo.check(joint).passed
    draft_canvases = Slots.draft_canvases
    monkeypatch.setattr(
        Slots, "draft_canvases", lambda self, size: draft_canvases(self._replace(block=0 * self.block), size)
    )
    report = blockzoo.check(
        tiny.edited(joint, joint.parent / "two", self_draft={"format": 1, "slots": 2, "mask_token_id": 3})
    )
    assert [(item.contract, item.name) for item in report.findings if not item.passed] == [
        ("joint", "training = sampling")
    ]


def test_without_a_draft_weight_it_is_causal_training(llama, tmp_path):
    options = JOINT | {"max_steps": 3}
    blockzoo.train(llama, ROWS, tmp_path / "joint", draft_weight=0, **options)
    blockzoo.train(llama, ROWS, tmp_path / "causal", **options | {"objective": "causal_lm"})
    joint, causal = (tiny.read_tensors(tmp_path / name) for name in ("joint", "causal"))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), joint, causal)


def test_lora_with_a_new_mask_row_resumes_and_microbatches_change_nothing(llama, tmp_path):
    tensors = {name: x[:260] if len(x) == tiny.VOCAB else x for name, x in tiny.read_tensors(llama).items()}
    base = tiny.edited(llama, tmp_path / "base", tensors, vocab_size=260)
    tiny.edit_json(base / "tokenizer_config.json", without=["mask_token"])
    options = JOINT | {"max_steps": 4, "lora_rank": 2, "eval_data": ROWS}
    whole = blockzoo.train(base, tiny.CHATS * 3, tmp_path / "whole", **options)
    stopped(base, tiny.CHATS * 3, tmp_path / "resumed", at=2, **options)
    blockzoo.train(base, tiny.CHATS * 3, tmp_path / "resumed", **options)
    assert_same_run(tmp_path / "whole", tmp_path / "resumed")
    split = blockzoo.train(base, tiny.CHATS * 3, tmp_path / "split", micro_batch_size=1, **options)
    for ours, theirs in zip(split.metrics, whole.metrics, strict=True):
        assert [ours["loss"], ours["grad_norm"]] == pytest.approx([theirs["loss"], theirs["grad_norm"]], rel=1e-4)
        assert ours["loss"] == pytest.approx(ours["next_token_loss"] + DRAFT_WEIGHT * ours["draft_loss"], rel=1e-5)

    before, after = (tiny.read_tensors(folder)["model.embed_tokens.weight"] for folder in (base, tmp_path / "whole"))
    assert np.array_equal(after[:260], before) and not np.allclose(after[260], before.mean(0), atol=1e-3)
    causal = tiny.edited(tmp_path / "whole", tmp_path / "causal", without=["self_draft"])
    assert whole.eval_loss == pytest.approx(blockzoo.evaluate(causal, ROWS).loss, rel=1e-4)


def test_what_becomes_of_the_record(joint, tmp_path, cli):
    blockzoo.save(blockzoo.load(joint), tmp_path / "saved")
    cli("convert", model=joint, output_dir=tmp_path / "diffusion", block_size=4)
    blockzoo.train(joint, ROWS, tmp_path / "again", max_steps=1, **JOINT | {"objective": None})
    blockzoo.train(joint, ROWS, tmp_path / "causal", max_steps=1, **JOINT | {"objective": "causal_lm"})
    keeps = {folder.name: "self_draft" in tiny.read_json(folder / "config.json") for folder in tmp_path.iterdir()}
    assert keeps == {"saved": True, "again": True, "diffusion": False, "causal": False}
    model = blockzoo.load(joint)
    total, weight = blockzoo.loss(model, next(blockzoo.batches(model, ROWS)))
    assert total / weight == pytest.approx(blockzoo.evaluate(joint, ROWS).loss, abs=1e-4)


def test_plan_makes_room_for_the_canvases(llama, cli):
    assert cli("plan", model=llama, objective="joint", max_length=16, json=True).records[0]["row_length"] == 32


def test_mistakes_are_refused(llama, joint, tmp_path):
    for options, message in [
        ({"objective": "causal_lm", "draft_weight": 1}, "Add --objective joint"),
        ({"block_size": 4}, "set by --draft-slots"),
        ({"mask_token_id": tiny.END}, "stop token"),
        ({"mask_token_id": 999}, "outside the vocabulary"),
    ]:
        with pytest.raises(BlockzooError, match=message):
            blockzoo.train(llama, ROWS, tmp_path / "out", **JOINT | options)
    for number, (record, message) in enumerate(
        [
            (3, "must be an object"),
            ({"format": 2}, "Upgrade"),
            ({"format": 1, "slots": 99, "mask_token_id": 3}, "slots"),
        ]
    ):
        with pytest.raises(BlockzooError, match=message):
            blockzoo.load(tiny.edited(llama, tmp_path / str(number), self_draft=record))
    with pytest.raises(BlockzooError, match="--objective joint"):
        blockzoo.generate(llama, "Hi", schedule="tail")


def test_the_schedule_may_change_inside_an_answer(joint, monkeypatch):
    plans, chosen = [("tail", 3), ("plain", 1), ("fused", 1)], []

    def rotate(self, batch_size, forced):
        chosen.append(plans[len(chosen) % 3])
        return replace(self.decoder, schedule=chosen[-1][0], limit=chosen[-1][1])

    monkeypatch.setattr(DefaultSchedule, "choose", rotate)
    monkeypatch.setattr(DefaultSchedule, "steps_until_next_choice", lambda *_: 1)
    assert written(joint) == written(joint, schedule="plain") and len(chosen) > 6


def test_eval_judges_answers(joint, cli, tmp_path):
    rows = [*ROWS, tiny.chat("Tea?", "Black tea, no milk."), tiny.chat("Tea?")]
    flags = {"model": joint, "data": tiny.write_rows(tmp_path / "rows.jsonl", rows), "max_new_tokens": 24}
    result = cli("eval", generate=True, json=True, output=tmp_path / "answers.jsonl", **flags)
    turns = ["Tea?", "Hi", ASKED[1], "Tea?", "Tea?"]
    (scores,), answers = result.records, blockzoo.generate(joint, turns, max_new_tokens=24)
    tokens, passes = sum(len(a.token_ids) for a in answers), sum(1 + a.forwards for a in answers)
    assert (scores["exact_match"], scores["tokens_per_pass"]) == (3 / 4, tokens / passes)
    assert scores["tokens_per_second"] > 0 and "1 of 5 questions have no answer" in result.err
    kept = tiny.read_rows(tmp_path / "answers.jsonl")
    assert [row["exact_match"] for row in kept] == [True, True, True, False, None]
    assert kept[3] | {"prompt": 0} == {
        "prompt": 0,
        "answer": answers[3].text,
        "reference": "Black tea, no milk.",
        "exact_match": False,
        "stopped": True,
        "passes": answers[3].passes,
    }
    assert (
        "exact match 100.0%\n1.00 tokens a pass"
        in cli("eval", generate=True, answer_pattern=r"(?:^H| )(\w+)", schedule="plain", **flags).out
    )
    assert "5 of 5 answers reached --max-new-tokens" in cli("eval", generate=True, **flags | {"max_new_tokens": 2}).err
    for mistake, message in [
        ({"generate": True, "answer_pattern": "tea"}, "line 2: --answer-pattern finds nothing"),
        ({"generate": True, "answer_pattern": "("}, "no regular expression"),
        ({"generate": True, "output": tmp_path / "answers.jsonl"}, "exists already"),
        ({"generate": True, "output": "."}, "exists already"),
        ({}, "Add --draft or --generate"),
    ]:
        result = cli("eval", **flags | mistake)
        assert result.status == 2 and message in " ".join(result.err.split())
