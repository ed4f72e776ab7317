"""Train a draft head: distil the frozen base's next-token distributions into the slots of an all-mask canvas.

A batch is a causal one in which only some tokens have a loss weight. A canvas starts at each of those.
Shapes: b rows, n canvases in a row, k slots in a canvas.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from blockzoo.adapters.draft_head import add_draft_head, run_with_canvases
from blockzoo.adapters.lora import LowRankFactor
from blockzoo.checkpoints.diffusion import refuse_diffusion_options
from blockzoo.checkpoints.draft_head import export_draft_head, require_causal
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.slots import PADDING, Slots, following_slots
from blockzoo.data.batch import Batch, Segment, slots_of, weights_of
from blockzoo.data.example import Example
from blockzoo.data.row_builder import RowBuilder
from blockzoo.errors import BlockzooError
from blockzoo.layers.cache import PrefixCache
from blockzoo.models.base import Model
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.base import Loss, Objective, OptimizerName
from blockzoo.options.data import BatchOptions
from blockzoo.options.keywords import Keywords, flag, given
from blockzoo.options.model import DiffusionOptions
from blockzoo.options.training import OptimizerOptions, RunOptions
from blockzoo.options.types import Scope

TOKENS_PER_CANVAS = 3  # an example gets one canvas for this many of its tokens, which bounds the canvases of a row
TEACHER_TEMPERATURE = 0.5  # a greedy draft is accepted for being the likeliest token, so the target is sharpened
SLOT_DECAY = 0.6  # a slot's draft counts only if all before it are accepted, so later slots weigh less
DEFAULT_RANK = 32


@dataclass(frozen=True, kw_only=True)
class BlockDraft(Objective):
    name = "block_draft"
    product = "draft head"

    draft_slots: int = 3

    def defaults(self, metadata: CheckpointMetadata, options: Keywords) -> dict[str, Any]:
        run, frozen_base = options[RunOptions], {"balance_loss_weight": 0.0, "router_bias_rate": 0.0}
        if run.from_scratch:
            raise BlockzooError("A draft head needs a trained base. Leave --from-scratch out.")
        if asked := [name for name in frozen_base if getattr(options[OptimizerOptions], name)]:
            raise BlockzooError(f"{flag(asked[0])} trains experts, and a draft head's base is frozen. Leave it out.")
        epochs = None if run.max_steps else 2.0
        return {"lora_rank": DEFAULT_RANK, "learning_rate": 2e-3, "batch_size": 1, "epochs": epochs, **frozen_base}

    def prepare_checkpoint(self, metadata: CheckpointMetadata, options: DiffusionOptions) -> CheckpointMetadata:
        require_causal(metadata)
        refuse_diffusion_options(given(options), "Leave it out. The canvas of a draft head is set by --draft-slots.")
        return metadata

    def row_builder(self, metadata: CheckpointMetadata, scope: Scope) -> RowBuilder:
        return DraftRows(scope=scope)

    def prepare_model(self, model: LanguageModel, options: Keywords) -> None:
        add_draft_head(model, slots=self.draft_slots, seed=options[BatchOptions].seed, **_adapter_sizes(options))

    def needs_trained_output_rows(self, options: Keywords) -> bool:
        return False  # a head learns what its base would write, and not what the data holds

    def optimizer_for(self, variable: nnx.Variable) -> OptimizerName:
        """All canvases start from the same few masks, so a few directions may dominate an adapter's gradient."""
        return "muon" if isinstance(variable, LowRankFactor) else "adamw"

    def loss(self, model: Model, batch: Batch) -> Loss:
        """A canvas's loss is the weighted mean of its slots' KL divergences. `per_slot` has it where it starts."""
        assert isinstance(model, LanguageModel)
        slots, weights, size = slots_of(batch), weights_of(batch), self.draft_slots
        rows, length = weights.shape
        # No adapter acts on clean tokens, so they need no backward pass.
        base = jax.lax.stop_gradient(model.run(batch["token_ids"], slots, PrefixCache()))

        starts = jnp.argsort(weights == 0, axis=1, stable=True)[:, : max(length // TOKENS_PER_CANVAS, 1)]  # [b, n]
        weight = _gather(weights, starts)
        first = Slots(*(_gather(field, starts) for field in slots))
        canvases = first._replace(example=jnp.where(weight > 0, first.example, PADDING)).draft_canvases(size)
        hidden = run_with_canvases(model, jnp.zeros((rows, 0), jnp.int32), canvases, base.cache, size).hidden

        # A mask stands in for a token. Like the base's output at that token, it predicts the next one.
        ahead = following_slots(slots, starts, size + 1)  # [b, n, k + 1]
        in_answer = _gather(batch["completion_mask"], ahead) & (ahead >= 0)
        decay = SLOT_DECAY ** np.arange(size, dtype=np.float32)
        shares = (jnp.cumsum(~in_answer, axis=-1) == 0)[..., 1:] * (decay / decay.sum())  # [b, n, k]
        teacher = _gather(base.hidden, ahead[..., :-1].reshape(rows, -1)) / TEACHER_TEMPERATURE
        total, per_slot = model.score(hidden, teacher, (shares * weight[..., None]).reshape(rows, -1))
        per_canvas = (per_slot.reshape(shares.shape) * shares).sum(-1)
        at_starts = jnp.zeros_like(weights).at[np.arange(rows)[:, None], starts].set(per_canvas)
        return Loss(total, at_starts, metrics={}, routing={})

    def export(self, model: LanguageModel, folder: Path, options: Keywords) -> None:
        export_draft_head(model, folder, options[RunOptions].dtype, **_adapter_sizes(options))


class DraftRows(RowBuilder):
    """Clean tokens, with a loss weight of 1 at the random answer positions where a canvas starts."""

    @property
    def examples_per_row(self) -> int:
        return 2  # a step is a single row, and a row with room for only one example is left part empty

    def scored_count(self, example: Example) -> int:
        """The count of canvases."""
        return min(len(self._possible_starts(example)), len(example.token_ids) // TOKENS_PER_CANVAS)

    def lay_out(self, example: Example, rng: np.random.Generator) -> Segment:
        weights = np.zeros(len(example.token_ids))
        weights[rng.permutation(self._possible_starts(example))[: self.scored_count(example)]] = 1
        return self.one_stream(example, weights)

    def _possible_starts(self, example: Example) -> np.ndarray:
        """A canvas needs a token before it, and a token of the same answer to draft."""
        return np.concatenate([np.arange(max(start, 1), end - 1) for start, end in self.spans(example)])


def _adapter_sizes(options: Keywords) -> dict[str, Any]:
    return {"rank": options[RunOptions].lora_rank, "alpha": options[RunOptions].adapter_alpha}


def _gather(field: Array, slots: Array) -> Array:
    """Of each row of the field, the entries at that row's `slots`."""
    return jax.vmap(lambda row, index: row[index])(field, slots)
