"""Random weights for pre-training, drawn as `transformers` draws them."""

import jax.numpy as jnp
import numpy as np
from flax import nnx

from blockzoo.models.decoder import LanguageModel


def initialise(model: LanguageModel, seed: int) -> LanguageModel:
    """Allocate every tensor of a model that is only described."""
    rng, config = np.random.default_rng(seed), model.config
    for _, variable in nnx.to_flat_state(nnx.state(model)):
        if variable.init == "normal":
            values = rng.standard_normal(variable.shape, np.float32) * np.float32(config.initializer_range)
        else:
            values = np.full(variable.shape, variable.init == "ones", np.float32)
        variable.set_value(jnp.asarray(values))
    if config.pad_token_id is not None:
        table = model.model.embed_tokens.weight
        table[...] = table[...].at[config.pad_token_id].set(0)
    return model
