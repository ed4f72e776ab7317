"""What post-training objectives share: a model answers prompts, and trains on the replayed traces of its answers."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from blockzoo.checkpoints.diffusion import refuse_diffusion_options, resolve_diffusion
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.settings import grid_of
from blockzoo.data.batches.batch import Segment
from blockzoo.data.batches.row_builder import RowBuilder
from blockzoo.errors import BlockzooError
from blockzoo.generation.results import Generation
from blockzoo.generation.sampling.unmasking import choose_rule
from blockzoo.models.base import Model
from blockzoo.objectives.base import Objective
from blockzoo.objectives.block_diffusion import BlockDiffusion
from blockzoo.objectives.causal import CausalLM
from blockzoo.objectives.on_policy.replay import REPLAY_FIELDS, max_replayed_slots
from blockzoo.objectives.on_policy.rewards import Reward
from blockzoo.options.data import DataOptions
from blockzoo.options.generation import DEFAULT_NEW_TOKENS, OWN_NUMBERS, SamplingOptions, UnmaskOptions
from blockzoo.options.keywords import Keywords, given
from blockzoo.options.model import DiffusionOptions
from blockzoo.options.training import RunOptions
from blockzoo.options.types import Scope


@dataclass(frozen=True, kw_only=True)
class OnPolicy(Objective):
    """A step answers --batch-size prompts. `training/rollouts.py` runs the engine, and packs what `lay_out` gives."""

    is_on_policy = True
    extra_fields: ClassVar[tuple[str, ...]] = REPLAY_FIELDS

    temperature: float = 0.0
    threshold: float = 0.9  # lower than that of `generate`, since these runs learn from committing several tokens
    unmask: str | None = None
    unmask_count: int | None = None
    entropy_bound: float | None = None
    raw: bool | None = None
    reward: str | None = None
    answer_pattern: str | None = None
    reference: Model | None = field(default=None, compare=False)  # only inside a step

    @property
    def answers_per_prompt(self) -> int:
        return 1

    @property
    def updates(self) -> int:
        """How often the optimizer runs on the answers of one step."""
        return 1

    @property
    def has_soft_threshold(self) -> bool:
        """Whether a diffusion model commits tokens near the threshold by chance."""
        return False

    def sampling(self) -> dict[str, Any]:
        """The options of `generate` that it sets."""
        options = {name: getattr(self, name) for name in ("temperature", *(x.name for x in fields(UnmaskOptions)))}
        is_unused = self.unmask in OWN_NUMBERS and self.threshold == OnPolicy.threshold
        return options if is_unused else options | {"threshold": self.threshold}

    @cached_property
    def reward_function(self) -> Reward | None:
        return None if self.reward is None else Reward(self.reward, self.answer_pattern)

    def defaults(self, metadata: CheckpointMetadata, options: Keywords) -> dict[str, Any]:
        run = options[RunOptions]
        if run.from_scratch:
            raise BlockzooError(f"--objective {self.name} needs a model that can answer. Leave --from-scratch out.")
        if options[DataOptions].scope != "completion":
            raise BlockzooError(f"--objective {self.name} scores only the model's own answers. Leave --scope out.")
        if self.answer_pattern is not None and self.reward != "exact_match":
            raise BlockzooError("--answer-pattern is for --reward exact_match. Add that, or leave it out.")
        # Only the microbatches that the answers fill are computed, so small ones waste least.
        rate = 1e-4 if run.lora_rank else 1e-5
        return {"learning_rate": rate, "max_new_tokens": DEFAULT_NEW_TOKENS, "micro_batch_size": 1}

    def prepare_checkpoint(self, metadata: CheckpointMetadata, options: DiffusionOptions) -> CheckpointMetadata:
        """The model stays of its kind."""
        if metadata.is_diffusion:
            if options.context == "noisy" and not (metadata.diffusion and metadata.diffusion.context == "noisy"):
                raise BlockzooError("A replayed answer has the clean context of sampling. Leave --context out.")
            metadata = resolve_diffusion(metadata, options)
        else:
            asked = given(options) | ({} if self.threshold == OnPolicy.threshold else {"threshold": self.threshold})
            refuse_diffusion_options(asked, "Convert the model with --objective block_diffusion first.")
        if metadata.masking and metadata.masking.fresh_mask_token:
            raise BlockzooError(
                f"{metadata.source} has never been trained with its mask token, so its answers would be noise. "
                "Train it with --objective block_diffusion first."
            )
        choose_rule(metadata, SamplingOptions(**self.sampling()))  # so that a wrong one is refused now
        return metadata

    def for_held_out(self, metadata: CheckpointMetadata) -> Objective:
        """The loss of the data's own answers, which shows what the model forgets."""
        return BlockDiffusion() if metadata.diffusion else CausalLM()

    def row_builder(self, metadata: CheckpointMetadata, scope: Scope) -> RowBuilder:
        return self.for_held_out(metadata).row_builder(metadata, scope)

    def with_reference(self, reference: Model) -> Self:
        return replace(self, reference=reference)

    def max_slots(self, metadata: CheckpointMetadata, prompt_length: int, new_tokens: int) -> int:
        """The room that a row needs for any answer."""
        return max_replayed_slots(grid_of(metadata.diffusion), prompt_length, new_tokens)

    def lay_out(
        self,
        metadata: CheckpointMetadata,
        answers: Sequence[Generation],
        rewards: np.ndarray | None,
        rng: np.random.Generator,
    ) -> list[Segment]:
        """What the answers to one prompt teach: a segment for each, or fewer."""
        raise NotImplementedError
