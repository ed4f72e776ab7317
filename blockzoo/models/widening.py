"""The types that a model's weights have while it decodes."""

import jax.numpy as jnp
from flax import nnx

from blockzoo.models.decoder import LanguageModel
from blockzoo.models.layers import AbsorbedLinear, Matrix
from blockzoo.models.products import can_read_bfloat16


def projected_weights(model: LanguageModel) -> set[str]:
    """The paths of the matrices that can stay in bfloat16 under `reading_bfloat16`. Routed experts cannot."""
    return {
        ".".join(map(str, (*path, "weight")))
        for path, module in nnx.iter_modules(model)
        if isinstance(module, Matrix) and not isinstance(module, AbsorbedLinear) and can_read_bfloat16()
    }


def widened(model: LanguageModel, *, but_for: set[str]) -> LanguageModel:
    """A copy in the type that it computes in, so that no pass has to make one. `but_for` holds for bfloat16 only."""
    model = nnx.clone(model)
    for path, variable in nnx.to_flat_state(nnx.state(model)):
        if variable.dtype != jnp.bfloat16 or ".".join(map(str, path)) not in but_for:
            variable.set_value(variable[...].astype(jnp.promote_types(variable.dtype, model.compute_dtype)))
    return model
