"""Next-token loss and draft canvases on one set of weights, so that the model drafts for itself.

Clean tokens are causal, and never see a canvas. A canvas is k masks after an anchor. It sees itself and the clean
tokens up to the anchor, and its slot at position p predicts token p + 1, as a clean token there would.
"""

import math
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.checkpoints.diffusion import refuse_diffusion_options, resolve_self_draft
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.slots import CLEAN
from blockzoo.data.batches.batch import Batch, Segment, slots_of, weights_of
from blockzoo.data.batches.canvases import corrupted
from blockzoo.data.batches.row_builder import RowBuilder
from blockzoo.data.example import Example
from blockzoo.layers.stack import ModelOutput
from blockzoo.models.base import Model
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.base import Loss, Objective
from blockzoo.ops.cross_entropy import align
from blockzoo.options.keywords import Keywords, given
from blockzoo.options.model import DiffusionOptions
from blockzoo.options.types import Scope

# Canvases for each token of an answer, and the most slots that they take for it. More leave a row fewer examples.
ANCHORS_PER_TOKEN, MAX_MASKS_PER_TOKEN = 0.25, 1.5
SLOT_DECAY = 0.85  # a slot's draft counts only if all before it are accepted, so later slots weigh less
DEFAULT_SLOTS = 3


@dataclass(frozen=True, kw_only=True)
class Joint(Objective):
    name = "joint"
    needs_mask_token = True

    draft_slots: int | None = None  # None is the checkpoint's, or else the default
    draft_weight: float = 0.3

    @classmethod
    def is_default_for(cls, metadata: CheckpointMetadata) -> bool:
        return metadata.self_draft is not None

    def defaults(self, metadata: CheckpointMetadata, options: Keywords) -> dict[str, object]:
        return {"draft_slots": self._slots(metadata)}

    def prepare_checkpoint(self, metadata: CheckpointMetadata, options: DiffusionOptions) -> CheckpointMetadata:
        self.require_causal(metadata)
        others = given(replace(options, mask_token_id=None))
        refuse_diffusion_options(others, "Leave it out. The canvas of a joint model is set by --draft-slots.")
        return resolve_self_draft(metadata, self._slots(metadata), options.mask_token_id)

    def row_builder(self, metadata: CheckpointMetadata, scope: Scope) -> RowBuilder:
        settings = metadata.self_draft
        assert settings
        if not self.draft_weight:
            return RowBuilder(scope=scope)
        return JointRows(scope=scope, canvas_size=settings.slots, mask_token_id=settings.mask_token_id)

    def prepare_model(self, model: LanguageModel, options: Keywords) -> None:
        settings = CheckpointMetadata.of(model).self_draft
        if settings and settings.fresh_mask_token:  # before LoRA copies its row
            model.initialise_token(settings.mask_token_id)
        super().prepare_model(model, options)

    def weighted(self, batch: Batch) -> Batch:
        """Scales canvas weights to sum to `draft_weight` times the clean ones, so one division gives both means."""
        weights = weights_of(batch)
        is_clean = batch["canvas"] == CLEAN
        of_canvases = jnp.sum(weights, where=~is_clean)
        scale = self.draft_weight * self.weight(batch) / jnp.where(of_canvases > 0, of_canvases, 1)
        return batch | {"targets_loss_mask": jnp.where(is_clean, weights, scale * weights)}

    def weight(self, batch: Batch) -> Array:
        return jnp.sum(weights_of(batch), where=batch["canvas"] == CLEAN)

    def loss(self, model: Model, batch: Batch) -> Loss:
        weights = weights_of(batch)
        is_clean = batch["canvas"] == CLEAN
        aligned, output = predicting_outputs(model, batch)
        total, per_slot = model.score(aligned, batch["target_ids"], weights)
        metrics = {
            "next_token_loss": jnp.sum(per_slot * weights, where=is_clean),
            "draft_loss": jnp.sum(per_slot * weights, where=~is_clean) / (self.draft_weight or 1),
        }
        return Loss(total, per_slot, metrics, output.routing)

    def _slots(self, metadata: CheckpointMetadata) -> int:
        return self.draft_slots or (metadata.self_draft.slots if metadata.self_draft else DEFAULT_SLOTS)


def predicting_outputs(model: Model, batch: Batch) -> tuple[Array, ModelOutput]:
    """For each slot, the hidden state that predicts its target: the one before it if it is clean, and else its own."""
    slots = slots_of(batch)
    output = model.run(batch["token_ids"], slots)
    return jnp.where((slots.canvas == CLEAN)[..., None], align(output.hidden, slots, offset=1), output.hidden), output


@dataclass(frozen=True, kw_only=True)
class JointRows(RowBuilder):
    """The clean tokens, and then canvases at random anchors. A canvas slot's target is the token after its position."""

    canvas_size: int
    mask_token_id: int

    @property
    def masks_per_token(self) -> float:
        return min(ANCHORS_PER_TOKEN * self.canvas_size, MAX_MASKS_PER_TOKEN)

    @property
    def slots_per_token(self) -> int:
        return 1 + math.ceil(self.masks_per_token)

    def slots(self, example: Example) -> int:
        return len(example.token_ids) + self._canvas_count(example) * self.canvas_size

    def lay_out(self, example: Example, rng: np.random.Generator) -> Segment:
        clean = super().lay_out(example, rng)
        slot = np.arange(self.canvas_size)
        anchors, ends = self._anchors(example)
        chosen = np.sort(rng.permutation(len(anchors))[: self._canvas_count(example)])[:, None]
        position = anchors[chosen] + 1 + slot  # [canvases, k]
        canvases = self.segment(
            example,
            position.ravel(),
            source=np.minimum(position + 1, ends[chosen] - 1).ravel(),
            canvas=np.repeat(np.arange(len(chosen)) + 1, self.canvas_size),
            weights=((position + 1 < ends[chosen]) * SLOT_DECAY**slot).ravel(),
        )
        canvases["block"] = np.repeat(position[:, 0], self.canvas_size)
        canvases = corrupted(canvases, np.ones(position.size, bool), self.mask_token_id)
        return {name: np.append(clean[name], canvases[name]) for name in clean}

    def for_held_out(self) -> RowBuilder:
        """Rows without canvases, so that the held-out loss compares with a causal run's."""
        return RowBuilder(scope=self.scope)

    def _anchors(self, example: Example) -> tuple[np.ndarray, np.ndarray]:
        """Each position whose next two tokens are in one answer, and where that answer ends."""
        ranges = [(np.arange(max(start - 1, 0), end - 2), end) for start, end in self.spans(example)]
        anchors, ends = zip(*((at, np.full_like(at, end)) for at, end in ranges), strict=True)
        return np.concatenate(anchors), np.concatenate(ends)

    def _canvas_count(self, example: Example) -> int:
        anchors = len(self._anchors(example)[0])
        room = (self.slots_per_token - 1) * len(example.token_ids)
        wanted = max(round(self.masks_per_token * anchors / self.canvas_size), 1)
        return min(wanted, anchors, room // self.canvas_size)
