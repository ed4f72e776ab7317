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
from blockzoo.data.batches.prompt_loader import PromptLoader, PromptStore
from blockzoo.data.batches.row_builder import RowBuilder
from blockzoo.data.readers import Data, read_rows
from blockzoo.errors import BlockzooError
from blockzoo.generation.results import Generation
from blockzoo.generation.sampling.unmasking import choose_rule
from blockzoo.models.base import Model
from blockzoo.objectives.base import Objective
from blockzoo.objectives.block_diffusion import BlockDiffusion
from blockzoo.objectives.causal import CausalLM
from blockzoo.objectives.on_policy.replay import REPLAY_FIELDS, max_replayed_slots
from blockzoo.objectives.on_policy.rewards import Reward
from blockzoo.objectives.on_policy.rollouts import Rollouts
from blockzoo.objectives.training_data import is_stream, max_length
from blockzoo.options.data import BatchOptions, DataOptions, SourceOptions
from blockzoo.options.generation import DEFAULT_NEW_TOKENS, OWN_NUMBERS, SamplingOptions, UnmaskOptions
from blockzoo.options.keywords import Keywords, given
from blockzoo.options.model import DiffusionOptions
from blockzoo.options.training import RunOptions
from blockzoo.options.types import Scope

_ROW_MULTIPLE = 16


@dataclass(frozen=True, kw_only=True)
class OnPolicy(Objective):
    """Trains on answers to --batch-size prompts a step. `Rollouts` runs the engine, and packs what `lay_out` gives."""

    skips_empty_rows = True
    judged_by = "reward"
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

    @classmethod
    def require_fixed_examples(cls) -> None:
        raise BlockzooError(
            f"{cls.name} trains on answers that are not written yet. `blockzoo generate --data` shows some."
        )

    @property
    def answers_per_prompt(self) -> int:
        return 1

    @property
    def has_soft_threshold(self) -> bool:
        """Whether a diffusion model commits tokens near the threshold by chance."""
        return False

    def sampling(self) -> dict[str, Any]:
        """The options of `generate` that this objective sets."""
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
        """Checks that the model can answer. A causal model stays causal, and a diffusion model stays one."""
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

    def read_data(
        self, metadata: CheckpointMetadata, data: Data, options: Keywords, *, holds_out: bool
    ) -> tuple[Rollouts, None]:
        source = options[SourceOptions]
        batches = options[BatchOptions]
        tokenizer = metadata.tokenizer
        if holds_out:
            raise BlockzooError("Prompts are not split at random. Name held-out data with --eval-data or --eval-split.")
        if is_stream(data, source):
            raise BlockzooError(
                f"--objective {self.name} reads all prompts first, so it takes no stream. Give files, or a list."
            )
        lengths = range(max(grid_of(metadata.diffusion).offset, 1), self.longest_text(metadata, options))
        raw = bool(self.raw) or tokenizer.template is None
        new_tokens = options[RunOptions].max_new_tokens
        assert new_tokens
        rows = read_rows(data, source)
        store = PromptStore.read(rows, source.column_names, tokenizer, raw=raw, lengths=lengths, new_tokens=new_tokens)
        if self.reward_function:
            self.reward_function.prepare(store)
        sizes = {(len(prompt.token_ids), prompt.new_tokens) for prompt in store}
        loader = PromptLoader(store, batches.rows, batches.seed, self._batch_shape(metadata, batches, sizes))
        return Rollouts(metadata, self, loader, batches.seed), None

    def planned_shape(self, metadata: CheckpointMetadata, options: Keywords) -> tuple[int, int]:
        longest = self.longest_text(metadata, options)
        new_tokens = min(options[RunOptions].max_new_tokens or longest, longest - 1)
        return self._batch_shape(metadata, options[BatchOptions], {(longest - new_tokens, new_tokens)})

    def longest_text(self, metadata: CheckpointMetadata, options: Keywords) -> int:
        """The most tokens that a prompt and its answer may have together."""
        return min(max_length(metadata, options[DataOptions]), metadata.config.longest_input)

    def with_reference(self, reference: Model) -> Self:
        return replace(self, reference=reference)

    def max_slots(self, metadata: CheckpointMetadata, prompt_length: int, new_tokens: int) -> int:
        """The slots that a row needs for any answer to a prompt of this length."""
        return max_replayed_slots(grid_of(metadata.diffusion), prompt_length, new_tokens)

    def lay_out(
        self,
        metadata: CheckpointMetadata,
        answers: Sequence[Generation],
        rewards: np.ndarray | None,
        rng: np.random.Generator,
    ) -> list[Segment]:
        """Turns the answers to one prompt into segments to train on: one for each, or fewer."""
        raise NotImplementedError

    def _batch_shape(
        self, metadata: CheckpointMetadata, options: BatchOptions, sizes: set[tuple[int, int]]
    ) -> tuple[int, int]:
        """A shape with room for any answers. `sizes` holds each prompt's length and its limit of new tokens."""
        needed = max(self.max_slots(metadata, *size) for size in sizes)
        if options.row_length and options.row_length < needed:
            raise BlockzooError(
                f"An answer with its canvases may take {needed:,} slots, and --row-length is {options.row_length:,}. "
                "Leave that flag out, or lower --max-new-tokens."
            )
        return options.rows * self.answers_per_prompt, options.row_length or needed + -needed % _ROW_MULTIPLE
