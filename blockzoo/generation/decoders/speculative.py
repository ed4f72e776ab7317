"""Decoding with a draft head: draft, verify, and roll the cache back.

A row's `start` is its newest token, which is not cached yet, and its drafts wait in the open places after that. What a
pass caches past the accepted tokens is written over by the next, so moving `start` is all of the rollback.

Every token that is written is the base's own choice, with the random numbers that plain decoding would use for it.
A draft only lets a pass make several such choices. It is drawn with the same numbers, so that the two often agree, from
the head's logits plus a bonus for echoing the row's text.
"""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.adapters.draft_head import run_with_canvases
from blockzoo.contracts.slots import Slots
from blockzoo.generation.decoders.block import Decoding, Rows, Rules, placed, window
from blockzoo.generation.drafters.ngram import ngram_bonus
from blockzoo.layers.cache import Cache
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.types import Schedule


def widest_pass(slots: int) -> int:
    return (slots + 1) ** 2


@partial(jax.jit, static_argnums=(0, 5), donate_argnums=2)
def advance_by_drafts(
    graph: nnx.GraphDef, state: nnx.State, decoding: Decoding, rules: Rules, max_rounds: Array, schedule: Schedule
) -> Decoding:
    """A round is one fused pass, or a pass that writes one token and drafts, and then one that verifies."""
    model = nnx.merge(graph, state)

    def repeated(times: Array | int, step: Callable[[Decoding], Decoding], decoding: Decoding) -> Decoding:
        return jax.lax.while_loop(
            lambda carry: (carry[0] < times) & carry[1].rows.unfinished.any(),
            lambda carry: (carry[0] + 1, step(carry[1])),
            (jnp.int32(0), decoding),
        )[1]

    def one_round(decoding: Decoding) -> Decoding:
        if schedule == "fused":
            return _one_pass(model, rules, decoding, verifies=True, drafts=True)
        decoding = _one_pass(model, rules, decoding, verifies=False, drafts=True)
        return repeated(1, partial(_one_pass, model, rules, verifies=True, drafts=False), decoding)

    return placed(*repeated(max_rounds, one_round, decoding))


def _one_pass(model: LanguageModel, rules: Rules, decoding: Decoding, *, verifies: bool, drafts: bool) -> Decoding:
    """Run the newest token, the drafts if it `verifies`, and a canvas after each of those if it `drafts`."""
    rows, size = decoding.rows, model.draft_slots
    width = 1 + size * verifies
    slots = Slots.at(rows.start[:, None] + jnp.arange(width), 1)
    if drafts:
        slots = slots.joined(Slots.at(slots.position + 1, 1).draft_canvases(size))
    places = Slots.at(jnp.broadcast_to(jnp.arange(rows.tokens.shape[1]), rows.tokens.shape), 1)
    keys = jax.tree.map(lambda old, new: _written(old, new, rows.start), places, slots)
    given = window(rows.tokens, rows.start, width)
    hidden, stored = run_with_canvases(model, given, slots, Cache(keys, rows.start, decoding.stored))

    # A lone canvas follows on from the clean token, so both share one reading of the output matrix.
    logits = model.logits(hidden[:, : width if verifies else None])
    chosen = _choose(rules, rows, logits[:, :width], rows.start + 1)
    agrees = jnp.cumsum(given[:, 1:] != chosen[:, :-1], axis=1) == 0
    accepted = agrees.sum(axis=1)
    after = _commit(rows, chosen, accepted + 1, rules)
    if verifies:
        # A draft is on offer unless the answer ends before it. A first pass has none yet.
        is_offered = (rows.start[:, None] + 1 + jnp.arange(size) < after.end[:, None]) & (rows.forwards > 0)[:, None]
        is_offered &= rows.unfinished[:, None]
        after = after._replace(offered=rows.offered + is_offered, accepted=rows.accepted + (is_offered & agrees))
    if drafts:
        guesses = model.logits(window(hidden, width + accepted * size, size)) if verifies else logits[:, 1:]
        after = after._replace(tokens=_with_drafts(rules, after, guesses))
    return Decoding(after, stored)


def _with_drafts(rules: Rules, rows: Rows, logits: Array) -> Array:
    """The rows' tokens, with drafts from a canvas's logits. They are chosen in turn, so each can follow on the last."""

    def add_draft(slot: Array, tokens: Array) -> Array:
        position = rows.start + 1 + slot
        bonus = jax.vmap(partial(ngram_bonus, vocab_size=logits.shape[-1]))(tokens, position)
        return _written(tokens, _choose(rules, rows, (logits[:, slot] + bonus)[:, None], position), position)

    return jax.lax.fori_loop(0, logits.shape[1], add_draft, rows.tokens)


def _choose(rules: Rules, rows: Rows, logits: Array, first: Array) -> Array:
    """Tokens [batch, n] for the positions from `first` on. Plain decoding numbers its draws from the prompt's end."""

    def choose(logits: Array, key: Array, number: Array) -> Array:
        return rules.policy.propose(logits[None], jax.random.fold_in(key, number))[0][0]

    numbers = (first - rows.prompt_length)[:, None] + jnp.arange(logits.shape[1])
    return jax.vmap(jax.vmap(choose, (0, None, 0)))(logits, rows.key, numbers)


def _commit(rows: Rows, chosen: Array, count: Array, rules: Rules) -> Rows:
    """Keep the first `count` of the base's choices [batch, n]. A finished row stays where it is."""
    start = rows.start + count * rows.unfinished
    position = rows.start[:, None] + 1 + jnp.arange(chosen.shape[1])
    stops = (position <= start[:, None]) & jnp.isin(chosen, rules.stop_ids)
    return rows._replace(
        tokens=_written(rows.tokens, chosen, rows.start + 1),
        is_open=jnp.arange(rows.tokens.shape[1]) > start[:, None],
        start=start,
        end=jnp.minimum(rows.end, jnp.where(stops, position + 1, rows.end[:, None]).min(axis=1)),
        forwards=rows.forwards + rows.unfinished,
    )


def _written(x: Array, new: Array, first: Array) -> Array:
    return jax.vmap(partial(jax.lax.dynamic_update_slice_in_dim, axis=0))(x, new.astype(x.dtype), first)
