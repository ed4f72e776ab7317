"""Train a DFlash or DSpark head. The base runs in the same step, so no hidden state is ever stored."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from blockzoo.adapters.dflash import DFlashConfig, DFlashHead, HeadMatrix, add_dflash_head, stack_of
from blockzoo.checkpoints.diffusion import pick_mask_token
from blockzoo.checkpoints.export.engines import engines_without_heads
from blockzoo.checkpoints.heads.dflash import StoredDFlashHead, export_dflash_head
from blockzoo.checkpoints.heads.stored import open_head
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.slots import Slots
from blockzoo.data.batches.batch import Batch
from blockzoo.errors import BlockzooError
from blockzoo.layers.cache.base import NO_CACHE, ConcatCache
from blockzoo.layers.rope import Rope
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.base import OptimizerName
from blockzoo.objectives.heads.base import BlockDraft, Canvases
from blockzoo.ops.cross_entropy import Scores, cross_entropy
from blockzoo.ops.quantized import checksum_of
from blockzoo.ops.scored_slots import gather
from blockzoo.options.data import BatchOptions
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import RunOptions
from blockzoo.sharding.mesh import is_planned, mesh_of, use_mesh
from blockzoo.sharding.parameters import named_variables

log = logging.getLogger(__name__)

# From a hidden size on: the default layers and drafts. A small base cannot pay for more, and a large one for fewer.
_DEFAULT_SIZES = {0: (2, 3), 1024: (3, 7), 2560: (5, 15)}
_TARGET_LAYERS = 4
_SAMPLE_LENGTH = 128
_FIRST_LOGITS = 2.0  # their standard deviation, before training


@dataclass(frozen=True, kw_only=True)
class DFlashDraft(BlockDraft):
    product = "DFlash head"
    has_markov_head: ClassVar[bool] = False

    def sized_for(self, metadata: CheckpointMetadata) -> Self:
        if metadata.config.num_hidden_layers < 2:
            raise BlockzooError(f"A {self.product} reads layers before the last, and this base has none. Use another.")
        layers, slots = _DEFAULT_SIZES[max(size for size in _DEFAULT_SIZES if size <= metadata.config.hidden_size)]
        return replace(self, head_layers=self.head_layers or layers, draft_slots=self.draft_slots or slots)

    def defaults(self, metadata: CheckpointMetadata, options: Keywords) -> dict[str, Any]:
        if options[RunOptions].lora_rank:
            raise BlockzooError(f"A {self.product} has no adapters. Leave --lora-rank out, and give --head-layers.")
        return super().defaults(metadata, options) | {"learning_rate": min(1.2 / metadata.config.hidden_size, 2e-3)}

    def warn_before_training(self, metadata: CheckpointMetadata) -> None:
        family = metadata.architecture.model_type
        if engines := engines_without_heads(family):
            log.warning("A %s model runs without its head in %s.", family, " and ".join(engines))

    @property
    def tokens_per_canvas(self) -> int:
        return max(2, (self.slots + 1) // 2)  # the head's layers then get about twice the slots of the base's

    @property
    def slot_decay(self) -> float:
        return max(0.7, 1 - 2 / (self.slots + 1))

    def prepare_model(self, model: LanguageModel, options: Keywords) -> None:
        metadata = CheckpointMetadata.of(model)
        if self.draft is None:
            head = DFlashHead(self.head_config(metadata))
            add_dflash_head(model, head, _initial_tensors(model, head, options[BatchOptions].seed))
            return
        stored = open_head(self.draft, metadata)
        assert isinstance(stored, StoredDFlashHead)
        stored.add_to(model, "float32")
        _require_rows_of_base(model, self.draft)

    def optimizer_for(self, variable: nnx.Variable) -> OptimizerName:
        return "muon" if isinstance(variable, HeadMatrix) else "adamw"

    def scores(self, model: LanguageModel, batch: Batch, slots: Slots, canvases: Canvases) -> Scores:
        """Scores the drafts. A canvas starts with the clean token at its position, and drafts those after it."""
        stack, token_ids = stack_of(model), batch["token_ids"]
        base = model.run(token_ids, slots, ConcatCache())
        hidden = stack.draft(gather(token_ids, canvases.starts), canvases.first, base.cache)[0]
        hidden = hidden.reshape(len(hidden), -1, hidden.shape[-1])
        teacher = canvases.teacher(base.hidden)
        table = stack.head.lm_head.matrix if stack.head.lm_head else model.unembedding
        if markov := stack.head.markov_head:  # its bias is more terms of the same product, in which the teacher has 0
            previous = markov.markov_w1(gather(token_ids, canvases.previous)).astype(hidden.dtype)
            hidden, teacher = (jnp.concatenate(x, axis=-1) for x in ((hidden, previous), (teacher, 0 * previous)))
            table = jnp.concatenate([table, markov.markov_w2.matrix], axis=1)
        return cross_entropy(hidden, table, teacher, canvases.weights, model.backend, model.config.transform_logits)

    def export(self, model: LanguageModel, folder: Path, options: Keywords) -> None:
        export_dflash_head(model, folder, options[RunOptions].dtype or "float32")

    def head_config(self, metadata: CheckpointMetadata) -> DFlashConfig:
        base = metadata.config
        # The last layer is left out, since engines differ in whether its output is normalised.
        last = base.num_hidden_layers - 2
        targets = np.linspace(last // 7, last, max(_TARGET_LAYERS, self.head_layers or 0)).round()
        # Only the head reads the mask, so any row of the base's embedding can serve.
        mask_token_id = pick_mask_token(metadata)[0] if metadata.has_tokenizer else base.vocab_size
        return DFlashConfig(
            vocab_size=base.vocab_size,
            hidden_size=base.hidden_size,
            intermediate_size=base.intermediate_size,
            num_hidden_layers=self.head_layers or 1,
            num_attention_heads=base.num_attention_heads,
            num_key_value_heads=base.key_value_heads,
            head_dim=base.rotated_size,
            max_position_embeddings=base.max_position_embeddings,
            rope=Rope(rope_theta=base.rope.rope_theta),
            target_layer_ids=tuple(sorted(set(map(int, targets)))),
            block_size=self.slots + (not self.has_markov_head),
            mask_token_id=min(mask_token_id, base.vocab_size - 1),
            sample_from_anchor=self.has_markov_head,
            markov_rank=int(np.clip(base.hidden_size // 256 * 32, 32, 256)) * self.has_markov_head,
        )


@dataclass(frozen=True, kw_only=True)
class DSparkDraft(DFlashDraft):
    product = "DSpark head"
    has_markov_head = True


def _initial_tensors(model: LanguageModel, head: DFlashHead, seed: int) -> dict[str, Array]:
    rng = np.random.default_rng(seed)
    tensors = {}
    for name, variable in named_variables(head).items():
        deviation = 1.0 if "markov_w1" in name else 0.0 if "markov_w2" in name else 0.5 * variable.shape[-1] ** -0.5
        values = (
            deviation * rng.standard_normal(variable.shape) if variable.init == "normal" else np.ones(variable.shape)
        )
        tensors[name] = jnp.asarray(values.astype(np.float32))
    # The base's own last norm is tuned to its outputs, and would make the head's first logits far too large.
    row_norm = jnp.sqrt(jnp.mean(jnp.sum(model.unembedding.astype(jnp.float32) ** 2, axis=1)))
    tensors["norm.weight"] = tensors["norm.weight"] * _FIRST_LOGITS / row_norm
    return tensors | {"feature_scales": _feature_scales(model, head.config.target_layer_ids)}


def _feature_scales(model: LanguageModel, taps: tuple[int, ...]) -> Array:
    """One over each feature's size, since layers and features differ a hundredfold, and the small ones matter too.

    They are measured on fixed tokens, so that a run which resumes finds the same, without its data.
    """
    token_ids = np.random.default_rng(0).integers(model.config.vocab_size // 4 + 1, size=(1, _SAMPLE_LENGTH))
    graph, weights = nnx.split(model.model)

    def scales(weights: nnx.State) -> Array:
        slots = Slots.at(jnp.arange(_SAMPLE_LENGTH)[None], block_size=1)
        tapped = nnx.merge(graph, weights)(jnp.asarray(token_ids), slots, NO_CACHE, taps).tapped
        features = jnp.concatenate(tapped, axis=-1)[0, 1:].astype(jnp.float32)  # the first token's are huge
        return jax.lax.rsqrt(jnp.mean(features**2, axis=0) + 1e-8)

    with use_mesh(mesh_of(model)):
        return jax.jit(scales)(weights)


def _require_rows_of_base(model: LanguageModel, source: str) -> None:
    """Refuses a head whose output matrix is not the base's, since the teacher's logits come from it too."""
    head = stack_of(model).head
    if head.lm_head and not is_planned(model):
        rows = model.unembedding if head.draft_ids is None else model.unembedding[head.draft_ids]
        if checksum_of(rows) != checksum_of(head.lm_head.matrix):
            raise BlockzooError(
                f"The head {source} has an output matrix that is not this base's, so it cannot be trained further "
                "here. Pass its own base as --model, or leave --draft out."
            )
