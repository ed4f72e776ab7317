"""Every choice that depends on the kind of device, as one value.

It is chosen once, when a model is loaded, and the model carries it. Other code reads its fields, and never asks which
device it runs on.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from importlib.util import find_spec
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from blockzoo.errors import BlockzooError
from blockzoo.ops import trial
from blockzoo.ops.attention import FUSED_KERNELS, Kernel
from blockzoo.ops.attention.dense import dense, in_strips
from blockzoo.ops.attention.native import NativeAttention
from blockzoo.ops.attention.paged import gathered_attention
from blockzoo.ops.attention.tiled import tiled
from blockzoo.ops.cpu import native
from blockzoo.ops.cpu.delta_rule import NativeDeltaRule
from blockzoo.ops.cpu.products import NativeDot, NativeMatmul
from blockzoo.ops.delta_rule import from_memory, over_rows
from blockzoo.ops.experts import grouped, tiles
from blockzoo.ops.host_memory import free_host_memory
from blockzoo.ops.matmul import Dot, Matmul, cpu_bfloat16_matmul, cpu_matmul, plain_dot, plain_matmul
from blockzoo.options.training import ExecutionOptions
from blockzoo.options.types import Schedule

CompilerOptions = tuple[tuple[str, Any], ...]  # pairs, since a backend must be hashable

_LONGEST_DENSE = 256  # keys; up to here, a loop over tiles costs more than it saves
_MIN_FUSED_QUERIES = 128  # with a KV cache: a chunk of a prompt has as many, and a decoding pass has fewer
_USUAL_HEAD, _WIDEST_HEAD = 128, 256  # some kernels take the wider heads only on a newer card, so each has a trial


@dataclass(frozen=True, kw_only=True)
class Backend:
    """The defaults run on any device, and are sized for an accelerator."""

    platform: str = "any"

    # Types
    compute_dtype: str = "float32"  # of the activations
    training_dtype: str = "bfloat16"  # the default of --compute-dtype
    widens_weights: bool = False  # weights that are only read are loaded as float32, and not as they are stored

    # Kernels
    matmul: Matmul = plain_matmul
    dot: Dot = plain_dot  # for the logits of a loss
    bfloat16_matmul: Matmul | None = None  # for decoding: float32 arithmetic on weights that stay in bfloat16
    has_native_kernels: bool = False  # if they were compiled on installing
    rounds_inputs: bool = False  # in those kernels, where a weight is quantized
    paged_attention: Callable[..., Array] = gathered_attention
    delta_rule: Callable[..., Any] = from_memory  # of a decoding pass
    empty: Callable[..., Array] = jnp.zeros  # allocates the KV cache, whose first values are never used
    attention_kernel: str = "xla"
    interprets_kernels: bool = False  # fused ones are then emulated, which runs on any device
    tries_kernels: bool = False  # those that only some models and passes need, when one first does
    expert_kernel: tiles.ExpertKernel = grouped.batched
    has_free_loops: bool = False  # a GPU waits for the host at each branch, and each turn of a loop, that data decides
    scans_layers: bool = True  # in training
    native_attention: Kernel | None = None  # for whole rows, in the place of XLA's
    native_delta_rule: NativeDeltaRule | None = None  # likewise
    remat: bool = False  # compute each layer again in the backward pass, instead of storing its activations
    keeps_products_only: bool = True  # of the activations, without `remat`
    remat_needs_branch: bool = False  # the compiler ignores the barrier that `jax.checkpoint` relies on
    steps_ahead: int = 1  # of training, which are started before the last loss is read, so that the device never waits

    # Sizes, in slots unless the name says otherwise
    attention_tile: int = 512
    recurrent_chunk: int = 64
    expert_tile: int = 1024
    loss_chunk: int = 1024
    micro_batch_slots: int = 8192
    evaluation_slots: int = 4096  # at least one row is always taken
    page_size: int = 64  # of the KV cache; a multiple of 16, which the native kernel needs
    prefill_chunk: int = 128  # the piece of a prompt that takes one row of a prefill pass
    prefill_slots: int = 512  # of such a pass, in all its rows
    step_tokens: int = 2048  # the default of --step-tokens
    rollout_slots: int = 4096  # bounds the answers that are written at once during training

    # Speculative decoding without --schedule
    draft_schedule: Schedule = "fused"
    max_drafts: int = 64
    max_verified_slots: int = 256  # in all rows of a pass
    ridge_slots: int = 256  # whose arithmetic takes as long as reading the weights

    # Compiler and memory
    training_compiler_options: CompilerOptions = ()
    decoding_compiler_options: CompilerOptions = ()
    uses_host_memory: bool = False

    def for_training(self, options: ExecutionOptions, mesh: Mesh | None) -> Self:
        dtype = options.compute_dtype or self.training_dtype
        kernels = self.native_kernels() if mesh is None and dtype == "float32" else None
        default_applies = replace(self, compute_dtype=dtype)._fused(head_size=0) is not None
        return replace(
            self._with_products_of(kernels),
            compute_dtype=dtype,
            attention_kernel=options.attention or (self.attention_kernel if default_applies else "xla"),
            native_attention=NativeAttention(kernels) if kernels else None,
            native_delta_rule=NativeDeltaRule(kernels) if kernels else None,
            remat=options.remat,
        )

    def for_quantized_weights(self, *, rounds_inputs: bool) -> Self:
        """For one device. A loss is then that of the arithmetic which decoding has."""
        backend = replace(self, rounds_inputs=rounds_inputs)
        return backend._with_products_of(backend.native_kernels())

    def _with_products_of(self, kernels: native.NativeKernels | None) -> Self:
        return replace(self, matmul=NativeMatmul(kernels), dot=NativeDot(kernels)) if kernels else self

    def without_gradients(self) -> Self:
        """For a model in training that is only run."""
        return replace(self, native_attention=None, remat=False)

    def for_decoding(self) -> Self:
        """With the kernels for passes on one device that need no gradient."""
        if kernels := self.native_kernels():
            # YNNPACK takes only large sums, so a norm's last bit would depend on the pass's size.
            options = (_ONE_THREAD, _NO_YNNPACK) if self.rounds_inputs else (_ONE_THREAD,)
            return replace(
                self,
                matmul=kernels.matmul,
                paged_attention=kernels.attend,
                delta_rule=kernels.delta_rule,
                empty=kernels.empty,
                prefill_chunk=8,  # a row costs no copy of its keys here, so this only saves padding
                decoding_compiler_options=(*self.decoding_compiler_options, *options),
            )
        return replace(self, matmul=self.bfloat16_matmul) if self.bfloat16_matmul and self.reads_bfloat16() else self

    def for_weights_in(self, dtype: str) -> Self:
        """For inference: compute in the type of the weights, unless this device prefers float32."""
        return replace(self, compute_dtype="float32" if self.widens_weights else dtype)

    def row_attention(self, key_count: int, head_size: int) -> Kernel:
        if kernel := self.native_attention or self._fused(head_size):
            return kernel
        if key_count <= _LONGEST_DENSE:
            return dense
        return partial(tiled if self.has_free_loops else in_strips, tile=self.attention_tile)

    def row_delta_rule(self) -> Callable[..., Array]:
        return self.native_delta_rule or partial(over_rows, chunk=self.recurrent_chunk)

    def prefills_by_rows(self, query_count: int, head_size: int) -> bool:
        return query_count >= _MIN_FUSED_QUERIES and self._fused(head_size) is not None

    def _fused(self, head_size: int) -> Kernel | None:
        kernel = FUSED_KERNELS.get(self.attention_kernel)
        if kernel is None or head_size > _WIDEST_HEAD:
            return None
        if self.compute_dtype == "float32" and not (kernel.takes_float32 or self.interprets_kernels):
            return None
        needs_trial = self.tries_kernels and head_size > _USUAL_HEAD
        if needs_trial and not trial.attention_works(self.attention_kernel, _WIDEST_HEAD):
            return None
        return partial(kernel.function, interpret=self.interprets_kernels)  # type: ignore[call-arg]

    def expert_kernel_for(self, weights: tiles.Weights, x: Array, chosen: Array) -> tiles.ExpertKernel:
        is_at_hand = self.tries_kernels and self.platform == "gpu" and find_spec("tokamax")
        if is_at_hand and grouped.suits_tokamax(weights, x, chosen) and trial.experts_work():
            return grouped.tokamax
        return self.expert_kernel

    def check_attention_kernel(self, asked: str | None) -> None:
        if (kernel := FUSED_KERNELS.get(asked or "")) is None:
            return
        flag = f"--attention {asked}"
        if kernel.platform != self.platform:
            raise BlockzooError(f"{flag} needs a {kernel.platform.upper()}. Leave the flag out.")
        if find_spec(kernel.module) is None:
            raise BlockzooError(f"{flag} needs {kernel.module}, which is not installed. {kernel.advice}")
        if self.compute_dtype == "float32" and not (kernel.takes_float32 or self.interprets_kernels):
            raise BlockzooError(f"{flag} cannot compute in float32. Leave one of the two flags out.")

    def compile_training(self, program: jax.stages.Lowered) -> jax.stages.Compiled:
        return program.compile(dict(self.training_compiler_options) or None)

    def compile_decoding(self, program: jax.stages.Lowered) -> jax.stages.Compiled:
        return program.compile(dict(self.decoding_compiler_options) or None)

    def native_kernels(self) -> native.NativeKernels | None:
        return native.choose_kernels(rounds_inputs=self.rounds_inputs) if self.has_native_kernels else None

    def reads_bfloat16(self) -> bool:
        """Whether the matmul of `for_decoding` takes a bfloat16 weight without copying it."""
        if self.native_kernels():
            return True
        return self.bfloat16_matmul is not None and _is_one_kernel(self.bfloat16_matmul, self.decoding_compiler_options)

    def free_memory(self) -> int:
        """The bytes that are free on one device."""
        if stats := jax.local_devices()[0].memory_stats():
            return stats["bytes_limit"] - stats["bytes_in_use"]
        return free_host_memory(with_swap=False)

    def to_host(self, array: Array) -> np.ndarray:
        """The whole of an array, in NumPy. Every process must call it."""
        if not array.is_fully_addressable:
            return np.asarray(multihost_utils.process_allgather(array, tiled=True))
        # JAX keeps the host's copy of an array for as long as the array lives, so a temporary copy is fetched.
        return np.asarray(array if self.uses_host_memory and len(array.devices()) == 1 else array.copy())


PORTABLE = Backend()
GPU = Backend(platform="gpu", attention_kernel="cudnn")
TPU = Backend(platform="tpu", attention_kernel="splash", expert_kernel=grouped.ragged)

# XLA's usual CPU scheduler starts every operation as early as it can, and so holds far more memory at once.
_LOW_MEMORY_SCHEDULER = ("xla_cpu_scheduler_type", "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED")
# YNNPACK's kernels are faster on a few tokens, and slower on hundreds.
_NO_YNNPACK = ("xla_cpu_experimental_ynn_fusion_type", "")
# What is left to XLA between native kernels is small, and its threads would compete with theirs.
_ONE_THREAD = ("xla_disable_hlo_passes", "cpu-parallel-task-assigner")

CPU = Backend(
    platform="cpu",
    training_dtype="float32",
    widens_weights=True,
    matmul=cpu_matmul,
    bfloat16_matmul=cpu_bfloat16_matmul,
    has_native_kernels=True,
    expert_kernel=tiles.looped,
    has_free_loops=True,
    scans_layers=False,
    keeps_products_only=False,
    remat_needs_branch=True,
    draft_schedule="separate",  # a CPU pays for every slot of a wide pass, while an accelerator mostly waits on memory
    max_drafts=7,
    max_verified_slots=24,
    ridge_slots=12,
    steps_ahead=0,
    attention_tile=128,
    expert_tile=128,
    loss_chunk=128,
    micro_batch_slots=1024,
    evaluation_slots=1,
    page_size=16,
    prefill_chunk=16,
    step_tokens=256,
    prefill_slots=32,  # a CPU pays for padding
    rollout_slots=128,  # and for rows that have finished
    training_compiler_options=(_LOW_MEMORY_SCHEDULER, _NO_YNNPACK),
    decoding_compiler_options=(_LOW_MEMORY_SCHEDULER,),
    uses_host_memory=True,
)


# What `plan` compiles for an accelerator: its sizes and its experts' kernel, in a program that a CPU's compiler takes.
LIKE_AN_ACCELERATOR = replace(
    CPU,
    has_native_kernels=False,
    expert_kernel=GPU.expert_kernel,
    **{name: getattr(GPU, name) for name in ("expert_tile", "loss_chunk", "micro_batch_slots")},
    keeps_products_only=True,
)


def choose_backend() -> Backend:
    """The backend for JAX's default device. This starts JAX, if it has not started yet."""
    platform = jax.default_backend()
    backend = next((known for known in (CPU, GPU, TPU) if known.platform == platform), Backend(platform=platform))
    backend = replace(backend, tries_kernels=backend is not CPU)
    if os.environ.get("BLOCKZOO_FUSED_ATTENTION") == "0":
        return replace(backend, attention_kernel="xla")
    at_hand = (name for name, x in FUSED_KERNELS.items() if x.platform == platform and find_spec(x.module))
    working = (name for name in at_hand if trial.attention_works(name, _USUAL_HEAD))
    return replace(backend, attention_kernel=next(working, "xla"))


@cache
def _is_one_kernel(matmul: Matmul, options: CompilerOptions) -> bool:
    """Whether this compiler fuses the cast into the product. If not, it would store every term of the sums."""
    x, weight = jax.ShapeDtypeStruct((4, 512), jnp.float32), jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)
    memory = jax.jit(matmul).lower(x, weight).compile(dict(options)).memory_analysis()
    return memory is not None and memory.temp_size_in_bytes < weight.size
