"""Where each weight goes on a mesh. Rules match a tensor's name."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from blockzoo.sharding.mesh import EXPERTS, HEADS, STORAGE, WHOLE
from blockzoo.sharding.specs import Partition, fit_spec, spec

# Tensor parallelism splits a matrix [out, in] by its outputs, or by its inputs where they were split before.
BY_OUTPUT: Partition = (HEADS, STORAGE)
BY_INPUT: Partition = (STORAGE, HEADS)
EXPERTS_BY_OUTPUT: Partition = (EXPERTS, HEADS, ("fsdp", "context"))

ShardingRules = Mapping[str, Partition]  # by a pattern for the tensor's name; the first match counts

_SHARED_RULES: ShardingRules = {
    r"experts\.down_proj$": (EXPERTS, ("fsdp", "context"), HEADS),
    r"experts\.(gate|up)_proj$": EXPERTS_BY_OUTPUT,
    r"(o|down)_proj\.weight$": BY_INPUT,
    r"(q|k|v|gate|up)_proj\.weight$": BY_OUTPUT,
    r"(embed_tokens|lm_head)\.weight$": BY_OUTPUT,
    r"": (WHOLE, STORAGE),  # any other matrix; a vector stays whole
}


def name_of(path: Sequence[Any]) -> str:
    """The dotted name of a variable or a module, as in a Hugging Face file."""
    return ".".join(map(str, path))


def named_variables(model: nnx.Module, kind: Any = ...) -> dict[str, nnx.Variable]:
    """The model's own variables, not copies. `kind` is an NNX filter."""
    return {name_of(path): variable for path, variable in nnx.to_flat_state(nnx.state(model, kind))}


@dataclass(frozen=True)
class Placement:
    """Puts a model's weights on a mesh. Without a mesh, they stay on the default device."""

    mesh: Mesh | None
    family_rules: ShardingRules

    def allocate(
        self, name: str, shape: tuple[int, ...], part: Callable[[Any], np.ndarray], *, is_read_only: bool = False
    ) -> Array:
        """Make a weight from `part(index)`, which gives a slice of it. Each device is sent only its own slice.

        If it `is_read_only`, a CPU may use the slice's own memory.
        """
        if self.mesh is None:
            return (jax.device_put if is_read_only else jax.numpy.asarray)(part((slice(None),) * len(shape)))
        sharding = NamedSharding(self.mesh, fit_spec(self._partition(name, len(shape)), shape, self.mesh))
        return jax.make_array_from_callback(shape, sharding, part)

    def move(self, model: nnx.Module) -> None:
        """Move every variable to where its rule says, in place. One that is not allocated just records its sharding."""
        if self.mesh is None:
            return
        for name, variable in named_variables(model).items():
            value = variable.get_raw_value()
            partition = self._partition(name, len(value.shape))
            # A quantized weight is several arrays, and says how each follows the partition.
            specs = value.specs(partition) if hasattr(value, "specs") else spec(*partition)
            variable.set_value(jax.tree.map(partial(_moved, self.mesh), value, specs))

    def _partition(self, name: str, dimensions: int) -> Partition:
        rules = (*self.family_rules.items(), *_SHARED_RULES.items())
        partition = next(partition for pattern, partition in rules if re.search(pattern, name))
        return partition[:dimensions]


def _moved(mesh: Mesh, array: Any, wanted: PartitionSpec) -> Any:
    partition = [(axes,) if isinstance(axes, str) else axes or WHOLE for axes in wanted]
    sharding = NamedSharding(mesh, fit_spec(partition, array.shape, mesh))
    if isinstance(array, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
    return jax.device_put(array, sharding)
