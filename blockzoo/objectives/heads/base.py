"""What all draft heads train on: the frozen base's next-token distributions, distilled into the slots of canvases.

A batch is a causal one in which only some tokens have a loss weight. A canvas starts at each of those.
Shapes: b rows, n canvases in a row, k drafts of a canvas.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.checkpoints.diffusion import refuse_diffusion_options
from blockzoo.checkpoints.heads.fingerprint import require_causal
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.slots import PADDING, Slots, following_slots
from blockzoo.data.batches.batch import Batch, Segment, slots_of, weights_of
from blockzoo.data.batches.row_builder import RowBuilder
from blockzoo.data.example import Example
from blockzoo.errors import BlockzooError
from blockzoo.models.base import Model
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.base import Loss, Objective
from blockzoo.objectives.heads.distillation import Distilled, Link, Output, Targets, distil
from blockzoo.ops.scored_slots import gather
from blockzoo.options.keywords import Keywords, flag, given
from blockzoo.options.model import DiffusionOptions
from blockzoo.options.training import OptimizerOptions, RunOptions
from blockzoo.options.types import HeadType, Scope, SlotWeights

TOKENS_PER_CANVAS = 3  # an example gets one canvas for this many of its tokens, which bounds the canvases of a row
SLOT_DECAY = 0.6  # a slot's draft counts only if all before it are accepted, so later slots weigh less


class Canvases(NamedTuple):
    starts: Array  # [b, n]: the index in its row of the clean slot at which each starts
    first: Slots  # [b, n]: those slots, or padding where a row has fewer canvases
    previous: Array  # [b, n, k]: for each draft, the index of the clean slot before the token that it guesses
    targets: Targets


class Scored(NamedTuple):
    total: Array
    losses: Array  # [b, n, k]
    metrics: dict[str, Array]


@dataclass(frozen=True, kw_only=True)
class BlockDraft(Objective):
    """Trains a draft head for speculative decoding. A subclass is one kind of head, and `types.py` lists them."""

    name = "block_draft"
    product = "draft head"
    imitates_base = True

    head_type: HeadType = "adapter"
    head_layers: int | None = None
    draft_slots: int | None = None
    draft_vocab: int | None = None
    slot_weights: SlotWeights = "decay"
    head_format: int | None = None
    draft: str | None = None  # a stored head to go on from

    def sized_for(self, metadata: CheckpointMetadata) -> Self:
        """A copy in which the sizes that were not given have their defaults for this base."""
        raise NotImplementedError

    @property
    def slots(self) -> int:
        return self.draft_slots or 3

    @property
    def tokens_per_canvas(self) -> int:
        return TOKENS_PER_CANVAS

    @property
    def slot_decay(self) -> float:
        return SLOT_DECAY

    def defaults(self, metadata: CheckpointMetadata, options: Keywords) -> dict[str, Any]:
        run = options[RunOptions]
        frozen_base = {"balance_loss_weight": 0.0, "router_bias_rate": 0.0}
        if run.from_scratch:
            raise BlockzooError("A draft head needs a trained base. Leave --from-scratch out.")
        if asked := [name for name in frozen_base if getattr(options[OptimizerOptions], name)]:
            raise BlockzooError(f"{flag(asked[0])} trains experts, and a draft head's base is frozen. Leave it out.")
        if asked := [name for name in ("lora_targets", "no_merge") if getattr(run, name)]:
            raise BlockzooError(f"{flag(asked[0])} is for a PEFT adapter, and a draft head is none. Leave it out.")
        epochs = None if run.max_steps else 2.0
        # Engines take a head's type from its own config, and SGLang turns float32 into float16.
        return {"batch_size": 1, "epochs": epochs, "dtype": metadata.dtype, **frozen_base}

    def writes_adapter(self, options: Keywords) -> bool:
        return False

    def prepare_checkpoint(self, metadata: CheckpointMetadata, options: DiffusionOptions) -> CheckpointMetadata:
        require_causal(metadata)
        refuse_diffusion_options(given(options), "Leave it out. The canvas of a draft head is set by --draft-slots.")
        return metadata

    def row_builder(self, metadata: CheckpointMetadata, scope: Scope) -> RowBuilder:
        return DraftRows(scope=scope, tokens_per_canvas=self.tokens_per_canvas)

    def freezes_base(self, options: Keywords) -> bool:
        return True

    def loss(self, model: Model, batch: Batch) -> Loss:
        """A canvas's loss is the weighted mean of its slots' KL divergences. `per_slot` has it where it starts."""
        assert isinstance(model, LanguageModel)
        slots = slots_of(batch)
        weights = weights_of(batch)
        rows, length = weights.shape
        starts = jnp.argsort(weights == 0, axis=1, stable=True)[:, : max(length // self.tokens_per_canvas, 1)]
        weight = gather(weights, starts)
        first = Slots(*(gather(field, starts) for field in slots))

        ahead = following_slots(slots, starts, self.slots + 1)  # [b, n, k + 1]
        in_answer = gather(batch["completion_mask"], ahead) & (ahead >= 0)
        decay = self.slot_decay ** np.arange(self.slots, dtype=np.float32)
        shares = (jnp.cumsum(~in_answer, axis=-1) == 0)[..., 1:] * (decay / decay.sum())  # [b, n, k]
        canvases = Canvases(
            starts,
            first._replace(example=jnp.where(weight > 0, first.example, PADDING)),
            previous=ahead[..., :-1],
            targets=Targets(gather(batch["token_ids"], ahead[..., 1:]), shares * weight[..., None]),
        )
        total, losses, metrics = self.scores(model, batch, slots, canvases)
        at_starts = jnp.zeros_like(weights).at[np.arange(rows)[:, None], starts].set((losses * shares).sum(-1))
        return Loss(total, at_starts, metrics=metrics, routing={})

    def scores(self, model: LanguageModel, batch: Batch, slots: Slots, canvases: Canvases) -> Scored:
        """Run the base and the head, and compare their predictions."""
        raise NotImplementedError

    def distilled(
        self, model: LanguageModel, student: Output, teacher: Output, link: Link | None, targets: Targets
    ) -> Distilled:
        return distil(student, teacher, link, targets, model.backend, by_reach=self.slot_weights == "reach")


@dataclass(frozen=True, kw_only=True)
class DraftRows(RowBuilder):
    """Clean tokens, with a loss weight of 1 at the random answer positions where a canvas starts."""

    tokens_per_canvas: int = TOKENS_PER_CANVAS

    @property
    def examples_per_row(self) -> int:
        return 2  # a step is a single row, and a row with room for only one example is left part empty

    def scored_count(self, example: Example) -> int:
        """The count of canvases."""
        return min(len(self._possible_starts(example)), len(example.token_ids) // self.tokens_per_canvas)

    def lay_out(self, example: Example, rng: np.random.Generator) -> Segment:
        weights = np.zeros(len(example.token_ids))
        weights[rng.permutation(self._possible_starts(example))[: self.scored_count(example)]] = 1
        return self.one_stream(example, weights)

    def _possible_starts(self, example: Example) -> np.ndarray:
        """The positions where a canvas can start: with a token before it, and one of the same answer to draft."""
        return np.concatenate([np.arange(max(start, 1), end - 1) for start, end in self.spans(example)])


def require_as_stored(asked: Mapping[str, Any], stored: dict[str, Any], source: str) -> dict[str, Any]:
    """Returns the options that a stored head fixes, and refuses other values for them."""
    for name, value in stored.items():
        if asked.get(name) not in (None, value):
            raise BlockzooError(f"The head {source} has {flag(name)} {value}, which cannot change. Leave the flag out.")
    return stored
