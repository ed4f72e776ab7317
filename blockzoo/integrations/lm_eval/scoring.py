"""The log-likelihoods of continuations, from packed rows of one shape."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from tqdm import tqdm

from blockzoo.data.batch import Batch, collate
from blockzoo.data.packing import pack
from blockzoo.errors import BlockzooError
from blockzoo.integrations.lm_eval.layouts import Layout, Pair, Piece
from blockzoo.models.base import Model
from blockzoo.objectives.token_loss import aligned_outputs
from blockzoo.sharding.mesh import ROWS, device_count, mesh_of, use_mesh
from blockzoo.sharding.specs import constrain
from blockzoo.training.device_batch import BatchPlacer

_MIN_ROW = 512
_ROW_MULTIPLE = 256


def score(model: Model, layout: Layout, pairs: Sequence[Pair], *, quiet: bool) -> list[tuple[float, bool]]:
    """For each pair, the continuation's log-likelihood, and whether it is the greedy one."""
    longest = max(map(layout.row_slots, pairs), default=0)
    row_length = max(_MIN_ROW, longest + -longest % _ROW_MULTIPLE)
    totals, is_greedy, unseen = np.zeros(len(pairs)), np.ones(len(pairs), bool), set(range(len(pairs)))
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
    (graph, state), mesh = nnx.split(model.without_origin()), mesh_of(model)
    at_once = device_count(ROWS, mesh) * max(model.backend.evaluation_slots // row_length, 1)
    placer = BatchPlacer(mesh, at_once, row_length, model.backend.attention_tile)
    packed = pack(pieces, lambda piece: len(piece.pair), row_length)
    while rows := list(islice(packed, at_once)):
        batch = collate([list(map(_marked, row)) for row in rows], at_once, row_length)
        with use_mesh(mesh):
            log_probs, is_top = (placer.restored(np.asarray(x)) for x in _slot_scores(graph, state, placer.put(batch)))
        for number, row in enumerate(rows):
            for index, piece in enumerate(row):
                own = batch["example"][number] == index
                yield piece, log_probs[number, own], is_top[number, own]


def _marked(piece: Piece) -> dict[str, np.ndarray]:
    """The device only has to know which slots need logits. The weights are applied afterwards, in float64."""
    return piece.segment | {"targets_loss_mask": (piece.segment["targets_loss_mask"] > 0) | piece.decides_greedy}


@partial(jax.jit, static_argnums=0)
def _slot_scores(graph: nnx.GraphDef, state: nnx.State, batch: Batch) -> tuple[Array, Array]:
    """[rows, slots]: the log-probability of each marked slot's token, and whether it is the likeliest.

    As in `ops/cross_entropy.py`, only marked slots get logits, a chunk at a time.
    """
    model = nnx.merge(graph, state)
    shape, marked = batch["target_ids"].shape, batch["targets_loss_mask"].ravel() != 0
    hidden, targets = aligned_outputs(model, batch)[0].reshape(marked.size, -1), batch["target_ids"].ravel()
    table, size = model.unembedding.astype(hidden.dtype), min(model.backend.loss_chunk, marked.size)
    order = jnp.argsort(~marked, stable=True)

    def add_chunk(index: Array, results: tuple[Array, Array]) -> tuple[Array, Array]:
        chosen = jax.lax.dynamic_slice_in_dim(order, index * size, size)  # the last may overlap the one before
        logits = model.config.transform_logits(jnp.matmul(table, hidden[chosen].T, preferred_element_type=jnp.float32))
        log_probs = jnp.take_along_axis(jax.nn.log_softmax(logits, axis=0), targets[chosen][None], axis=0)[0]
        if model.diffusion:  # the sampler never writes the mask token
            logits = logits.at[model.diffusion.mask_token_id].set(-jnp.inf)
        is_top = logits.argmax(axis=0) == targets[chosen]
        return results[0].at[chosen].set(jnp.where(marked[chosen], log_probs, 0)), results[1].at[chosen].set(is_top)

    empty = jnp.zeros(marked.size, jnp.float32), jnp.zeros_like(marked)
    log_probs, is_top = jax.lax.fori_loop(0, -(-marked.sum() // size), add_chunk, empty)
    return constrain(log_probs.reshape(shape)), constrain(is_top.reshape(shape))  # replicated
