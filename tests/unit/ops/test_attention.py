"""Every kernel equals the dense mask, with gradients."""

import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from steps import lowered_for_hopper, step_program

import blockzoo
from blockzoo.contracts.settings import DiffusionSettings
from blockzoo.contracts.slots import Slots
from blockzoo.data.batches.batch import collate, slots_of
from blockzoo.data.example import Example
from blockzoo.objectives.block_diffusion import BlockDiffusion
from blockzoo.ops import trial
from blockzoo.ops.attention import FUSED_KERNELS, fused
from blockzoo.ops.attention.dense import dense, in_strips
from blockzoo.ops.attention.tiled import seen_pairs, tiled
from blockzoo.ops.backend import GPU

KERNELS = {
    "dense": dense,
    "tiled": partial(tiled, tile=128),
    "strips": partial(in_strips, tile=128),
    "splash": partial(fused.splash, interpret=True),
    "cudnn": partial(fused.cudnn, interpret=True),
    "tokamax": partial(fused.tokamax, interpret=True),
}


def packed(length, block_size):
    """Three rows, each with another mask."""
    builder = BlockDiffusion().rows_for(
        DiffusionSettings(contract=tiny.SHIFTED, block_size=block_size, mask_token_id=0)
    )
    sizes, rng = ([length // 2], [length // 4] * 2, [length // 3]), np.random.default_rng(0)
    return collate(
        [[builder.lay_out(Example(np.ones(n, int), ((n // 3, n),)), rng) for n in row] for row in sizes], 3, length
    )


def inputs(length, dtype="float32", sizes=(6, 5)):
    """Two key-value heads with two query heads each, and values of another size than keys, as in latent attention."""
    shapes = ((3, 2, 2, length, sizes[0]), (3, 2, length, sizes[0]), (3, 2, length, sizes[1]))
    return [jnp.asarray(np.random.default_rng(seed).normal(size=shape), dtype) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("name", KERNELS)
@pytest.mark.parametrize(
    ("length", "block_size", "window", "has_sinks"), [(12, 3, 2, False), (130, 4, None, False), (400, 4, 37, True)]
)
def test_a_kernel_equals_the_dense_mask(name, length, block_size, window, has_sinks, monkeypatch):
    if name in FUSED_KERNELS:
        pytest.importorskip(FUSED_KERNELS[name].module)
    monkeypatch.setattr(fused, "_STRIP", 256)
    batch = packed(length, block_size)

    def same(field):
        return batch[field][:, :, None] == batch[field][:, None, :]

    earlier = (batch["block"][:, :, None] > batch["block"][:, None, :]) & (batch["canvas"] == 0)[:, None, :]
    mask = same("example") & (earlier | (same("canvas") & same("block")))
    mask &= batch["position"][:, :, None] - batch["position"][:, None, :] < (window or length)
    sinks = jnp.array([[-1.0, 0.5], [3.0, 7.0]]) if has_sinks else None

    def by_hand(query, key, value, queries, keys, window, sinks):
        scores = jnp.where(mask[:, None, None], query @ key[:, :, None].swapaxes(3, 4), -jnp.inf)
        last = jnp.zeros_like(scores[..., :1]) + (-jnp.inf if sinks is None else sinks[..., None, None])
        return jax.nn.softmax(jnp.concatenate([scores, last], axis=-1))[..., :-1] @ value[:, :, None]

    def with_gradients(kernel):
        def summed(query, key, value, sinks, slots):
            mixed = kernel(query, key, value, slots, slots, window, sinks)
            mixed *= batch["validity_mask"][:, None, None, :, None]
            return jnp.sin(mixed).sum(), mixed

        return jax.jit(jax.grad(summed, (0, 1, 2, 3), has_aux=True))(*inputs(length), sinks, slots_of(batch))

    compare = partial(np.testing.assert_allclose, atol=2e-5, rtol=1e-4)
    jax.tree.map(compare, with_gradients(KERNELS[name]), with_gradients(by_hand))


def test_tiles_that_nothing_sees_are_skipped():
    def count(*arguments):
        return seen_pairs(*arguments).seen

    position = jnp.arange(64)[None]
    causal = Slots.at(position, 1)
    assert count(causal, causal, 8, None) == 8 * 9 // 2
    assert count(causal, causal, 8, 9) == 8 + 7
    two_and_padding = Slots.at(position % 24, 1)._replace(example=jnp.where(position < 48, position // 24, -1))
    assert count(two_and_padding, two_and_padding, 8, None) == 2 * (3 * 4 // 2)
    with_canvases = Slots.at(position % 32, 4)._replace(canvas=(position >= 32) * (position // 4))
    assert count(with_canvases, with_canvases, 8, None) == 2 * (4 * 5 // 2) + 4


def test_a_default_kernel_is_tried_first(caplog, monkeypatch):
    def causal(query, key, value, queries, keys, window, sinks):
        return dense(query, key, value, queries._replace(block=queries.position), keys, window, sinks)

    for name, kernel in {"emulated": KERNELS["cudnn"], "causal": causal}.items():
        monkeypatch.setitem(FUSED_KERNELS, name, FUSED_KERNELS["cudnn"]._replace(function=kernel))
    assert trial.attention_works("emulated", 24) and not caplog.text
    assert not trial.attention_works("cudnn", 24) and "cudnn attention kernel fails" in caplog.text  # there is no GPU
    assert not trial.attention_works("causal", 24) and "results are off" in caplog.text


@pytest.mark.parametrize("widest", [128, 256])
def test_wide_heads_get_the_fused_kernel_if_the_card_takes_them(widest, monkeypatch):
    def kernel(query, *others):
        assert query.shape[-1] <= widest
        return dense(query, *others)

    monkeypatch.setitem(FUSED_KERNELS, f"up to {widest}", FUSED_KERNELS["cudnn"]._replace(function=kernel))
    backend = replace(GPU, attention_kernel=f"up to {widest}", compute_dtype="bfloat16", tries_kernels=True)
    fused_sizes = [size for size in (128, 192, 256, 576) if backend.row_attention(1024, size).func is kernel]
    assert fused_sizes == [size for size in (128, 192, 256) if size <= widest]


@pytest.mark.parametrize(
    ("name", "platform", "call"),
    [
        ("splash", "tpu", "tpu_custom_call"),
        ("cudnn", "cuda", "__cudnn$fmha"),
        ("tokamax", "cuda", "mosaic_gpu"),
    ],
)
@pytest.mark.parametrize("has_sinks", [False, True])
def test_the_fused_kernels_lower_for_their_hardware(name, platform, call, has_sinks, monkeypatch):
    pytest.importorskip(FUSED_KERNELS[name].module)
    from jax._src.cudnn import fused_attention_stablehlo as library

    monkeypatch.setattr(library, "check_cudnn_version", lambda: 91200)  # these ask the GPU, and there is none
    monkeypatch.setattr(library, "check_compute_capability", lambda _: True)
    monkeypatch.setattr(library, "is_cuda_compute_capability_equal", lambda _: False)
    kernel = partial(KERNELS[name].func, window=128, sinks=jnp.ones((2, 2)) if has_sinks else None)
    gradient = jax.grad(lambda *arrays: kernel(*arrays).astype("float32").sum(), (0, 1, 2))
    slots = slots_of(packed(2304, 4))
    arrays = *inputs(2304, "bfloat16", (64, 64) if has_sinks else (192, 128)), slots, slots
    if name == "tokamax":
        text = lowered_for_hopper(gradient, *arrays)
    else:
        with jax.default_matmul_precision("default"):
            text = jax.jit(gradient).trace(*arrays).lower(lowering_platforms=(platform,)).as_text()
    assert text.count(call) >= 2 and not re.search("2304x2304|3072x2304", text)
    for results in re.findall(r"__cudnn.*Backward.* -> (.*)", text):
        assert results.count("tensor<") == 4  # three gradients and the workspace, so none for the mask


def test_a_long_step_holds_no_length_by_length_array(llama):
    model = blockzoo.to_block_diffusion(blockzoo.load(llama))
    text = step_program(model, (1, 10240)).lower().as_text()
    sizes = [np.prod(list(map(int, shape.split("x")))) for shape in set(re.findall(r"tensor<([\dx]+)x[a-z]", text))]
    assert max(sizes) <= 10240 * 128


def test_a_kernel_for_other_hardware_is_refused(llama, tmp_path):
    with pytest.raises(blockzoo.BlockzooError, match="needs a TPU"):
        blockzoo.train(llama, tiny.CHATS, tmp_path / "out", attention="splash")
