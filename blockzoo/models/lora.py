"""Low-rank adapters. They replace the shared layers from outside, so no architecture knows of them."""

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from blockzoo.models.decoder import LanguageModel
from blockzoo.models.layers import Embedding, Linear, project


class Adapter(nnx.Param):
    """What a LoRA run trains. All other parameters are frozen."""


class AdaptedLinear(Linear):
    def __init__(self, base: Linear, rank: int, scale: float, rng: np.random.Generator) -> None:
        self.weight, self.bias, self.scale = base.weight, base.bias, scale
        outputs, inputs = base.weight.shape
        self.down = Adapter(jnp.asarray(rng.uniform(-1, 1, (rank, inputs)) / np.sqrt(inputs), jnp.float32))
        self.up = Adapter(jnp.zeros((outputs, rank)))  # so that training starts from the base model

    def __call__(self, x: Array) -> Array:
        return super().__call__(x) + project(project(x, self.down[...]) * self.scale, self.up[...])

    @property
    def matrix(self) -> Array:
        return self.weight[...] + self.scale * jnp.matmul(self.up[...], self.down[...], precision="highest")


class AdaptedEmbedding(Embedding):
    """A frozen table with one row that is trained: the mask token's."""

    def __init__(self, base: Embedding, token_id: int) -> None:
        self.weight, self.token_id = base.weight, token_id
        self.row = Adapter(base.weight[token_id].astype(jnp.float32))

    def __call__(self, token_ids: Array) -> Array:
        return jnp.where((token_ids == self.token_id)[..., None], self.row[...], super().__call__(token_ids))

    @property
    def matrix(self) -> Array:
        return self.weight[...].astype(jnp.float32).at[self.token_id].set(self.row[...])


def add_adapters(model: LanguageModel, *, rank: int, alpha: float, seed: int) -> None:
    """Adapt every linear layer inside the decoder layers. Routers, routed experts and the head stay as they are."""
    rng = np.random.default_rng(seed)
    for _, parent in list(nnx.iter_modules(model.model.layers)):
        for name, child in list(nnx.iter_children(parent)):
            if isinstance(child, Linear):
                setattr(parent, str(name), AdaptedLinear(child, rank, alpha / rank, rng))
    if model.diffusion:
        model.model.embed_tokens = AdaptedEmbedding(model.model.embed_tokens, model.diffusion.mask_token_id)
