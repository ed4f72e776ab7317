"""Load the compiled kernels, and call those for decoding, which have no gradients. None runs on a mesh."""

import ctypes
import importlib.util
import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import loky
import numpy as np
from einops import rearrange
from jax import Array
from jax.typing import DTypeLike

from blockzoo.contracts.slots import Slots
from blockzoo.errors import BlockzooError
from blockzoo.ops.attention.paged import PagedStates, gathered_attention
from blockzoo.ops.delta_rule import Memory, Span, Steps
from blockzoo.ops.matmul import cpu_matmul
from blockzoo.ops.quantized import OneOf, Weight, format_of

log = logging.getLogger(__name__)

INSTRUCTION_SETS = ("portable", "avx2", "avx512", "amx")  # in the order of `usable_kernels` in threaded.h
_HANDLERS = (
    "matmul",
    "matmul_int4",
    "round_int4",
    "gemm",
    "attention",
    "empty",
    "row_attention",
    "attention_gradients",
    "delta_rule",
    "row_delta_rule",
    "delta_rule_gradients",
)
_SWITCH = "BLOCKZOO_CPU_KERNELS"


@dataclass(frozen=True)
class NativeKernels:
    instructions: str
    threads: int
    rounds_inputs: bool = False  # of a product with a quantized weight, to 8 bits for int4 and to 16 for int8

    def matmul(self, x: Array, weight: Weight) -> Array:
        stack, index = (weight.stack, weight.index) if isinstance(weight, OneOf) else (weight, 0)
        stored = format_of(stack)
        if x.dtype != jnp.float32 or stored.values.dtype == jnp.float16 or not x.size:
            return cpu_matmul(x, weight)
        outputs, inputs = stored.shape[-2:]
        flat = x.reshape(-1, inputs)

        def kernel(name: str, *arrays: Array) -> Array:
            shapes = [(len(flat), outputs)]
            return self.call(name, shapes, flat, jnp.int32(index), *arrays, rounds_inputs=self.rounds_inputs)[0]

        return stored.matmul(kernel, index).reshape(*x.shape[:-1], outputs)

    def attend(
        self, query: Array, pages: PagedStates, queries: Slots, keys: Slots, window: int | None, sinks: Array | None
    ) -> Array:
        """Paged attention, which reads each row's pages in place, and only as far as they are filled."""
        if any(x.dtype != jnp.float32 for x in (query, *pages.states)):
            return gathered_attention(query, pages, queries, keys, window, sinks)
        key, value = pages.states
        folded = rearrange(query, "b h g q d -> b h (g q) d")
        shape = *folded.shape[:3], value.shape[3]
        table = jnp.minimum(pages.table, len(key) - 1)
        visible = queries.sees_unless_padding(keys, window)  # the products after this skip padding's zeros
        (mixed,) = self.call("attention", [shape], folded, key, value, sink_scores(sinks, query), visible, table)
        return rearrange(mixed, "b h (g q) e -> b h g q e", g=query.shape[2])

    def delta_rule(self, steps: Steps, ancestors: Array, memory: Memory, span: Span) -> tuple[Array, Memory]:
        """As `from_memory`, but in place. A state is written only when its row has filled a page."""
        arrays = *step_arrays(steps), ancestors, *memory, jnp.stack(span).astype(jnp.int32)
        shapes = [x.shape for x in (steps.value, *memory)]
        outputs, *after = self.call("delta_rule", shapes, *arrays, in_place={6: 1, 7: 2, 8: 3, 9: 4})
        return outputs, Memory(*after)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """An array of any values, which takes memory only where it is written."""
        return self.call("empty", [shape])[0].astype(dtype)

    def call(
        self,
        name: str,
        shapes: Sequence[tuple[int, ...] | jax.ShapeDtypeStruct],
        *arrays: Array,
        in_place: dict[int, int] | None = None,
        **attributes: Any,
    ) -> Sequence[Array]:
        """Run a handler of handlers.cc, whose results have these shapes. They are float32 where no type is given.

        `in_place` maps the index of an array to that of the result which takes over its memory.
        """
        results = [jax.ShapeDtypeStruct(x, jnp.float32) if isinstance(x, tuple) else x for x in shapes]
        call = jax.ffi.ffi_call(f"blockzoo_{name}", results, vmap_method="sequential", input_output_aliases=in_place)
        instructions = INSTRUCTION_SETS.index(self.instructions)
        return call(*arrays, **attributes, instructions=np.int32(instructions), threads=np.int32(self.threads))


def step_arrays(steps: Steps) -> tuple[Array, ...]:
    """The kernels always take rates, and an empty array stands for none."""
    return steps.query, steps.key, steps.value, steps.decay, steps.decay[:0] if steps.rate is None else steps.rate


def sink_scores(sinks: Array | None, query: Array) -> Array:
    """[h, g]. The kernels always take sinks, and one of minus infinity gets no weight."""
    return jnp.full(query.shape[1:3], -jnp.inf, jnp.float32) if sinks is None else sinks.astype(jnp.float32)


def choose_kernels(*, rounds_inputs: bool = False) -> NativeKernels | None:
    """The kernels for the widest instructions that this CPU has. None means that XLA's kernels serve."""
    wanted = os.environ.get(_SWITCH)
    usable = () if wanted == "xla" else usable_instruction_sets()
    if wanted and wanted not in (*usable, "xla"):
        raise BlockzooError(f"{_SWITCH} cannot be {wanted!r} here. Choose from: {', '.join((*usable, 'xla'))}.")
    return _kernels(wanted or usable[-1], rounds_inputs) if usable else None


@cache
def usable_instruction_sets() -> tuple[str, ...]:
    """The first call registers the kernels with JAX. If it cannot, it says so, and there are none."""
    if (found := importlib.util.find_spec("_blockzoo_kernels")) is None:
        log.warning(
            "blockzoo was installed without its native CPU kernels, so it is slower. "
            "To get them, install a C++ compiler (g++ or clang++), and then blockzoo again."
        )
        return ()
    try:
        library = ctypes.CDLL(found.origin)
        for name in (f"blockzoo_{handler}" for handler in _HANDLERS):
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    except (OSError, AttributeError, RuntimeError) as error:
        log.warning("The native CPU kernels do not load (%s), so blockzoo is slower. Install blockzoo again.", error)
        return ()
    return INSTRUCTION_SETS[: library.blockzoo_instruction_sets()]


@cache  # bound methods are equal only if they are of one object, and compiled programs are looked up by them
def _kernels(instructions: str, rounds_inputs: bool) -> NativeKernels:
    return NativeKernels(instructions, loky.cpu_count(only_physical_cores=True), rounds_inputs)
