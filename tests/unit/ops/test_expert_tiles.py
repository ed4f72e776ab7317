import jax
import numpy as np
import pytest

from blockzoo.ops.backend import CPU, GPU, TPU
from blockzoo.ops.experts import mix_experts


@pytest.mark.parametrize(("tokens", "used"), [(1, 6), (70, 6), (70, 1), (300, 7)])  # choice 6 is no expert
@pytest.mark.parametrize("backend", [CPU, GPU, TPU], ids=lambda backend: backend.platform)
def test_a_kernel_equals_running_every_expert(backend, tokens, used):
    rng = np.random.default_rng(0)
    x, gates = rng.normal(size=(1, tokens, 4)), rng.random((1, tokens, 2))
    chosen = rng.integers(used, size=gates.shape)
    weights = tuple(rng.normal(size=shape) / 2 for shape in ((6, 5, 4), (6, 5, 4), (6, 4, 5)))

    def dense(x, gates, weights):
        gate, up, down = (weight.swapaxes(1, 2) for weight in weights)
        outputs = (jax.nn.silu(x @ gate) * (x @ up)) @ down
        return jax.numpy.einsum("end,bnke,bnk->bnd", outputs, jax.nn.one_hot(chosen, 6), gates)

    def with_gradients(function):
        summed = jax.value_and_grad(lambda *inputs: jax.numpy.sin(function(*inputs)).sum(), (0, 1, 2))
        return jax.jit(summed)(x, gates, weights)

    ours = with_gradients(lambda x, gates, weights: mix_experts(x, gates, jax.numpy.asarray(chosen), weights, backend))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4, rtol=1e-4), ours, with_gradients(dense))
