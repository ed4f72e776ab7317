"""Layers that read from left to right. Each slot continues from its parent, so they know nothing of diffusion.

A layer calls one `Convolution`, and after that `delta_rule` at most once. Its kind of cache is `Recurrent`.
Shapes: b rows, n slots, c channels, H value heads, e value size.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.contracts.ancestry import NONE, parents
from blockzoo.contracts.slots import Slots
from blockzoo.layers.attention import View
from blockzoo.layers.base import parameter
from blockzoo.layers.cache.base import ConcatLayer
from blockzoo.layers.cache.recurrent import RecurrentLayer
from blockzoo.ops.delta_rule import Steps
from blockzoo.sharding.mesh import HEADS, ROWS, SLOTS, WHOLE
from blockzoo.sharding.specs import dividing_axes, on_each_device, spec


class Convolution(nnx.Module):
    """For each channel, a weighted sum of a slot's input and those of its last `width - 1` ancestors."""

    def __init__(self, channels: int, width: int, *, bias: bool = False) -> None:
        self.weight = parameter(channels, 1, width)
        self.bias = parameter(channels, init="zeros") if bias else None

    def __call__(self, x: Array, view: View) -> Array:
        """Takes [b, n, c], and returns that shape in float32."""
        taps = self.weight[...][:, 0].T.astype(jnp.float32)
        if isinstance(view.cache, RecurrentLayer):
            view.cache, inputs = view.cache.with_inputs(x, view.queries, len(taps))
            y = _weighted(jnp.unstack(inputs, axis=2), taps)
        else:
            (inputs,) = _with_earlier_passes(view, 0, x[:, :, None])
            rows, channels = _split_over(len(x), x.shape[2])
            own = spec(rows, WHOLE, channels)
            convolve = on_each_device(jax.vmap(_convolved, (0, 0, None)), (own, spec(rows), spec(WHOLE, channels)), own)
            y = convolve(inputs[:, :, 0], view.keys, taps)[:, -x.shape[1] :]
        return y if self.bias is None else y + self.bias[...]


def delta_rule(steps: Steps, view: View) -> Array:
    """The outputs [b, n, H, e] of the gated delta rule, or without rates of Mamba-2."""
    if isinstance(view.cache, RecurrentLayer):
        view.cache, outputs = view.cache.with_steps(steps, view.queries, view.backend.delta_rule)
        return outputs
    count = steps.query.shape[1]
    gates = (gate[..., None] for gate in (steps.decay, steps.rate) if gate is not None)
    key, value, decay, *rate = _with_earlier_passes(view, 1, steps.key, steps.value, *gates)
    query = jnp.pad(steps.query, [(0, 0), (key.shape[1] - count, 0), (0, 0), (0, 0)])
    rows, heads = _split_over(len(key), key.shape[2])
    own = spec(rows, WHOLE, heads)
    run = on_each_device(view.backend.row_delta_rule(), (own, spec(rows)), own)
    return run(Steps(query, key, value, decay[..., 0], rate[0][..., 0] if rate else None), view.keys)[:, -count:]


@jax.checkpoint  # or the backward pass would keep a copy of x for each tap
def _convolved(x: Array, row: Slots, taps: Array) -> Array:
    parent = parents(row)
    index = parent
    inputs = [x]
    for _ in range(len(taps) - 1):
        inputs.insert(0, jnp.where(index[:, None] == NONE, 0, x[index]))
        index = jnp.where(index == NONE, NONE, parent[index])
    return _weighted(inputs, taps)


def _weighted(inputs: Sequence[Array], taps: Array) -> Array:
    return sum((x * tap for x, tap in zip(inputs, taps, strict=True)), start=jnp.zeros(()))


def _with_earlier_passes(view: View, first: int, *new: Array) -> tuple[Array, ...]:
    """Arrays [b, n, heads, size], each after those of earlier training passes. They are the states from `first` on."""
    if not view.has_cache:
        return new
    held = view.cache.states
    end = first + len(new)
    _, joined = ConcatLayer(held[first:end]).update(tuple(x.swapaxes(1, 2) for x in new))
    view.cache = ConcatLayer((*held[:first], *joined, *held[end:]))
    return tuple(x.swapaxes(1, 2) for x in joined)


def _split_over(rows: int, heads: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """A device needs all slots of a row, so the mesh axis that splits those elsewhere splits the heads here."""
    return dividing_axes(ROWS, rows), dividing_axes(HEADS + SLOTS, heads)
