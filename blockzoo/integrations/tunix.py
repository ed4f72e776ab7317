"""Train with Tunix's stock `PeftTrainer`. This needs the extra `tunix`, on Python 3.12."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.data.batches.batch import FIELDS, Batch, check_batch, faults, weights_of
from blockzoo.errors import BlockzooError
from blockzoo.models.base import Model
from blockzoo.objectives.predictions import logits

__all__ = ["create_trainer"]


def create_trainer(model: Model, optimizer: Any, config: Any, *, offload_optimizer: bool = False, **rest: Any) -> Any:
    """A `PeftTrainer(model, optimizer, config, **rest)` whose `train` takes the batches of `blockzoo.batches`."""
    if offload_optimizer:
        raise BlockzooError(
            "Tunix cannot offload optimizer state. Use our trainer: blockzoo train --offload-optimizer."
        )
    try:
        from tunix.sft.diffusion import configure_diffusion_sft
        from tunix.sft.peft_trainer import PeftTrainer
    except ImportError as error:
        raise BlockzooError(
            f'This needs google-tunix 0.1.8 or later ({error}). On Python 3.12, in the checkout: pip install ".[tunix]"'
        ) from None
    adapter = partial(_adapt, model.diffusion, model.config.vocab_size)
    # Tunix takes logits for every slot, so this path does hold a [batch, length, vocab] array.
    return configure_diffusion_sft(PeftTrainer(model, optimizer, config, **rest), adapter, logits)


def _adapt(diffusion: Any, vocab_size: int, batch: Batch) -> Any:
    from tunix.diffusion import DiffusionTokenBatch

    check_batch(batch, diffusion, vocab_size)
    # Tunix calls this under jit, where values cannot be read. A callback checks them, and the loss depends on it.
    found = {fault: slots.any() for fault, slots in faults(batch, diffusion, vocab_size).items()}
    one = jax.pure_callback(_refuse_any, jax.ShapeDtypeStruct((), jnp.float32), found)
    return DiffusionTokenBatch.create(
        model_inputs={name: batch[name] for name in FIELDS},
        target_ids=batch["target_ids"],
        loss_weights=weights_of(batch) * one,
    )


def _refuse_any(found: dict[str, Array]) -> np.ndarray:
    if names := [fault for fault, is_found in found.items() if np.asarray(is_found)]:
        raise BlockzooError(f"The batch has {', and '.join(names)}. Build batches with blockzoo.batches.")
    return np.ones((), np.float32)
