"""LoRA. Adapted layers replace the shared ones from outside, so no family has to know of them."""

from collections.abc import Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array

from blockzoo.errors import BlockzooError, suggestion
from blockzoo.layers.base import BackendLayer
from blockzoo.layers.linear import Embedding, Linear, extend
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.types import ALL_LINEAR
from blockzoo.sharding.parameters import name_of


class Adapter(nnx.Param):
    """What a LoRA run or a draft head trains. All other parameters are frozen."""


class LowRankFactor(Adapter):
    """One of the two matrices of a low-rank adapter."""


class LowRank(BackendLayer):
    def __init__(self, base: Linear, rank: int, alpha: float, rng: np.random.Generator) -> None:
        outputs, inputs = base.weight.shape
        self.scale = alpha / rank
        self.backend = base.backend
        down = rng.uniform(-1, 1, (rank, inputs)) / np.sqrt(inputs)
        self.down = LowRankFactor(jnp.asarray(down.astype(np.float32)))
        self.up = LowRankFactor(jnp.asarray(np.zeros((outputs, rank), np.float32)))  # so training starts from the base

    def __call__(self, x: Array) -> Array:
        matmul = self.backend.matmul
        return matmul(matmul(x, self.down[...]) * self.scale, self.up[...])


class AdaptedLinear(Linear):
    def __init__(self, base: Linear, adapter: LowRank) -> None:
        self.weight = base.weight
        self.bias = base.bias
        self.backend = base.backend
        self.adapter = adapter

    def __call__(self, x: Array) -> Array:
        return super().__call__(x) + self.adapter(x)

    @property
    def matrix(self) -> Array:
        adapter = self.adapter
        return self.weight[...] + adapter.scale * jnp.matmul(adapter.up[...], adapter.down[...], precision="highest")


class AdaptedEmbedding(Embedding):
    """A frozen table with one row that is trained: the mask token's."""

    token_id: int
    row: Adapter

    def __call__(self, token_ids: Array) -> Array:
        return jnp.where((token_ids == self.token_id)[..., None], self.row[...], super().__call__(token_ids))

    @property
    def matrix(self) -> Array:
        return self.weight[...].astype(jnp.float32).at[self.token_id].set(self.row[...])


def adapt_layers(
    model: LanguageModel, *, rank: int, alpha: float, seed: int, targets: Sequence[str] | None = None
) -> None:
    rng = np.random.default_rng(seed)
    for parent, name, linear in targeted_layers(model, targets):
        setattr(parent, name, AdaptedLinear(linear, LowRank(linear, rank, alpha, rng)))


def adapt_token(model: LanguageModel, token_id: int) -> None:
    embedding = extend(model.model.embed_tokens, AdaptedEmbedding)
    embedding.token_id = token_id
    embedding.row = Adapter(embedding.weight[token_id].astype(jnp.float32))


def linear_layers_by_path(model: LanguageModel) -> dict[str, tuple[nnx.Module, str, Linear]]:
    """The linear layers inside the decoder layers, each with its parent and name. Routers and experts have none."""
    return {
        name_of(("model", "layers", *path, name)): (parent, str(name), child)
        for path, parent in nnx.iter_modules(model.model.layers)
        for name, child in nnx.iter_children(parent)
        if isinstance(child, Linear)
    }


def targeted_layers(model: LanguageModel, targets: Sequence[str] | None) -> list[tuple[nnx.Module, str, Linear]]:
    """The linear layers that --lora-targets names. Each of the names must match one."""
    if targets is None:
        return [
            x for path, x in linear_layers_by_path(model).items() if not is_named_by(path, model.config.not_adapted)
        ]
    named = model.config.tensor_name
    layers = {named(f"{path}.").removesuffix("."): layer for path, layer in linear_layers_by_path(model).items()}
    for target in targets:
        if not any(is_named_by(module, [target]) for module in layers):
            known = {ALL_LINEAR, *(module.rpartition(".")[2] for module in layers)}
            raise BlockzooError(
                f"--lora-targets names {target!r}, which is no linear layer in this model's decoder layers. "
                "The embedding, the output matrix, routers and routed experts get no adapters. "
                f"{suggestion(target, known)}"
            )
    return [layer for module, layer in layers.items() if is_named_by(module, targets)]


def is_named_by(module: str, names: Iterable[str]) -> bool:
    """As in PEFT, a name is a module's whole path, or the end of it after a dot."""
    return any(f".{module}".endswith(f".{name}") for name in names)
