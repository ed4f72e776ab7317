"""Build and check a training batch, which is a plain dict of [rows, slots] arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from blockzoo.contracts.settings import DiffusionSettings, grid_of
from blockzoo.contracts.slots import CLEAN, PADDING, Slots
from blockzoo.errors import BlockzooError

Batch = dict[str, Any]
Segment = dict[str, np.ndarray]  # one example: a batch's fields as [slots], without "example" and "validity_mask"

FIELDS = {
    "token_ids": np.int32,  # the model's input, with the mask token in corrupted slots
    "target_ids": np.int32,  # the true token of the same slot; in a draft canvas, that of the next position
    "example": np.int32,  # this field and the next three are those of `Slots`
    "position": np.int32,
    "block": np.int32,
    "canvas": np.int32,
    "validity_mask": np.bool_,  # the slot is not padding
    "completion_mask": np.bool_,  # the token is part of an answer
    "corruption_mask": np.bool_,  # the input was replaced by the mask token
    "targets_loss_mask": np.float32,  # the token's weight in the loss; 0 if it is not scored
}
# Only a replayed generation has these two: what each scored token had when it was committed, and at what temperature.
LOGPROBS = "logprobs"
TEMPERATURE = "temperature"


def fields_with(extra: Sequence[str]) -> dict[str, Any]:
    """The type of each field. An objective's own ones are float32."""
    return FIELDS | dict.fromkeys(extra, np.float32)


def collate(rows: Sequence[Sequence[Segment]], batch_size: int, row_length: int, extra: Sequence[str] = ()) -> Batch:
    """Writes each row's examples one after another, and pads the batch to [batch_size, row_length]."""
    batch: Batch = {name: np.zeros((batch_size, row_length), dtype) for name, dtype in fields_with(extra).items()}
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
    """[rows, slots]: each slot's weight in the loss, which is 0 for padding."""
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
    """Maps each way in which a batch can be invalid to a [rows, slots] mask of the slots that have that fault."""
    size, offset = grid_of(diffusion)
    tokens = batch["token_ids"]
    targets = batch["target_ids"]
    position = batch["position"]
    weights = batch["targets_loss_mask"]
    valid = batch["validity_mask"] != 0
    corrupted = batch["corruption_mask"] != 0
    scored = weights != 0
    is_seed = position % size < offset
    outside = (tokens < 0) | (tokens >= vocab_size) | (targets < 0) | (targets >= vocab_size)
    mask_id = diffusion.mask_token_id if diffusion else -1
    return {
        "a token id outside the vocabulary": outside,
        "a negative or non-finite weight in targets_loss_mask": ~((weights >= 0) & (weights < np.inf)),
        "padding that is scored or corrupted": ~valid & (scored | corrupted),
        "blocks of another size than the model's": valid & (batch["block"] != position // size),
        "a canvas, but the model is causal": valid & (batch["canvas"] != CLEAN) & (diffusion is None),
        "a corrupted seed": corrupted & is_seed,
        "a corrupted slot that does not hold the mask token": corrupted & (tokens != mask_id),
        "a scored token that its own prediction can see": scored & ~corrupted & ~is_seed,
        "a scored token with no output to be read from": scored & (position < offset),
    }
