"""The batches of an on-policy objective: in each step the model answers some prompts, and those are packed into rows.

Answers depend on the weights, the seed and the step's number alone, so a checkpoint needs no state of the engine.
"""

from collections.abc import Sequence, Sized
from typing import NamedTuple

import numpy as np

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.settings import grid_of
from blockzoo.data.batches.batch import Batch, collate
from blockzoo.data.batches.packing import pack
from blockzoo.data.batches.prompt_loader import PromptLoader, PromptStore, TrainingPrompt
from blockzoo.data.readers import Data, is_named, read_rows
from blockzoo.errors import BlockzooError
from blockzoo.generation.request import Request
from blockzoo.generation.results import Generation
from blockzoo.generation.training_sampler import TrainingSampler
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives.on_policy.base import OnPolicy
from blockzoo.options.data import BatchOptions, DataOptions, SourceOptions
from blockzoo.options.functions import FunctionError
from blockzoo.options.generation import SamplingOptions
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import RunOptions
from blockzoo.sharding import hosts
from blockzoo.training.batching import max_length

_ROW_MULTIPLE = 16


class Rollout(NamedTuple):
    batch: Batch
    tokens: int  # of the prompts and the answers
    metrics: dict[str, float]


def read_prompts(metadata: CheckpointMetadata, objective: OnPolicy, data: Data, options: Keywords) -> PromptLoader:
    source, batches, tokenizer = options[SourceOptions], options[BatchOptions], metadata.tokenizer
    if source.streaming or not (is_named(data) or isinstance(data, Sized)):
        raise BlockzooError(
            f"--objective {objective.name} reads all prompts first, so it takes no stream. Give files, or a list."
        )
    lengths = range(max(grid_of(metadata.diffusion).offset, 1), longest_text(metadata, objective, options))
    raw, new_tokens = bool(objective.raw) or tokenizer.template is None, options[RunOptions].max_new_tokens
    assert new_tokens
    rows = read_rows(data, source)
    store = PromptStore.read(rows, source.column_names, tokenizer, raw=raw, lengths=lengths, new_tokens=new_tokens)
    if objective.reward_function:
        objective.reward_function.prepare(store)
    sizes = {(len(prompt.token_ids), prompt.new_tokens) for prompt in store}
    return PromptLoader(store, batches.rows, batches.seed, batch_shape(metadata, objective, batches, sizes))


def longest_text(metadata: CheckpointMetadata, objective: OnPolicy, options: Keywords) -> int:
    """The most tokens of a prompt and its answer."""
    models = (metadata, objective.reference_checkpoint(metadata) or metadata)
    return min(max_length(metadata, options[DataOptions]), *(model.config.longest_input for model in models))


def batch_shape(
    metadata: CheckpointMetadata, objective: OnPolicy, options: BatchOptions, sizes: set[tuple[int, int]]
) -> tuple[int, int]:
    """Room for any answers to prompts of these lengths, each with its most new tokens. Most rows stay empty."""
    needed = max(objective.max_slots(metadata, *size) for size in sizes)
    if options.row_length and options.row_length < needed:
        raise BlockzooError(
            f"An answer with its canvases may take {needed:,} slots, and --row-length is {options.row_length:,}. "
            "Leave that flag out, or lower --max-new-tokens."
        )
    return options.rows * objective.answers_per_prompt, options.row_length or needed + -needed % _ROW_MULTIPLE


class Rollouts:
    def __init__(self, metadata: CheckpointMetadata, objective: OnPolicy, loader: PromptLoader, seed: int) -> None:
        self._metadata, self._objective, self._shape, self._seed = metadata, objective, loader.shape, seed
        self._options = SamplingOptions(**objective.sampling(), seed=seed, trace=True)
        longest = max(len(prompt.token_ids) + prompt.new_tokens for prompt in loader.store)
        self._sampler = TrainingSampler(
            metadata, self._options, longest, has_soft_threshold=objective.has_soft_threshold
        )

    def __call__(self, model: LanguageModel, prompts: Sequence[TrainingPrompt], step: int, steps: int) -> Rollout:
        """Every process must call it."""
        size, (rows, row_length) = self._objective.answers_per_prompt, self._shape
        asked = enumerate((prompt for prompt in prompts for _ in range(size)), start=(step - 1) * rows)
        answers = self._sampler(
            model, [Request(x.token_ids, x.new_tokens, number, self._options, lead=x.lead) for number, x in asked]
        )
        groups = [answers[first : first + size] for first in range(0, rows, size)]
        rewards, rng = self._rewards(prompts, groups, step, steps), np.random.default_rng([self._seed, step])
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
            "tokens_per_pass": written / sum(1 + answer.forwards for answer in answers),
        }
        if rewards is not None:
            metrics["reward"] = float(rewards.mean())
            metrics |= {"reward_std": float(rewards.std(axis=1, ddof=1).mean())} if size > 1 else {}
        tokens = written + sum(len(answer.prompt_token_ids) for answer in answers)
        return Rollout(collate(packed, rows, row_length, self._objective.extra_fields), tokens, metrics)

    def _rewards(
        self, prompts: Sequence[TrainingPrompt], groups: list[list[Generation]], step: int, steps: int
    ) -> np.ndarray | None:
        """[prompts, answers]. Only the leader asks, since a function may give another number each time."""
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
