"""A run's metrics: reading their log, and what they say about whether it learned anything."""

import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydantic

from blockzoo.errors import BlockzooError, some
from blockzoo.training.evaluation.speed_up import SpeedUp
from blockzoo.training.run.record import RunRecord, explaining_damage

log = logging.getLogger(__name__)

_MEND = "Mend or remove the line. The weights do not depend on it."

Metrics = dict[str, Any]  # of one step: a line of metrics.jsonl


class HeadResult(NamedTuple):
    """What --with-head adds to a run."""

    metrics: list[Metrics]
    speed_up: SpeedUp | None  # if there is held-out data
    commands: dict[str, str]  # that serve the model with its head, by engine


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    metrics: list[Metrics]
    initial_eval_loss: float | None
    eval_loss: float | None  # of the exported step
    loss_fell: bool
    exported_step: int
    head: HeadResult | None = None


class _Line(pydantic.BaseModel, strict=True, extra="allow"):
    __pydantic_extra__: dict[str, float]
    step: int
    loss: float
    num_tokens: int


def has_answers(metrics: Metrics) -> bool:
    """Whether the step trained on the model's own answers. Its loss then says little."""
    return metrics.keys() >= {"reward", "tokens_per_pass"}


def read_metrics(file: Path, last_step: int, *, skip_damaged: bool = False) -> list[Metrics]:
    """The log up to that step. Later lines are not read, since a crash may have torn them."""
    history: list[Metrics] = []
    skipped: list[str] = []
    for number, line in enumerate(file.read_bytes().splitlines() if last_step and file.exists() else [], 1):
        try:
            with explaining_damage(f"{file}, line {number},", _MEND):
                step = _Line.model_validate(metrics := json.loads(line)).step
        except BlockzooError:
            if not skip_damaged:
                raise
            skipped.append(f"line {number}")
            continue
        if step <= last_step:
            history.append(metrics)
        if step == last_step:
            break
    if skipped:
        log.warning("%s is damaged at %s. The export does not depend on it, but resuming does.", file, some(skipped))
    return history


def summarise_run(history: list[Metrics], record: RunRecord, judged_by: str) -> TrainResult:
    """Builds a run's result, and warns if its loss has not fallen: the held-out loss, or else the training loss.

    A loss on the model's own answers moves with them, so such a run is judged by its reward.
    """
    before = record.initial_eval_loss
    after = next((line.get("eval_loss") for line in history if line["step"] == record.exported_step), None)
    result = partial(
        TrainResult, metrics=history, initial_eval_loss=before, eval_loss=after, exported_step=record.exported_step or 0
    )
    if judged_by == "reward":
        return result(loss_fell=_reward_rose(history))
    if before is not None and after is not None:
        kind, first, last, fell = "held-out", before, after, after < before - 1e-3
    else:
        kind, (first, last, fell) = "training", training_loss_change([line["loss"] for line in history] or [0.0])
    if not fell:
        log.warning(
            "The loss has not fallen, or not beyond its noise: the %s loss went from about %.3f to %.3f. "
            "If it rose, try a lower --learning-rate; if it stayed level, a higher one or more steps.",
            *(kind, first, last),
        )
    return result(loss_fell=fell)


def _reward_rose(history: list[Metrics]) -> bool:
    first, last, rose = training_loss_change([-line.get("reward", 0) for line in history] or [0.0])
    if {line.get("reward_std") for line in history} == {0}:
        log.warning(
            "In every group, all answers got the same reward, so there was nothing to learn. Fine-tune the model until "
            "it is sometimes right, give partial rewards, or raise --temperature or --group-size."
        )
    elif not rose:
        log.warning(
            "The reward has not risen, or not beyond its noise: it went from about %.3f to %.3f. "
            "If it fell, try a lower --learning-rate; if it stayed level, a higher one or more steps.",
            *(0 - first, 0 - last),  # unlike a minus sign, this gives no "-0.000"
        )
    return rose


def training_loss_change(losses: Sequence[float]) -> tuple[float, float, bool]:
    """The typical loss of the first and of the last fifth of a run, and whether it fell by more than the noise."""
    window = max(len(losses) // 5, 1)
    # The median jump between steps measures the noise without the trend.
    noise = float(np.median(np.abs(np.diff(losses)))) if len(losses) > 2 else 0.0
    # If the loss spikes early on, falling back from the spike must not count as learning.
    first = min(float(np.median(losses[:window])), losses[0] + 2 * noise)
    last = float(np.median(losses[-window:]))
    return first, last, last < first - 2.5 * noise / window**0.5
