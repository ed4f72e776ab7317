"""What a run trains, and the names under which checkpoints hold it."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

T = TypeVar("T")

COUNT = "adam.count"


class TrainState(NamedTuple):
    params: nnx.State
    biases: nnx.State  # the routers' state
    optimizer: Any


def by_name(tree: Any) -> dict[str, Any]:
    return {stored_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def from_names(like: T, arrays: Mapping[str, Any]) -> T:
    def leaf(path: tuple, _: Any) -> Any:
        # The optimizers share one stored count of steps. Each needs its own copy, since a step donates it.
        return jnp.copy(arrays[name]) if (name := stored_name(path)) == COUNT else arrays[name]

    return jax.tree.map_with_path(leaf, like)


def stored_name(path: tuple) -> str:
    """An array's name in a checkpoint. Optax's nesting is left out, so that the names outlast a change of it."""
    name = jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")
    return re.sub(r"^.*\.inner_state\.", "adam.", name)
