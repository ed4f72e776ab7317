"""`train`: check the arguments, and start one run, or with --with-head several."""

import logging
from os import PathLike
from typing import Any

import numpy as np

from blockzoo.checkpoints.export.save import check_apart
from blockzoo.checkpoints.metadata import HEAD_FOLDER, Source
from blockzoo.data.readers import Data, hub_ids
from blockzoo.errors import BlockzooError
from blockzoo.files import output_path
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import TRAINING_GROUPS, ExecutionOptions, HeadOptions
from blockzoo.training.config import resolve_task
from blockzoo.training.launch import Listeners, claimed, export_checkpoint, launch
from blockzoo.training.loop import OnStep
from blockzoo.training.progress import OnProgress, default_progress
from blockzoo.training.run import charts, migrations, trackers
from blockzoo.training.run.folder import RunFolder
from blockzoo.training.run.metrics import TrainResult
from blockzoo.training.with_head import train_with_head

log = logging.getLogger(__name__)


def train(
    model: Source,
    data: Data,
    output_dir: Source,
    *,
    eval_data: Data | None = None,
    on_step: OnStep | None = None,
    on_progress: OnProgress | None = None,
    export_only: bool = False,
    accept_changed_data: bool = False,
    **options: Any,
) -> TrainResult:
    """Fine-tune a Hub id or a folder, and export it to `output_dir`. Called again, it resumes.

    The options are the flags of `blockzoo train`. `on_step` gets each step's metrics and the run's count of steps.
    `on_progress(stage, done, total, status)` replaces the progress bars that a notebook shows.
    """
    keywords = Keywords(options, *TRAINING_GROUPS)
    if not isinstance(model, str | PathLike):
        raise BlockzooError("train takes a Hub id or a folder, so that it can resume. Save a loaded model first.")
    if on_step is not None and not callable(on_step):
        raise BlockzooError(f"on_step cannot be {on_step!r}. Pass a function that takes (metrics, steps).")
    if on_progress is not None and not callable(on_progress):
        raise BlockzooError(f"on_progress cannot be {on_progress!r}. Pass a function of (stage, done, total, status).")
    for name, switch in {"export_only": export_only, "accept_changed_data": accept_changed_data}.items():
        if not isinstance(switch, int | np.bool | None):
            raise BlockzooError(f"{name} cannot be {switch!r}. Pass True or False.")
    folder = RunFolder(output_path(output_dir, "--output-dir"))
    task = resolve_task(model, migrations.with_earlier_defaults(keywords, folder.stored_record()))
    task = task._replace(metadata=task.metadata.trained_on(hub_ids(data)))
    check_apart(task.metadata, folder.path)
    if keywords[ExecutionOptions].tensorboard:
        charts.require_tensorboard()
    if tracker := keywords[ExecutionOptions].report_to:
        trackers.require_client(tracker)
    if export_only:
        with claimed(task, folder, export_only=True):
            return export_checkpoint(task, folder)

    task.objective.warn_before_training(task.metadata)
    with default_progress() as progress:
        listeners = Listeners(on_step, on_progress or progress)
        if keywords[HeadOptions].with_head:
            return train_with_head(task, folder, data, eval_data, listeners, data_may_change=accept_changed_data)
        with claimed(task, folder):
            _, result = launch(task, folder, data, eval_data, listeners, data_may_change=accept_changed_data)
    if (head := folder.path / HEAD_FOLDER).is_dir():
        log.warning("%s is for the earlier weights. Remove it, or repeat this command with --with-head.", head)
    return result
