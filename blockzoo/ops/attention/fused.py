"""The libraries' attention kernels: Splash for TPUs, and cuDNN's and tokamax's for GPUs.

All take the mask as an array. Queries are processed in strips, so that no mask is [length, length].
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.ops.attention.dense import over_strips
from blockzoo.ops.attention.tiled import padded
from blockzoo.ops.libraries import import_tokamax

_BLOCK = 128  # the TPU's lane count; cuDNN needs even lengths too
_SPLASH_BLOCK = 512  # smaller ones leave the TPU's matrix units waiting
_STRIP = 1024

# Takes a strip's query [b, h * g, q, d], the key, the value, visible [b, q, k], and the sinks.
Masked = Callable[[Array, Array, Array, Array, Array | None], Array]


def _in_strips(
    masked: Masked,
    block: int,
    query: Array,
    key: Array,
    value: Array,
    queries: Slots,
    keys: Slots,
    window: int | None = None,
    sinks: Array | None = None,
) -> Array:
    """Makes a `Kernel` of `masked`. A length that is over `block` is padded to whole blocks."""
    _, heads, _, length, _ = query.shape
    query_block, key_block = (block if count > block else _BLOCK for count in (length, key.shape[2]))
    size = min(_STRIP, length + -length % query_block)
    key, value, keys = padded(key, key_block), padded(value, key_block), keys.padded(key_block)

    def in_strip(part: Array, slots: Slots) -> Array:
        visible = slots.sees(keys, window)
        visible = visible.at[:, :, 0].set(visible[:, :, 0] | ~visible.any(-1))  # or padding would give NaN
        mixed = masked(rearrange(part, "b h g t d -> b (h g) t d"), key, value, visible, sinks)
        return rearrange(mixed, "b (h g) t e -> b h g t e", h=heads)

    return over_strips(in_strip, query, queries, size)


def splash(*inputs: Any, interpret: bool = False, **options: Any) -> Array:
    from jax.experimental.pallas.ops.tpu import splash_attention

    def in_row(sinks: Array | None, query: Array, key: Array, value: Array, visible: Array) -> Array:
        rows, columns = (min(length, _SPLASH_BLOCK) for length in visible.shape)
        sizes = dict.fromkeys(("block_q", "block_q_dkv", "block_q_dq"), rows)
        sizes |= dict.fromkeys(("block_kv", "block_kv_dkv", "block_kv_dq"), columns)
        blocks = splash_attention.BlockSizes(**sizes)  # type: ignore[arg-type]
        kernel = splash_attention.make_splash_mha_single_device(visible[None], block_sizes=blocks, interpret=interpret)
        # Some JAX versions do not mark a traced mask as dynamic, and then treat it as a constant.
        for name in ("fwd_mask_info", "dq_mask_info", "dkv_mask_info"):
            setattr(kernel, name, getattr(kernel, name)._replace(is_dynamic_mask=True))
        return kernel(query, key, value, sinks=None if sinks is None else sinks.ravel())

    def masked(query: Array, key: Array, value: Array, visible: Array, sinks: Array | None) -> Array:
        return jax.lax.map(lambda row: in_row(sinks, *row), (query, key, value, visible))

    return _in_strips(masked, _SPLASH_BLOCK, *inputs, **options)


def cudnn(*inputs: Any, interpret: bool = False, **options: Any) -> Array:
    from unittest import mock  # it is slow to import

    attend = partial(jax.nn.dot_product_attention, implementation="xla" if interpret else "cudnn")
    # JAX turns the mask into a bias, and has no public way to say that its gradient is not wanted.
    with mock.patch("jax._src.cudnn.fused_attention_stablehlo.should_export_dbias", return_value=False, create=True):
        return _in_strips(partial(_by_library, attend, 8), _BLOCK, *inputs, **options)


def tokamax(*inputs: Any, interpret: bool = False, **options: Any) -> Array:
    attend = partial(import_tokamax().dot_product_attention, implementation="xla" if interpret else "mosaic")
    return _in_strips(partial(_by_library, attend, 64), _BLOCK, *inputs, **options)


def _by_library(
    attend: Callable, multiple: int, query: Array, key: Array, value: Array, visible: Array, sinks: Array | None
) -> Array:
    """Calls a function like `jax.nn.dot_product_attention`, which needs one feature size that is such a `multiple`."""
    if sinks is not None:
        query, key, value, visible = _with_sink_key(query, key, value, visible, sinks.ravel())
    size = -(-max(query.shape[-1], value.shape[-1]) // multiple) * multiple  # padding with zeros changes no score
    inputs = (jnp.pad(x, [(0, 0)] * 3 + [(0, size - x.shape[-1])]).swapaxes(1, 2) for x in (query, key, value))
    return attend(*inputs, mask=visible[:, None], scale=1.0).swapaxes(1, 2)[..., : value.shape[-1]]


def _with_sink_key(query: Array, key: Array, value: Array, visible: Array, sinks: Array) -> tuple[Array, ...]:
    """In the place of sinks, all queries see one more key, which has a feature of its own and a value of zero."""
    count = key.shape[2]
    more_keys = [(0, 0), (0, 0), (0, _BLOCK)]
    feature = jnp.broadcast_to(sinks[:, None, None].astype(query.dtype), (*query.shape[:3], 1))
    return (
        jnp.concatenate([query, feature], axis=-1),
        jnp.pad(key, [*more_keys, (0, 1)]).at[:, :, count, -1].set(1),
        jnp.pad(value, [*more_keys, (0, 0)]),
        jnp.pad(visible, more_keys).at[:, :, count].set(True),
    )
