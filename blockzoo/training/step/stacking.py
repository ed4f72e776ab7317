"""The state of a step that scans its layers. Between steps it is unstacked on demand, so files keep their names."""

import re
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import NamedSharding, PartitionSpec

from blockzoo.layers.scan_group import ScanGroup
from blockzoo.models.language_model import LanguageModel

_LAYER = re.compile(r"(?<=model\.layers\.)\d+")


def stack_layers(model: LanguageModel) -> ScanGroup | None:
    """Stack the layers of equal structure in a model that only describes its arrays, in place."""
    stack = model.model

    def kind(index: int) -> tuple:
        graph, state = nnx.split(stack.layers[index])
        return stack.windows[index], graph, jax.tree.flatten(state)

    if scan_group := ScanGroup.find([kind(index) for index in range(len(stack.layers))]):
        for leader in (stack.layers[index] for index in scan_group.leaders):
            nnx.update(leader, jax.tree.map(lambda x: _with_turns(x, scan_group.turns), nnx.state(leader)))
        for index in scan_group.followers:
            stack.layers[index] = nnx.Module()
        stack.scan_group = scan_group
    return scan_group


def member_names(name: str, scan_group: ScanGroup) -> list[str]:
    """The names of the per-layer arrays that a stacked array holds, or none if it is not stacked."""
    if not ((layer := _LAYER.search(name)) and int(layer[0]) in scan_group.leaders):
        return []
    return [_LAYER.sub(str(index), name, count=1) for index in scan_group.members(int(layer[0]))]


def stack_arrays(arrays: dict[str, Any], shapes: dict[str, Any], scan_group: ScanGroup) -> None:
    """Stacks the layers' arrays as `shapes` describes, in place and one at a time, so the state is never held twice."""
    for name, like in shapes.items():
        if members := member_names(name, scan_group):
            parts = [arrays.pop(member) for member in members]
            arrays[name] = _program(jnp.stack, like.sharding)(parts)
            for part in parts:  # whoever saved or evaluated it may still refer to it
                part.delete()


def unstack_arrays(arrays: dict[str, Any], shapes: dict[str, Any], scan_group: ScanGroup) -> None:
    for name in list(arrays):
        if members := member_names(name, scan_group):
            arrays.update(zip(members, _program(jnp.unstack, shapes[name].sharding)(arrays[name]), strict=True))


@cache
def _program(function: Any, sharding: Any) -> Any:
    return jax.jit(function, out_shardings=sharding)


def _with_turns(x: jax.ShapeDtypeStruct, turns: int) -> jax.ShapeDtypeStruct:
    sharding = x.sharding
    if isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=PartitionSpec(None, *sharding.spec))
    return jax.ShapeDtypeStruct((turns, *x.shape), x.dtype, sharding=sharding)
