"""Each kernel's output and gradients against a plain spelling in float32, at larger sizes than its trial's."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
import numpy as np

from blockzoo.ops import trial
from blockzoo.ops.attention import FUSED_KERNELS
from blockzoo.ops.attention.dense import in_strips
from blockzoo.ops.cross_entropy import cross_entropy
from blockzoo.ops.experts import grouped


def check(backend, is_tiny, report):
    report("Device", f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {backend.attention_kernel} attention")
    with ThreadPoolExecutor(1 if is_tiny else 8) as pool:  # the time goes to compiling
        errors = [(name, dtype, pool.submit(error_of, dtype)) for name, dtype, error_of in _checks(backend, is_tiny)]
        for name, dtype, error in errors:
            if failure := error.exception():
                report(f"{name}, {dtype}", repr(failure)[:200], failed=True)
            else:
                found = error.result()
                report(f"{name}, {dtype}", f"error {found:.1e}", failed=not found <= trial.TOLERANCES[dtype])


def _checks(backend, is_tiny):
    """Yields a name, a type, and a function of that type that gives the error."""
    length, size = (40, 16) if is_tiny else (1300, 128)
    attention_error = partial(trial.attention_error, length=length, size=size - 8, window=length // 4)
    for dtype in trial.TOLERANCES:
        yield "Attention, xla", dtype, partial(attention_error, partial(in_strips, tile=128))
        yield "Experts, xla", dtype, partial(trial.experts_error, backend.expert_kernel, tokens=length, size=size)
        yield "Scoring head", dtype, partial(_scoring_error, backend, length, size)
    for name, kernel in FUSED_KERNELS.items():
        if kernel.platform != backend.platform or not find_spec(kernel.module):
            continue
        function = partial(kernel.function, interpret=backend.interprets_kernels)
        for dtype in trial.TOLERANCES if kernel.takes_float32 else ["bfloat16"]:
            yield f"Attention, {name}", dtype, partial(attention_error, function)
        if not is_tiny:
            yield f"Attention, {name}, heads of 256", "bfloat16", partial(attention_error, function, size=248)
    if backend.platform == "gpu" and find_spec("tokamax") and not is_tiny:  # it cannot be emulated
        yield "Experts, tokamax", "bfloat16", partial(trial.experts_error, grouped.tokamax, tokens=length)


def _scoring_error(backend, length, size, dtype):
    rng, vocab_size = np.random.default_rng(0), 4 * length
    targets, weights = rng.integers(vocab_size, size=(2, length)), (rng.random((2, length)) < 0.4) / length

    def chunked(hidden, table, targets):
        return cross_entropy(hidden, table, targets, weights, backend).total

    def dense(hidden, table, targets):
        log_probs = jnp.take_along_axis(jax.nn.log_softmax(hidden @ table.T), targets[..., None], 2)
        return -(log_probs[..., 0] * weights).sum()

    inputs = [rng.normal(size=(2, length, size)), rng.normal(size=(vocab_size, size)) * size**-0.5]
    return trial.error_of(chunked, dense, dtype, inputs, targets)
