"""Nemotron-H and Nemotron 3. Each layer is Mamba-2, attention without RoPE, an MLP, or a mixture of experts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange
from flax import nnx
from jax import Array

from blockzoo.errors import BlockzooError
from blockzoo.layers.attention import GroupedQueryAttention, View
from blockzoo.layers.base import as_stored, parameter
from blockzoo.layers.cache.kinds import CacheKind
from blockzoo.layers.cache.recurrent import Recurrent
from blockzoo.layers.linear import Linear
from blockzoo.layers.moe import Experts, MixtureOfExperts, Routing, SigmoidRouter
from blockzoo.layers.norms import RMSNorm, unit_rms
from blockzoo.layers.recurrent import Convolution, delta_rule
from blockzoo.layers.stack import feed_forward
from blockzoo.models.config import DecoderConfig
from blockzoo.models.registry import register_built_in
from blockzoo.ops.delta_rule import Steps
from blockzoo.ops.experts import mix_experts
from blockzoo.ops.matmul import Matmul
from blockzoo.ops.quantized import Weight
from blockzoo.options.types import Count, Positive
from blockzoo.sharding.parameters import BY_INPUT, BY_OUTPUT, ShardingRules

_BY_LETTER = {"M": "mamba", "*": "attention", "-": "mlp", "E": "moe"}  # of hybrid_override_pattern
# As in transformers, these older keys win over the newer ones.
_OLDER_KEYS = {
    "layer_types": "layers_block_type",
    "num_local_experts": "n_routed_experts",
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_conv_bias": "use_conv_bias",
    "mamba_dt_min": "time_step_min",
    "mamba_dt_max": "time_step_max",
    "mamba_dt_limit": "time_step_limit",
    "mamba_dt_init_floor": "time_step_floor",
}


@dataclass(frozen=True, kw_only=True)
class NemotronHConfig(DecoderConfig):
    sharding_rules: ClassVar[ShardingRules] = {r"in_proj\.weight$": BY_OUTPUT, r"out_proj\.weight$": BY_INPUT}
    tensor_names: ClassVar[Mapping[str, str]] = {
        r"^model\.": "backbone.",
        r"^backbone\.(embed_tokens|embedding)\b": "backbone.embeddings",
        r"^backbone\.norm\b": "backbone.norm_f",
    }
    not_adapted: ClassVar[tuple[str, ...]] = ("out_proj",)  # peft refuses it, since Mamba's fused kernel would skip it
    float32_tensors: ClassVar[tuple[str, ...]] = (".gate.weight", ".A_log", ".D", ".dt_bias")

    num_key_value_heads: Count | None = 8
    head_dim: Count | None = 128
    max_position_embeddings: Count = 4096
    pad_token_id: int | None = 0
    layers_block_type: tuple[Literal["mamba", "linear_attention", "attention", "full_attention", "mlp", "moe"], ...]
    layer_norm_epsilon: Positive = 1e-5
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mlp_bias: bool = False
    # Mamba-2
    mamba_num_heads: Count = 128
    mamba_head_dim: Count = 64
    mamba_hidden_act: Literal["silu", "swish"] = "silu"
    ssm_state_size: Count = 128
    n_groups: Count = 8
    conv_kernel: Count = 4
    use_conv_bias: bool = True
    use_bias: bool = False
    time_step_limit: tuple[float, float | None] = (0.0, None)
    time_step_min: Positive = 0.001  # these three are for random weights
    time_step_max: Positive = 0.1
    time_step_floor: float = 0.0001
    # Experts
    n_routed_experts: Count = 8
    num_experts_per_tok: Count = 2
    moe_intermediate_size: Count = 7688
    moe_shared_expert_intermediate_size: Count = 7688
    moe_latent_size: Count | None = None
    n_group: Count = 1
    topk_group: Count = 1
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1.0
    # transformers ignores these two, so another value would load there and be wrong.
    attention_bias: Literal[False] = False
    sliding_window: None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "rms_norm_eps", self.layer_norm_epsilon)
        if self.mamba_num_heads % self.n_groups:
            raise BlockzooError("In config.json, mamba_num_heads must be a multiple of n_groups. Correct them.")

    @classmethod
    def from_json(cls, config: Mapping[str, Any]) -> Self:
        """The list of layers gives their count, whatever num_hidden_layers says."""
        values = {**config, **{new: config[old] for old, new in _OLDER_KEYS.items() if old in config}}
        if values.get("layers_block_type") is None:
            pattern = config.get("hybrid_override_pattern", "ME*-")
            if not isinstance(pattern, str) or set(pattern) - set(_BY_LETTER):
                raise BlockzooError("'hybrid_override_pattern' in config.json takes only M, *, - and E. Correct it.")
            values["layers_block_type"] = [_BY_LETTER[letter] for letter in pattern]
        if isinstance(layers := values["layers_block_type"], list | tuple):
            values["num_hidden_layers"] = len(layers)
        match values.get("time_step_limit"):
            case [lowest, highest] if highest in (np.inf, {"__float__": "Infinity"}):
                values["time_step_limit"] = [lowest, None]
        return super().from_json(values)

    def cache_of(self, index: int) -> CacheKind:
        is_recurrent = _MIXERS[self.layers_block_type[index]] is Mamba2
        return Recurrent(self.conv_kernel) if is_recurrent else super().cache_of(index)


class Mamba2(nnx.Module):
    """Its C, B and x are the delta rule's query, key and value."""

    def __init__(self, config: NemotronHConfig) -> None:
        heads = config.mamba_num_heads
        values = heads * config.mamba_head_dim
        channels = values + 2 * config.n_groups * config.ssm_state_size
        self.config = config
        self.in_proj = Linear(config.hidden_size, values + channels + heads, bias=config.use_bias)
        self.conv1d = Convolution(channels, config.conv_kernel, bias=config.use_conv_bias)
        self.dt_bias = parameter(heads, init=_RandomDtBias(config))
        self.A_log = parameter(heads, init=_log_of_count)
        self.D = parameter(heads, init="ones")
        self.norm = GroupNorm(values, config.layer_norm_epsilon, config.n_groups)
        self.out_proj = Linear(values, config.hidden_size, bias=config.use_bias)

    def __call__(self, x: Array, view: View) -> Array:
        config = self.config
        heads = config.mamba_num_heads
        values = heads * config.mamba_head_dim
        projected = self.in_proj(x)
        gate, inputs, time_step = jnp.split(projected, [values, projected.shape[-1] - heads], axis=-1)
        value, keys_and_queries = jnp.split(jax.nn.silu(self.conv1d(inputs, view)), [values], axis=-1)
        key, query = rearrange(keys_and_queries, "b n (two h d) -> two b n h d", two=2, h=config.n_groups)
        value = rearrange(value, "b n (h e) -> b n h e", h=heads)
        time_step = jax.nn.softplus(time_step.astype(jnp.float32) + self.dt_bias[...]).clip(*config.time_step_limit)
        decay = -jnp.exp(self.A_log[...].astype(jnp.float32)) * time_step
        mixed = delta_rule(Steps(query, key, value * time_step[..., None], decay, rate=None), view)
        mixed = (mixed + self.D[...][:, None] * value).reshape(gate.shape)
        return self.out_proj(self.norm(mixed, gate))


class GroupNorm(RMSNorm):
    """Gates its input, and then normalises each group of features by itself."""

    def __init__(self, size: int, epsilon: float, groups: int) -> None:
        super().__init__(size, epsilon)
        self.groups = groups

    def __call__(self, x: Array, gate: Array) -> Array:  # type: ignore[override]
        gated = (x * jax.nn.silu(gate)).reshape(*x.shape[:-1], self.groups, -1)
        return (unit_rms(gated, self.epsilon).reshape(x.shape) * self.weight[...]).astype(gate.dtype)


@dataclass(frozen=True)
class _RandomDtBias:
    """Time steps whose logarithms are uniform, through the inverse of softplus."""

    config: NemotronHConfig

    def __call__(self, rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
        lowest, highest = np.log([self.config.time_step_min, self.config.time_step_max])
        time_step = np.exp(rng.uniform(lowest, highest, shape))
        return np.log(np.expm1(np.maximum(time_step, self.config.time_step_floor)))


def _log_of_count(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return np.log(np.arange(shape[0]) + 1)


class AttentionWithoutRope(GroupedQueryAttention):
    def __init__(self, config: NemotronHConfig) -> None:
        super().__init__(config, qkv_bias=False, output_bias=False)

    def rotate(self, x: Array, position: Array) -> Array:
        return x


class SquaredReluMLP(nnx.Module):
    def __init__(self, config: NemotronHConfig, inner_size: int | None = None) -> None:
        inner_size = inner_size or config.intermediate_size
        self.up_proj = Linear(config.hidden_size, inner_size, bias=config.mlp_bias)
        self.down_proj = Linear(inner_size, config.hidden_size, bias=config.mlp_bias)

    def __call__(self, x: Array) -> Array:
        return self.down_proj(jax.nn.relu(self.up_proj(x)) ** 2)


class SquaredReluExperts(Experts):
    narrow_weights = ("up_proj", "down_proj")

    def __init__(self, count: int, size: int, inner_size: int) -> None:
        self.up_proj = parameter(count, inner_size, size, stacked=True)
        self.down_proj = parameter(count, size, inner_size, stacked=True)

    def __call__(self, x: Array, gates: Array, chosen: Array) -> Array:
        weights = as_stored(self.up_proj), as_stored(self.down_proj)
        return mix_experts(x, gates, chosen, weights, self.backend, _squared_relu_expert)


def _squared_relu_expert(matmul: Matmul, x: Array, weights: Sequence[Weight]) -> Array:
    up, down = weights
    return matmul(jax.nn.relu(matmul(x, up)) ** 2, down)


class LatentMixture(MixtureOfExperts):
    """The routed experts may work in a smaller space than the router and the shared expert."""

    def __init__(self, config: NemotronHConfig) -> None:
        size = config.hidden_size
        latent_size = config.moe_latent_size
        router = SigmoidRouter(
            size,
            config.n_routed_experts,
            config.num_experts_per_tok,
            scale=config.routed_scaling_factor,
            normalises=config.norm_topk_prob,
            groups=(config.n_group, config.topk_group),
        )
        experts = SquaredReluExperts(config.n_routed_experts, latent_size or size, config.moe_intermediate_size)
        super().__init__(router, experts, SquaredReluMLP(config, config.moe_shared_expert_intermediate_size))
        self.fc1_latent_proj = Linear(size, latent_size, bias=config.mlp_bias) if latent_size else None
        self.fc2_latent_proj = Linear(latent_size, size, bias=config.mlp_bias) if latent_size else None

    def routed(self, x: Array, gates: Array, chosen: Array) -> Array:
        if self.fc1_latent_proj and self.fc2_latent_proj:
            return self.fc2_latent_proj(self.experts(self.fc1_latent_proj(x), gates, chosen))
        return self.experts(x, gates, chosen)


_MIXERS: dict[str, Callable[[NemotronHConfig], Any]] = {
    "mamba": Mamba2,
    "linear_attention": Mamba2,
    "attention": AttentionWithoutRope,
    "full_attention": AttentionWithoutRope,
    "mlp": SquaredReluMLP,
    "moe": LatentMixture,
}


class NemotronHLayer(nnx.Module):
    def __init__(self, config: NemotronHConfig, index: int) -> None:
        self.norm = RMSNorm(config.hidden_size, config.layer_norm_epsilon)
        self.mixer = _MIXERS[config.layers_block_type[index]](config)

    def __call__(self, x: Array, view: View) -> tuple[Array, Routing | None]:
        if isinstance(self.mixer, Mamba2 | AttentionWithoutRope):
            return x + self.mixer(self.norm(x), view), None
        y, routing = feed_forward(self.mixer, self.norm(x), view)
        return x + y, routing


register_built_in("nemotron_h", "NemotronHForCausalLM", NemotronHConfig, NemotronHLayer)
