"""Random weights for pre-training, drawn as `transformers` draws them."""

import numpy as np
from jax.sharding import Mesh

from blockzoo.models.language_model import LanguageModel
from blockzoo.sharding.parameters import allocate, named_variables


def initialise(model: LanguageModel, seed: int, mesh: Mesh | None = None) -> LanguageModel:
    """Allocate every tensor of a model that is only described. They are drawn on the host, the same for any mesh."""
    rng, config = np.random.default_rng(seed), model.config
    for name, variable in named_variables(model).items():
        if variable.init == "normal":
            values = rng.standard_normal(variable.shape, np.float32) * np.float32(config.initializer_range)
        else:
            values = np.full(variable.shape, variable.init == "ones", np.float32)
        if variable is model.model.embed_tokens.weight and config.pad_token_id is not None:
            values[config.pad_token_id :][:1] = 0
        variable.set_value(allocate(name, values.shape, values.__getitem__, mesh))
    return model
