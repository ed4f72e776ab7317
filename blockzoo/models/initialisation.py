"""Random weights for pre-training, drawn as `transformers` draws them."""

import numpy as np
from jax.sharding import Mesh

from blockzoo.models.language_model import LanguageModel
from blockzoo.sharding.parameters import Placement, named_variables


def initialise(model: LanguageModel, seed: int, mesh: Mesh | None = None) -> LanguageModel:
    """Give a newly built model random weights. They are drawn on the host, so they are the same on any mesh."""
    rng, config = np.random.default_rng(seed), model.config
    placement = Placement(mesh, config.sharding_rules)
    for name, variable in named_variables(model).items():
        if variable.init == "normal":
            values = rng.standard_normal(variable.shape, np.float32) * np.float32(config.initializer_range)
        else:
            values = np.full(variable.shape, variable.init == "ones", np.float32)
        if variable is model.model.embed_tokens.weight and config.pad_token_id is not None:
            values[config.pad_token_id :][:1] = 0
        variable.set_value(placement.allocate(name, values.shape, values.__getitem__))
    return model
