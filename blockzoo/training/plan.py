"""The memory of a run, from its real training step compiled on simulated devices, with no weights or data."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
from flax import nnx

from blockzoo.checkpoints.metadata import CheckpointMetadata, Source
from blockzoo.checkpoints.tensors.description import count_parameters
from blockzoo.errors import BlockzooError
from blockzoo.models.decoding_weights import quantized
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.registry import choose_objective
from blockzoo.ops.backend import CPU, LIKE_AN_ACCELERATOR
from blockzoo.options.keywords import Keywords
from blockzoo.options.model import DiffusionOptions, HubOptions, MeshOptions, mesh_sizes
from blockzoo.options.training import ExecutionOptions
from blockzoo.sharding.mesh import make_mesh
from blockzoo.sharding.parameters import Placement
from blockzoo.training.config import Task, resolve_task
from blockzoo.training.step.train_step import by_name, offloaded_parts
from blockzoo.training.step.trainer import StepProgram

_RUNTIME_BYTES = 500_000_000  # besides arrays: programs, libraries and what the compiler keeps, as measured on a CPU


@dataclass(frozen=True, kw_only=True)
class MemoryPlan:
    bytes_per_device: int  # the sum of the three below
    weight_bytes: int
    optimizer_bytes: int  # if it is offloaded: the largest part that is on the device at once
    working_bytes: int  # gradients, activations, the batch and the runtime
    host_bytes: int  # offloaded optimizer state, for each device
    devices: int
    parameters: int
    batch_size: int
    micro_batch_size: int
    row_length: int


def plan_memory(source: Source, options: Keywords, *, for_accelerator: bool) -> MemoryPlan:
    """Estimates a run's memory. This must be the process's first use of JAX, since it sets the count of devices."""
    spec = options[MeshOptions].mesh
    mesh = make_mesh(spec, None, _simulated_devices(spec))
    metadata, objective, options = task = _task(source, options)
    shape = objective.planned_shape(metadata, options)

    def prepared(model: LanguageModel) -> LanguageModel:
        model = quantized(model, task.quantize, mesh) if task.quantize else model
        objective.prepare_model(model, options)
        return model

    backend = replace(LIKE_AN_ACCELERATOR if for_accelerator else CPU, scans_layers=True)
    backend = backend.for_training(options[ExecutionOptions], mesh)
    model = nnx.eval_shape(prepared, metadata.build(backend))
    Placement(mesh, model.config.sharding_rules).move(model)
    reference = None
    if checkpoint := objective.reference_checkpoint(metadata):
        reference = checkpoint.build(backend)
        if quantize := task.quantize_of(checkpoint):
            reference = nnx.eval_shape(partial(quantized, quantize=quantize, mesh=mesh), reference)
        Placement(mesh, reference.config.sharding_rules).move(reference)
    step = StepProgram(model, objective, options, mesh, shape, reference)
    temporary = step.compile().memory_analysis().temp_size_in_bytes  # type: ignore[union-attr]
    working = temporary + _bytes(step.placer.abstract) + _RUNTIME_BYTES
    weights = _bytes([model, reference])
    optimizer = _bytes(step.shapes.state.optimizer)
    # The CPU's compiler does not report offloaded memory, so that share is counted from the shardings.
    host = optimizer if step.offloads else 0
    if step.offloads:
        params = by_name(step.shapes.state.params)
        optimizer = 2 * max(_bytes([params[name] for name in part]) for part in offloaded_parts(params))
    return MemoryPlan(
        bytes_per_device=weights + optimizer + working,
        weight_bytes=weights,
        optimizer_bytes=optimizer,
        working_bytes=working,
        host_bytes=host,
        devices=mesh.size if mesh else 1,
        parameters=count_parameters(model),
        batch_size=shape[0],
        micro_batch_size=step.micro_batch_size,
        row_length=shape[1],
    )


def _simulated_devices(spec: str | None) -> list[jax.Device]:
    sizes = mesh_sizes(spec).values() if spec else [1]
    if min(sizes) < 0:
        raise BlockzooError("A plan has no real devices to fill, so -1 means nothing in --mesh. Give every size.")
    with suppress(RuntimeError):  # JAX is running already; its devices may still be enough
        jax.config.update("jax_num_cpu_devices", math.prod(sizes))
        jax.config.update("jax_platforms", "cpu")
    return jax.devices("cpu")


def _task(source: Source, options: Keywords) -> Task:
    """Resolves the task from a config alone. Without a tokenizer, id 0 stands in for the mask token."""
    metadata = CheckpointMetadata.read(source, options[HubOptions].revision)
    needs_mask = choose_objective(metadata, options.flat).needs_mask_token and not metadata.is_diffusion
    if needs_mask and not metadata.has_tokenizer and options[DiffusionOptions].mask_token_id is None:
        options = options.replace(mask_token_id=0)
    return resolve_task(source, options)


def _bytes(tree: Any) -> int:
    shapes = ((x.sharding.shard_shape(x.shape) if x.sharding else x.shape, x.dtype) for x in jax.tree.leaves(tree))
    return sum(math.prod(shape) * dtype.itemsize for shape, dtype in shapes)
