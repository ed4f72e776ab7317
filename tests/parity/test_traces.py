"""Traces, their replay, and the gradients of post-training, against a pass on transformers for each state."""

import jax
import numpy as np
import pytest
import tiny
from flax import nnx
from oracle import Oracle, needs_torch, torch
from traces import KINDS, logits_in_pass, model_of, sampled_logprobs, slow_logprobs, with_many_stops

import blockzoo
from blockzoo.data.batches.batch import collate
from blockzoo.objectives.on_policy.distill import Distill
from blockzoo.objectives.on_policy.grpo import GRPO
from blockzoo.objectives.on_policy.replay import max_replayed_slots
from blockzoo.training.step.gradients import batch_gradient
from blockzoo.training.step.train_step import by_name

pytestmark = needs_torch

PROMPTS = ["Hi", "Tea?", "a", "Yes", "Tea, please", "No"]  # they end at every place in a block
SAMPLING = {"max_new_tokens": 10, "temperature": 0.7, "threshold": 0.06, "trace": True}
token_logprobs = nnx.jit(blockzoo.token_logprobs)


@pytest.fixture(scope="module")
def folder(llama, tmp_path_factory):
    return with_many_stops(llama, tmp_path_factory.mktemp("traces") / "model")


@pytest.fixture(scope="module")
def moved(folder):
    """The model as it might be after some updates."""
    rng, tensors = np.random.default_rng(0), tiny.read_tensors(folder)
    changed = {name: x + rng.normal(0, 0.01, x.shape).astype("f") for name, x in tensors.items()}
    return tiny.edited(folder, folder.with_name("moved"), changed)


def assert_same_gradient(objective, model, segments, expected, oracle):
    """Over packed rows with their slots shuffled, in microbatches, with an empty row at the end."""
    rows, order = [segments[:2], segments[2:4], segments[4:]], np.random.default_rng(0).permutation(160)
    batch = {name: x[:, order] for name, x in collate(rows, 4, 160, objective.extra_fields).items()}
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    def model_with(params):
        return nnx.merge(graph, params, rest, copy=True)

    found = jax.jit(lambda params, batch: batch_gradient(objective, model_with, params, batch, 1))(params, batch)
    expected.backward()
    assert float(found.loss) == pytest.approx(expected.item(), abs=1e-5)
    for name, gradient in by_name(found.of_params).items():
        np.testing.assert_allclose(gradient, oracle.model.get_parameter(name).grad, atol=1e-4, rtol=0, err_msg=name)
    assert np.abs(by_name(found.of_params)["model.norm.weight"]).max() > 1e-2
    return found.metrics


@pytest.mark.parametrize("kind", KINDS)
def test_a_trace_and_its_replay_give_the_oracles_numbers(folder, kind):
    model, oracle = model_of(folder, kind), Oracle(folder, *KINDS[kind])
    answers = blockzoo.generate(model, PROMPTS * 2, **SAMPLING)
    batch = blockzoo.replay(model, answers)
    blockzoo.loss(model, batch)  # outside jit, this checks that no scored token is visible
    replayed = np.asarray(token_logprobs(model, batch))
    np.testing.assert_allclose(replayed, batch["logprobs"], atol=2e-5)
    for row, answer in enumerate(answers):
        np.testing.assert_allclose(answer.trace.logprobs, [x.item() for x in slow_logprobs(oracle, answer)], atol=2e-5)
        scored = np.flatnonzero(batch["targets_loss_mask"][row])
        scored = scored[batch["position"][row, scored].argsort()]
        assert batch["target_ids"][row, scored].tolist() == answer.token_ids
        np.testing.assert_allclose(replayed[row, scored], answer.trace.logprobs, atol=2e-5)
        assert max(answer.trace.passes) == answer.forwards
        assert batch["validity_mask"][row].sum() <= max_replayed_slots(model.grid, len(answer.prompt_token_ids), 10)
    if kind != "causal":  # so the cases are hard ones
        assert any(when < max(x.trace.passes) for x in answers for *_, when in x.trace.overrun)
        assert any(x.trace.passes != sorted(x.trace.passes) for x in answers)
        assert any(len(set(x.trace.passes)) < len(x.token_ids) for x in answers)


def slow_choices(oracle, answer, threshold):
    """The log-probability that a soft threshold commits the answer's tokens in the passes of its trace."""
    start, total = len(answer.prompt_token_ids), torch.zeros(())
    passes = dict(enumerate(answer.trace.passes)) | {index: when for index, _, when in answer.trace.overrun}
    size, offset = oracle.size, oracle.offset
    for block, when in {((start + at) // size, when) for at, when in passes.items() if (start + at) % size >= offset}:
        indices = range(max(block * size + offset - start, 0), block * size + size - start)
        masked = [index for index in indices if passes.get(index, when) >= when]
        top = {at: sampled_logprobs(oracle, logits_in_pass(oracle, answer, at, when)).max().exp() for at in masked}
        for index in sorted(top, key=top.get)[:-1]:
            odds = (top[index] / (1 - top[index]) * (1 - threshold) / threshold) ** 2
            if index < len(answer.token_ids):
                total = total + ((odds if passes[index] == when else 1) / (1 + odds)).log()
    return total


@pytest.mark.parametrize("kind", KINDS)
def test_the_gradient_of_grpo(folder, moved, kind):
    start, before, now = model_of(folder, kind), Oracle(folder, *KINDS[kind]), Oracle(moved, *KINDS[kind])
    answers, rewards = blockzoo.generate(start, PROMPTS, **SAMPLING), np.array([[0.0, 1, 3], [2, 2, -1]])
    objective = GRPO(group_size=3, clip_range=0.1, kl_weight=0.5, threshold=0.06).with_reference(start)
    groups = zip((answers[:3], answers[3:]), rewards, strict=True)
    segments = [segment for group in groups for segment in objective.lay_out(start.origin, *group, None)]

    losses, divergences, clipped = [], [], []
    advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)
    for answer, advantage in zip(answers, advantages.ravel().tolist(), strict=True):
        states = zip(answer.trace.logprobs, slow_logprobs(before, answer), slow_logprobs(now, answer), strict=True)
        for traced, at_start, new in states:
            ratio, gap = (new - traced).exp(), at_start.detach() - new
            clipped.append(ratio.item() > 1.1 if advantage > 0 else ratio.item() < 0.9)
            divergences.append(gap.exp() - gap - 1)
            losses.append(-advantage * (ratio.clamp(0.9, 1.1) if clipped[-1] else ratio) + 0.5 * divergences[-1])
        choices = slow_choices(now, answer, 0.06)
        losses[-1] = losses[-1] - advantage * (choices - choices.detach())
    metrics = assert_same_gradient(objective, model_of(moved, kind), segments, sum(losses) / len(losses), now)
    assert 0 < np.mean(clipped) == pytest.approx(float(metrics["clipped"]))
    assert float(metrics["kl"]) == pytest.approx(sum(divergences).item() / len(losses), abs=1e-5)


@pytest.mark.parametrize(("kind", "vocab_size"), [(tiny.SHIFTED, tiny.VOCAB + 8), (tiny.SAME_POSITION, tiny.VOCAB)])
def test_the_gradient_of_distillation(folder, moved, kind, vocab_size, tmp_path):
    """One teacher is of another family and size. The other is so like the student that they often agree."""
    if vocab_size != tiny.VOCAB:
        moved = tiny.write(tmp_path / "teacher", "gemma3", vocab_size=vocab_size, hidden_size=24)
    model, student, teacher = model_of(folder, kind), Oracle(folder, *KINDS[kind]), Oracle(moved)
    answers = blockzoo.generate(model, PROMPTS, **SAMPLING)
    objective = Distill(certainty_weight=0.5).with_reference(blockzoo.load(moved))

    losses, scores, agreements = [], [], 0
    for answer in answers:
        start, trace = len(answer.prompt_token_ids), answer.trace
        taught = teacher.logits(answer.prompt_token_ids + answer.token_ids).detach()[:, : tiny.VOCAB]
        commits = [*enumerate(trace.passes), *((index, when) for index, _, when in trace.overrun)]
        unmasked = [(start + index, when) for index, when in commits if (start + index) % 4 >= student.offset]
        for index, own in enumerate(trace.passes):
            target = sampled_logprobs(student, taught[start + index - 1])
            states = {when for at, when in unmasked if at // 4 == (start + index) // 4 and when <= own} | {own}
            for when in states:
                ours = sampled_logprobs(student, logits_in_pass(student, answer, index, when))
                loss = torch.nn.functional.kl_div(ours, target, reduction="sum", log_target=True)
                if ours.argmax() == target.argmax():
                    loss, agreements = loss - 0.5 * (ours.exp() * ours).sum(), agreements + 1
                for earlier in (
                    at
                    for at in range(index)
                    if trace.passes[at] >= when and index - at <= (start + index) % 4 - student.offset
                ):
                    theirs = sampled_logprobs(student, taught[start + earlier - 1]).exp()
                    loss = loss * theirs[answer.token_ids[earlier]] / theirs.max()
                losses.append(loss / len(states))
            scores.append(target[answer.token_ids[index]].item())
    segments = objective.lay_out(model.origin, answers, None, None)
    metrics = assert_same_gradient(objective, model, segments, sum(losses) / len(scores), student)
    assert float(metrics["reward"]) == pytest.approx(np.mean(scores), abs=1e-4)
    assert agreements or vocab_size != tiny.VOCAB


@pytest.mark.parametrize("kind", KINDS)
def test_logits_and_token_logprobs_under_packing(folder, kind):
    model, oracle = model_of(folder, kind), Oracle(folder, *KINDS[kind])
    batch = next(blockzoo.batches(model, tiny.CHATS * 2, batch_size=3, row_length=100))
    logits, weights = np.asarray(blockzoo.logits(model, batch)), np.zeros((3, 100), np.float32)
    expected, by_slot = 0, np.zeros((3, 100))
    for row, slot in np.argwhere(batch["targets_loss_mask"]):
        example, position, block, canvas, tokens = (
            batch[name][row] for name in ("example", "position", "block", "canvas", "token_ids")
        )
        is_seed = position[slot] % oracle.size < oracle.offset
        seen = ((canvas == 0) & (block < block[slot])) | ((canvas == canvas[slot]) & (block == block[slot]) & ~is_seed)
        theirs = oracle.logits(tokens[seen & (example == example[slot])])[position[slot] - oracle.offset]
        np.testing.assert_allclose(logits[row, slot], theirs.detach(), atol=1e-4)
        logprob, weights[row, slot] = theirs.log_softmax(-1)[batch["target_ids"][row, slot]], np.sin(slot)
        by_slot[row, slot], expected = logprob.item(), expected + np.sin(slot) * logprob.exp()
    np.testing.assert_allclose(token_logprobs(model, batch), by_slot, atol=1e-4)

    expected.backward()
    gradients = nnx.jit(nnx.grad(lambda model: (jax.numpy.exp(token_logprobs(model, batch)) * weights).sum()))(model)
    for name, gradient in by_name(gradients).items():
        np.testing.assert_allclose(gradient, oracle.model.get_parameter(name).grad, atol=1e-4, rtol=0, err_msg=name)
