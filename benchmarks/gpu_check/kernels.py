"""Each kernel's output and gradients against a dense spelling in float32. Errors are relative to the largest value."""

from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np

from blockzoo.ops.attention import FUSED_KERNELS, trial
from blockzoo.ops.attention.dense import in_strips
from blockzoo.ops.cross_entropy import cross_entropy
from blockzoo.ops.experts import mix_experts
from blockzoo.ops.matmul import precision_for


def checks(backend, is_tiny):
    """Yields a name, a type, and a function that gives the error."""
    attention = {"xla": partial(in_strips, tile=128)} | {
        name: partial(kernel.function, interpret=backend.interprets_kernels)
        for name, kernel in FUSED_KERNELS.items()
        if kernel.platform == backend.platform and find_spec(kernel.module)
    }
    length, size = (40, 16) if is_tiny else (1300, 128)
    for dtype in trial.TOLERANCES:
        for name, kernel in attention.items():
            if dtype != "float32" or name == "xla" or FUSED_KERNELS[name].takes_float32:
                error = partial(trial.error_of, kernel, dtype, length, size - 8, window=length // 4)
                yield f"Attention, {name}", dtype, error
        yield "Experts", dtype, partial(_experts, backend, dtype, length, size)
        yield "Scoring head", dtype, partial(_scoring_head, backend, dtype, length, size)


def _experts(backend, dtype, length, size):
    rng, count = np.random.default_rng(0), 8
    chosen = jnp.asarray(np.argsort(rng.random((2, length, count)))[..., :2])

    def dense(x, gates, gate, up, down):
        each = (jax.nn.silu(x[:, None] @ gate.mT) * (x[:, None] @ up.mT)) @ down.mT
        return jnp.einsum("bend,bnke,bnk->bnd", each, jax.nn.one_hot(chosen, count), gates)

    inputs = rng.normal(size=(2, length, size)), rng.random(chosen.shape)
    weights = rng.normal(size=(3, count, size, size)) * size**-0.5
    return _error(lambda x, gates, *own: mix_experts(x, gates, chosen, own, backend), dense, dtype, *inputs, *weights)


def _scoring_head(backend, dtype, length, size):
    rng, vocab_size = np.random.default_rng(0), 4 * length
    targets, weights = rng.integers(vocab_size, size=(2, length)), (rng.random((2, length)) < 0.4) / length

    def dense(hidden, table):
        return -(
            jnp.take_along_axis(jax.nn.log_softmax(hidden @ table.T), targets[..., None], 2)[..., 0] * weights
        ).sum()

    inputs = rng.normal(size=(2, length, size)), rng.normal(size=(vocab_size, size)) * size**-0.5
    return _error(lambda *own: cross_entropy(*own, targets, weights, backend).total, dense, dtype, *inputs)


def _error(kernel, dense, dtype, *inputs):
    """As in a model, only the first input has the type that is computed in."""

    def results(function, dtype):
        def summed(x, *others):
            output = function(x.astype(dtype), *others).astype(jnp.float32)
            return jnp.square(output).sum(), output

        with precision_for(dtype):
            return jax.tree.leaves(jax.jit(jax.grad(summed, range(len(inputs)), has_aux=True))(*inputs))

    pairs = zip(results(kernel, dtype), results(dense, "float32"), strict=True)
    return float(np.max([np.abs(found - expected).max() / np.abs(expected).max() for found, expected in pairs]))
