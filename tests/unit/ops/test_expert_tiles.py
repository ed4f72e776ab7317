from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from steps import lowered_for_hopper

from blockzoo.ops import trial
from blockzoo.ops.backend import CPU, GPU, TPU
from blockzoo.ops.experts import grouped, mix_experts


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


def test_what_a_ragged_product_leaves_past_its_groups_reaches_no_result():
    @jax.custom_vjp
    def spoiled(x, sizes):
        return jax.numpy.where(jax.numpy.arange(len(x))[:, None] < sizes.sum(), x, np.nan)

    spoiled.defvjp(lambda x, sizes: (spoiled(x, sizes), sizes), lambda sizes, by_y: (spoiled(by_y, sizes), None))

    @jax.custom_vjp
    def ragged_dot(x, stack, sizes):
        return spoiled(jax.lax.ragged_dot(x, stack, sizes), sizes)

    def backward(saved, by_y):
        by_x, by_stack = jax.vjp(partial(jax.lax.ragged_dot, group_sizes=saved[2]), *saved[:2])[1](by_y)
        return spoiled(by_x, saved[2]), by_stack, None

    ragged_dot.defvjp(lambda *inputs: (ragged_dot(*inputs), inputs), backward)
    assert trial.experts_error(partial(grouped.ragged, ragged_dot=ragged_dot), "float32", 20, 8) < 1e-5


def layer_of(tokens):
    """The inputs of `mix_experts`, at sizes that tokamax takes."""
    shapes = (1, tokens, 128), (1, tokens, 2), (4, 256, 128), (4, 256, 128), (4, 128, 256)
    x, gates, *weights = (jax.numpy.zeros(shape, "bfloat16") for shape in shapes)
    return x, gates, jax.numpy.zeros(gates.shape, int), tuple(weights)


def test_tokamax_serves_many_tokens_and_lowers_for_a_gpu(monkeypatch):
    pytest.importorskip("tokamax")
    monkeypatch.setattr(trial, "experts_work", lambda: True)

    def total(*inputs):
        return jax.numpy.square(mix_experts(*inputs, replace(GPU, tries_kernels=True)).astype("float32")).sum()

    calls = [lowered_for_hopper(jax.grad(total, (0, 3)), *layer_of(n)).count("@mosaic_gpu") for n in (1, 512)]
    assert calls[0] == 0 and calls[1] >= 3


def test_tokamax_is_not_used_if_it_fails_its_trial(caplog):
    pytest.importorskip("tokamax")
    x, _, chosen, weights = layer_of(512)
    assert replace(GPU, tries_kernels=True).expert_kernel_for(weights, x, chosen) is grouped.batched  # there is no GPU
    assert "kernel for experts fails" in caplog.text
