"""From a drafter's proposal to a tree of its likeliest continuations.

Shapes: b rows, n nodes, k slots, w parents at a depth, c children of a parent, t tokens of a row.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.ancestry import NONE
from blockzoo.generation.decoders.base import Sequences, window
from blockzoo.generation.drafters.ngram import with_prompt_lookup
from blockzoo.generation.drafters.proposal import Proposal
from blockzoo.generation.sampling.sampler import SamplingParams, penalise, perturbed, top_k

_MAX_CHILDREN = 16


class Tree(NamedTuple):
    """Each field is [b, n]. Node 0 is the root, a row's newest token, and the others follow by depth."""

    tokens: Array
    parent: Array  # the index of an earlier node, or NONE for the root
    is_draft: Array  # False for the root, and for the nodes that only fill the shape


class _Beam(NamedTuple):
    """The nodes of one depth that get children."""

    scores: Array  # [b, w]: the log-probability of each one's path
    number: Array  # [b, w]: among all candidates, which count from the root's 0
    tokens: Array  # [b, w, t]: the row, with the node's path written into it


def grow_tree(
    proposal: Proposal, size: int, sequences: Sequences, params: SamplingParams, *, looks_up_prompt: bool
) -> Tree:
    """The root and the `size` likeliest nodes that a beam search meets. No node is likelier than its parent."""
    rows, depth, _ = proposal.logits.shape
    width = min(math.isqrt(size) + 2, size)
    children = min(size, max(_MAX_CHILDREN, math.ceil(size / depth)), proposal.vocab_size)
    row = jnp.arange(rows)[:, None]
    in_context = (jnp.arange(sequences.tokens.shape[1]) <= sequences.start[:, None])[:, None]

    def expand(beam: _Beam, slot: Array) -> tuple[_Beam, tuple[Array, Array, Array]]:
        position = sequences.start + 1 + slot
        parents = jnp.take_along_axis(beam.tokens, position[:, None, None] - 1, axis=2)[..., 0]
        logits = proposal.children(slot, parents).by_token(proposal.vocab_size)
        if looks_up_prompt:
            logits = jax.vmap(with_prompt_lookup, (1, 1, None), 1)(logits, beam.tokens, position)
        logits = penalise(params, logits, sequences.tokens, in_context, sequences.prompt_length)
        # The model's choice will get the same noise, so a token that the noise favours is that much likelier.
        logits = perturbed(params, logits, draw=(position - sequences.prompt_length)[:, None], in_logits=True)
        best, token_ids = top_k(logits, children)
        scores = beam.scores[..., None] + jnp.minimum(best - jax.nn.logsumexp(logits, axis=-1, keepdims=True), 0)
        scores = jnp.where(jnp.isnan(scores), -jnp.inf, scores).reshape(rows, -1)
        token_ids = token_ids.reshape(rows, -1)

        kept_scores, kept = jax.lax.top_k(scores, width)
        paths = (
            beam.tokens[row, kept // children].at[row, jnp.arange(width), position[:, None]].set(token_ids[row, kept])
        )
        following = _Beam(kept_scores, 1 + slot * width * children + kept, paths)
        return following, (scores, token_ids, jnp.repeat(beam.number, children, axis=1))

    root = _Beam(
        jnp.full((rows, width), -jnp.inf).at[:, 0].set(0),
        jnp.zeros((rows, width), jnp.int32),
        jnp.repeat(sequences.tokens[:, None], width, axis=1),
    )
    by_depth = jax.lax.scan(expand, root, jnp.arange(depth))[1]
    of_root = jnp.zeros((rows, 1)), window(sequences.tokens, sequences.start, 1), jnp.zeros((rows, 1), jnp.int32)
    scores, token_ids, parent_numbers = (
        jnp.concatenate([first, others.swapaxes(0, 1).reshape(rows, -1)], axis=1)
        for first, others in zip(of_root, by_depth, strict=True)
    )
    # Of equal scores the earlier is taken, so a node's parent is always taken too.
    numbers = jnp.sort(jax.lax.top_k(scores, 1 + size)[1], axis=1)
    is_draft = jnp.isfinite(scores[row, numbers]) & (numbers > 0)
    parent = (numbers[:, None] < parent_numbers[row, numbers][..., None]).sum(axis=2)
    return Tree(token_ids[row, numbers], jnp.where(is_draft, parent, 0).at[:, 0].set(NONE), is_draft)
