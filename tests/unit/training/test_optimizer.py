import jax
import numpy as np

from blockzoo.training.step.optimizer import orthogonalised


def test_muons_direction_keeps_the_singular_vectors_and_evens_out_the_values():
    rng = np.random.default_rng(0)
    wide, other, tall = rng.normal(size=(3, 4, 64)).astype("f") * np.float32([[1], [0.3], [0.1], [0.02]])
    matrices = {"wide": wide, "tall": tall.T, "small": other * 1e-6}
    directions = jax.device_get(jax.jit(orthogonalised)(matrices | {"zero": 0 * wide}))
    assert not directions["zero"].any()
    for name, matrix in matrices.items():
        left, _, right = np.linalg.svd(matrix, full_matrices=False)
        core = left.T @ directions[name] @ right.T / (0.5 * 64**0.5)
        np.testing.assert_allclose(core, np.diag(np.diag(core)), atol=1e-3)
        assert 0.65 < np.diag(core).min() <= np.diag(core).max() < 1.25
