"""The draft vocabulary of --draft-vocab. While it trains, a head has only the ids, and reads the base's output rows."""

import logging

import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.adapters.dflash import stack_of
from blockzoo.adapters.lora import Adapter
from blockzoo.data.batches.store import ExampleStore
from blockzoo.models.language_model import LanguageModel
from blockzoo.sharding.mesh import mesh_of
from blockzoo.sharding.parameters import Placement

log = logging.getLogger(__name__)


def commonest_tokens(store: ExampleStore, size: int, vocab_size: int) -> np.ndarray:
    """The ids, rising, of the `size` commonest tokens in the answers.

    Among equals, those of the prompts come first, and then low ids, which most tokenizers give to common tokens.
    """
    in_answers = np.zeros(vocab_size, np.int64)
    anywhere = np.zeros_like(in_answers)
    for example in store:
        np.add.at(in_answers, example.token_ids[store.builder.completion_mask(example)], 1)
        np.add.at(anywhere, example.token_ids, 1)
    chosen = np.sort(np.lexsort((-anywhere, -in_answers))[:size])
    share = in_answers[chosen].sum() / in_answers.sum()
    log.info(
        "The draft vocabulary covers %.1f%% of the answers, which hold %d distinct tokens.",
        100 * share,
        np.count_nonzero(in_answers),
    )
    return chosen


def set_vocabulary(model: LanguageModel, token_ids: np.ndarray) -> None:
    """The offsets count among the trained weights, so that checkpoints hold them. Their gradient is always zero."""
    offsets = (token_ids - np.arange(len(token_ids))).astype(np.float32)
    placed = Placement(mesh_of(model), {}).allocate("d2t", offsets.shape, offsets.__getitem__)
    stack_of(model).head.d2t = Adapter(placed)


def indices_in(token_ids: Array, vocab_size: int) -> Array:
    """[vocab_size]: each token's index in the draft vocabulary `token_ids`, or -1."""
    return jnp.full(vocab_size, -1).at[token_ids].set(jnp.arange(len(token_ids)))
