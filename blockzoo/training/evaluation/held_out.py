"""The loss on held-out data: the objective's own loss, summed over the segments that its row builder lays out."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from flax import nnx

from blockzoo.data.batches.batch import Batch, Segment, collate
from blockzoo.data.batches.packing import pack
from blockzoo.data.batches.store import ExampleStore
from blockzoo.errors import BlockzooError
from blockzoo.models.base import Model
from blockzoo.objectives.base import Objective
from blockzoo.options.training import EvalOptions
from blockzoo.sharding.mesh import ROWS, device_count, mesh_of, use_mesh
from blockzoo.sharding.specs import constrain
from blockzoo.training.step.device_batch import BatchPlacer

P = TypeVar("P")

_MIN_ROW = 512

Progress = Callable[[int, int], None]  # gets the count of examples that are done, and of all


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    loss: float  # nats for each real token in scope
    perplexity: float
    tokens: int
    standard_error: float  # of `loss`, from the sampled masks; 0 when nothing is sampled
    is_bound: bool


class _Piece(NamedTuple):
    example: int
    segment: Segment
    draws: int  # as in `HeldOutSegment`


class Evaluator:
    def __init__(self, objective: Objective, store: ExampleStore, options: EvalOptions) -> None:
        self._objective = objective
        self._store = store
        self._builder = store.builder
        self._options = options
        longest = max(store.slots) + self._builder.held_out_slots(options)
        self._row_length = max(_MIN_ROW, 64 * math.ceil(longest / 64))

    def __call__(self, model: Model, progress: Progress | None = None) -> Evaluation:
        total = variance = 0.0
        slot_losses = partial(_slot_losses, self._objective)
        rows = score_packed(model, self._pieces(), lambda piece: piece.segment, self._row_length, slot_losses)
        for row, fields, (per_slot,) in rows:
            losses = per_slot.astype(np.float64) * fields["targets_loss_mask"]
            example = fields["example"]
            total += losses.sum()
            variance += sum(self._variance(piece, losses[example == index]) for index, piece in enumerate(row))
            if progress:
                progress(row[0].example, len(self._store))
        if not math.isfinite(total):
            raise BlockzooError("The held-out loss is not finite. Check the model's weights for NaN or infinity.")
        tokens = sum(map(self._builder.scored_count, self._store))
        loss = float(total / tokens)
        return Evaluation(
            loss=loss,
            perplexity=math.exp(min(loss, 700)),
            tokens=tokens,
            standard_error=math.sqrt(variance) / tokens,
            is_bound=self._objective.held_out_is_bound,
        )

    def _pieces(self) -> Iterator[_Piece]:
        for index, example in enumerate(self._store):
            rng = np.random.default_rng([self._options.seed, index])
            for segment, draws in self._builder.lay_out_held_out(example, self._options, self._row_length, rng):
                yield _Piece(index, segment, draws)

    def _variance(self, piece: _Piece, losses: np.ndarray) -> float:
        """The variance of the piece's summed loss, estimated from how the draws of each block differ."""
        if not piece.draws:
            return 0.0
        by_draw = np.bincount(piece.segment["canvas"], losses)[1:].reshape(-1, piece.draws)
        return float(piece.draws * by_draw.var(axis=1, ddof=1).sum())


def score_packed(
    model: Model,
    pieces: Iterator[P],
    segment_of: Callable[[P], Segment],
    row_length: int,
    score: Callable[..., Sequence[jax.Array]],
) -> Iterator[tuple[list[P], Batch, list[np.ndarray]]]:
    """Packs the pieces into rows, and calls `score(graph, state, batch)`, which gives arrays [rows, slots].

    The arrays must be replicated. For each row, this yields its pieces, its fields, and its part of each array.
    """
    graph, state = nnx.split(model.without_origin())
    mesh = mesh_of(model)
    at_once = device_count(ROWS, mesh) * max(model.backend.evaluation_slots // row_length, 1)
    placer = BatchPlacer(mesh, at_once, row_length, model.backend.attention_tile)
    packed = pack(pieces, lambda piece: len(segment_of(piece)["token_ids"]), row_length)
    while rows := list(islice(packed, at_once)):
        batch = collate([list(map(segment_of, row)) for row in rows], at_once, row_length)
        with use_mesh(mesh):
            results = [placer.restored(np.asarray(x)) for x in score(graph, state, placer.put(batch))]
        for number, row in enumerate(rows):
            yield row, {name: field[number] for name, field in batch.items()}, [x[number] for x in results]


@partial(jax.jit, static_argnums=(0, 1))
def _slot_losses(objective: Objective, graph: nnx.GraphDef, state: nnx.State, batch: Batch) -> list[jax.Array]:
    return [constrain(objective.loss(nnx.merge(graph, state), batch).per_slot)]  # replicated, for every host
