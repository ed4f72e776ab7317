"""DFlash and DSpark heads: a few Qwen3 layers beside a frozen base, which draft a block from its hidden states.

Some of the base's layers give *features* for each clean token. The head makes keys and values of those, and keeps them
in the base's cache, after the base's own layers. A block is the newest token and masks, and attends to them and itself.
Shapes: b rows, n blocks in a row, k drafts of a block, d hidden size, v the draft vocabulary.
"""

import functools
from dataclasses import dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from pydantic import Field

from blockzoo.adapters.lora import Adapter
from blockzoo.contracts.slots import Slots
from blockzoo.errors import BlockzooError
from blockzoo.layers.attention import split_heads
from blockzoo.layers.cache.base import Cache, NoCache, States
from blockzoo.layers.cache.pages import Pages
from blockzoo.layers.linear import Embedding, Linear
from blockzoo.layers.norms import RMSNorm
from blockzoo.layers.stack import LayerStack, ModelOutput, apply_layer
from blockzoo.models.language_model import LanguageModel
from blockzoo.models.qwen3 import Qwen3Attention, Qwen3Config, qwen3_layer
from blockzoo.options.types import Count, Natural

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
    markov_rank: Natural = 0  # of DSpark's bias from the token before
    draft_vocab_size: Count | None = None  # if it drafts only some tokens, with an output matrix of its own

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= self.draft_count <= _MAX_DRAFTS:
            raise BlockzooError(
                f"A block_size of {self.block_size} drafts {self.draft_count} tokens, and a head must draft 1 to "
                f"{_MAX_DRAFTS}. Correct config.json."
            )

    @property
    def draft_count(self) -> int:
        return self.block_size - (not self.sample_from_anchor)


class MarkovHead(nnx.Module):
    """A low-rank bias on the logits, from the token before."""

    def __init__(self, config: DFlashConfig) -> None:
        self.markov_w1 = Embedding(config.vocab_size, config.markov_rank)
        self.markov_w2 = Linear(config.markov_rank, config.draft_vocab_size or config.vocab_size)


class DFlashHead(nnx.Module):
    """A head's weights, named as in a published head's file. Without tables of its own, a head uses the base's."""

    def __init__(self, config: DFlashConfig, *, own_embedding: bool = False, own_output: bool = False) -> None:
        size = config.hidden_size
        vocab_size = config.vocab_size
        self.config = config
        self.fc = Linear(len(config.target_layer_ids) * size, size)
        self.hidden_norm = RMSNorm(size, config.rms_norm_eps)
        self.layers = nnx.List([qwen3_layer(config, index) for index in range(config.num_hidden_layers)])
        self.norm = RMSNorm(size, config.rms_norm_eps)
        self.markov_head = MarkovHead(config) if config.markov_rank else None
        self.embed_tokens = Embedding(vocab_size, size) if own_embedding else None
        self.lm_head = Linear(size, config.draft_vocab_size or vocab_size) if own_output else None
        self.d2t: Frozen | None = nnx.data(None)  # [v]: added to an index of the draft vocabulary, it gives the id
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
        x = (head.embed_tokens or self.embed_tokens)(token_ids).astype(self.backend.compute_dtype)
        slots = anchors.draft_canvases(config.block_size)
        keys = cache.keys(slots)
        layers = list(cache.layers)
        for index, layer in enumerate(head.layers, len(self.layers)):
            x, _, layers[index] = apply_layer(self.backend, None, *nnx.split(layer), x, slots, keys, cache.layer(index))
        blocks = head.norm(x).reshape(*newest.shape, config.block_size, -1)
        return blocks[:, :, -config.draft_count :], cache.after(slots, tuple(layers))


def add_dflash_head(model: LanguageModel, head: DFlashHead, tensors: dict[str, Any]) -> None:
    """Give the head these values, by their names in a file, and put it beside the model's layers."""
    for path, module in nnx.iter_modules(head):
        for attribute in ("weight", "bias"):
            if (name := ".".join(map(str, (*path, attribute)))) in tensors:
                setattr(module, attribute, _kind_of(name, tensors[name].ndim)(tensors[name]))
    for name in tensors.keys() & {"d2t", "feature_scales"}:
        setattr(head, name, Frozen(tensors[name]))
    head.set_attributes(backend=model.backend, raise_if_not_found=False)
    object.__setattr__(model.model, "__class__", _with_head(type(model.model)))
    stack = stack_of(model)
    stack.head = head
    stack.cache_kinds += (Pages(),) * len(head.layers)


@functools.cache  # `jit` compares classes
def _with_head(own: type[LayerStack]) -> type:
    return type(own.__name__, (StackWithHead, own), {})


def stack_of(model: LanguageModel) -> StackWithHead:
    assert isinstance(model.model, StackWithHead)
    return model.model


def _kind_of(name: str, axes: int) -> type[nnx.Variable]:
    if name.startswith(("embed_tokens", "lm_head")):
        return Frozen
    return HeadMatrix if axes == 2 and not name.startswith("markov_head") else Adapter
