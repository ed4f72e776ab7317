import jax
import numpy as np
import pytest
import tiny
from flax import nnx
from losses import first_batch, loss
from steps import TOKEN_LOSS

import blockzoo
from blockzoo.training.step.gradients import batch_gradient


@pytest.mark.parametrize("case", ["llama", "qwen3-moe", "deepseek"])
def test_accumulation_equals_the_full_batch(checkpoint, case):
    model = blockzoo.to_block_diffusion(blockzoo.load(checkpoint(case)))
    batch = first_batch(model, tiny.CHATS * 3, batch_size=5)
    batch["targets_loss_mask"][2:4] = 0  # an empty microbatch
    batch["targets_loss_mask"][4] *= np.linspace(0.1, 0.9, 80, dtype=np.float32)  # a short, fractional one
    graph, params, rest = nnx.split(model, nnx.Param, ...)

    @jax.jit(static_argnums=1)
    def gradient(batch, rows):
        return batch_gradient(
            TOKEN_LOSS, lambda p: nnx.merge(graph, p, rest, copy=True), params, batch, rows, balance_weight=0.5
        )

    whole = gradient(batch, 5)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-6, rtol=1e-4), whole, gradient(batch, 2))
    total, weight = loss(model, batch)
    assert float(whole.loss) == pytest.approx(float(total / weight), abs=1e-5)

    batch["targets_loss_mask"][:] = 0
    for rows in (2, 5):
        leaves = jax.device_get(jax.tree.leaves(gradient(batch, rows)[:2]))
        assert not any(np.any(leaf) for leaf in leaves)  # NaN would be true
