"""Partition specs and sharding constraints for the current mesh. Without a mesh, nothing is sharded."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from blockzoo.sharding.mesh import current_mesh, device_count

Partition = Sequence[tuple[str, ...]]  # for each leading dimension of an array, the mesh axes that split it


def constrain(x: Array, *partition: tuple[str, ...]) -> Array:
    """Shards the leading dimensions of `x` over the given mesh axes, as in `constrain(x, ROWS, SLOTS)`."""
    mesh = current_mesh()
    return x if mesh is None else jax.lax.with_sharding_constraint(x, fit_spec(partition, x.shape, mesh))


def dividing_axes(axes: tuple[str, ...], length: int, mesh: Mesh | AbstractMesh | None = None) -> tuple[str, ...]:
    """Those of `axes`, taken in order, that together divide `length` evenly. Axes of size 1 are left out."""
    mesh = mesh or current_mesh()
    kept: tuple[str, ...] = ()
    for axis in axes:
        if device_count([axis], mesh) > 1 and length % device_count([*kept, axis], mesh) == 0:
            kept += (axis,)
    return kept


def fit_spec(partition: Partition, shape: tuple[int, ...], mesh: Mesh | AbstractMesh | None = None) -> PartitionSpec:
    """The spec for an array of this shape, without the axes that do not divide their dimension."""
    return spec(*(dividing_axes(axes, length, mesh) for axes, length in zip(partition, shape, strict=False)))


def spec(*partition: tuple[str, ...]) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in partition))


def on_each_device(function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
    """Wraps `function` in `shard_map`, so that each device runs it on its own shard. `inputs` and `outputs` are specs.

    XLA cannot partition a loop whose trip count depends on the data, so such code is sharded by hand.
    """
    if current_mesh() is None:
        return function
    return jax.shard_map(function, in_specs=inputs, out_specs=outputs, check_vma=False)
