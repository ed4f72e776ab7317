"""The delta rule over whole rows on a CPU, by the compiled kernel, which takes one step after another."""

from dataclasses import dataclass
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.contracts import ancestry
from blockzoo.contracts.slots import CLEAN, Slots
from blockzoo.ops.cpu.native import NativeKernels, step_arrays
from blockzoo.ops.delta_rule import Steps

_NO_STATE = 2  # kNoState in kernels.h


@dataclass(frozen=True)
class NativeDeltaRule:
    kernels: NativeKernels

    def __call__(self, steps: Steps, slots: Slots) -> Array:
        return _outputs(self.kernels, steps, jax.vmap(_moves)(slots))


def _moves(row: Slots) -> Array:
    """[slots, 3]: each `Move` of kernels.h, in reading order."""
    parent = ancestry.parents(row)
    target = (row.canvas != CLEAN).astype(jnp.int32)
    source = jnp.where(parent == ancestry.NONE, _NO_STATE, target[parent])
    order = ancestry.reading_order(row).astype(jnp.int32)
    return jnp.stack([order, source[order], target[order]], axis=1)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _outputs(kernels: NativeKernels, steps: Steps, moves: Array) -> Array:
    return kernels.call("row_delta_rule", [steps.value.shape], *step_arrays(steps), moves)[0]


def _gradients(kernels: NativeKernels, inputs: tuple[Steps, Array], cotangent: Array) -> tuple[Steps, None]:
    steps, moves = inputs
    shapes = [x.shape for x in (steps.query, steps.key, steps.value, steps.decay, steps.decay)]
    gradients = Steps(*kernels.call("delta_rule_gradients", shapes, *step_arrays(steps), moves, cotangent))
    return gradients._replace(rate=None) if steps.rate is None else gradients, None


_outputs.defvjp(lambda kernels, *inputs: (_outputs(kernels, *inputs), inputs), _gradients)
