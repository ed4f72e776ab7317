"""--report-to: send a run's metrics to an experiment tracker, through its own client."""

import importlib.util
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from blockzoo.errors import BlockzooError
from blockzoo.options.types import Tracker
from blockzoo.training.run.metrics import Metrics

log = logging.getLogger(__name__)

_PROJECT = "blockzoo"

Send = Callable[[dict[str, float], int], object]  # takes a step's values, and its number


class TrackedRun(NamedTuple):
    id: str  # stays when the run resumes, so that its curves go on
    folder: Path
    settings: dict[str, Any]


@contextmanager
def _wandb(run: TrackedRun) -> Iterator[Send]:
    import wandb

    project = os.environ.get("WANDB_PROJECT", _PROJECT)
    settings = wandb.Settings(console="off")  # or it would upload what the terminal shows
    place = {"project": project, "name": run.folder.name, "dir": run.folder}
    with wandb.init(id=run.id, resume="allow", config=run.settings, settings=settings, **place) as client:
        yield lambda values, step: client.log(values, step=step)


@contextmanager
def _mlflow(run: TrackedRun) -> Iterator[Send]:
    import mlflow

    mlflow.set_experiment(os.environ.get("MLFLOW_EXPERIMENT_NAME", _PROJECT))
    earlier = mlflow.search_runs(filter_string=f"tags.blockzoo_run = '{run.id}'", output_format="list")
    run_id = earlier[0].info.run_id if earlier else None
    with mlflow.start_run(run_id, run_name=run.folder.name, tags={"blockzoo_run": run.id}):
        if not earlier:  # a parameter can never change, and some settings may
            mlflow.log_params(run.settings)
        yield lambda values, step: mlflow.log_metrics(values, step=step)


@contextmanager
def _trackio(run: TrackedRun) -> Iterator[Send]:
    import trackio

    project = os.environ.get("TRACKIO_PROJECT", _PROJECT)
    client = trackio.init(project, name=f"{run.folder.name}-{run.id}", config=run.settings, resume="allow", embed=False)
    try:
        yield lambda values, step: client.log(values, step=step)
    finally:
        trackio.finish()


TRACKERS: dict[Tracker, Callable[[TrackedRun], AbstractContextManager[Send]]] = {
    "wandb": _wandb,
    "mlflow": _mlflow,
    "trackio": _trackio,
}


def require_client(name: Tracker) -> None:
    if not importlib.util.find_spec(name):
        raise BlockzooError(f'--report-to {name} needs an extra. In the checkout, run: pip install ".[{name}]"')


@contextmanager
def tracking(name: Tracker, run: TrackedRun) -> Iterator[Callable[[Metrics, int], None]]:
    """Yields a function that sends one step's metrics. After its first failure, the tracker is left alone."""
    send: Send | None = None

    @contextmanager
    def harmless() -> Iterator[None]:
        nonlocal send
        try:
            yield
        except Exception as error:
            send = None
            log.warning("%s failed (%r), and gets no more metrics. metrics.jsonl has them all.", name, error)

    def report(metrics: Metrics, _steps: int) -> None:
        with harmless():
            if send:
                send({key: value for key, value in metrics.items() if key != "step"}, metrics["step"])

    client = ExitStack()
    with harmless():
        send = client.enter_context(TRACKERS[name](run))
    try:
        yield report
    finally:
        with harmless():
            client.close()
