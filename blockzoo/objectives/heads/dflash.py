"""Train a DFlash, DFlash 2 or DSpark head. The base runs in the same step, so no hidden state is ever stored."""

import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax import Array

from blockzoo.adapters.dflash import DFlashConfig, DFlashHead, HeadMatrix, add_dflash_head, stack_of
from blockzoo.checkpoints.diffusion import pick_mask_token
from blockzoo.checkpoints.export.engines import NEED_ALL_TOKENS, engines_without_heads
from blockzoo.checkpoints.heads.dflash import FORMAT, StoredDFlashHead, export_dflash_head
from blockzoo.checkpoints.heads.stored import open_head
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.slots import Slots
from blockzoo.data.batches.batch import Batch
from blockzoo.errors import BlockzooError
from blockzoo.layers.cache.base import NO_CACHE, ConcatCache
from blockzoo.layers.rope import Rope
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.base import OptimizerName
from blockzoo.objectives.heads.base import BlockDraft, Canvases, Scored
from blockzoo.objectives.heads.distillation import Link, Output, gradient_only
from blockzoo.objectives.heads.vocabulary import commonest_tokens, indices_in, set_vocabulary
from blockzoo.objectives.training_data import PackedExamples, TrainingData
from blockzoo.ops.scored_slots import gather
from blockzoo.options.data import BatchOptions
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import RunOptions
from blockzoo.sharding.mesh import mesh_of, use_mesh
from blockzoo.sharding.parameters import named_variables

log = logging.getLogger(__name__)

# From a hidden size on: the default layers and drafts. A small base cannot pay for more, and a large one for fewer.
_DEFAULT_SIZES = {0: (2, 3), 1024: (3, 7), 2560: (5, 15)}
_SMALL_BASE, _LARGE_VOCABULARY = 1024, 32_000
_TARGET_LAYERS = 4
_SAMPLE_LENGTH = 128
_FIRST_LOGITS = 2.0  # their standard deviation, before training
_START_AT_ZERO = ("markov_w2", "confidence_head", "successor_codebook", "kernel_projection")


@dataclass(frozen=True, kw_only=True)
class DFlashDraft(BlockDraft):
    product = "DFlash head"

    def sized_for(self, metadata: CheckpointMetadata) -> Self:
        if metadata.config.num_hidden_layers < 2:
            raise BlockzooError(f"A {self.product} reads layers before the last, and this base has none. Use another.")
        layers, slots = _DEFAULT_SIZES[max(size for size in _DEFAULT_SIZES if size <= metadata.config.hidden_size)]
        if self.draft_vocab and self.draft:
            raise BlockzooError("A stored head keeps its vocabulary. Leave --draft-vocab or --draft out.")
        if self.head_format == 1 and (self.draft_vocab or self.head_type == "dflash2"):
            raise BlockzooError("A head of format 1 has no --draft-vocab, and is no dflash2. Leave --head-format out.")
        return replace(
            self,
            head_layers=self.head_layers or layers,
            draft_slots=self.draft_slots or slots,
            draft_vocab=self.default_vocab(metadata) if self.draft_vocab is None else self.draft_vocab,
            head_format=self.head_format or FORMAT,
        )

    def default_vocab(self, metadata: CheckpointMetadata) -> int:
        return 0

    def defaults(self, metadata: CheckpointMetadata, options: Keywords) -> dict[str, Any]:
        if options[RunOptions].lora_rank:
            raise BlockzooError(f"A {self.product} has no adapters. Leave --lora-rank out, and give --head-layers.")
        return super().defaults(metadata, options) | {"learning_rate": min(1.2 / metadata.config.hidden_size, 2e-3)}

    def warn_before_training(self, metadata: CheckpointMetadata) -> None:
        family = metadata.architecture.model_type
        if engines := engines_without_heads(family):
            log.warning("A %s model runs without its head in %s.", family, " and ".join(engines))
        if self.head_config(metadata).draft_vocab_size:
            log.warning(
                "This %s drafts only %s of the vocabulary's tokens. For %s, give --draft-vocab 0.",
                *(self.product, f"{self.draft_vocab:,}", ", ".join(NEED_ALL_TOKENS[self.head_type])),
            )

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
            if size := head.config.draft_vocab_size:
                set_vocabulary(model, np.arange(size))  # until the data or a checkpoint gives the real one
            return
        stored = open_head(self.draft, metadata)
        assert isinstance(stored, StoredDFlashHead)
        if self.head_format == 1:
            stored.leave_out_confidence()
        stored.add_to(model, "float32")

    def start_from_data(self, model: LanguageModel, data: TrainingData) -> None:
        if self.draft is None and (size := stack_of(model).head.config.draft_vocab_size):
            assert isinstance(data, PackedExamples)
            set_vocabulary(model, commonest_tokens(data.loader.store, size, model.config.vocab_size))

    def optimizer_for(self, variable: nnx.Variable) -> OptimizerName:
        return "muon" if isinstance(variable, HeadMatrix) else "adamw"

    def scores(self, model: LanguageModel, batch: Batch, slots: Slots, canvases: Canvases) -> Scored:
        """Scores the drafts. A canvas starts with the clean token at its position, and drafts those after it."""
        stack = stack_of(model)
        head = stack.head
        base = model.run(batch["token_ids"], slots, ConcatCache())
        hidden, _ = stack.draft(gather(batch["token_ids"], canvases.starts), canvases.first, base.cache)
        previous = gather(batch["token_ids"], canvases.previous)
        table = model.unembedding
        targets = canvases.targets
        if (ids := head.draft_ids) is not None:  # the base's distribution is taken over those tokens too
            table = table[ids]
            targets = targets._replace(labels=indices_in(ids, model.config.vocab_size)[targets.labels])
        teacher = Output(gather(base.hidden, canvases.previous), table, model.config.transform_logits)
        student = Output(
            hidden, head.lm_head.matrix if head.lm_head else table, head.config.logit_transform(model.config)
        )
        total, losses, overlap = self.distilled(model, student, teacher, _link(head, hidden, previous), targets)
        if head.confidence_head is None:
            return Scored(total, losses, metrics={})
        # Its loss reaches only its own weights, so the drafts are as good with it as without.
        logits = head.confidence_head(jax.lax.stop_gradient(head.confidence_features(hidden, previous)))
        confidence_loss = jnp.sum(optax.sigmoid_binary_cross_entropy(logits, overlap) * targets.weights)
        return Scored(total + gradient_only(confidence_loss), losses, {"confidence_loss": confidence_loss})

    def export(self, model: LanguageModel, folder: Path, options: Keywords) -> None:
        export_dflash_head(model, folder, options[RunOptions].dtype or "float32", self.head_format or FORMAT)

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
            block_size=self.slots + 1,
            mask_token_id=min(mask_token_id, base.vocab_size - 1),
            # Engines disagree on whether a head gets Gemma's scale by default. All run one that asks for bare rows.
            input_embedding_scale=None if self.head_format == 1 else 1.0,
            draft_vocab_size=self.draft_vocab if 0 < (self.draft_vocab or 0) < base.vocab_size else None,
        )


@dataclass(frozen=True, kw_only=True)
class DFlash2Draft(DFlashDraft):
    product = "DFlash 2 head"

    def head_config(self, metadata: CheckpointMetadata) -> DFlashConfig:
        size = metadata.config.hidden_size
        convolution = {"conv_kernel_size": 2, "conv_group_size": math.gcd(size, 16)}  # as in the published heads
        selector = {"selector_rank": _rank(size), "selector_top_k": min(16, metadata.config.vocab_size)}
        return replace(super().head_config(metadata), **convolution, **selector)  # type: ignore[arg-type]


@dataclass(frozen=True, kw_only=True)
class DSparkDraft(DFlashDraft):
    product = "DSpark head"

    def default_vocab(self, metadata: CheckpointMetadata) -> int:
        """A sixth of the tokens, where their output matrix would be most of a draft's cost."""
        base = metadata.config
        is_new = self.draft is None and self.head_format != 1
        pays = base.hidden_size < _SMALL_BASE and base.vocab_size >= _LARGE_VOCABULARY
        return math.ceil(base.vocab_size / 6 / 1024) * 1024 if is_new and pays else 0

    def head_config(self, metadata: CheckpointMetadata) -> DFlashConfig:
        return replace(
            super().head_config(metadata),
            block_size=self.slots,
            sample_from_anchor=True,
            markov_rank=_rank(metadata.config.hidden_size),
            enable_confidence_head=self.head_format != 1,
            confidence_head_with_markov=True,
        )


def _rank(hidden_size: int) -> int:
    return int(np.clip(hidden_size // 256 * 32, 32, 256))


def _link(head: DFlashHead, hidden: Array, previous: Array) -> Link | None:
    if markov := head.markov_head:
        return Link(markov.markov_w1(previous).astype(hidden.dtype), markov.markov_w2.matrix)
    if selector := head.candidate_selector:
        successors = selector.successor_codebook.matrix
        successors = successors if head.draft_ids is None else successors[head.draft_ids]
        return Link(selector.query(hidden, previous), successors, head.config.candidate_count)
    return None


def _initial_tensors(model: LanguageModel, head: DFlashHead, seed: int) -> dict[str, Array]:
    """What DSpark and DFlash 2 add starts out with no effect."""
    rng = np.random.default_rng(seed)

    def initial(name: str, variable: nnx.Variable) -> np.ndarray:
        if name.endswith("base_kernel"):  # only a slot's own tap passes
            return np.ones(variable.shape) * (np.arange(variable.shape[1]) == 0)[:, None]
        if any(part in name for part in _START_AT_ZERO):
            return np.zeros(variable.shape)
        if variable.init != "normal":
            return np.ones(variable.shape)
        is_lookup = "markov_w1" in name or "predecessor" in name
        return rng.standard_normal(variable.shape) * (1 if is_lookup else 0.5 * variable.shape[-1] ** -0.5)

    tensors = {name: jnp.asarray(initial(name, x).astype(np.float32)) for name, x in named_variables(head).items()}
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
