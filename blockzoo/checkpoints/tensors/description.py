"""The one description of a model's tensors, which drives import, validation and export.

The description is read off the model, since a variable's path is its name in a Hugging Face file, but for the
changes that its family lists.
"""

import math
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from einops import rearrange
from flax import nnx

from blockzoo.adapters.lora import Adapter
from blockzoo.layers.linear import Matrix
from blockzoo.models.language_model import LanguageModel
from blockzoo.sharding.parameters import name_of, named_variables

EMBEDDING = "model.embed_tokens.weight"
OUTPUT_MATRIX = "lm_head.weight"


@dataclass(frozen=True)
class Tensor:
    """One tensor in a file. It is a whole variable, or one expert's part of a stacked one."""

    name: str
    variable: nnx.Variable
    path: str  # of the variable in the model
    expert: int | None = None
    stays_float32: bool = False  # in a model of 16 bits

    @property
    def shape(self) -> tuple[int, ...]:
        shape = self.variable.shape if self.expert is None else self.variable.shape[1:]
        return (*shape[:-2], shape[-1], shape[-2]) if self._is_transposed else shape

    @property
    def _is_transposed(self) -> bool:
        return getattr(self.variable, "transposed", False)

    @property
    def _is_interleaved(self) -> bool:
        """Whether the rows alternate between the two halves that a file holds one after the other."""
        return getattr(self.variable, "interleaved", False)

    def part_of(self, whole: np.ndarray) -> np.ndarray:
        """The tensor's values as a file holds them, taken from the whole variable's values."""
        values = whole[... if self.expert is None else self.expert]
        if self._is_interleaved:
            return rearrange(values, "e (n half) d -> e (half n) d", half=2)
        return values.mT if self._is_transposed else values

    def from_file(self, values: np.ndarray) -> np.ndarray:
        """The tensor's values as the variable holds them."""
        if self._is_interleaved:
            return rearrange(values, "e (half n) d -> e (n half) d", half=2)
        return values.mT if self._is_transposed else values

    def dtype_for(self, asked: str | None) -> str | None:
        """The type to cast to, if any."""
        return "float32" if asked and self.stays_float32 else asked


def describe(model: LanguageModel) -> list[Tensor]:
    """All tensors but those of adapters. The experts of one variable are listed one after another, in order."""
    tensors = []
    named = model.config.tensor_name
    for name, variable in named_variables(model, nnx.Not(Adapter)).items():
        if getattr(variable, "stacked", False):
            owner, _, projection = name.rpartition(".")
            tensors += [
                Tensor(named(f"{owner}.{i}.{projection}.weight"), variable, name, i) for i in range(variable.shape[0])
            ]
        else:
            is_state = not isinstance(variable, nnx.Param)  # such as a router's bias
            stays_float32 = is_state or name.endswith(model.config.float32_tensors)
            tensors.append(Tensor(named(name), variable, name, stays_float32=stays_float32))
    return tensors


def modules_by_path(model: LanguageModel) -> dict[str, Any]:
    return {name_of(path): module for path, module in nnx.iter_modules(model)}


def merged_array(modules: dict[str, Any], path: str) -> jax.Array:
    """The values of the variable at `path`, with any adapter merged in."""
    owner, _, leaf = path.rpartition(".")
    module = modules[owner]
    return module.matrix if leaf == "weight" and isinstance(module, Matrix) else getattr(module, leaf)[...]


def count_parameters(model: LanguageModel) -> int:
    return sum(math.prod(x.shape) for x in named_variables(model, nnx.All(nnx.Param, nnx.Not(Adapter))).values())
