"""The batch: a plain dict of [rows, slots] arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from blockzoo.contracts.settings import DiffusionSettings, grid_of
from blockzoo.contracts.slots import CLEAN, PADDING, Slots
from blockzoo.errors import BlockzooError

Batch = dict[str, Any]
Segment = dict[str, np.ndarray]  # one example's slots: the fields of a batch, as [slots], but those that packing adds

FIELDS = {
    "token_ids": np.int32,  # the input, after corruption
    "target_ids": np.int32,  # the token that belongs in this very slot; never shifted
    "example": np.int32,
    "position": np.int32,
    "block": np.int32,
    "canvas": np.int32,
    "validity_mask": np.bool_,
    "completion_mask": np.bool_,
    "corruption_mask": np.bool_,
    "targets_loss_mask": np.float32,
}


def collate(rows: Sequence[Sequence[Segment]], batch_size: int, row_length: int) -> Batch:
    batch: Batch = {name: np.zeros((batch_size, row_length), dtype) for name, dtype in FIELDS.items()}
    batch["example"][:] = PADDING
    for row, segments in enumerate(rows):
        end = 0
        for example, segment in enumerate(segments):
            start, end = end, end + len(segment["token_ids"])
            for name, values in {**segment, "example": example, "validity_mask": True}.items():
                batch[name][row, start:end] = values
    return batch


def slots_of(batch: Batch) -> Slots:
    example = jnp.where(batch["validity_mask"], batch["example"], PADDING)
    return Slots(example, *(jnp.asarray(batch[name]) for name in ("position", "block", "canvas")))


def weights_of(batch: Batch) -> jax.Array:
    return jnp.where(batch["validity_mask"], batch["targets_loss_mask"], 0).astype(jnp.float32)


def check_batch(batch: Batch, diffusion: DiffusionSettings | None, vocab_size: int) -> None:
    """Check the fields and their shapes, and outside `jit` their values too."""
    fix = "Build batches with blockzoo.batches, from the model that is to be trained."
    if missing := [name for name in FIELDS if not isinstance(batch, Mapping) or batch.get(name) is None]:
        raise BlockzooError(f"The batch lacks {', '.join(missing)}. No mask is guessed from token values. {fix}")
    shapes = {name: np.shape(batch[name]) for name in FIELDS}
    if len(set(shapes.values())) > 1 or len(shapes["token_ids"]) != 2:
        raise BlockzooError(f"All fields of a batch must have one shape, [rows, slots], but they have {shapes}. {fix}")
    if any(isinstance(batch[name], jax.core.Tracer) for name in FIELDS):
        return
    for fault, slots in faults(batch, diffusion, vocab_size).items():
        if slots.any():
            raise BlockzooError(f"The batch has {fault}. {fix}")


def faults(batch: Batch, diffusion: DiffusionSettings | None, vocab_size: int) -> dict[str, Any]:
    """Each way in which a batch can contradict itself or the model, with the slots where it does."""
    size, offset = grid_of(diffusion)
    tokens, targets, position, weights = (batch[name] for name in _VALUES)
    valid, corrupted, scored = batch["validity_mask"] != 0, batch["corruption_mask"] != 0, weights != 0
    seed = position % size < offset
    outside = (tokens < 0) | (tokens >= vocab_size) | (targets < 0) | (targets >= vocab_size)
    mask_id = diffusion.mask_token_id if diffusion else -1
    return {
        "a token id outside the vocabulary": outside,
        "a negative or non-finite weight in targets_loss_mask": ~((weights >= 0) & (weights < np.inf)),
        "padding that is scored or corrupted": ~valid & (scored | corrupted),
        "blocks of another size than the model's": valid & (batch["block"] != position // size),
        "a canvas, but the model is causal": valid & (batch["canvas"] != CLEAN) & (diffusion is None),
        "a corrupted seed": corrupted & seed,
        "a corrupted slot that does not hold the mask token": corrupted & (tokens != mask_id),
        "a scored token that its own prediction can see": scored & ~corrupted & ~seed,
        "a scored token with no output to be read from": scored & (position < offset),
    }


_VALUES = ("token_ids", "target_ids", "position", "targets_loss_mask")
