"""Speculative decoding with a tree of drafts, which one pass verifies.

A node sees the cache and its ancestors, so the model's choice after it is that of plain decoding after its path.
Shapes: b rows, n nodes, k slots, v vocabulary.
"""

from dataclasses import dataclass

import jax.numpy as jnp
from jax import Array

from blockzoo.contracts.ancestry import ancestors, tree_slots
from blockzoo.contracts.settings import Grid
from blockzoo.generation.decoders.base import DecodeState, Sequences
from blockzoo.generation.decoders.speculative import DRAFT, SpeculativeDecoder, with_choices
from blockzoo.generation.drafters.proposal import Proposal
from blockzoo.generation.drafters.tree import Tree, grow_tree
from blockzoo.generation.sampling.sampler import SamplingParams, penalise, sample
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.types import Schedule


@dataclass(frozen=True, kw_only=True)
class TreeDecoder(SpeculativeDecoder):
    """A step drafts as under `separate`, and then verifies. A slot of its counts is a depth of the tree."""

    schedule: Schedule = "tree"
    size: int  # the drafts in a tree

    def chain(self) -> SpeculativeDecoder:
        return SpeculativeDecoder(self.drafter, "separate", self.limit)

    def guided(self) -> SpeculativeDecoder:
        """A grammar gives its masks along one path."""
        return self.chain().guided()

    def slots(self, grid: Grid) -> int:
        return 1 + max(self.size, self._drafter.canvas_size)

    def step(self, model: LanguageModel, state: DecodeState, params: SamplingParams) -> DecodeState:
        drafter = self._drafter
        if drafter.own_slots:
            proposal, cache = drafter.propose(model, state.sequences, state.cache)
            state = state._replace(cache=cache)
        else:
            state, canvas_logits, _ = self._verified(model, params, DRAFT, state)
            proposal = Proposal(canvas_logits.shape[-1], canvas_logits)
        tree = grow_tree(proposal, self.size, state.sequences, params, looks_up_prompt=drafter.looks_up_prompt)
        return self._verify_tree(model, params, state, tree)

    def _verify_tree(self, model: LanguageModel, params: SamplingParams, state: DecodeState, tree: Tree) -> DecodeState:
        before = state.sequences
        nodes = tree_slots(before.start, tree.parent)
        depth = nodes.position - before.start[:, None]
        output = self._drafter.run(model, tree.tokens, nodes, state.cache)
        logits = model.logits(output.hidden)
        # [b, n, n]: the drafts from below the root down to each node
        on_path = (ancestors(nodes, nodes) | jnp.eye(1 + self.size, dtype=bool)) & (depth > 0)[:, None]
        choices = _choices(before, tree, on_path, nodes.position, logits, params)

        # Siblings differ, so the accepted nodes form one path.
        is_right = tree.is_draft & (tree.tokens == jnp.take_along_axis(choices, jnp.maximum(tree.parent, 0), axis=1))
        is_accepted = (is_right[:, None] | ~on_path).all(axis=2)
        row = jnp.arange(len(choices))[:, None]
        path = jnp.argsort(~is_accepted, axis=1, stable=True)[:, : 1 + self.draft_count]
        ready = jnp.where(tree.is_draft, depth, 0).max(axis=1)
        after, _ = with_choices(state, choices[row, path], logits[row, path], ready, is_accepted.sum(axis=1) - 1)
        return after._replace(cache=output.cache.commit(is_accepted & before.unfinished[:, None], is_chain=False))


def _choices(
    sequences: Sequences, tree: Tree, on_path: Array, position: Array, logits: Array, params: SamplingParams
) -> Array:
    """[b, n]: the model's token after each node, with the penalties and random numbers of plain decoding."""
    in_context = jnp.arange(sequences.tokens.shape[1]) <= sequences.start[:, None, None]
    is_seen = jnp.concatenate([jnp.repeat(in_context, on_path.shape[1], axis=1), on_path], axis=2)
    tokens = jnp.concatenate([sequences.tokens, tree.tokens], axis=1)
    logits = penalise(params, logits, tokens, is_seen, sequences.prompt_length)
    return sample(params, logits, draw=position + 1 - sequences.prompt_length[:, None])
