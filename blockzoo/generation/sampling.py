"""How a token is proposed for a slot, and which proposals are kept."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp
from jax import Array


@jax.tree_util.register_dataclass
@dataclass(frozen=True, kw_only=True)
class Policy:
    threshold: float  # traced, so that trying several compiles once
    temperature: float = field(metadata={"static": True})
    top_k: int = field(metadata={"static": True})
    top_p: float = field(metadata={"static": True})

    def propose(self, logits: Array, key: Array) -> tuple[Array, Array]:
        """A token for each slot of logits [slots, vocab], and its probability before temperature and truncation."""
        tokens = jax.random.categorical(key, self._reshaped(logits)) if self.temperature else logits.argmax(-1)
        chosen = jnp.take_along_axis(logits, tokens[:, None], axis=-1)
        return tokens, 1 / jnp.exp(logits - chosen).sum(-1)

    def select(self, confidence: Array, is_open: Array) -> Array:
        """Of the open slots, all that are confident enough, and always the most confident one."""
        best = jnp.arange(len(is_open)) == jnp.where(is_open, confidence, -1).argmax()
        return is_open & (best | (confidence >= self.threshold))

    def _reshaped(self, logits: Array) -> Array:
        logits = (logits - logits.max(-1, keepdims=True)) / max(self.temperature, 1e-30)
        if not self.top_k and self.top_p == 1:
            return logits
        ranked = jax.lax.top_k(logits, min(self.top_k or logits.shape[-1], logits.shape[-1]))[0]
        if self.top_p < 1:
            probability = jax.nn.softmax(ranked)
            ranked = jnp.where(probability.cumsum(-1) - probability < self.top_p, ranked, jnp.inf)
        return jnp.where(logits >= ranked.min(-1, keepdims=True), logits, -jnp.inf)
