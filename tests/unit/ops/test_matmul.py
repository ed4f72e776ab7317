import jax
import jax.numpy as jnp
import numpy as np
import pytest

from blockzoo.ops.matmul import project, reading_bfloat16


@pytest.mark.parametrize("tokens", [1, 2, 4, 17, 130])
@pytest.mark.parametrize("narrow", [False, True])
def test_every_spelling_keeps_the_precision_of_float32(tokens, narrow):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(1, tokens, 200)).astype("f"), rng.normal(size=(300, 200)).astype(jnp.bfloat16)
    with reading_bfloat16(narrow):
        found = jax.jit(project)(x, weight)
    np.testing.assert_allclose(found, x.astype(float) @ weight.astype(float).T, atol=1e-4)
