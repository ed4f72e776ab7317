"""GRPO: sample a group of answers to a prompt, and raise the probability of those with more reward than the rest.

A token's probability is the one that it had in the pass that committed it, which replaying the trace gives again.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.slots import CLEAN, within_canvases
from blockzoo.data.batches.batch import LOGPROBS, TEMPERATURE, Batch, Segment, slots_of, weights_of
from blockzoo.data.example import Example
from blockzoo.errors import BlockzooError
from blockzoo.generation.results import Generation
from blockzoo.generation.sampling.unmasking import commit_log_odds
from blockzoo.models.base import Model
from blockzoo.objectives.base import Loss
from blockzoo.objectives.joint import Joint, predicting_outputs
from blockzoo.objectives.on_policy.base import OnPolicy
from blockzoo.objectives.on_policy.replay import REPLAY_FIELDS, replayed
from blockzoo.objectives.predictions import aligned_outputs, as_sampled, picked, target_logprobs, without_mask_token
from blockzoo.ops.scored_slots import at_scored_slots
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import RunOptions

ADVANTAGES = "advantages"
_MIN_SPREAD = 1e-4  # is added to a group's standard deviation, as in TRL


@dataclass(frozen=True, kw_only=True)
class GRPO(OnPolicy):
    name = "grpo"
    extra_fields = (*REPLAY_FIELDS, ADVANTAGES)

    temperature: float = 1.0
    group_size: int = 8
    clip_range: float = 0.2
    kl_weight: float = 0.0
    updates_per_step: int = 1
    draft_weight: float | None = None  # of a joint model, whose drafts must follow what it learns to write

    @classmethod
    def create(cls, metadata: CheckpointMetadata, given: dict[str, Any], options: Mapping[str, Any]) -> "GRPO":
        if metadata.self_draft:
            given = {"draft_weight": Joint.draft_weight} | given
        elif "draft_weight" in given:
            raise BlockzooError(f"--draft-weight is for a joint model, and {metadata.source} is none. Leave it out.")
        return cls(**given)

    @property
    def answers_per_prompt(self) -> int:
        return self.group_size

    @property
    def updates(self) -> int:
        return self.updates_per_step

    @property
    def has_soft_threshold(self) -> bool:
        """True for the threshold rule. Confidence decides what it commits, and ignoring that breeds overconfidence."""
        return self.unmask in (None, "threshold") and 0 < self.threshold < 1

    def defaults(self, metadata: CheckpointMetadata, options: Keywords) -> dict[str, Any]:
        if self.reward is None:
            raise BlockzooError("--objective grpo needs a --reward: exact_match, json, or module:function.")
        if not self.temperature:
            raise BlockzooError("At --temperature 0, a group's answers are all the same and teach nothing. Raise it.")
        return super().defaults(metadata, options) | {"learning_rate": 1e-5 if options[RunOptions].lora_rank else 1e-6}

    def reference_checkpoint(self, metadata: CheckpointMetadata) -> CheckpointMetadata | None:
        return metadata if self.kl_weight else None

    def max_slots(self, metadata: CheckpointMetadata, prompt_length: int, new_tokens: int) -> int:
        if self._joint:
            return self._joint.row_builder(metadata, "completion").slots(
                _example([0] * prompt_length, [0] * new_tokens)
            )
        return super().max_slots(metadata, prompt_length, new_tokens)

    def lay_out(
        self,
        metadata: CheckpointMetadata,
        answers: Sequence[Generation],
        rewards: np.ndarray | None,
        rng: np.random.Generator,
    ) -> list[Segment]:
        assert rewards is not None
        if not np.ptp(rewards) and not self.kl_weight:  # no answer has an advantage, so none is worth its pass
            return []
        advantages = (rewards - rewards.mean()) / (rewards.std(ddof=1) + _MIN_SPREAD)
        segments = []
        for answer, advantage in zip(answers, advantages, strict=True):
            segment = replayed(answer, metadata.diffusion)
            segment[ADVANTAGES] = np.full(len(segment["token_ids"]), advantage)
            if self._joint:  # its layout has the same clean slots, and then the draft canvases
                drafts = self._joint.row_builder(metadata, "completion")
                laid_out = drafts.lay_out(_example(answer.prompt_token_ids, answer.token_ids), rng)
                canvases = np.zeros(len(laid_out["token_ids"]) - len(segment["token_ids"]))
                segment = laid_out | {name: np.append(segment[name], canvases) for name in self.extra_fields}
            segments.append(segment)
        return segments

    def weighted(self, batch: Batch) -> Batch:
        return self._joint.weighted(batch) if self._joint else batch

    def weight(self, batch: Batch) -> Array:
        return jnp.sum(weights_of(batch), where=self._is_action(batch))

    def loss(self, model: Model, batch: Batch) -> Loss:
        is_action = self._is_action(batch)
        if self.draft_weight:
            aligned, (_, _, routing, _) = predicting_outputs(model, batch)
        else:
            aligned, routing = aligned_outputs(model, batch)
        if model.diffusion and self.has_soft_threshold:
            logprobs, choices = self._token_and_choice_logprobs(model, aligned, batch, is_action)
        else:
            logprobs = target_logprobs(model, aligned, batch, is_action)
            choices = None
        advantages = batch[ADVANTAGES]
        ratio = jnp.exp(logprobs - batch[LOGPROBS])
        free, clipped = ratio * advantages, jnp.clip(ratio, 1 - self.clip_range, 1 + self.clip_range) * advantages
        per_slot = -jnp.minimum(free, clipped)
        metrics = {"clipped": jnp.sum(is_action & (clipped < free), dtype=float)}
        if self.reference:
            of_reference = target_logprobs(self.reference, aligned_outputs(self.reference, batch)[0], batch, is_action)
            gap = of_reference - logprobs
            divergence = jnp.expm1(gap) - gap  # Schulman's estimate, which is never negative
            per_slot = per_slot + self.kl_weight * divergence
            metrics["kl"] = divergence.sum()
        total = jnp.sum(per_slot, where=is_action)
        if choices is not None:
            total -= jnp.sum(advantages * (choices - jax.lax.stop_gradient(choices)))  # traces hold no ratio for these
        if self.draft_weight:
            of_drafts = model.score(aligned, batch["target_ids"], jnp.where(is_action, 0, weights_of(batch))).total
            total = total + of_drafts
            metrics["draft_loss"] = of_drafts / self.draft_weight
        return Loss(total, per_slot, metrics, routing)

    def _token_and_choice_logprobs(
        self, model: Model, aligned: Array, batch: Batch, is_action: Array
    ) -> tuple[Array, Array]:
        """The log-probabilities [rows, slots] of the committed tokens, and of committing or leaving each mask."""

        def of_chunk(hidden: Array, targets: Array, temperature: Array) -> tuple[Array, Array]:
            logits = model.logits_by_token(hidden)
            sampled = jax.nn.log_softmax(as_sampled(model, logits, temperature), axis=0)
            return picked(sampled, targets), jax.nn.log_softmax(without_mask_token(model, logits), axis=0).max(axis=0)

        def is_best(blocks: Array) -> Array:
            return jnp.arange(blocks.shape[1]) == blocks.argmax(axis=1, keepdims=True)

        is_masked = batch["corruption_mask"]
        inputs = aligned, batch["target_ids"], batch[TEMPERATURE]
        tokens, likeliest = at_scored_slots(of_chunk, is_masked | is_action, *inputs, chunk=model.backend.loss_chunk)
        ranked = jnp.where(is_masked, likeliest, -jnp.inf)
        had_no_choice = within_canvases(is_best, ranked, slots_of(batch), model.grid.block_size) > 0
        odds = commit_log_odds(jnp.where(is_masked, likeliest, 0), self.threshold)
        choices = jax.nn.log_sigmoid(jnp.where(is_action, odds, -odds))
        had_choice = is_masked & batch["completion_mask"] & ~had_no_choice
        return jnp.where(is_action, tokens, 0), jnp.where(had_choice, choices, 0)

    def _is_action(self, batch: Batch) -> Array:
        """[rows, slots]: where the model chose a token. A joint model's canvases hold only drafts."""
        is_scored = weights_of(batch) != 0
        return is_scored & (batch["canvas"] == CLEAN) if self.draft_weight else is_scored

    @property
    def _joint(self) -> Joint | None:
        """The objective that lays out and weighs a joint model's draft canvases."""
        return Joint(draft_weight=self.draft_weight) if self.draft_weight else None


def _example(prompt: list[int], answer: list[int]) -> Example:
    return Example(np.array(prompt + answer), ((len(prompt), len(prompt) + len(answer)),))
