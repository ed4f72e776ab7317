"""Train an adapter head: the base's own layers fill in a canvas of masks, with adapters that act on its slots only."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
from flax import nnx

from blockzoo.adapters.draft_head import add_draft_head, run_with_canvases
from blockzoo.adapters.lora import LowRankFactor
from blockzoo.checkpoints.heads.adapter import DraftHead, export_draft_head
from blockzoo.checkpoints.heads.stored import open_head
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.slots import Slots
from blockzoo.data.batches.batch import Batch
from blockzoo.errors import BlockzooError
from blockzoo.layers.cache.base import ConcatCache
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.base import OptimizerName
from blockzoo.objectives.heads.base import BlockDraft, Canvases, Scored, require_as_stored
from blockzoo.objectives.heads.distillation import Output
from blockzoo.ops.scored_slots import gather
from blockzoo.options.data import BatchOptions
from blockzoo.options.keywords import Keywords, flag
from blockzoo.options.training import RunOptions

DEFAULT_RANK = 32


@dataclass(frozen=True, kw_only=True)
class AdapterDraft(BlockDraft):
    def sized_for(self, metadata: CheckpointMetadata) -> Self:
        if asked := [name for name in ("head_layers", "draft_vocab", "head_format") if getattr(self, name)]:
            raise BlockzooError(
                f"An adapter head has no layers of its own. Leave {flag(asked[0])} out, or add --head-type dspark."
            )
        return replace(self, draft_slots=self.slots)

    def defaults(self, metadata: CheckpointMetadata, options: Keywords) -> dict[str, Any]:
        sizes: dict[str, Any] = {"lora_rank": DEFAULT_RANK}
        if self.draft is not None:
            record = self._stored(metadata).record
            sizes = require_as_stored(options.flat, {"lora_rank": record.rank, "lora_alpha": record.alpha}, self.draft)
        return super().defaults(metadata, options) | {"learning_rate": 2e-3, **sizes}

    def prepare_model(self, model: LanguageModel, options: Keywords) -> None:
        if self.draft is None:
            add_draft_head(model, slots=self.slots, seed=options[BatchOptions].seed, **_adapter_sizes(options))
        else:
            self._stored(CheckpointMetadata.of(model)).add_to(model)

    def optimizer_for(self, variable: nnx.Variable) -> OptimizerName:
        """Muon for adapters: all canvases start from the same masks, so a few directions may dominate a gradient."""
        return "muon" if isinstance(variable, LowRankFactor) else "adamw"

    def scores(self, model: LanguageModel, batch: Batch, slots: Slots, canvases: Canvases) -> Scored:
        """Scores the masks. Each stands in for a token, and predicts the next one as the base's output there does."""
        # No adapter acts on clean tokens, so they need no backward pass.
        base = jax.lax.stop_gradient(model.run(batch["token_ids"], slots, ConcatCache()))
        masks, no_tokens = canvases.first.draft_canvases(self.slots), jnp.zeros((len(base.hidden), 0), jnp.int32)
        hidden = run_with_canvases(model, no_tokens, masks, base.cache, self.slots).hidden
        teacher = Output(gather(base.hidden, canvases.previous), model.unembedding, model.config.transform_logits)
        student = teacher._replace(hidden=hidden.reshape(teacher.hidden.shape))
        total, losses, _ = self.distilled(model, student, teacher, None, canvases.targets)
        return Scored(total, losses, metrics={})

    def export(self, model: LanguageModel, folder: Path, options: Keywords) -> None:
        export_draft_head(model, folder, options[RunOptions].dtype or "float32", **_adapter_sizes(options))

    def _stored(self, metadata: CheckpointMetadata) -> DraftHead:
        stored = open_head(str(self.draft), metadata)
        assert isinstance(stored, DraftHead)
        return stored


def _adapter_sizes(options: Keywords) -> dict[str, Any]:
    return {"rank": options[RunOptions].lora_rank, "alpha": options[RunOptions].adapter_alpha}
