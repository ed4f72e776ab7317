"""Attention kernels. Each takes (query, key, value, queries, keys, window, sinks), with the scale in the query.

`queries` and `keys` are the `Slots` from which a kernel derives its mask, which a `window` narrows. `sinks` [h, g] are
one more score for each query head: it takes its share of the softmax, and has no value.
Shapes: b batch, h key-value heads, g query heads for each of those, q queries, k keys, d and e features.
The query is [b, h, g, q, d], the key [b, h, k, d], the value [b, h, k, e], and the result [b, h, g, q, e].
"""

from typing import NamedTuple, Protocol

from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.ops.attention import fused


class Kernel(Protocol):
    def __call__(
        self,
        query: Array,
        key: Array,
        value: Array,
        queries: Slots,
        keys: Slots,
        window: int | None = None,
        sinks: Array | None = None,
    ) -> Array: ...


class FusedKernel(NamedTuple):
    function: Kernel
    platform: str
    takes_float32: bool = True
    module: str = "jax"  # the module that the kernel needs
    advice: str = "Leave the flag out."  # for the user, if that module is missing


FUSED_KERNELS = {  # of those for one platform, the better comes first
    "splash": FusedKernel(fused.splash, "tpu"),
    "tokamax": FusedKernel(
        fused.tokamax, "gpu", takes_float32=False, module="tokamax", advice='Run pip install ".[gpu]" in the checkout.'
    ),
    "cudnn": FusedKernel(fused.cudnn, "gpu", takes_float32=False),
}
