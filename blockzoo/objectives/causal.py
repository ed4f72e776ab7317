"""Ordinary next-token training."""

from dataclasses import dataclass

from blockzoo.checkpoints.diffusion import refuse_diffusion_options
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.errors import BlockzooError
from blockzoo.objectives.base import Objective
from blockzoo.options.keywords import given
from blockzoo.options.model import DiffusionOptions


@dataclass(frozen=True, kw_only=True)
class CausalLM(Objective):
    name = "causal_lm"

    @classmethod
    def is_default_for(cls, metadata: CheckpointMetadata) -> bool:
        return not metadata.is_diffusion

    def prepare_checkpoint(self, metadata: CheckpointMetadata, options: DiffusionOptions) -> CheckpointMetadata:
        if metadata.is_diffusion:
            raise BlockzooError(
                f"{metadata.source} is a block-diffusion model, which --objective {self.name} cannot train. "
                "Leave the flag out, or start from its causal base."
            )
        refuse_diffusion_options(given(options), "Add --objective block_diffusion, or leave it out.")
        return metadata
