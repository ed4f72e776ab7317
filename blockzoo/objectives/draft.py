"""The draft head's loss: how far its canvases are from the base model's own next-token distributions.

A batch is a causal one in which only some tokens are scored. Each of those is the first slot of a canvas.
Shapes: b rows, n canvases in a row, k slots in a canvas.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.adapters.draft_head import run_with_canvases
from blockzoo.contracts.slots import PADDING, Slots, following_slots
from blockzoo.data.batch import Batch, slots_of, weights_of
from blockzoo.data.row_builder import TOKENS_PER_CANVAS
from blockzoo.layers.cache import Cache
from blockzoo.models.language_model import LanguageModel
from blockzoo.ops.cross_entropy import Scores

TEACHER_TEMPERATURE = 0.5  # a draft is accepted for being the likeliest token, so the target is sharpened
SLOT_DECAY = 0.6  # a slot is of use only if all before it are accepted


def draft_scores(model: LanguageModel, batch: Batch) -> Scores:
    """A canvas's loss is the weighted mean over its slots. `per_slot` has it at the token where the canvas starts."""
    slots, weights, size = slots_of(batch), weights_of(batch), model.draft_slots
    rows, length = weights.shape
    # No adapter acts on clean tokens, so they need no backward pass.
    base = jax.lax.stop_gradient(model.run(batch["token_ids"], slots, Cache(slots)))

    starts = jnp.argsort(weights == 0, axis=1, stable=True)[:, : max(length // TOKENS_PER_CANVAS, 1)]  # [b, n]
    weight = _taken(weights, starts)
    first = Slots(*(_taken(field, starts) for field in slots))
    canvases = first._replace(example=jnp.where(weight > 0, first.example, PADDING)).draft_canvases(size)
    no_tokens = jnp.zeros((rows, 0), jnp.int32)
    hidden, _ = run_with_canvases(model, no_tokens, canvases, Cache(slots.joined(canvases), layers=base.stored))

    # A mask stands in for a token, and like the base's output there it predicts the next one.
    ahead = following_slots(slots, starts, size + 1)  # [b, n, k + 1]
    in_answer = _taken(batch["completion_mask"], ahead) & (ahead >= 0)
    decay = SLOT_DECAY ** np.arange(size, dtype=np.float32)
    shares = (jnp.cumsum(~in_answer, axis=-1) == 0)[..., 1:] * (decay / decay.sum())
    teacher = _taken(base.hidden, ahead[..., :-1].reshape(rows, -1)) / TEACHER_TEMPERATURE
    total, per_slot = model.score(hidden, teacher, (shares * weight[..., None]).reshape(rows, -1))
    per_canvas = (per_slot.reshape(shares.shape) * shares).sum(-1)
    return Scores(total, jnp.zeros_like(weights).at[np.arange(rows)[:, None], starts].set(per_canvas))


def _taken(field: Array, slots: Array) -> Array:
    return jax.vmap(lambda row, index: row[index])(field, slots)
