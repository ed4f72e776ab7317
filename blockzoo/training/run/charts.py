"""Chart a run's metrics: the loss plot in its output folder, and optionally TensorBoard events."""

import importlib.util
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from io import BytesIO
from pathlib import Path

import numpy as np

from blockzoo.errors import BlockzooError
from blockzoo.training.run.metrics import Metrics


def loss_plot(history: Sequence[Metrics], held_out_label: str) -> bytes:
    """A PNG of the training loss by step, with its moving average and the held-out loss where there are any."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(7, 4), dpi=120, layout="constrained")
    axes = figure.subplots()
    steps, losses = (np.array([line[key] for line in history]) for key in ("step", "loss"))
    window = len(steps) // 12
    axes.plot(steps, losses, color="C0", alpha=0.3 if window > 1 else 1, marker="." * (window < 2), label="training")
    if window > 1:
        smooth_steps, smooth = (np.convolve(values, np.ones(window) / window, "valid") for values in (steps, losses))
        axes.plot(smooth_steps, smooth, color="C0", label=f"training, mean of {window} steps")
    held_out = [(0, line["initial_eval_loss"]) for line in history if "initial_eval_loss" in line]
    held_out += [(line["step"], line["eval_loss"]) for line in history if "eval_loss" in line]
    if held_out:
        axes.plot(*zip(*held_out, strict=True), "o:", color="C1", label=held_out_label)
    axes.set(xlabel="step", ylabel="loss (nats a token)")
    if rewards := [(line["step"], line["reward"]) for line in history if "reward" in line]:
        right = axes.twinx()
        right.plot(*zip(*rewards, strict=True), color="C2", alpha=0.6)
        right.set_ylabel("reward", color="C2")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    axes.legend(frameon=False)
    figure.savefig(picture := BytesIO(), format="png")
    return picture.getvalue()


def require_tensorboard() -> None:
    if not importlib.util.find_spec("tensorboard"):
        raise BlockzooError('--tensorboard needs an extra. In the checkout, run: pip install ".[tensorboard]"')


@contextmanager
def tensorboard(folder: Path, history: Sequence[Metrics]) -> Iterator[Callable[[Metrics, int], None]]:
    """Yields a function that logs one step's metrics.

    The event files are first rewritten from `history`, so that no step appears twice after a resume.
    """
    from tensorboard.summary import Writer

    shutil.rmtree(folder, ignore_errors=True)
    with closing(Writer(str(folder))) as writer:

        def write(metrics: Metrics, _steps: int = 0) -> None:
            for name in metrics.keys() - {"step"}:
                writer.add_scalar(name, metrics[name], metrics["step"])
            writer.flush()

        for metrics in history:
            write(metrics)
        yield write
