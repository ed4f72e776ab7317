"""One layer of experts with its gradients, beside the useful work alone: batched products with no routing."""

from functools import partial

import jax
import jax.numpy as jnp
import measuring
import numpy as np

from blockzoo.ops.experts import mix_experts, swiglu
from blockzoo.ops.matmul import plain_matmul
from gpu_check import profile


def measure(config, backend, sizes, report):
    count, top = config["num_experts"], config["num_experts_per_tok"]
    size, inner, tokens = config["hidden_size"], config["moe_intermediate_size"], sizes.rows * sizes.length // 2
    draw = partial(jax.random.normal, jax.random.key(0), dtype=jnp.bfloat16)
    weights = tuple(0.02 * draw((count, *shape)) for shape in ((inner, size), (inner, size), (size, inner)))
    chosen = jnp.asarray(np.argsort(np.random.default_rng(0).random((1, tokens, count)))[..., :top])

    def timed(function, *inputs):
        summed = jax.value_and_grad(lambda *own: function(*own).astype(jnp.float32).var(), range(len(inputs)))
        step = partial(jax.jit(summed), *inputs)
        return measuring.best_seconds(step, sizes.steps), step

    useful, _ = timed(jax.vmap(partial(swiglu, plain_matmul)), draw((count, tokens * top // count, size)), weights)
    inputs = draw((1, tokens, size)), draw(chosen.shape), weights
    seconds, step = timed(lambda x, gates, weights: mix_experts(x, gates, chosen, weights, backend), *inputs)
    kernel = backend.expert_kernel_for(weights, inputs[0], chosen).__name__
    result = f"{kernel}, {1e3 * seconds:.1f} ms, {seconds / useful:.2f}x the time of the useful products"
    report(work := f"{top} of {count} experts, {tokens:,} tokens", result)
    profile.report_on(report, work, step, 1)
