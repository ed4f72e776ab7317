"""Turn Hugging Face language models into block-diffusion models, or give them a draft head.

The names in `__all__` are the public interface. They load on first use, so that the command line starts without JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from blockzoo.checkpoints.diffusion import to_block_diffusion
    from blockzoo.checkpoints.load import load
    from blockzoo.checkpoints.save import save
    from blockzoo.errors import BlockzooError
    from blockzoo.generation.api import generate, stream
    from blockzoo.models.registry import register_architecture, register_contract
    from blockzoo.objectives.token_loss import loss
    from blockzoo.training.batching import batches
    from blockzoo.training.evaluate import evaluate
    from blockzoo.training.train import train
    from blockzoo.verification.conformance import check

__all__ = [
    "BlockzooError",
    "batches",
    "check",
    "evaluate",
    "generate",
    "load",
    "loss",
    "register_architecture",
    "register_contract",
    "save",
    "stream",
    "to_block_diffusion",
    "train",
]

_MODULES = {
    "BlockzooError": "errors",
    "batches": "training.batching",
    "check": "verification.conformance",
    "evaluate": "training.evaluate",
    "generate": "generation.api",
    "load": "checkpoints.load",
    "loss": "objectives.token_loss",
    "register_architecture": "models.registry",
    "register_contract": "models.registry",
    "save": "checkpoints.save",
    "stream": "generation.api",
    "to_block_diffusion": "checkpoints.diffusion",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'blockzoo' has no attribute {name!r}")
    return getattr(importlib.import_module(f"blockzoo.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
