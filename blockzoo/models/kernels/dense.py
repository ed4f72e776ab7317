"""All scores at once: for short rows, and for the few queries of a decoding pass."""

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.slots import Slots


def dense(query: Array, key: Array, value: Array, queries: Slots, keys: Slots) -> Array:
    scores = jnp.einsum("bhgqd,bhkd->bhgqk", query, key, preferred_element_type=jnp.float32)
    visible = queries.sees(keys)[:, None, None]
    weights = jax.nn.softmax(jnp.where(visible, scores, jnp.finfo(jnp.float32).min), axis=-1)
    return jnp.einsum("bhgqk,bhke->bhgqe", weights.astype(value.dtype), value)
