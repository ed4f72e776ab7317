"""blockzoo's batches as the peer takes them, with all indices worked out before its clock starts."""

import numpy as np

from blockzoo.contracts.slots import CLEAN, Slots, source_slots
from blockzoo.data.batches.batch import slots_of
from blockzoo.ops.backend import GPU


def head_of(task):
    """The sizes of the head that the task trains, if it does."""
    if not task.objective.imitates_base:
        return None
    head = task.objective.head_config(task.metadata)
    return {"target_layer_ids": head.target_layer_ids, "layers": head.num_hidden_layers, "rank": head.markov_rank}


def microbatches(task, batch):
    """Of as many slots as blockzoo's. The weights of all come to 1."""
    rows = GPU.micro_batch_slots // batch["token_ids"].shape[1]
    lay_out = _for_head if task.objective.imitates_base else _for_model
    starts = range(0, len(batch["token_ids"]), rows)
    parts = [lay_out(task, {name: x[at : at + rows] for name, x in batch.items()}) for at in starts]
    total = sum(part["weights"].sum() for part in parts)
    return [part | {"weights": (part["weights"] / total).astype(np.float32)} for part in parts]


def _for_model(task, batch):
    slots, weights = slots_of(batch), np.asarray(task.objective.weighted(batch)["targets_loss_mask"])
    rows, length = weights.shape
    sources = np.array(source_slots(slots, offset=1))
    if task.metadata.self_draft:  # a draft slot predicts its own target
        sources = np.where(batch["canvas"] == CLEAN, sources, np.arange(length))
    scored = weights != 0
    return {
        "token_ids": batch["token_ids"],
        "slots": np.array(slots),
        "sources": (sources + length * np.arange(rows)[:, None])[scored],
        "targets": batch["target_ids"][scored].astype(np.int64),
        "weights": weights[scored],
    }


def _for_head(task, batch):
    """Each row is one example, so all have as many blocks."""
    (rows, length), size = batch["token_ids"].shape, task.objective.slots
    starts = np.nonzero(batch["targets_loss_mask"])[1].reshape(rows, -1)
    anchors = Slots(*(np.take_along_axis(np.asarray(field), starts, 1) for field in slots_of(batch)))
    sources = starts[..., None] + np.arange(size)
    block_ids = np.zeros_like(sources)
    block_ids[..., 0] = np.take_along_axis(batch["token_ids"], starts, 1)
    return {
        "token_ids": batch["token_ids"],
        "slots": np.array(slots_of(batch)),
        "block_ids": block_ids.reshape(rows, -1),
        "block_slots": np.array(anchors.draft_canvases(size)),
        "sources": (np.minimum(sources, length - 1) + length * np.arange(rows)[:, None, None]).ravel(),
        "weights": ((sources < length - 1) * task.objective.slot_decay ** np.arange(size)).ravel(),
    }
