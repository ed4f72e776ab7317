"""The joint loss and its gradient, against a whole forward pass on transformers for each canvas."""

import jax
import numpy as np
import pytest
import tiny
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from oracle import Oracle

import blockzoo
from blockzoo.data.batches.batch import collate
from blockzoo.data.example import Example
from blockzoo.objectives.joint import Joint, JointRows
from blockzoo.training.step.gradients import batch_gradient

SLOTS, WEIGHT = 3, 0.7
ROWS = JointRows(canvas_size=SLOTS, mask_token_id=tiny.MASK)


def slow_loss(reference, examples, segments):
    import torch

    next_token, drafts, weights = [], [], []
    for example, segment in zip(examples, segments, strict=True):
        ids = example.token_ids.tolist()
        log_probs = reference.logits(ids).log_softmax(-1)
        next_token += [-log_probs[at - 1, ids[at]] for start, end in example.answers for at in range(start, end)]
        for anchor in segment["position"][segment["canvas"] > 0][::SLOTS] - 1:
            (end,) = (end for start, end in example.answers if start <= anchor + 1 < end)
            block = np.minimum(np.arange(anchor + 1 + SLOTS), anchor + 1)
            bias = torch.tensor(np.where(np.less.outer(block, block), -1e30, 0), dtype=torch.float32)
            inputs = torch.tensor([ids[: anchor + 1] + [tiny.MASK] * SLOTS])
            canvas = reference.model(inputs, attention_mask=bias[None, None]).logits[0, -SLOTS:].log_softmax(-1)
            for slot, token in enumerate(ids[anchor + 2 : end][:SLOTS]):
                weights.append(0.85**slot)
                drafts.append(-canvas[slot, token] * weights[-1])
    return sum(next_token) / len(next_token) + WEIGHT * sum(drafts) / sum(weights)


@pytest.mark.parametrize("case", ["llama", "deepseek"])
def test_loss_and_gradient_over_packed_and_shuffled_microbatches(checkpoint, case):
    reference, rng = Oracle(checkpoint(case)), np.random.default_rng(0)
    examples = [Example(np.array(ids), tuple(spans)) for ids, spans in map(tiny.encoded_chat, tiny.CHATS[:3])]
    segments = [ROWS.lay_out(example, rng) for example in examples]
    (expected := slow_loss(reference, examples, segments)).backward()

    order = rng.permutation(90)
    batch = {name: field[:, order] for name, field in collate([segments[:2], segments[2:]], 2, 90).items()}
    graph, params, rest = nnx.split(blockzoo.load(checkpoint(case)), nnx.Param, ...)
    objective, model_of = Joint(draft_weight=WEIGHT), lambda params: nnx.merge(graph, params, rest, copy=True)
    found = jax.jit(lambda params: batch_gradient(objective, model_of, params, batch, micro_batch_size=1))(params)
    assert float(found.loss) == pytest.approx(expected.item(), rel=1e-5)
    ours, theirs = (
        found.of_params["model"]["embed_tokens"]["weight"][...],
        reference.model.model.embed_tokens.weight.grad,
    )
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=0)
    assert np.abs(ours[tiny.MASK]).max() > 1e-2


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 20)), min_size=1, max_size=3), st.integers(1, 15))
def test_an_example_takes_the_slots_that_packing_expects(turns, size):
    ends = np.cumsum([prompt + answer for prompt, answer in turns])
    answers = tuple((end - answer, end) for end, (_, answer) in zip(ends, turns, strict=True))
    example, rows = Example(np.arange(ends[-1]) + 10, answers), JointRows(canvas_size=size, mask_token_id=tiny.MASK)
    segment = rows.lay_out(example, np.random.default_rng(0))
    assert len(segment["token_ids"]) == rows.slots(example) <= rows.slots_per_token * ends[-1]
    is_drafted = (segment["canvas"] > 0) & (segment["targets_loss_mask"] > 0)
    assert np.array_equal(segment["target_ids"][is_drafted], segment["position"][is_drafted] + 11)
