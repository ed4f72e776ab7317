"""The properties that `blockzoo check` tests on a joint model. Each gives an error relative to the largest logit."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from blockzoo.contracts.settings import SelfDraftSettings
from blockzoo.contracts.slots import CLEAN, Slots
from blockzoo.data.batches.batch import Batch, Segment, collate
from blockzoo.data.example import Example
from blockzoo.generation.decoders.block import run_next
from blockzoo.generation.drafters.canvas import SelfDrafter
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.joint import JointRows, predicting_outputs
from blockzoo.verification.probe import forward_logits
from blockzoo.verification.properties import HIDDEN, REORDERED, relative_error


def self_draft_errors(model: LanguageModel, settings: SelfDraftSettings) -> Iterator[tuple[str, str, float, float]]:
    """Yields each property's name, its fault, its tolerance and its error, on a chat with two answers."""
    graph, state = nnx.split(model.without_origin())
    builder = JointRows(canvas_size=settings.slots, mask_token_id=settings.mask_token_id)
    unit = settings.slots + 2
    vocab_size = model.config.vocab_size
    token_ids = np.random.default_rng(0).integers(vocab_size, size=4 * unit, dtype=np.int32)
    others = (token_ids + vocab_size // 3 + 1) % vocab_size

    def laid_out(ids: np.ndarray) -> Segment:
        return builder.lay_out(Example(ids, ((unit, 2 * unit), (3 * unit, 4 * unit))), np.random.default_rng(1))

    def logits_of(*segments: Segment) -> np.ndarray:
        return np.asarray(_training_logits(graph, state, collate([segments], 1, 2 * length)))[0]

    segment = laid_out(token_ids)
    length = len(segment["canvas"])
    canvas = segment["canvas"]
    trained = logits_of(segment)[:length]
    plain = np.asarray(forward_logits(graph, state, token_ids[None]))[0]
    error = relative_error(plain[:-1], trained[canvas == CLEAN][1:])
    yield "clean tokens", "The mask leaks: a canvas changes the next-token logits.", REORDERED, error

    leaks = []
    departures = []
    drafter = SelfDrafter(settings.slots, settings.mask_token_id)
    for own in (canvas == number for number in np.unique(canvas[canvas != CLEAN])):
        anchor = segment["position"][own][0] - 1
        changed = np.where(np.arange(len(token_ids)) > anchor, others, token_ids)
        leaks.append(relative_error(trained[own], logits_of(laid_out(changed))[:length][own]))
        drafted = _drafting_logits(graph, drafter, state, changed[None], anchor[None])
        departures.append(relative_error(trained[own], np.asarray(drafted)[0]))
    yield "targets", "The mask leaks: a canvas sees a token after its anchor.", HIDDEN, max(leaks)
    yield "training = sampling", "Training and drafting see other logits.", REORDERED, max(departures)

    error = relative_error(trained[1:], logits_of(laid_out(others), segment)[length + 1 :])
    yield "other examples", "The mask leaks: packed examples affect each other.", REORDERED, error


@partial(jax.jit, static_argnums=0)
def _training_logits(graph: nnx.GraphDef, state: nnx.State, batch: Batch) -> jax.Array:
    model = nnx.merge(graph, state)
    return model.logits(predicting_outputs(model, batch)[0])


@partial(jax.jit, static_argnums=(0, 1))
def _drafting_logits(
    graph: nnx.GraphDef, drafter: SelfDrafter, state: nnx.State, tokens: jax.Array, anchor: jax.Array
) -> jax.Array:
    """The logits of a pass over the anchor and its canvas, through a cache that has held later tokens."""
    model = nnx.merge(graph, state)
    length = tokens.shape[1]
    empty = model.allocate_cache(1, length + drafter.canvas_size)
    cache = run_next(model, tokens, empty).cache.commit(jnp.arange(length) < anchor[:, None])
    slots = Slots.at(anchor[:, None], block_size=1)
    slots = slots.joined(Slots.at(slots.position + 1, block_size=1).draft_canvases(drafter.canvas_size))
    return model.logits(drafter.run(model, tokens[:, anchor], slots, cache).hidden[:, 1:])
