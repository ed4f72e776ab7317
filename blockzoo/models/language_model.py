"""The causal language model that every family builds."""

from flax import nnx
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.layers.cache import Cache
from blockzoo.layers.decoder import DecoderLayer, LayerStack, _apply_layer, _rematerialised_layer
from blockzoo.layers.linear import Linear
from blockzoo.models.base import Model, ModelOutput
from blockzoo.models.config import DecoderConfig
from blockzoo.sharding.mesh import ROWS, SLOTS
from blockzoo.sharding.specs import constrain


class LanguageModel(Model):
    def __init__(self, config: DecoderConfig, layers: list[DecoderLayer]) -> None:
        super().__init__(config)
        self.model = LayerStack(config, layers)
        self.lm_head = None if config.tie_word_embeddings else Linear(config.hidden_size, config.vocab_size)
        self.remat = False  # compute each layer again in the backward pass, instead of storing its insides
        self.kernel = "xla"

    def run(self, token_ids: Array, slots: Slots, cache: Cache | None = None) -> ModelOutput:
        x = constrain(self.model.embed_tokens(token_ids).astype(self.compute_dtype), ROWS, SLOTS)
        apply = _rematerialised_layer if self.remat else _apply_layer
        stored, routing = [], {}
        for index, layer in enumerate(self.model.layers):
            sight = (slots, slots) if cache is None else (slots, cache.keys, cache.write_at, cache.stored(index))
            x, routed, kept = apply(self.kernel, *nnx.split(layer), x, sight)
            stored.append(kept)
            if routed is not None:
                routing[index] = routed
        return ModelOutput(self.model.norm(x), tuple(stored), routing)

    @property
    def unembedding(self) -> Array:
        """A tied head is the embedding itself, so training cannot untie it."""
        return (self.lm_head or self.model.embed_tokens).matrix
