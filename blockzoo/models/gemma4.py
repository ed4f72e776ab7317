"""Gemma 4: local and global layers with heads of different sizes, and keys that may serve as values.

The edge models give each layer an embedding of its own, and their last layers attend to the keys and values of earlier
ones. The mixture-of-experts model has its experts beside the MLP. The dense and unified models have neither.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.errors import BlockzooError
from blockzoo.layers.attention import GroupedQueryAttention, View, attend, join_heads, split_heads
from blockzoo.layers.base import as_stored, parameter
from blockzoo.layers.cache.base import Cache, NoCache, States
from blockzoo.layers.cache.kinds import CacheKind
from blockzoo.layers.cache.pages import PagedLayer, Pages
from blockzoo.layers.linear import Embedding, Linear
from blockzoo.layers.mlp import GatedMLP, gated
from blockzoo.layers.moe import Choice, Experts, MixtureOfExperts, Routing, SoftmaxRouter
from blockzoo.layers.norms import RMSNorm, unit_rms
from blockzoo.layers.stack import LayerStack, feed_forward
from blockzoo.models.gemma3 import ScaledEmbedding, soft_capped
from blockzoo.models.registry import register_built_in
from blockzoo.models.windows import FULL, SLIDING, LocalRopeConfig
from blockzoo.ops.experts import mix_experts
from blockzoo.ops.matmul import Matmul, precision_for
from blockzoo.ops.quantized import Weight
from blockzoo.options.types import Count, Natural, Positive
from blockzoo.sharding.parameters import BY_OUTPUT, EXPERTS_BY_OUTPUT, ShardingRules

_ROPE = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}
_KEY_OR_VALUE = re.compile(r"model\.layers\.(\d+)\.self_attn\.[kv]_(proj|norm)\.")


@dataclass(frozen=True, kw_only=True)
class Gemma4Config(LocalRopeConfig):
    sharding_rules: ClassVar[ShardingRules] = {
        r"experts\.gate_up_proj$": EXPERTS_BY_OUTPUT,
        r"embed_tokens_per_layer\.weight$": BY_OUTPUT,
    }
    tensor_names: ClassVar[Mapping[str, str]] = {r"\.router\.weight$": ".router.proj.weight"}
    thetas: ClassVar = {FULL: ("rope_theta", 1e6), SLIDING: ("rope_local_base_freq", 1e4)}

    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    pad_token_id: int | None = 0
    tie_word_embeddings: bool = True
    hidden_act: Any = None  # transformers reads only the next one
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    sliding_window: int | None = 512
    final_logit_softcapping: Positive | None = None
    use_bidirectional_attention: Literal["vision"] | None = None  # text is causal under both
    # Published configs size the global layers' heads by these two, and transformers writes the third in their place.
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[Natural, dict[Literal["head_dim", "num_key_value_heads"], Count]] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Natural = 0
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: Natural | None = 256
    vocab_size_per_layer_input: Natural = 262144
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.hidden_size_per_layer_input and self.vocab_size_per_layer_input < self.vocab_size:
            raise BlockzooError(
                f"The vocabulary has {self.vocab_size:,} tokens, and the layers' own embeddings cannot grow past "
                f"{self.vocab_size_per_layer_input:,}. Correct vocab_size_per_layer_input in config.json, or if the "
                "last token is a new mask token, name an unused one with --mask-token-id."
            )

    @classmethod
    def read_json(cls, config: dict[str, Any]) -> dict[str, Any]:
        """No transformers 4 knows this family, so RoPE keeps its spelling. A null `per_layer_config` lists nothing."""
        return config | ({"per_layer_config": {}} if config.get("per_layer_config", {}) is None else {})

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> Self:
        spelled_out = super().read_json({**config, "rope_parameters": config.get("rope_parameters") or _ROPE})
        return super().from_json(spelled_out)

    def is_local(self, index: int) -> bool:
        """As in transformers, the last layer is global whatever `layer_types` says."""
        return super().is_local(index) and index < self.num_hidden_layers - 1

    def slides(self, index: int) -> bool:
        return (index + 1) % 6 != 0

    def of_layer(self, index: int) -> Self:
        """The config with this layer's heads and RoPE."""
        sizes: Mapping[Any, Any] = {}
        if self.per_layer_config is not None:
            sizes = self.per_layer_config.get(index, {})
        elif not self.is_local(index):
            heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            sizes = {"head_dim": self.global_head_dim, "num_key_value_heads": heads or self.key_value_heads}
        return replace(self, rope=self.rope_of(index), **sizes)

    def source_of(self, index: int) -> int | None:
        """The layer whose keys and values this one attends to, unless it has its own: the last such one of its type."""
        owners = range(self.num_hidden_layers - self.num_kv_shared_layers)
        if index in owners:
            return None
        if not (alike := [owner for owner in owners if self.is_local(owner) == self.is_local(index)]):
            raise BlockzooError(
                f"In config.json, layer {index} shares keys and values, and no earlier layer of its type has any. "
                "Correct num_kv_shared_layers."
            )
        return alike[-1]

    def cache_of(self, index: int) -> CacheKind:
        """A layer that shares keys and values stores nothing, so its pages take no room."""
        return super().cache_of(index) if self.source_of(index) is None else Pages()

    def is_untrained(self, name: str) -> bool:
        """Published files hold unused k_proj, v_proj and k_norm for the layers that share keys and values."""
        found = _KEY_OR_VALUE.match(name)
        shared = range(self.num_hidden_layers - self.num_kv_shared_layers, self.num_hidden_layers)
        return int(found[1]) in shared if found else super().is_untrained(name)

    def make_stack(self, layers: list[Any]) -> LayerStack:
        return Gemma4Stack(self, layers)

    def make_embedding(self) -> Embedding:
        return ScaledEmbedding(self.vocab_size, self.hidden_size)

    def transform_logits(self, logits: Array) -> Array:
        return soft_capped(logits, self.final_logit_softcapping)


@dataclass(frozen=True, kw_only=True)
class Gemma4UnifiedConfig(Gemma4Config):
    max_position_embeddings: Count = 262144
    sliding_window: int | None = 1024
    hidden_size_per_layer_input: Literal[0] | None = 0
    enable_moe_block: Literal[False] = False


class LayerInputs(NamedTuple):
    embedding: Array | None  # the layer's own, [batch, length, hidden_size_per_layer_input]
    source: Any  # the cache of the layer whose keys and values it shares, with the pass's slots written to it


class Gemma4Stack(LayerStack):
    def __init__(self, config: Gemma4Config, layers: list[Any]) -> None:
        super().__init__(config, layers)
        self.sources = tuple(map(config.source_of, range(len(layers))))
        self.input_size = config.hidden_size_per_layer_input or 0
        if self.input_size:
            self.embed_tokens_per_layer = Embedding(config.vocab_size_per_layer_input, len(layers) * self.input_size)
            self.per_layer_model_projection = Linear(config.hidden_size, len(layers) * self.input_size)
            self.per_layer_projection_norm = RMSNorm(self.input_size, config.rms_norm_eps)

    def extra_inputs(self, token_ids: Array, embedded: Array, cache: Cache) -> Callable[[int, dict[int, States]], Any]:
        embeddings = self._embeddings(token_ids, embedded) if self.input_size else [None] * len(self.sources)

        def inputs_of(index: int, states: dict[int, States]) -> LayerInputs:
            if (source := self.sources[index]) is None:
                return LayerInputs(embeddings[index], None)
            before: Any = cache.layer(source)
            return LayerInputs(embeddings[index], before._replace(states=states[source]))

        return inputs_of

    def _embeddings(self, token_ids: Array, embedded: Array) -> Sequence[Array | None]:
        """For each layer, the token's row in a table, mixed with a projection of its embedding."""
        by_layer = (*token_ids.shape, len(self.sources), self.input_size)
        has_row = token_ids < self.embed_tokens.weight.shape[0]  # the masks of an adapter head have none
        rows = self.embed_tokens_per_layer(jnp.where(has_row, token_ids, 0)).astype(jnp.float32)
        rows = jnp.where(has_row[..., None], rows * self.input_size**0.5, 0).reshape(by_layer)
        with precision_for(embedded.dtype):
            projected = self.per_layer_model_projection(embedded) * embedded.shape[-1] ** -0.5
        mixed = (self.per_layer_projection_norm(projected.reshape(by_layer)) + rows) * 0.5**0.5
        return jnp.unstack(mixed.astype(embedded.dtype), axis=2)


class Gemma4Attention(GroupedQueryAttention):
    """Queries, keys and values are all normalised, and the scores are not scaled."""

    def __init__(self, config: Gemma4Config, *, keys_are_values: bool) -> None:
        super().__init__(config, qkv_bias=config.attention_bias, output_bias=config.attention_bias)
        self.q_norm = RMSNorm(config.head_size, config.rms_norm_eps)
        self.k_norm = RMSNorm(config.head_size, config.rms_norm_eps)
        self.keys_are_values = keys_are_values
        if keys_are_values:
            del self.v_proj

    def heads(self, x: Array) -> tuple[Array, ...]:
        query = split_heads(self.q_proj(x), self.head_size)
        key = split_heads(self.k_proj(x), self.head_size)
        value = key if self.keys_are_values else split_heads(self.v_proj(x), self.head_size)
        return self.q_norm(query), self.k_norm(key), unit_rms(value, self.k_norm.epsilon).astype(value.dtype)

    def mix(self, query: Array, key: Array, value: Array, view: View) -> Array:
        if not view.has_cache:  # later layers may need them, even in a pass that keeps nothing
            view.cache = NoCache((key, value))
        return attend(query, key, value, view, scale=1.0)


class SharingAttention(nnx.Module):
    """Attention to an earlier layer's keys and values, which it reads in that layer's cache."""

    def __init__(self, config: Gemma4Config) -> None:
        self.head_size = config.head_size
        self.rope = config.rope
        queries = config.num_attention_heads * self.head_size
        self.q_proj = Linear(config.hidden_size, queries, bias=config.attention_bias)
        self.q_norm = RMSNorm(self.head_size, config.rms_norm_eps)
        self.o_proj = Linear(queries, config.hidden_size, bias=config.attention_bias)

    def __call__(self, x: Array, view: View) -> Array:
        query = self.rope(self.q_norm(split_heads(self.q_proj(x), self.head_size)), view.queries.position)
        source = view.extra.source
        width = x.shape[1]
        key, value = source.paged(width).gathered() if isinstance(source, PagedLayer) else source.states
        shared = replace(view, keys=source.held(view.keys, width), cache=source, remembered=(key, value))
        return self.o_proj(join_heads(attend(query, key, value, shared, scale=1.0)))


class ScaledRouter(SoftmaxRouter):
    """Normalises its input itself, and scales each expert's gate by a learned factor."""

    def __init__(self, size: int, experts: int, top: int, epsilon: float) -> None:
        super().__init__(size, experts, top)
        self.scale = parameter(size, init="ones")
        self.per_expert_scale = parameter(experts, init="ones")
        self.epsilon = epsilon

    def __call__(self, x: Array) -> Choice:
        choice = super().__call__(unit_rms(x, self.epsilon) * self.scale[...] * x.shape[-1] ** -0.5)
        return choice._replace(gates=choice.gates * self.per_expert_scale[...][choice.chosen])


class FusedExperts(Experts):
    """A file holds all experts in one tensor, with the rows of the gate before those of the up projection.

    Here the two alternate, so that a mesh which splits the rows keeps each pair on one device.
    """

    narrow_weights = ("gate_up_proj", "down_proj")

    def __init__(self, count: int, size: int, inner_size: int) -> None:
        self.gate_up_proj = parameter(count, 2 * inner_size, size)
        self.gate_up_proj.set_metadata(interleaved=True)
        self.down_proj = parameter(count, size, inner_size)

    def __call__(self, x: Array, gates: Array, chosen: Array) -> Array:
        weights = as_stored(self.gate_up_proj), as_stored(self.down_proj)
        return mix_experts(x, gates, chosen, weights, self.backend, _gelu_expert)


def _gelu_expert(matmul: Matmul, x: Array, weights: Sequence[Weight]) -> Array:
    gate_up, down = weights
    both = matmul(x, gate_up)
    return matmul(jax.nn.gelu(both[..., ::2]) * both[..., 1::2], down)


class Constant(nnx.Variable):
    """A stored tensor that training leaves as it is."""


class Gemma4Layer(nnx.Module):
    def __init__(self, config: Gemma4Config, index: int) -> None:
        size = config.hidden_size
        epsilon = config.rms_norm_eps
        self.input_layernorm = RMSNorm(size, epsilon)
        self.self_attn = _attention(config, index)
        self.post_attention_layernorm = RMSNorm(size, epsilon)

        is_wide = config.use_double_wide_mlp and config.source_of(index) is not None
        self.pre_feedforward_layernorm = RMSNorm(size, epsilon)
        self.mlp = GatedMLP(size, config.intermediate_size * (2 if is_wide else 1), activation=jax.nn.gelu)
        self.post_feedforward_layernorm = RMSNorm(size, epsilon)

        self.has_experts = config.enable_moe_block
        if self.has_experts:
            if not (config.num_experts and config.top_k_experts and config.moe_intermediate_size):
                raise BlockzooError(
                    "enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size. Correct config.json."
                )
            self.router = ScaledRouter(size, config.num_experts, config.top_k_experts, epsilon)
            self.experts = FusedExperts(config.num_experts, size, config.moe_intermediate_size)
            self.post_feedforward_layernorm_1 = RMSNorm(size, epsilon)
            self.pre_feedforward_layernorm_2 = RMSNorm(size, epsilon)
            self.post_feedforward_layernorm_2 = RMSNorm(size, epsilon)

        if input_size := config.hidden_size_per_layer_input:
            self.per_layer_input_gate = Linear(size, input_size)
            self.per_layer_projection = Linear(input_size, size)
            self.post_per_layer_input_norm = RMSNorm(size, epsilon)
        self.layer_scalar = Constant(jax.ShapeDtypeStruct((1,), jnp.float32), init="ones")

    def __call__(self, x: Array, view: View) -> tuple[Array, Routing | None]:
        x += self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), view))
        y = self.mlp(self.pre_feedforward_layernorm(x))
        routing = None
        if self.has_experts:
            routed, routing = feed_forward(MixtureOfExperts(self.router, self._run_experts), x, view)  # type: ignore[arg-type]
            y = self.post_feedforward_layernorm_1(y) + self.post_feedforward_layernorm_2(routed)
        x += self.post_feedforward_layernorm(y)
        if (embedding := view.extra.embedding) is not None:
            own = self.per_layer_projection(gated(jax.nn.gelu, self.per_layer_input_gate(x), embedding))
            x += self.post_per_layer_input_norm(own)
        return (x * self.layer_scalar[...]).astype(x.dtype), routing

    def _run_experts(self, x: Array, gates: Array, chosen: Array) -> Array:
        return self.experts(self.pre_feedforward_layernorm_2(x), gates, chosen)


def _attention(config: Gemma4Config, index: int) -> Callable[[Array, View], Array]:
    own = config.of_layer(index)
    if (source := config.source_of(index)) is None:
        return Gemma4Attention(own, keys_are_values=config.attention_k_eq_v and not config.is_local(index))
    if own.head_size != config.of_layer(source).head_size:
        raise BlockzooError(f"Layer {index} shares the keys of layer {source}. Give both one head_dim in config.json.")
    return SharingAttention(own)


register_built_in("gemma4_text", "Gemma4ForCausalLM", Gemma4Config, Gemma4Layer)
register_built_in("gemma4_unified_text", "Gemma4UnifiedForCausalLM", Gemma4UnifiedConfig, Gemma4Layer)
