"""Build the device mesh, and name the mesh axes that shard each kind of array dimension."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import jax
from flax import nnx
from jax.sharding import AbstractMesh, AxisType, Mesh

from blockzoo.errors import BlockzooError
from blockzoo.options.model import MESH_AXES, mesh_sizes

ROWS = ("data", "fsdp", "expert")  # the batch dimension: data parallelism
SLOTS = ("context",)  # the sequence dimension: context parallelism
HEADS = ("tensor",)  # attention heads, MLP width and vocabulary: tensor parallelism
EXPERTS = ("expert",)  # the routed experts: expert parallelism
STORAGE = ("fsdp", "context", "expert")  # a weight is split over these at rest, and gathered for each use
WHOLE = ()  # a dimension that is not sharded


def make_mesh(spec: str | None, default_axis: str | None, devices: Sequence[jax.Device] | None = None) -> Mesh | None:
    """The mesh for a `spec` such as "fsdp=2,context=-1", or None if it would have a single device.

    A size of -1 takes the remaining devices. Without a `spec`, all devices go to `default_axis`, if there is one.
    """
    devices = devices or jax.devices()
    sizes = mesh_sizes(spec) if spec else {default_axis: -1} if default_axis else {}
    fixed = math.prod(size for size in sizes.values() if size > 0)
    sizes = {axis: size if size > 0 else max(len(devices) // fixed, 1) for axis, size in sizes.items()}
    count = math.prod(sizes.values())
    # A single process may leave devices unused. With several processes, that could leave one of them without work.
    if count > len(devices) or (spec and count < len(devices) and jax.process_count() > 1):
        raise BlockzooError(
            f"--mesh {spec} takes {count} devices, and there are {len(devices)}. Make the sizes multiply to that."
        )
    if count == 1:
        return None
    shape = tuple(sizes.get(axis, 1) for axis in MESH_AXES)
    return jax.make_mesh(shape, MESH_AXES, (AxisType.Auto,) * len(shape), devices=devices[:count])


def mesh_of(model: nnx.Module) -> Mesh | None:
    """The mesh that the model's first weight is sharded over, or None if it is on no mesh of ours."""
    mesh = getattr(getattr(next(iter(jax.tree.leaves(nnx.state(model))), None), "sharding", None), "mesh", None)
    return mesh if isinstance(mesh, Mesh) and mesh.axis_names == MESH_AXES else None


def is_planned(model: nnx.Module) -> bool:
    """Whether its weights are only traced shapes, as in `plan`, so that nothing can be read from them."""
    return isinstance(jax.tree.leaves(nnx.state(model))[0], jax.core.Tracer)


def use_mesh(mesh: Mesh | None) -> AbstractContextManager:
    """A context manager that makes `mesh` the current one, so that code traced inside it is sharded."""
    return nullcontext() if mesh is None else jax.set_mesh(mesh)


def device_count(axes: Sequence[str], mesh: Mesh | AbstractMesh | None) -> int:
    return 1 if mesh is None else math.prod(mesh.shape[axis] for axis in axes)


def current_mesh() -> AbstractMesh | None:
    """The mesh that `use_mesh` has set, or None."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.axis_names == MESH_AXES else None
