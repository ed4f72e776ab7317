"""How the model that a LoRA run starts from departs from its stored base."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Lineage:
    """peft applies one adapter, so a run that starts from another includes it in its own. Keys are tensors' names."""

    base_digest: str
    says_tied: bool  # the base's config does, whatever its files hold
    factors: dict[str, list[tuple[np.ndarray, np.ndarray]]] = field(default_factory=dict)  # down, and up with its scale
    tokens: dict[str, set[int]] = field(default_factory=dict)  # whose rows were replaced
    replaced: set[str] = field(default_factory=set)
