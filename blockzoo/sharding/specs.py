"""Split activations over the current mesh."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import Array
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

from blockzoo.sharding.mesh import current_mesh, device_count

Partition = Sequence[tuple[str, ...]]  # for each leading dimension of an array, the mesh axes that split it


def constrain(x: Array, *layout: tuple[str, ...]) -> Array:
    mesh = current_mesh()
    return x if mesh is None else jax.lax.with_sharding_constraint(x, fit_spec(layout, x.shape, mesh))


def dividing_axes(axes: tuple[str, ...], length: int, mesh: Mesh | AbstractMesh | None = None) -> tuple[str, ...]:
    """Those of the axes that split `length` evenly."""
    mesh = mesh or current_mesh()
    kept: tuple[str, ...] = ()
    for axis in axes:
        if device_count([axis], mesh) > 1 and length % device_count([*kept, axis], mesh) == 0:
            kept += (axis,)
    return kept


def fit_spec(layout: Partition, shape: tuple[int, ...], mesh: Mesh | AbstractMesh | None = None) -> PartitionSpec:
    return spec(*(dividing_axes(axes, length, mesh) for axes, length in zip(layout, shape, strict=False)))


def spec(*layout: tuple[str, ...]) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in layout))


def on_each_device(function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
    """Run a function on each device's own part. Loops whose length follows the data cannot be split for us."""
    if current_mesh() is None:
        return function
    return jax.shard_map(function, in_specs=inputs, out_specs=outputs, check_vma=False)
