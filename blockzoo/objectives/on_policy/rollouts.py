"""The batches of an on-policy objective: in each step the model answers some prompts, and those are packed into rows.

Answers depend on the weights, the seed and the step's number alone, so a checkpoint needs no state of the engine.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.data.batches.batch import collate
from blockzoo.data.batches.packing import pack
from blockzoo.data.batches.prompt_loader import PromptLoader, TrainingPrompt
from blockzoo.errors import BlockzooError
from blockzoo.generation.request import Request
from blockzoo.generation.results import Generation
from blockzoo.generation.training_sampler import TrainingSampler
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.training_data import StepBatch
from blockzoo.options.functions import FunctionError
from blockzoo.options.generation import SamplingOptions
from blockzoo.sharding import hosts

if TYPE_CHECKING:
    from blockzoo.objectives.on_policy.base import OnPolicy


class Rollouts:
    """Training data that the model writes during the run. The loader's items are each step's prompts."""

    needs_latest_weights: ClassVar[bool] = True

    def __init__(self, metadata: CheckpointMetadata, objective: "OnPolicy", loader: PromptLoader, seed: int) -> None:
        self.loader = loader
        self._metadata, self._objective, self._seed = metadata, objective, seed
        self._options = SamplingOptions(**objective.sampling(), seed=seed, trace=True)
        longest = max(len(prompt.token_ids) + prompt.new_tokens for prompt in loader.store)
        self._sampler = TrainingSampler(
            metadata, self._options, longest, has_soft_threshold=objective.has_soft_threshold
        )

    def summary(self, steps: int) -> str:
        store = self.loader.store
        answers = self.loader.shape[0]
        return f"{len(store):,} prompts ({store.tokens:,} tokens) for {steps:,} steps, each of {answers} answers"

    def check_model(self, model: LanguageModel) -> None:
        """A model can always learn the tokens that it writes itself."""

    def batch(
        self, prompts: Sequence[TrainingPrompt], latest_model: Callable[[], LanguageModel], step: int, steps: int
    ) -> StepBatch:
        model = latest_model()
        size = self._objective.answers_per_prompt
        rows, row_length = self.loader.shape
        asked = enumerate((prompt for prompt in prompts for _ in range(size)), start=(step - 1) * rows)
        answers = self._sampler(
            model, [Request(x.token_ids, x.new_tokens, number, self._options, lead=x.lead) for number, x in asked]
        )
        groups = [answers[first : first + size] for first in range(0, rows, size)]
        rewards = self._rewards(prompts, groups, step, steps)
        rng = np.random.default_rng([self._seed, step])
        segments = (
            segment
            for index, group in enumerate(groups)
            for segment in self._objective.lay_out(
                self._metadata, group, None if rewards is None else rewards[index], rng
            )
        )
        packed = list(pack(segments, lambda segment: len(segment["token_ids"]), row_length))
        written = sum(len(answer.token_ids) for answer in answers)
        metrics = {
            "answer_length": written / rows,
            "stopped": sum(answer.stopped for answer in answers) / rows,
            "tokens_per_pass": written / sum(answer.passes for answer in answers),
        }
        if rewards is not None:
            metrics["reward"] = float(rewards.mean())
            metrics |= {"reward_std": float(rewards.std(axis=1, ddof=1).mean())} if size > 1 else {}
        tokens = written + sum(len(answer.prompt_token_ids) for answer in answers)
        return StepBatch(collate(packed, rows, row_length, self._objective.extra_fields), tokens, metrics)

    def _rewards(
        self, prompts: Sequence[TrainingPrompt], groups: list[list[Generation]], step: int, steps: int
    ) -> np.ndarray | None:
        """The rewards [prompts, answers]. Only process 0 calls the function, whose result may differ between calls."""
        if (reward_function := self._objective.reward_function) is None:
            return None
        rewards = np.zeros((len(groups), len(groups[0])))
        try:
            with hosts.together():
                if hosts.is_leader():
                    rewards[:] = [reward_function(*pair, step, steps) for pair in zip(prompts, groups, strict=True)]
        except BlockzooError as error:
            raise FunctionError(error) from error.__cause__
        return hosts.from_leader(rewards)
