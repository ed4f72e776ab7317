"""Which type each weight has while a model decodes."""

from collections.abc import Set
from dataclasses import replace

import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh

from blockzoo.layers.bfloat16 import Bfloat16Param
from blockzoo.layers.linear import Matrix
from blockzoo.models.language_model import LanguageModel
from blockzoo.sharding.mesh import mesh_of
from blockzoo.sharding.parameters import name_of, named_variables


def staying_in_bfloat16(model: LanguageModel, bfloat16_names: Set[str], mesh: Mesh | None) -> dict[str, Matrix]:
    """Those of the named weights that the backend can decode from as they are, each with its layer."""
    layers = {
        name: module
        for path, module in nnx.iter_modules(model)
        if isinstance(module, Matrix) and module.can_stay_bfloat16
        if (name := name_of((*path, "weight"))) in bfloat16_names
    }
    return layers if layers and mesh is None and model.backend.reads_bfloat16() else {}


def for_decoding(model: LanguageModel) -> LanguageModel:
    """A copy in which no pass has to cast a weight: each is in the compute type, or is read as bfloat16."""
    backend = model.backend
    bfloat16_names = {name for name, variable in named_variables(model).items() if variable.dtype == jnp.bfloat16}
    model = model.without_origin()
    staying = staying_in_bfloat16(model, bfloat16_names, mesh_of(model))
    for name, variable in named_variables(model).items():
        if name in staying:
            staying[name].weight = Bfloat16Param(variable[...])
        else:
            variable.set_value(variable[...].astype(jnp.promote_types(variable.dtype, backend.compute_dtype)))
    if staying and backend.bfloat16_matmul:
        return model.with_backend(replace(backend, matmul=backend.bfloat16_matmul))
    return model
