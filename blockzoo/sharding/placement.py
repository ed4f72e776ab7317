"""Where arrays go on a mesh of devices. No architecture knows of this: rules go by a tensor's name.

Each function leaves things as they are when no mesh of ours is in effect, and drops an axis that does not divide.
"""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding, PartitionSpec

from blockzoo.errors import BlockzooError
from blockzoo.options import MESH_AXES, mesh_sizes

Layout = Sequence[tuple[str, ...]]  # for each leading dimension of an array, the mesh axes that split it

ROWS = ("data", "fsdp", "expert")
SLOTS = ("context",)
HEADS = ("tensor",)
EXPERTS = ("expert",)
WHOLE = ()
_STORED = ("fsdp", "context", "expert")  # split at rest, and gathered for use

_RULES: dict[str, Layout] = {
    r"experts\.down_proj$": (EXPERTS, ("fsdp", "context"), HEADS),
    r"experts\.(gate|up)_proj$": (EXPERTS, HEADS, ("fsdp", "context")),
    r"(o|down)_proj\.weight$": (_STORED, HEADS),
    r"(q|k|v|q_b|kv_b|gate|up)_proj\.weight$": (HEADS, _STORED),
    r"(embed_tokens|lm_head)\.weight$": (HEADS, _STORED),
    r"": (WHOLE, _STORED),  # any other matrix; a vector stays whole
}


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def name_of(path: Sequence[Any]) -> str:
    """Of a variable or a module, as in a Hugging Face file."""
    return ".".join(map(str, path))


def named_variables(model: nnx.Module, kind: Any = ...) -> dict[str, nnx.Variable]:
    """The model's own variables, not copies. `kind` is an NNX filter."""
    return {name_of(path): variable for path, variable in nnx.to_flat_state(nnx.state(model, kind))}


def make_mesh(spec: str | None, default_axis: str | None, devices: Sequence[jax.Device] | None = None) -> Mesh | None:
    """None stands for a single device. Without a `spec`, all devices go to `default_axis`, if there is one."""
    devices = devices or jax.devices()
    sizes = mesh_sizes(spec) if spec else {default_axis: -1} if default_axis else {}
    fixed = math.prod(size for size in sizes.values() if size > 0)
    sizes = {axis: size if size > 0 else max(len(devices) // fixed, 1) for axis, size in sizes.items()}
    count = math.prod(sizes.values())
    # One process may leave devices idle. Among several, an idle one would have nothing to do.
    if count > len(devices) or (spec and count < len(devices) and jax.process_count() > 1):
        raise BlockzooError(
            f"--mesh {spec} takes {count} devices, and there are {len(devices)}. Make the sizes multiply to that."
        )
    if count == 1:
        return None
    shape = tuple(sizes.get(axis, 1) for axis in MESH_AXES)
    return jax.make_mesh(shape, MESH_AXES, (AxisType.Auto,) * len(shape), devices=devices[:count])


def mesh_of(model: nnx.Module) -> Mesh | None:
    mesh = getattr(getattr(next(iter(jax.tree.leaves(nnx.state(model))), None), "sharding", None), "mesh", None)
    return mesh if isinstance(mesh, Mesh) and mesh.axis_names == MESH_AXES else None


def on(mesh: Mesh | None) -> AbstractContextManager:
    """Code that is traced inside this splits its work over the mesh."""
    return nullcontext() if mesh is None else jax.set_mesh(mesh)


def shards(axes: Sequence[str], mesh: Mesh | AbstractMesh | None) -> int:
    return 1 if mesh is None else math.prod(mesh.shape[axis] for axis in axes)


def sharding_of(name: str, shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    layout = next(layout for pattern, layout in _RULES.items() if re.search(pattern, name))
    return NamedSharding(mesh, fitted(layout, shape, mesh))


def put(name: str, shape: tuple[int, ...], part: Callable[[Any], np.ndarray], mesh: Mesh | None) -> Array:
    """Allocate a tensor. Each device is sent only its own `part(index)`."""
    if mesh is None:
        return jax.numpy.asarray(part((slice(None),) * len(shape)))
    return jax.make_array_from_callback(shape, sharding_of(name, shape, mesh), part)


def fetched(array: Array) -> np.ndarray:
    """The whole of an array, on the host. Every process must call it."""
    if not array.is_fully_addressable:
        return np.asarray(multihost_utils.process_allgather(array, tiled=True))
    # JAX keeps the host's copy of an array for as long as the array lives, so a throwaway one is fetched.
    return np.asarray(array if on_cpu() and len(array.devices()) == 1 else array.copy())


def place(model: nnx.Module, mesh: Mesh | None) -> None:
    """Bring every variable to where its rule says, in place. One that is only described is marked so."""
    for name, variable in named_variables(model).items() if mesh else ():
        value = variable.get_value()
        sharding = sharding_of(name, value.shape, mesh)  # type: ignore[arg-type]
        if isinstance(value, jax.ShapeDtypeStruct):
            variable.set_value(jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding))
        else:
            variable.set_value(jax.device_put(value, sharding))


def current_mesh() -> AbstractMesh | None:
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.axis_names == MESH_AXES else None


def constrain(x: Array, *layout: tuple[str, ...]) -> Array:
    mesh = current_mesh()
    return x if mesh is None else jax.lax.with_sharding_constraint(x, fitted(layout, x.shape, mesh))


def dividing(axes: tuple[str, ...], length: int, mesh: Mesh | AbstractMesh | None = None) -> tuple[str, ...]:
    """Those of the axes that split `length` evenly."""
    mesh = mesh or current_mesh()
    kept: tuple[str, ...] = ()
    for axis in axes:
        if shards([axis], mesh) > 1 and length % shards([*kept, axis], mesh) == 0:
            kept += (axis,)
    return kept


def fitted(layout: Layout, shape: tuple[int, ...], mesh: Mesh | AbstractMesh | None = None) -> PartitionSpec:
    return spec(*(dividing(axes, length, mesh) for axes, length in zip(layout, shape, strict=False)))


def spec(*layout: tuple[str, ...]) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in layout))


def per_device(function: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
    """Run a function on each device's own part. Loops whose length follows the data cannot be split for us."""
    if current_mesh() is None:
        return function
    return jax.shard_map(function, in_specs=inputs, out_specs=outputs, check_vma=False)
