import math
import re

import jax
import numpy as np
import pytest
import tiny
from flax import nnx
from oracle import Oracle

import blockzoo
from blockzoo import BlockzooError
from blockzoo.data.batch import FIELDS, collate
from blockzoo.data.canvases import lay_out
from blockzoo.data.example import Example
from blockzoo.data.row_builder import RowBuilder
from blockzoo.ops.cross_entropy import score
from blockzoo.training.gradients import batch_gradient

loss = nnx.jit(blockzoo.loss)


@pytest.fixture
def model(llama):
    return blockzoo.to_block_diffusion(blockzoo.load(llama))


def first_batch(model, rows=tiny.CHATS * 2, **options):
    return next(blockzoo.batches(model, rows, **{"batch_size": 4, "row_length": 80} | options))


@pytest.mark.parametrize("contract", tiny.CONTRACTS)
@pytest.mark.parametrize("context", ["clean", "noisy"])
@pytest.mark.parametrize("scope", ["completion", "all"])
def test_the_training_loss_equals_a_forward_pass_for_each_scored_token(llama, contract, context, scope):
    model = blockzoo.to_block_diffusion(blockzoo.load(llama), contract=contract, context=context)
    batch = first_batch(model, tiny.CHATS[:2], batch_size=1, row_length=128, scope=scope, loss_weighting="elbo")
    row, reference, expected = {name: field[0] for name, field in batch.items()}, Oracle(llama, *model.grid), 0
    for slot in np.flatnonzero(row["targets_loss_mask"]):
        own = row["example"] == row["example"][slot]
        history = own & (row["canvas"] == 0) & (row["block"] < row["block"][slot])
        canvas = own & (row["canvas"] == row["canvas"][slot]) & (row["block"] == row["block"][slot])
        seen = [*row["token_ids"][history], *row["token_ids"][canvas]]
        expected -= (
            row["targets_loss_mask"][slot] * reference.predict(seen, row["position"][slot])[row["target_ids"][slot]]
        )
    total, weight = loss(model, batch)
    assert float(weight) == pytest.approx(row["targets_loss_mask"].sum())
    assert float(total / weight) == pytest.approx(expected / float(weight), abs=1e-4)


@pytest.mark.parametrize("case", ["llama", "qwen3-moe", "deepseek"])
def test_accumulation_equals_the_full_batch(checkpoint, case):
    model = blockzoo.to_block_diffusion(blockzoo.load(checkpoint(case)))
    batch = first_batch(model, tiny.CHATS * 3, batch_size=5)
    batch["targets_loss_mask"][2:4] = 0  # an empty microbatch
    batch["targets_loss_mask"][4] *= np.linspace(0.1, 0.9, 80, dtype=np.float32)  # a short, fractional one
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    @jax.jit(static_argnums=1)
    def gradient(batch, rows):
        return batch_gradient(lambda p: nnx.merge(graph, p, rest, copy=True), params, batch, rows, balance_weight=0.5)

    whole = gradient(batch, 5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6, rtol=1e-4), whole, gradient(batch, 2))
    total, weight = loss(model, batch)
    assert float(whole.loss) == pytest.approx(float(total / weight), abs=1e-5)

    batch["targets_loss_mask"][:] = 0
    for rows in (2, 5):
        assert not any(np.any(leaf) for leaf in jax.tree.leaves(gradient(batch, rows)[:2]))  # NaN would be true


def test_packing_and_padding_change_nothing(model):
    builder, rng = RowBuilder(diffusion=model.diffusion), np.random.default_rng(0)
    five, seven = (lay_out(Example(tiny.token_ids(1, n, n)[0], ((0, n),)), builder, rng) for n in (5, 7))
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


@pytest.mark.parametrize("scored", [0, 1, 128, 129, 300])
def test_the_chunked_head_equals_a_dense_one(scored):
    rng = np.random.default_rng(0)
    hidden, table = rng.normal(size=(3, 100, 8)).astype("f"), rng.normal(size=(50, 8)).astype("f")
    targets = rng.integers(50, size=(3, 100))
    weights = (rng.permutation(300) < scored).reshape(3, 100) * rng.random((3, 100), "f")

    def dense(hidden, table):
        log_probs = jax.numpy.take_along_axis(jax.nn.log_softmax(hidden @ table.T), targets[..., None], axis=-1)
        return -0.01 * (weights * log_probs[..., 0]).sum()

    ours = jax.value_and_grad(lambda *inputs: 0.01 * score(*inputs, targets, weights).total, (0, 1))(hidden, table)
    theirs = jax.value_and_grad(dense, (0, 1))(hidden, table)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6, rtol=1e-5), ours, theirs)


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
