"""The log-likelihoods of continuations, from packed rows of one shape."""

from collections.abc import Iterator, Sequence
from functools import partial

import jax
import numpy as np
from flax import nnx
from jax import Array
from tqdm import tqdm

from blockzoo.data.batches.batch import Batch
from blockzoo.errors import BlockzooError
from blockzoo.integrations.lm_eval.layouts import Layout, Pair, Piece
from blockzoo.models.base import Model
from blockzoo.objectives.predictions import aligned_outputs, picked, without_mask_token
from blockzoo.ops.scored_slots import at_scored_slots
from blockzoo.sharding.specs import constrain
from blockzoo.training.evaluation.held_out import score_packed

_MIN_ROW = 512
_ROW_MULTIPLE = 256


def score(model: Model, layout: Layout, pairs: Sequence[Pair], *, quiet: bool) -> list[tuple[float, bool]]:
    """For each pair, the continuation's log-likelihood, and whether it is the greedy one."""
    longest = max(map(layout.row_slots, pairs), default=0)
    row_length = max(_MIN_ROW, longest + -longest % _ROW_MULTIPLE)
    totals = np.zeros(len(pairs))
    is_greedy = np.ones(len(pairs), bool)
    unseen = set(range(len(pairs)))
    with tqdm(total=len(pairs), desc="Scoring", disable=quiet) as progress:
        for piece, log_probs, is_top in _run(model, layout.pieces(pairs, row_length), row_length):
            np.add.at(totals, piece.pair, log_probs * piece.segment["targets_loss_mask"])
            is_greedy[piece.pair[piece.decides_greedy & ~is_top]] = False
            unseen.difference_update(piece.pair.tolist())
            progress.update(len(pairs) - len(unseen) - progress.n)
    if np.isnan(totals).any():
        raise BlockzooError("A log-likelihood is not a number. Check the model's weights for NaN or infinity.")
    return list(zip(totals.tolist(), is_greedy.tolist(), strict=True))


def _run(model: Model, pieces: Iterator[Piece], row_length: int) -> Iterator[tuple[Piece, np.ndarray, np.ndarray]]:
    """Each piece, with its part of what `_slot_scores` gives."""
    for row, fields, (log_probs, is_top) in score_packed(model, pieces, _marked, row_length, _slot_scores):
        for index, piece in enumerate(row):
            own = fields["example"] == index
            yield piece, log_probs[own], is_top[own]


def _marked(piece: Piece) -> dict[str, np.ndarray]:
    """The piece's segment, with a mark at each slot that needs logits. Its weights are applied later, in float64."""
    return piece.segment | {"targets_loss_mask": (piece.segment["targets_loss_mask"] > 0) | piece.decides_greedy}


@partial(jax.jit, static_argnums=0)
def _slot_scores(graph: nnx.GraphDef, state: nnx.State, batch: Batch) -> tuple[Array, Array]:
    """[rows, slots]: the log-probability of each marked slot's token, and whether it is the likeliest."""
    model = nnx.merge(graph, state)

    def of_chunk(hidden: Array, targets: Array) -> tuple[Array, Array]:
        logits = model.logits_by_token(hidden)
        is_top = without_mask_token(model, logits).argmax(axis=0) == targets
        return picked(jax.nn.log_softmax(logits, axis=0), targets), is_top

    inputs = aligned_outputs(model, batch)[0], batch["target_ids"]
    scores = at_scored_slots(of_chunk, batch["targets_loss_mask"] != 0, *inputs, chunk=model.backend.loss_chunk)
    return jax.tree.map(constrain, scores)  # replicated
