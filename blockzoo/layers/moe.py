"""The mixture-of-experts layer that families share. Each family brings its own router."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.errors import BlockzooError
from blockzoo.layers.base import BackendLayer, as_stored, parameter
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


class SigmoidRouter(Router):
    """Picks the `top` experts by their scores plus a bias, which keeps them balanced and has no part in their gates.

    With `groups` of (count, kept), the experts come from the kept groups: those whose best two have the highest sum.
    """

    def __init__(
        self,
        size: int,
        experts: int,
        top: int,
        *,
        scale: float,
        normalises: bool,
        epsilon: float = 1e-20,
        groups: tuple[int, int] = (1, 1),
        has_bias: bool = True,
    ) -> None:
        count, kept = groups
        if experts % count or kept > count or top > kept * experts // count or experts < 2 * count:
            raise BlockzooError(
                f"config.json picks {top} of {experts} experts a token, from {kept} of {count} groups. The groups must "
                "be equal, of at least two, and hold that many. Correct num_experts_per_tok, n_group or topk_group."
            )
        super().__init__(size, experts)
        self.top = top
        self.scale = scale
        self.normalises = normalises
        self.epsilon = epsilon
        self.groups = groups
        shape = jax.ShapeDtypeStruct((experts,), jnp.float32)
        self.e_score_correction_bias = RouterState(shape, init="zeros", stacked=False) if has_bias else None

    def __call__(self, x: Array) -> Choice:
        scores = jax.nn.sigmoid(self.logits(x))
        bias = self.e_score_correction_bias
        chosen = jax.lax.top_k(self._in_kept_groups(scores if bias is None else scores + bias[...]), self.top)[1]
        gates = jnp.take_along_axis(scores, chosen, axis=-1)
        if self.normalises:
            gates /= gates.sum(-1, keepdims=True) + self.epsilon
        return Choice(scores, chosen, gates * self.scale)

    def rebalance(self, load: Array, rate: float) -> None:
        """An expert's bias rises by `rate` if it was chosen less often than the mean, and falls if more often."""
        if self.e_score_correction_bias is not None:
            self.e_score_correction_bias[...] += rate * jnp.sign(load.sum() / len(load) - load)

    def _in_kept_groups(self, scores: Array) -> Array:
        """Experts of the other groups get -inf and not 0, which would beat a score with a negative bias."""
        count, kept = self.groups
        if kept == count:
            return scores
        grouped = scores.reshape(*scores.shape[:-1], count, -1)
        best_groups = jax.lax.top_k(jax.lax.top_k(grouped, 2)[0].sum(-1), kept)[1]
        is_kept = jax.nn.one_hot(best_groups, count, dtype=bool).any(axis=-2)
        return jnp.where(is_kept[..., None], grouped, -jnp.inf).reshape(scores.shape)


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
    def __init__(self, gate: Router, experts: Experts, shared_experts: Callable[[Array], Array] | None = None) -> None:
        self.gate = gate
        self.experts = experts
        self.shared_experts = shared_experts

    def __call__(self, x: Array, is_real: Array) -> tuple[Array, Routing]:
        """Routes x [batch, length, size]. Slots where `is_real` is false go to no expert and into no statistic."""
        scores, chosen, gates = self.gate(x)
        count = scores.shape[-1]
        is_real = is_real[:, :, None]
        chosen = jnp.where(is_real, chosen, count)
        y = self.routed(x, gates, chosen)
        load = jax.nn.one_hot(chosen, count, dtype=jnp.int32).sum(axis=(0, 1, 2))
        routing = Routing(load, jnp.where(is_real, scores, 0).sum(axis=(0, 1)))
        return y if self.shared_experts is None else y + self.shared_experts(x), routing

    def routed(self, x: Array, gates: Array, chosen: Array) -> Array:
        return self.experts(x, gates, chosen)
