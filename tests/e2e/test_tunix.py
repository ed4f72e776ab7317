"""Against the real google-tunix, which `make test-tunix` installs in an environment of its own."""

import jax
import numpy as np
import optax
import pytest
import tiny
from flax import nnx
from steps import TOKEN_LOSS

import blockzoo
from blockzoo import BlockzooError
from blockzoo.integrations.tunix import create_trainer
from blockzoo.training.step.gradients import batch_gradient


@pytest.fixture
def peft():
    return pytest.importorskip("tunix.sft.peft_trainer")


@pytest.fixture
def model(llama):
    return blockzoo.to_block_diffusion(blockzoo.load(llama))


def test_offload_is_refused_with_a_pointer(model):
    with pytest.raises(BlockzooError, match="blockzoo train --offload-optimizer"):
        create_trainer(model, optax.sgd(1.0), None, offload_optimizer=True)


@pytest.mark.parametrize("case", ["llama", "deepseek"])
def test_unequal_and_empty_microbatches_give_our_update_and_evaluation_loss(peft, checkpoint, case):
    model = blockzoo.to_block_diffusion(blockzoo.load(checkpoint(case)))
    batch = next(blockzoo.batches(model, tiny.CHATS * 3, batch_size=3, loss_weighting="elbo"))
    batch["targets_loss_mask"] *= np.array([[1], [0], [0.3]], np.float32)
    parts = [{name: field[row : row + 1] for name, field in batch.items()} for row in range(3)]
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    ours = jax.jit(
        lambda: batch_gradient(TOKEN_LOSS, lambda p: nnx.merge(graph, p, rest, copy=True), params, batch, 3)
    )()
    expected = jax.tree.map(lambda param, gradient: np.asarray(param - 0.5 * gradient), params, ours.of_params)

    config = peft.TrainingConfig(eval_every_n_steps=100, max_steps=1, gradient_accumulation_steps=3)
    trainer = create_trainer(model, optax.sgd(0.5), config)
    assert type(trainer) is peft.PeftTrainer
    trainer.train(parts, parts)  # it evaluates before the first step
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), nnx.state(model, nnx.Param), expected)
    losses = trainer.metrics_logger.get_metric_history(trainer.metrics_prefix, "loss", "eval")
    assert float(losses[0]) == pytest.approx(float(ours.loss), abs=1e-5)


def test_the_adapter_refuses_missing_and_inconsistent_masks(peft, model):
    batch = next(blockzoo.batches(model, tiny.CHATS, batch_size=1))

    def train(batch):
        create_trainer(model, optax.sgd(0.5), peft.TrainingConfig(eval_every_n_steps=100, max_steps=1)).train([batch])

    with pytest.raises(BlockzooError, match="lacks completion_mask"):
        train({name: field for name, field in batch.items() if name != "completion_mask"})
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="its own prediction can see"):
        train(batch | {"corruption_mask": np.zeros_like(batch["corruption_mask"])})
