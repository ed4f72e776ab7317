"""DFlash, DFlash 2 and DSpark heads: a few Qwen3 layers, which draft a block from a frozen base's hidden states.

Some of the base's layers give *features* for each clean token. The head makes keys and values of those, and keeps them
in the base's cache, after the base's own layers. A block is the newest token and masks, and attends to them and itself.
Shapes: b rows, n blocks in a row, k drafts of a block, d hidden size, v the draft vocabulary.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import Field

from blockzoo.adapters.dflash_layers import CandidateSelector, ConfidenceHead, ConvolvedLayer, MarkovHead
from blockzoo.adapters.lora import Adapter
from blockzoo.contracts.slots import Slots
from blockzoo.errors import BlockzooError
from blockzoo.layers.attention import split_heads
from blockzoo.layers.cache.base import Cache, NoCache, States
from blockzoo.layers.cache.pages import Pages
from blockzoo.layers.linear import Embedding, Linear
from blockzoo.layers.norms import RMSNorm
from blockzoo.layers.stack import DecoderLayer, LayerStack, ModelOutput, apply_layer
from blockzoo.models.config import DecoderConfig
from blockzoo.models.language_model import LanguageModel
from blockzoo.models.qwen3 import Qwen3Attention, Qwen3Config, qwen3_layer
from blockzoo.models.windows import SLIDING
from blockzoo.options.types import Count, HeadType, Natural, NonNegative, Positive

_MAX_DRAFTS = 64


class HeadMatrix(Adapter):
    """A matrix between two of the head's hidden layers."""


class Frozen(nnx.Variable):
    """A tensor of the head that is not trained."""


@dataclass(frozen=True, kw_only=True)
class DFlashConfig(Qwen3Config):
    target_layer_ids: Annotated[tuple[Natural, ...], Field(min_length=1)]  # whose outputs are the features
    num_target_layers: Count | None = None  # the base's count of layers
    block_size: Count
    mask_token_id: Natural
    sample_from_anchor: bool = False  # each slot predicts the next position, so the newest token's slot drafts too
    is_causal: bool | None = None  # attention within a block; by default, only the layers with a window are causal
    input_embedding_scale: Positive | None = None  # times the table's rows; None embeds as the base's family does
    output_multiplier: Positive = 1.0
    final_logit_softcapping: NonNegative | None = None
    draft_vocab_size: Count | None = None  # if it drafts only some tokens, with an output matrix of its own

    # DSpark
    markov_rank: Natural = 0  # of the bias from the token before
    enable_confidence_head: bool = False
    confidence_head_with_markov: bool = False  # it reads the token before, too

    # DFlash 2, which has all four
    conv_kernel_size: Natural = 0
    conv_group_size: Natural = 0
    selector_rank: Natural = 0
    selector_top_k: Natural = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.draft_count <= _MAX_DRAFTS:
            raise BlockzooError(
                f"A block_size of {self.block_size} drafts {self.draft_count} tokens, and a head must draft 1 to "
                f"{_MAX_DRAFTS}. Correct config.json."
            )
        if any(window and window < self.block_size for window in map(self.window_of, range(self.num_hidden_layers))):
            raise BlockzooError(
                f"The sliding_window is shorter than a block of {self.block_size}. Correct config.json."
            )
        sizes = self.conv_kernel_size, self.conv_group_size, self.selector_rank, self.selector_top_k
        if any(sizes) and (not all(sizes) or self.hidden_size % self.conv_group_size or self.markov_rank):
            raise BlockzooError(
                "A DFlash 2 head needs conv_kernel_size, selector_rank, selector_top_k, a conv_group_size that divides "
                "hidden_size, and no markov_rank. Correct config.json."
            )

    @property
    def head_type(self) -> HeadType:
        return "dspark" if self.markov_rank else "dflash2" if self.selector_rank else "dflash"

    @property
    def draft_count(self) -> int:
        return self.block_size - (not self.sample_from_anchor)

    @property
    def output_size(self) -> int:
        """The count of a slot's logits."""
        return self.draft_vocab_size or self.vocab_size

    @property
    def candidate_count(self) -> int:
        return min(self.selector_top_k, self.output_size)

    def is_causal_in(self, index: int) -> bool:
        if self.is_causal is not None:
            return self.is_causal
        return self.layer_types is not None and self.layer_types[index] == SLIDING

    def transform_logits(self, logits: Array) -> Array:
        logits *= self.output_multiplier
        cap = self.final_logit_softcapping
        return cap * jnp.tanh(logits / cap) if cap else logits

    def logit_transform(self, base: DecoderConfig) -> Callable[[Array], Array]:
        """The head's own, or else its base's. That one keeps the order of logits, but would upset a selector's sums."""
        is_own = self.selector_rank or self.final_logit_softcapping or self.output_multiplier != 1
        return self.transform_logits if is_own else base.transform_logits


class DFlashHead(nnx.Module):
    """A head's weights, named as in a published head's file. Without tables of its own, a head uses the base's."""

    def __init__(self, config: DFlashConfig, *, own_embedding: bool = False, own_output: bool = False) -> None:
        size = config.hidden_size
        vocab_size = config.vocab_size
        rank = config.markov_rank
        self.config = config
        self.fc = Linear(len(config.target_layer_ids) * size, size)
        self.hidden_norm = RMSNorm(size, config.rms_norm_eps)
        self.layers = nnx.List([_layer(config, index) for index in range(config.num_hidden_layers)])
        self.norm = RMSNorm(size, config.rms_norm_eps)
        self.markov_head = MarkovHead(vocab_size, config.output_size, rank) if rank else None
        confidence_inputs = size + rank * config.confidence_head_with_markov
        self.confidence_head = ConfidenceHead(confidence_inputs) if config.enable_confidence_head else None
        self.candidate_selector = (
            CandidateSelector(vocab_size, size, config.selector_rank) if config.selector_rank else None
        )
        self.embed_tokens = Embedding(vocab_size, size) if own_embedding else None
        self.lm_head = Linear(size, config.output_size) if own_output else None
        self.d2t: nnx.Variable | None = nnx.data(
            None
        )  # [v]: added to an index of the draft vocabulary, it gives the id
        self.feature_scales: Frozen | None = nnx.data(None)  # while it trains; an export has them folded into `fc`

    def context_states(self, features: Array, position: Array) -> list[States]:
        """Each layer's keys and values for clean tokens. They pass through no layer, and get no input norm."""
        if self.feature_scales is not None:
            features *= self.feature_scales[...].astype(features.dtype)
        context = self.hidden_norm(self.fc(features))
        states: list[States] = []
        for layer in self.layers:
            attention = layer.self_attn
            assert isinstance(attention, Qwen3Attention)
            key, value = (split_heads(x(context), attention.head_size) for x in (attention.k_proj, attention.v_proj))
            states.append((attention.rope(attention.k_norm(key), position), value))
        return states

    @property
    def draft_ids(self) -> Array | None:
        """[v]: the token of each logit, if the draft vocabulary is a part of the base's."""
        return None if self.d2t is None else jnp.arange(len(self.d2t[...])) + self.d2t[...].astype(jnp.int32)

    def confidence_features(self, hidden: Array, previous: Array) -> Array:
        """What the confidence layer reads, from the slots' outputs [..., d] and the tokens before their drafts."""
        if not (self.markov_head and self.config.confidence_head_with_markov):
            return hidden
        return jnp.concatenate([hidden, self.markov_head.markov_w1(previous).astype(hidden.dtype)], axis=-1)


def _layer(config: DFlashConfig, index: int) -> DecoderLayer:
    if config.conv_kernel_size:
        return ConvolvedLayer(config, config.block_size, config.conv_kernel_size, config.conv_group_size)
    return qwen3_layer(config, index)


class StackWithHead(LayerStack):
    """Wraps any family's stack. A pass gives the base's own outputs, and also caches what the head will attend to."""

    head: DFlashHead

    def __call__(self, token_ids: Array, slots: Slots, cache: Cache, taps: tuple[int, ...] = ()) -> ModelOutput:
        if isinstance(cache, NoCache):
            return super().__call__(token_ids, slots, cache, taps)
        output = jax.lax.stop_gradient(super().__call__(token_ids, slots, cache, self.head.config.target_layer_ids))
        states = self.head.context_states(jnp.concatenate(output.tapped, axis=-1), slots.position)
        own = (cache.layer(index).update(new)[0].states for index, new in enumerate(states, len(self.layers)))
        return output._replace(cache=cache.after(slots, (*output.cache.layers, *own)))

    def draft(self, newest: Array, anchors: Slots, cache: Any) -> tuple[Array, Any]:
        """The hidden states [b, n, k, d] of the drafts after the tokens `newest` [b, n], and the cache.

        The blocks are never committed, so the base's next pass writes over them.
        """
        head = self.head
        config = head.config
        masks = [(0, 0), (0, 0), (0, config.block_size - 1)]
        token_ids = jnp.pad(newest[..., None], masks, constant_values=config.mask_token_id).reshape(len(newest), -1)
        x = self._embedded(token_ids).astype(self.backend.compute_dtype)
        slots = anchors.draft_canvases(config.block_size)
        layers = list(cache.layers)
        for own, layer in enumerate(head.layers):
            index = len(self.layers) + own
            queries = slots.as_causal() if config.is_causal_in(own) else slots
            view = queries, cache.keys(queries), cache.layer(index)
            x, _, layers[index] = apply_layer(self.backend, config.window_of(own), *nnx.split(layer), x, *view)
        blocks = head.norm(x).reshape(*newest.shape, config.block_size, -1)
        return blocks[:, :, -config.draft_count :], cache.after(slots, tuple(layers))

    def _embedded(self, token_ids: Array) -> Array:
        table = self.head.embed_tokens or self.embed_tokens
        scale = self.head.config.input_embedding_scale
        return table(token_ids) if scale is None else Embedding.__call__(table, token_ids).astype(jnp.float32) * scale


def add_dflash_head(model: LanguageModel, head: DFlashHead, tensors: dict[str, Any]) -> None:
    """Give the head these values, by their names in a file, and put it beside the model's layers."""
    for path, module in nnx.iter_modules(head):
        for attribute in ("weight", "bias", "base_kernel"):
            if (name := ".".join(map(str, (*path, attribute)))) in tensors:
                setattr(module, attribute, _kind_of(name, tensors[name].ndim)(tensors[name]))
    for name in tensors.keys() & {"d2t", "feature_scales"}:
        setattr(head, name, Frozen(tensors[name]))
    head.set_attributes(backend=model.backend, raise_if_not_found=False)
    object.__setattr__(model.model, "__class__", _with_head(type(model.model)))
    stack = stack_of(model)
    stack.head = head
    stack.cache_kinds += (Pages(),) * len(
        head.layers
    )  # with a window too: a ring would limit the base's prefix sharing


@functools.cache  # `jit` compares classes
def _with_head(own: type[LayerStack]) -> type:
    return type(own.__name__, (StackWithHead, own), {})


def stack_of(model: LanguageModel) -> StackWithHead:
    assert isinstance(model.model, StackWithHead)
    return model.model


def _kind_of(name: str, axes: int) -> type[nnx.Variable]:
    if name.startswith(("embed_tokens", "lm_head")):
        return Frozen
    is_hidden = not (name.startswith(("markov_head", "confidence_head")) or "codebook" in name)
    return HeadMatrix if axes == 2 and is_hidden else Adapter
