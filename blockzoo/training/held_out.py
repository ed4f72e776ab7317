"""Held-out loss: the causal one, or for a diffusion model the upper bound on its negative log-likelihood."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import NamedTuple

import jax
import numpy as np
from flax import nnx

from blockzoo.data.batch import Batch, Segment, collate
from blockzoo.data.canvases import canvas_blocks, lay_out, with_canvases
from blockzoo.data.example import Example
from blockzoo.data.noise import all_noise, draw_noise
from blockzoo.data.packing import pack
from blockzoo.data.store import ExampleStore
from blockzoo.errors import BlockzooError
from blockzoo.models.base import Model
from blockzoo.objectives.token_loss import scores
from blockzoo.ops.backend import on_cpu
from blockzoo.options.training import EvalOptions
from blockzoo.sharding.mesh import ROWS, device_count, mesh_of, use_mesh
from blockzoo.sharding.specs import constrain
from blockzoo.training.device_batch import BatchPlacer

_MAX_EXACT_BLOCK = 8
_MIN_ROW = 512

Progress = Callable[[int, int], None]  # examples done, and all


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
    draws: int = 0  # if sampled, the segment ends with this many draws of each block, one after another


class Evaluator:
    def __init__(self, store: ExampleStore, options: EvalOptions) -> None:
        self._store, self._builder, self._options = store, store.builder, options
        size = self._builder.grid.block_size
        if options.exact and size > _MAX_EXACT_BLOCK:
            raise BlockzooError(
                f"--exact sums over every mask pattern, which is too many at a block of {size}. "
                f"It works up to {_MAX_EXACT_BLOCK}. Leave it out, and raise --samples for a smaller error."
            )
        # Room for any example's history, and all the draws of one block.
        longest = max(store.slots) + (options.samples * size if self._builder.diffusion else 0)
        self._row_length = max(_MIN_ROW, 64 * math.ceil(longest / 64))

    def __call__(self, model: Model, progress: Progress | None = None) -> Evaluation:
        total = variance = 0.0
        for row, example, losses in self._row_losses(model):
            total += losses.sum()
            variance += sum(self._variance(piece, losses[example == index]) for index, piece in enumerate(row))
            if progress:
                progress(row[0].example, len(self._store))
        if not math.isfinite(total):
            raise BlockzooError("The held-out loss is not finite. Check the model's weights for NaN or infinity.")
        tokens = sum(map(self._builder.scored_tokens, self._store))
        loss = float(total / tokens)
        return Evaluation(
            loss=loss,
            perplexity=math.exp(min(loss, 700)),
            tokens=tokens,
            standard_error=math.sqrt(variance) / tokens,
            is_bound=self._builder.diffusion is not None,
        )

    def _row_losses(self, model: Model) -> Iterator[tuple[list[_Piece], np.ndarray, np.ndarray]]:
        """Each row's pieces, and for its slots the number of their piece and their weighted loss."""
        (graph, state), mesh = nnx.split(model), mesh_of(model)
        at_once = device_count(ROWS, mesh) * (1 if on_cpu() else max(4096 // self._row_length, 1))
        placer = BatchPlacer(mesh, at_once, self._row_length)
        packed = pack(self._pieces(), lambda piece: len(piece.segment["token_ids"]), self._row_length)
        while rows := list(islice(packed, at_once)):
            batch = collate([[piece.segment for piece in row] for row in rows], at_once, self._row_length)
            with use_mesh(mesh):
                losses = placer.restored(np.asarray(_slot_losses(graph, state, placer.put(batch)), np.float64))
            yield from zip(rows, batch["example"], losses * batch["targets_loss_mask"], strict=False)

    def _pieces(self) -> Iterator[_Piece]:
        for index, example in enumerate(self._store):
            rng = np.random.default_rng([self._options.seed, index])
            if self._builder.diffusion is None:
                yield _Piece(index, lay_out(example, self._builder, rng))
            else:
                yield from self._canvas_pieces(index, example, rng)

    def _canvas_pieces(self, index: int, example: Example, rng: np.random.Generator) -> Iterator[_Piece]:
        """Many canvases of a block share one clean history. Those that overflow a row get another copy of it."""
        blocks = canvas_blocks(example, self._builder)
        draws = 0 if self._options.exact else self._options.samples
        if draws:
            which = np.repeat(np.arange(len(blocks.position)), draws)
            masked, weights = draw_noise(blocks.eligible[which], "elbo", 0, rng)
            weights = weights / draws
        else:
            which, (masked, weights) = all_noise(blocks.eligible)
        weights = weights + blocks.seed[which] / np.bincount(which)[which, None]  # a seed counts once in all

        room = (self._row_length - len(example.token_ids)) // self._builder.grid.block_size
        room -= room % max(draws, 1)
        for first in range(0, len(which), room):
            part = slice(first, first + room)
            canvases = blocks.take(which[part])
            history = int(canvases.position[-1, 0])
            segment = with_canvases(example, self._builder, canvases, masked[part], weights[part], history)
            yield _Piece(index, segment, draws)

    def _variance(self, piece: _Piece, losses: np.ndarray) -> float:
        """Of the piece's summed loss, estimated from how the draws of each block differ."""
        if not piece.draws:
            return 0.0
        by_draw = np.bincount(piece.segment["canvas"], losses)[1:].reshape(-1, piece.draws)
        return float(piece.draws * by_draw.var(axis=1, ddof=1).sum())


@partial(jax.jit, static_argnums=0)
def _slot_losses(graph: nnx.GraphDef, state: nnx.State, batch: Batch) -> jax.Array:
    return constrain(scores(nnx.merge(graph, state), batch)[0].per_slot)  # whole, for every host
