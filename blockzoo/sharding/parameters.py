"""Where each weight goes on a mesh. Rules match a tensor's name."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding

from blockzoo.sharding.mesh import EXPERTS, HEADS, WHOLE
from blockzoo.sharding.specs import Partition, fit_spec

_STORED = ("fsdp", "context", "expert")  # split at rest, and gathered for use

_RULES: dict[str, Partition] = {
    r"experts\.down_proj$": (EXPERTS, ("fsdp", "context"), HEADS),
    r"experts\.(gate|up)_proj$": (EXPERTS, HEADS, ("fsdp", "context")),
    r"(o|down)_proj\.weight$": (_STORED, HEADS),
    r"(q|k|v|q_b|kv_b|gate|up)_proj\.weight$": (HEADS, _STORED),
    r"(embed_tokens|lm_head)\.weight$": (HEADS, _STORED),
    r"": (WHOLE, _STORED),  # any other matrix; a vector stays whole
}


def name_of(path: Sequence[Any]) -> str:
    """Of a variable or a module, as in a Hugging Face file."""
    return ".".join(map(str, path))


def named_variables(model: nnx.Module, kind: Any = ...) -> dict[str, nnx.Variable]:
    """The model's own variables, not copies. `kind` is an NNX filter."""
    return {name_of(path): variable for path, variable in nnx.to_flat_state(nnx.state(model, kind))}


def sharding_of(name: str, shape: tuple[int, ...], mesh: Mesh) -> NamedSharding:
    layout = next(layout for pattern, layout in _RULES.items() if re.search(pattern, name))
    return NamedSharding(mesh, fit_spec(layout, shape, mesh))


def allocate(name: str, shape: tuple[int, ...], part: Callable[[Any], np.ndarray], mesh: Mesh | None) -> Array:
    """Allocate a tensor. Each device is sent only its own `part(index)`."""
    if mesh is None:
        return jax.numpy.asarray(part((slice(None),) * len(shape)))
    return jax.make_array_from_callback(shape, sharding_of(name, shape, mesh), part)


def place(model: nnx.Module, mesh: Mesh | None) -> None:
    """Bring every variable to where its rule says, in place. One that is only described is marked so."""
    for name, variable in named_variables(model).items() if mesh else ():
        value = variable.get_value()
        sharding = sharding_of(name, value.shape, mesh)  # type: ignore[arg-type]
        if isinstance(value, jax.ShapeDtypeStruct):
            variable.set_value(jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding))
        else:
            variable.set_value(jax.device_put(value, sharding))
