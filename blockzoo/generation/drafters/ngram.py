"""Prompt lookup: favour the tokens that followed the same n-gram earlier in the row.

All slots of a canvas are predicted at once, so no slot knows the token before it. Text repeats its names,
numbers and phrases, so once that token is picked, whatever followed it earlier is likely to follow again.
"""

import jax
import jax.numpy as jnp
from jax import Array

# Tuned on SmolLM2's answers to GSM8K training questions. Matches of 2 to 8 at 1.5 to 3 each all did about as well.
LONGEST_MATCH = 3
BONUS = 2.0  # to the logit, for each token matched


def with_prompt_lookup(logits: Array, tokens: Array, position: Array) -> Array:
    """Logits [b, vocab] for each row's `position` [b], with the bonus added."""
    return logits + jax.vmap(ngram_bonus, (0, 0, None))(tokens, position, logits.shape[-1])


def ngram_bonus(tokens: Array, position: Array, vocab_size: int) -> Array:
    """[vocab], for `position` of one row: `BONUS` times the longest matching n-gram that a token has followed."""
    place = jnp.arange(len(tokens))[:, None]
    back = jnp.arange(1, LONGEST_MATCH + 1)
    matches = (back <= place) & (place < position) & (tokens[place - back] == tokens[position - back])
    lengths = jnp.cumprod(matches, axis=1).sum(axis=1)
    return jnp.zeros(vocab_size).at[tokens].max(BONUS * lengths)
