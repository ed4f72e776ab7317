"""Options of `generate` and `chat`."""

import os
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator

from blockzoo.errors import BlockzooError
from blockzoo.options.model import DiffusionOptions, MeshOptions
from blockzoo.options.types import Count, Fraction, Natural, NonNegative, Schedule, Seed


def _path_as_text(source: Any) -> Any:
    return os.fspath(source) if isinstance(source, os.PathLike) else source


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    raw: bool = False
    """Continue the prompt as it is, without the chat template."""
    max_new_tokens: Count | None = None
    """The most tokens to write. Default: 256, or what is left of the model's context."""
    threshold: NonNegative = 0.9
    """Block decoding keeps each token with at least this probability, and always the likeliest one of a pass."""
    temperature: NonNegative = 0.0
    """Logits are divided by this before sampling. 0 is greedy decoding."""
    top_k: Natural = 0
    """Sample among this many likeliest tokens. 0 keeps all."""
    top_p: Fraction = 1.0
    """Sample among the likeliest tokens that hold this much probability."""
    seed: Seed = 0
    """The random seed for sampling."""
    batch_size: Count = 8
    """Prompts decoded together."""


@dataclass(frozen=True, kw_only=True)
class DraftOptions:
    draft: Annotated[str | None, BeforeValidator(_path_as_text)] = None
    """The folder or Hub id of a draft head that was trained for this model."""
    schedule: Schedule | None = None
    """Draft and verify in separate narrow passes, or fused in a wide one. Default: separate on the CPU, else fused."""

    def __post_init__(self) -> None:
        if self.schedule and self.draft is None:
            raise BlockzooError("--schedule is for decoding with a draft head. Add --draft, or leave it out.")


GENERATION_GROUPS = (SamplingOptions, DiffusionOptions, DraftOptions, MeshOptions)
