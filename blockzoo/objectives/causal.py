"""Ordinary next-token training, which is what the base class does."""

from dataclasses import dataclass

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.objectives.base import Objective


@dataclass(frozen=True, kw_only=True)
class CausalLM(Objective):
    name = "causal_lm"

    @classmethod
    def is_default_for(cls, metadata: CheckpointMetadata) -> bool:
        return not metadata.is_diffusion and metadata.self_draft is None
