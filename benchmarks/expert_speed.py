"""A training step of one 64-expert, top-2 layer on 4,096 tokens, against running every expert on every token."""

import jax
import jax.numpy as jnp
from measuring import best_seconds

from blockzoo.ops.backend import choose_backend
from blockzoo.ops.experts import mix_experts

EXPERTS, TOKENS, SIZE, INNER = 64, 4096, 512, 256
BACKEND = choose_backend()


def routed(x, router):
    return jax.lax.top_k(jax.nn.softmax(x @ router.T), 2)


def active_only(x, router, weights):
    return jnp.square(mix_experts(x, *routed(x, router), weights, BACKEND)).sum()


def all_experts(x, router, weights):
    gates, chosen = routed(x, router)
    gate, up, down = weights
    inner = jax.nn.silu(x[0] @ gate.reshape(-1, SIZE).T) * (x[0] @ up.reshape(-1, SIZE).T)
    shares = (jax.nn.one_hot(chosen[0], EXPERTS) * gates[0, :, :, None]).sum(1).repeat(INNER, axis=1)
    return jnp.square((inner * shares) @ down.swapaxes(1, 2).reshape(-1, SIZE)).sum()


shapes = [(1, TOKENS, SIZE), (EXPERTS, SIZE), *[(EXPERTS, INNER, SIZE)] * 2, (EXPERTS, SIZE, INNER)]
x, router, *weights = (0.1 * jax.random.normal(jax.random.key(seed), shape) for seed, shape in enumerate(shapes))
seconds = {}
for layer in (active_only, all_experts):
    step = BACKEND.compile_training(jax.jit(jax.value_and_grad(layer, (0, 1, 2))).lower(x, router, tuple(weights)))
    seconds[layer] = best_seconds(lambda step=step: step(x, router, tuple(weights)), repeats=2)
    print(f"{layer.__name__}: {seconds[layer]:.2f} s, loss {step(x, router, tuple(weights))[0]:.4f}")
print(f"ratio: {seconds[active_only] / seconds[all_experts]:.3f}")
