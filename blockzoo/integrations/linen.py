"""Linen models under our objective, and our models as Linen modules."""

from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.checkpoints.metadata import CheckpointMetadata, Source
from blockzoo.contracts.slots import Slots
from blockzoo.data.batches.batch import Batch
from blockzoo.errors import BlockzooError
from blockzoo.layers.cache.base import NO_CACHE
from blockzoo.layers.stack import ModelOutput
from blockzoo.models.base import Model
from blockzoo.objectives import predictions
from blockzoo.ops.backend import choose_backend
from blockzoo.ops.cross_entropy import Scores, cross_entropy_of_logits
from blockzoo.sharding.parameters import name_of

__all__ = ["from_linen", "to_linen"]

Variables = Mapping[str, Any]


def from_linen(module: nn.Module, variables: Variables, *, like: Model | Source) -> Model:
    """A model for `blockzoo.batches`, `loss`, `evaluate` and `check`. Making one is cheap, also under `jax.grad`.

    `module.apply(variables, token_ids, positions, visible)` must give logits, where `visible[b, q, k]` says whether
    slot q may see slot k. If the module has a method `unembedding` that returns [vocab, size], it gives hidden states
    instead, and only scored slots are projected. `like` lends its tokenizer, vocabulary size and diffusion settings.
    """
    return _LinenAsModel(module, variables, CheckpointMetadata.of(like))


def to_linen(model: Model) -> tuple[nn.Module, dict[str, Any]]:
    """A module and its variables: weights in "params", by name, and a router's bias in "state".

    `apply(variables, token_ids)` gives logits, and `apply(variables, batch, method="loss")` what `blockzoo.loss` gives.
    """
    params, rest = nnx.state(model, nnx.Param, ...)
    variables = {"params": _by_name(params), "state": _by_name(rest)}
    return _ModelAsLinen(nnx.graphdef(model), _Shapes(jax.eval_shape(lambda: nnx.state(model)))), variables


class _LinenAsModel(Model):
    def __init__(self, module: nn.Module, variables: Variables, metadata: CheckpointMetadata) -> None:
        arrays, self._structure = jax.tree.flatten(variables)
        self._module = nnx.static(module)
        self.arrays = nnx.List(map(nnx.Param, arrays))
        self._gives_logits = not hasattr(module, "unembedding")
        super().__init__(metadata.config, metadata.diffusion, metadata, choose_backend())

    def run(self, token_ids: Array, slots: Slots) -> ModelOutput:
        outputs = self._apply(token_ids, slots.position, slots.sees(slots))
        if (size := (outputs.shape[-1] if self._gives_logits else len(self.unembedding))) != self.config.vocab_size:
            raise BlockzooError(f"The module scores {size} tokens. Match the {self.config.vocab_size} of `like`.")
        return ModelOutput(outputs, NO_CACHE, {})

    @property
    def unembedding(self) -> Array:
        return self._apply(method="unembedding")

    def logits(self, hidden: Array) -> Array:
        return hidden.astype(jnp.float32) if self._gives_logits else super().logits(hidden)

    def logits_by_token(self, hidden: Array) -> Array:
        return jnp.moveaxis(self.logits(hidden), -1, 0) if self._gives_logits else super().logits_by_token(hidden)

    def score(self, aligned: Array, targets: Array, weights: Array) -> Scores:
        return (cross_entropy_of_logits if self._gives_logits else super().score)(aligned, targets, weights)

    def _apply(self, *inputs: Array, **keywords: Any) -> Any:
        variables = jax.tree.unflatten(self._structure, [array[...] for array in self.arrays])
        return self._module.apply(variables, *inputs, **keywords)


class _Shapes:
    """Holds a state's shapes. Linen needs a module's fields to be hashable, and a state is not."""

    def __init__(self, state: nnx.State) -> None:
        self.state = state


class _ModelAsLinen(nn.Module):
    graph: nnx.GraphDef
    shapes: _Shapes

    def __call__(self, token_ids: Array) -> Array:
        return self._model()(token_ids)

    def loss(self, batch: Batch) -> tuple[Array, Array]:
        return predictions.loss(self._model(), batch)

    def _model(self) -> Model:
        if self.is_initializing():
            raise BlockzooError("This module holds a checkpoint, so it needs no init. Use the variables from to_linen.")
        arrays = {**self.variables["params"], **self.variables.get("state", {})}
        flat = nnx.to_flat_state(self.shapes.state)
        return nnx.merge(
            self.graph, nnx.from_flat_state([(path, old.replace(arrays[name_of(path)])) for path, old in flat])
        )


def _by_name(state: nnx.State) -> dict[str, Array]:
    return {name_of(path): variable[...] for path, variable in nnx.to_flat_state(state)}
