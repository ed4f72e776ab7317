"""--keep-best and --patience. Both go by the log of metrics alone, so a resumed run decides as a whole one does."""

from collections.abc import Collection, Sequence

from blockzoo.training.run.metrics import Metrics


def best_step(history: Sequence[Metrics], among: Collection[int]) -> int | None:
    """Of the steps `among`, the first with the lowest held-out loss, if any was evaluated."""
    evaluated = [line for line in history if "eval_loss" in line and line["step"] in among]
    return min(evaluated, key=lambda line: line["eval_loss"])["step"] if evaluated else None


def evaluations_since_best(history: Sequence[Metrics]) -> int:
    losses = [line["eval_loss"] for line in history if "eval_loss" in line]
    return len(losses) - 1 - losses.index(min(losses)) if losses else 0
