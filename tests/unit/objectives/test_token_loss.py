import math
import re

import jax
import numpy as np
import pytest
import tiny
from flax import nnx
from losses import first_batch, loss

import blockzoo
from blockzoo import BlockzooError
from blockzoo.data.batches.batch import FIELDS, collate
from blockzoo.data.example import Example
from blockzoo.objectives.block_diffusion import BlockDiffusion


@pytest.fixture
def model(llama):
    return blockzoo.to_block_diffusion(blockzoo.load(llama))


def test_packing_and_padding_change_nothing(model):
    builder, rng = BlockDiffusion().rows_for(model.diffusion), np.random.default_rng(0)
    five, seven = (builder.lay_out(Example(tiny.token_ids(1, n, n)[0], ((0, n),)), rng) for n in (5, 7))
    alone = sum(loss(model, collate([[segment]], 1, 28))[0] for segment in (five, seven))
    assert float(loss(model, collate([[five, seven]], 1, 28))[0]) == pytest.approx(float(alone), rel=1e-6)
    assert float(loss(model, collate([[], [seven, five]], 3, 45))[0]) == pytest.approx(float(alone), rel=1e-6)


@pytest.mark.parametrize("context", ["clean", "noisy"])
def test_an_answer_does_not_see_the_next_turn(llama, context, monkeypatch):
    model = blockzoo.to_block_diffusion(blockzoo.load(llama), block_size=16, context=context)

    def losses(question):
        batch = first_batch(model, [tiny.chat("", "ab", question, "c")], batch_size=1)
        first_answer = batch | {"targets_loss_mask": batch["targets_loss_mask"] * (batch["position"] < 16)}
        return float(loss(model, first_answer)[0]), float(loss(model, batch)[0])

    (first, both), (first_again, both_again) = losses("xxxx"), losses("yyyy")
    assert first == first_again > 0
    assert both != both_again


def test_uniform_logits_cost_the_log_of_the_vocabulary(model):
    model.lm_head.weight[...] *= 0
    total, weight = loss(model, first_batch(model))
    assert float(total / weight) == pytest.approx(math.log(tiny.VOCAB))


def test_training_holds_no_logits_for_the_whole_batch(model):
    batch = first_batch(model, row_length=160)
    graph, params = nnx.split(model)
    text = jax.jit(jax.grad(lambda p: blockzoo.loss(nnx.merge(graph, p), batch)[0])).lower(params).as_text()
    shapes = {tuple(map(int, found.split("x"))) for found in re.findall(r"tensor<([\dx]+)x[a-z]", text)}
    assert max(math.prod(shape) for shape in shapes if tiny.VOCAB in shape) == 128 * tiny.VOCAB


@pytest.mark.parametrize("name", FIELDS)
def test_a_batch_without_a_field_is_refused(model, name):
    batch = first_batch(model)
    del batch[name]
    with pytest.raises(BlockzooError, match=f"lacks {name}"):
        loss(model, batch)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("targets_loss_mask", -1, "negative"),
        ("targets_loss_mask", 1, "padding that is scored"),
        ("corruption_mask", False, "its own prediction can see"),
        ("target_ids", tiny.VOCAB, "outside the vocabulary"),
        ("block", 0, "another size"),
    ],
)
def test_a_batch_that_contradicts_itself_is_refused(model, name, value, message):
    batch = first_batch(model)
    batch[name][:] = value
    with pytest.raises(BlockzooError, match=message):
        blockzoo.loss(model, batch)


@pytest.mark.parametrize("ids", [[[tiny.VOCAB]], [[-1]], [1, 2], [[0.5]]])
def test_bad_token_ids_are_refused(model, ids):
    with pytest.raises(BlockzooError):
        model(ids)
