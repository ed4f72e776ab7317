"""Random weights for pre-training, drawn as `transformers` draws them."""

import math

import jax
import numpy as np
import psutil
from jax.sharding import Mesh

from blockzoo.errors import BlockzooError
from blockzoo.models.language_model import LanguageModel
from blockzoo.sharding.parameters import Placement, named_variables


def initialise(model: LanguageModel, seed: int, mesh: Mesh | None = None) -> LanguageModel:
    """Give a newly built model random weights. They are drawn on the host, so they are the same on any mesh."""
    _check_memory(model)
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


def _check_memory(model: LanguageModel) -> None:
    """No file vouches for these sizes. The host holds one tensor at a time, or its share of all if it is the device."""
    sizes = [4 * math.prod(variable.shape) for variable in named_variables(model).values()]
    needed = max(*sizes, sum(sizes) // jax.process_count() if model.backend.uses_host_memory else 0)
    if needed > (memory := psutil.virtual_memory().total):
        raise BlockzooError(
            f"Random weights for this config.json need {needed / 1e9:,.1f} GB, and the limit is this machine's "
            f"{memory / 1e9:,.1f} GB of memory. Lower its sizes; `blockzoo plan` shows what a run takes."
        )
