import jax
import jax.numpy as jnp
import numpy as np
import pytest

from blockzoo.ops.matmul import cpu_bfloat16_matmul, cpu_matmul, plain_matmul


@pytest.mark.parametrize("tokens", [1, 2, 4, 17, 130])
@pytest.mark.parametrize("matmul", [plain_matmul, cpu_matmul, cpu_bfloat16_matmul])
def test_every_kernel_keeps_the_precision_of_float32(tokens, matmul):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(1, tokens, 200)).astype("f"), rng.normal(size=(300, 200)).astype(jnp.bfloat16)
    found = jax.jit(matmul)(x, weight)
    np.testing.assert_allclose(found, x.astype(float) @ weight.astype(float).T, atol=1e-4)
