"""Draft heads for tiny models."""

import jax
import numpy as np
import tiny
from flax import nnx

from blockzoo.adapters.lora import Adapter

LEARNING = {"objective": "block_draft", "draft_slots": 3, "lora_rank": 8, "learning_rate": 0.02, "row_length": 128}


def with_random_head(folder, slots=3):
    model, rng = tiny.with_head(folder, slots), np.random.default_rng(0)
    for _, variable in nnx.to_flat_state(nnx.state(model, Adapter)):
        variable[...] = jax.numpy.asarray(rng.normal(0, 0.2, variable.shape), "float32")
    return model
