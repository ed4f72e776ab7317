"""On-policy distillation of a causal teacher into a diffusion student.

The student writes an answer, and the teacher reads it. In each state that the student's sampler visited, every slot
that was still masked learns the teacher's distribution for its position, given the student's tokens before it.
If some of those were masked in that state too, the target holds only as far as the teacher would have written them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.slots import CLEAN, within_canvases
from blockzoo.data.batches.batch import Batch, Segment, slots_of, weights_of
from blockzoo.errors import BlockzooError, located
from blockzoo.generation.results import Generation
from blockzoo.models.base import Model
from blockzoo.objectives.base import Loss
from blockzoo.objectives.on_policy.base import OnPolicy
from blockzoo.objectives.on_policy.replay import replayed
from blockzoo.objectives.predictions import NEVER, aligned_outputs, picked, without_mask_token
from blockzoo.ops.cross_entropy import align
from blockzoo.ops.scored_slots import at_scored_slots
from blockzoo.options.keywords import Keywords


@dataclass(frozen=True, kw_only=True)
class Distill(OnPolicy):
    name = "distill"

    teacher: str | None = None
    certainty_weight: float = 0.0

    def defaults(self, metadata: CheckpointMetadata, options: Keywords) -> dict[str, Any]:
        if self.teacher is None:
            raise BlockzooError("--objective distill needs a --teacher: a causal model that does the task well.")
        if not metadata.is_diffusion:
            raise BlockzooError(
                f"{metadata.source} is causal, and --objective distill trains a diffusion student. "
                "Convert it with --objective block_diffusion first."
            )
        return super().defaults(metadata, options)

    def reference_checkpoint(self, metadata: CheckpointMetadata) -> CheckpointMetadata:
        if self._teacher.is_diffusion:
            raise BlockzooError(f"The teacher {self.teacher} is a block-diffusion model. Name a causal one.")
        if metadata.has_tokenizer:  # a plan needs none
            _require_same_vocabulary(metadata, self._teacher)
        return self._teacher

    def longest_text(self, metadata: CheckpointMetadata, options: Keywords) -> int:
        return min(super().longest_text(metadata, options), self._teacher.config.longest_input)

    @cached_property
    def _teacher(self) -> CheckpointMetadata:
        with located("--teacher"):
            return CheckpointMetadata.read(str(self.teacher))

    def lay_out(
        self,
        metadata: CheckpointMetadata,
        answers: Sequence[Generation],
        rewards: np.ndarray | None,
        rng: np.random.Generator,
    ) -> list[Segment]:
        return [_scored_while_masked(replayed(answer, metadata.diffusion)) for answer in answers]

    def loss(self, model: Model, batch: Batch) -> Loss:
        teacher = self.reference
        weights = weights_of(batch)
        assert teacher

        def of_chunk(hidden: Array, taught: Array, targets: Array) -> tuple[Array, ...]:
            ours = jax.nn.log_softmax(without_mask_token(model, model.logits_by_token(hidden)), axis=0)
            theirs = without_mask_token(model, _resized(teacher.logits_by_token(taught), len(ours)))
            theirs = jax.nn.log_softmax(theirs, axis=0)
            divergence = jnp.sum(jnp.exp(theirs) * (theirs - ours), axis=0)
            # As in dParallel, only a slot that is right already is made more certain.
            is_right = ((ours == ours.max(axis=0)) & (theirs == theirs.max(axis=0))).any(axis=0)
            return (
                divergence,
                -jnp.sum(jnp.exp(ours) * ours, axis=0) * is_right,
                picked(theirs, targets),
                theirs.max(axis=0),
            )

        aligned, routing = aligned_outputs(model, batch)
        inputs = aligned, _causal_outputs(teacher, batch), batch["target_ids"]
        scores = at_scored_slots(of_chunk, weights != 0, *inputs, chunk=model.backend.loss_chunk)
        divergence, entropy, logprobs, best = scores
        trust = jnp.exp(within_canvases(_sum_before, logprobs - best, slots_of(batch), model.grid.block_size))
        per_slot = trust * (divergence + self.certainty_weight * entropy)
        # A token that the teacher has no row for is as good as impossible, but must not swamp the mean.
        metrics = {
            "kl": jnp.sum(divergence * weights),
            "reward": jnp.sum(jnp.maximum(logprobs, -100) * weights),
        }
        return Loss(jnp.sum(per_slot * weights), per_slot, metrics, routing)


def _scored_while_masked(segment: Segment) -> Segment:
    """Scores each token in all states in which it was masked. They share a weight of 1, so all tokens count alike."""
    is_scored = segment["completion_mask"] & (segment["corruption_mask"] | (segment["targets_loss_mask"] > 0))
    states = np.bincount(segment["position"], is_scored)[segment["position"]]
    return segment | {"targets_loss_mask": is_scored / np.maximum(states, 1)}


def _sum_before(blocks: Array) -> Array:
    return jnp.pad(blocks[:, :-1], [(0, 0), (1, 0)]).cumsum(axis=1)


def _causal_outputs(teacher: Model, batch: Batch) -> Array:
    """For each slot, the teacher's output at the clean slot before its position."""
    slots = slots_of(batch)
    # Alone in its canvas, a slot has no neighbour to be read from, so it is read from the clean tokens.
    alone = jnp.where(slots.canvas == CLEAN, CLEAN, CLEAN + 1 + jnp.arange(slots.canvas.shape[1]))
    causal = slots._replace(block=slots.position, canvas=alone)
    token_ids = jnp.minimum(batch["target_ids"], teacher.config.vocab_size - 1)
    return align(teacher.run(token_ids, causal).hidden, causal, offset=1)


def _resized(logits: Array, vocab_size: int) -> Array:
    """Cuts or pads logits to `vocab_size`, since models with one tokenizer may differ in their spare rows."""
    missing = max(vocab_size - len(logits), 0)
    return jnp.pad(logits[:vocab_size], [(0, missing), (0, 0), (0, 0)], constant_values=NEVER)


def _require_same_vocabulary(student: CheckpointMetadata, teacher: CheckpointMetadata) -> None:
    assert student.diffusion
    ours, theirs = ({index: token for token, index in x.tokenizer.core.get_vocab().items()} for x in (student, teacher))
    ids = sorted((ours.keys() | theirs.keys()) - {student.diffusion.mask_token_id})
    if (index := next((index for index in ids if ours.get(index) != theirs.get(index)), None)) is not None:
        raise BlockzooError(
            f"The teacher {teacher.source} has another vocabulary: its token {index} is {theirs.get(index)!r}, and the "
            f"student's is {ours.get(index)!r}. Name a teacher with the student's tokenizer."
        )
