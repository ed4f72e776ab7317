"""An objective made of a user's loss function, on the rows of a built-in objective."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.data.batches.batch import Batch, slots_of
from blockzoo.errors import BlockzooError
from blockzoo.models.base import Model
from blockzoo.objectives.base import Loss, Objective

LossFunction = Callable[[Model, Batch], tuple]

_FIX = "It must give (total, weight) or (total, weight, metrics): two scalars, and a dict of more by their names."
_LOGGED = {"step", "loss", "learning_rate", "grad_norm", "num_tokens", "tokens_per_second"}
_LOGGED |= {"eval_loss", "initial_eval_loss"}


class UserLoss(Objective):
    base: ClassVar[type[Objective]]
    function: ClassVar[LossFunction]

    @classmethod
    def is_default_for(cls, metadata: CheckpointMetadata) -> bool:
        return False

    def for_held_out(self, metadata: CheckpointMetadata) -> Objective:
        """The base's loss, so that runs with different losses can be compared."""
        return self.base()

    def weight(self, batch: Batch) -> None:
        return None

    def loss(self, model: Model, batch: Batch) -> Loss:
        result = type(self).function(model, batch)
        if not (isinstance(result, tuple) and len(result) in (2, 3)):
            raise BlockzooError(f"The loss of {self.name} gave a value of type {type(result).__name__}. {_FIX}")
        total, weight, metrics = result if len(result) == 3 else (*result, dict[str, Any]())
        if not isinstance(metrics, Mapping) or not all(map(_is_scalar, (total, weight, *metrics.values()))):
            raise BlockzooError(f"The loss of {self.name} gave the shapes {jax.tree.map(jnp.shape, result)}. {_FIX}")
        if taken := _LOGGED & metrics.keys():
            raise BlockzooError(f"The loss of {self.name} gave a metric {min(taken)!r}, which train logs. Rename it.")
        # The function does not tell how experts were routed. Without experts, the compiler drops this pass.
        routing = model.run(batch["token_ids"], slots_of(batch)).routing
        total, weight, metrics = jax.tree.map(jnp.float32, (total, weight, dict(metrics)))
        return Loss(total, jnp.zeros(batch["token_ids"].shape), metrics, routing, weight)


def with_loss(base: type[Objective], name: str, function: LossFunction) -> type[Objective]:
    """An objective class with this loss, which takes the base's flags, and prepares and exports a model as it does."""
    try:
        inspect.signature(function).bind("model", "batch")
    except (TypeError, ValueError):
        raise BlockzooError(f"The loss of {name} must be a function that takes (model, batch).") from None
    return type(name, (UserLoss, base), {"name": name, "base": base, "function": staticmethod(function)})


def _is_scalar(value: Any) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) == ()
