"""Run each token through its chosen experts, and through no others. No token is ever dropped.

Shapes: b rows, n tokens, k choices a token, e experts, d hidden size. An assignment is one choice of one token.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
from jax import Array

from blockzoo.ops.experts.exchange import exchanged
from blockzoo.ops.experts.tiles import Expert, Weights
from blockzoo.ops.matmul import Matmul
from blockzoo.ops.quantized import Stored, Weight, format_of
from blockzoo.sharding.mesh import EXPERTS, HEADS, ROWS, SLOTS, WHOLE
from blockzoo.sharding.specs import dividing_axes, on_each_device, spec

if TYPE_CHECKING:
    from blockzoo.ops.backend import Backend


def swiglu(matmul: Matmul, x: Array, weights: Sequence[Weight]) -> Array:
    gate, up, down = weights
    return matmul(jax.nn.silu(matmul(x, gate)) * matmul(x, up), down)


def mix_experts(
    x: Array, gates: Array, chosen: Array, weights: Weights, backend: "Backend", expert: Expert = swiglu
) -> Array:
    """The sum over k of gates times the output of the chosen expert. x is [b, length, d], the others [b, length, k].

    A choice of e, one past the last expert, is skipped.
    """
    experts = dividing_axes(EXPERTS, weights[0].shape[0])
    *ups, down = map(format_of, weights)
    inner = dividing_axes(HEADS, math.gcd(down.shape[2] // down.block[1], *(x.shape[1] // x.block[0] for x in ups)))
    rows = dividing_axes(ROWS, len(x))
    tokens = spec(rows, dividing_axes(SLOTS, x.shape[1]))
    # With too few rows to split, as in decoding, each device has all tokens, and the devices' results are summed.
    exchanges = bool(experts) and set(experts) <= set(rows)
    summed = inner if exchanges else experts + inner

    def on_device(x: Array, gates: Array, chosen: Array, weights: Weights) -> Array:
        held = weights[0].shape[0]
        flat = [part.reshape(-1, part.shape[-1]) for part in (x, gates, chosen)]
        mix = partial(
            backend.expert_kernel_for(weights, x, chosen), expert, backend.matmul, backend.expert_tile, weights
        )
        if exchanges:
            y = exchanged(mix, flat[0], flat[1].astype(x.dtype), flat[2], held, experts)
        else:
            own = flat[2] - (jax.lax.axis_index(experts) * held if experts else 0)
            y = mix(flat[0], flat[1].astype(x.dtype), jax.numpy.where((own >= 0) & (own < held), own, held))
        return (jax.lax.psum(y, summed) if summed else y).reshape(x.shape)

    def split_of(weight: Stored, outputs: tuple[str, ...], inputs: tuple[str, ...]) -> Any:
        return format_of(weight).specs((experts, outputs, inputs)[: len(weight.shape)])

    split = (*(split_of(weight, inner, WHOLE) for weight in weights[:-1]), split_of(weights[-1], WHOLE, inner))
    return on_each_device(on_device, (tokens, tokens, tokens, split), tokens)(x, gates, chosen, weights)
