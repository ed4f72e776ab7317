"""The types that a model's weights have while it decodes."""

from collections.abc import Set

import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from blockzoo.layers.linear import AbsorbedLinear, Matrix
from blockzoo.models.language_model import LanguageModel
from blockzoo.ops.matmul import can_read_bfloat16
from blockzoo.sharding.parameters import name_of, named_variables


def staying_narrow(model: LanguageModel, bfloat16_names: Set[str], mesh: Mesh | None) -> Set[str]:
    """Those of the named weights that need no widening under `reading_bfloat16`."""
    if mesh is not None:
        return set()
    modules = dict(nnx.iter_modules(model))
    if not all(type(module).__module__.startswith(("blockzoo.", "flax.")) for module in modules.values()):
        return set()  # a user's own layer may compute with a weight directly
    names = bfloat16_names & {
        name_of((*path, "weight"))
        for path, module in modules.items()
        if isinstance(module, Matrix) and not isinstance(module, AbsorbedLinear)
    }
    return names if names and can_read_bfloat16() else set()


def bfloat16_weights(model: LanguageModel) -> Set[str]:
    return {name for name, variable in named_variables(model).items() if variable.dtype == jnp.bfloat16}


def widened(model: LanguageModel, *, but_for: Set[str]) -> LanguageModel:
    """A copy in the type that it computes in, so that no pass has to make one."""
    model = nnx.clone(model)
    for name, variable in named_variables(model).items():
        if name not in but_for:
            variable.set_value(variable[...].astype(jnp.promote_types(variable.dtype, model.compute_dtype)))
    return model
