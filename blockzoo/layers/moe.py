"""The mixture-of-experts layer that families share. Each family brings its own router."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.errors import BlockzooError
from blockzoo.layers.base import BackendLayer, as_stored, parameter
from blockzoo.layers.mlp import GatedMLP
from blockzoo.ops.experts import mix_experts


class RouterState(nnx.Variable):
    """A router's float32 state, which `Router.rebalance` updates. It gets no gradient, no weight decay and no cast."""


class Routing(NamedTuple):
    """Sums over the real tokens of a pass, [experts]."""

    load: Array  # how often each expert was chosen
    score: Array  # the router's scores for each expert


class Choice(NamedTuple):
    scores: Array  # [batch, length, experts]
    chosen: Array  # [batch, length, k]
    gates: Array  # [batch, length, k]


class Router(BackendLayer):
    def __init__(self, size: int, experts: int) -> None:
        self.weight = parameter(experts, size)

    def logits(self, x: Array) -> Array:
        with jax.default_matmul_precision("float32"):  # a rounded score can flip a choice
            return self.backend.matmul(x.astype(jnp.float32), self.weight[...])

    def __call__(self, x: Array) -> Choice:
        raise NotImplementedError

    def rebalance(self, load: Array, rate: float) -> None:
        """Update the router's state after a training step, in which each expert was chosen `load` [experts] times."""


class SoftmaxRouter(Router):
    """Picks the `top` likeliest experts. Their gates are their probabilities, which may be scaled to sum to 1."""

    def __init__(self, size: int, experts: int, top: int, *, normalises: bool = True) -> None:
        if top > experts:
            raise BlockzooError("config.json picks more experts a token than there are. Correct num_experts_per_tok.")
        super().__init__(size, experts)
        self.top = top
        self.normalises = normalises

    def __call__(self, x: Array) -> Choice:
        scores = jax.nn.softmax(self.logits(x))
        gates, chosen = jax.lax.top_k(scores, self.top)
        return Choice(scores, chosen, gates / gates.sum(-1, keepdims=True) if self.normalises else gates)


class Experts(BackendLayer):
    """The routed experts, stacked in each weight. A file has a tensor for each: `experts.7.gate_proj.weight`."""

    narrow_weights: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")

    def __init__(self, count: int, size: int, inner_size: int) -> None:
        self.gate_proj = parameter(count, inner_size, size, stacked=True)
        self.up_proj = parameter(count, inner_size, size, stacked=True)
        self.down_proj = parameter(count, size, inner_size, stacked=True)

    def __call__(self, x: Array, gates: Array, chosen: Array) -> Array:
        weights = (as_stored(self.gate_proj), as_stored(self.up_proj), as_stored(self.down_proj))
        return mix_experts(x, gates, chosen, weights, self.backend)


class MixtureOfExperts(nnx.Module):
    def __init__(self, gate: Router, experts: Experts, shared_experts: GatedMLP | None = None) -> None:
        self.gate = gate
        self.experts = experts
        self.shared_experts = shared_experts

    def __call__(self, x: Array, is_real: Array) -> tuple[Array, Routing]:
        """Routes x [batch, length, size]. Slots where `is_real` is false go to no expert and into no statistic."""
        scores, chosen, gates = self.gate(x)
        count = scores.shape[-1]
        is_real = is_real[:, :, None]
        chosen = jnp.where(is_real, chosen, count)
        y = self.experts(x, gates, chosen)
        load = jax.nn.one_hot(chosen, count, dtype=jnp.int32).sum(axis=(0, 1, 2))
        routing = Routing(load, jnp.where(is_real, scores, 0).sum(axis=(0, 1)))
        return y if self.shared_experts is None else y + self.shared_experts(x), routing
