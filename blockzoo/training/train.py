"""`train`: check everything, claim the folder, and hand over to the loop."""

from contextlib import ExitStack
from datetime import datetime
from os import PathLike
from typing import Any

import numpy as np

from blockzoo.checkpoints.export.save import check_apart
from blockzoo.checkpoints.metadata import Source
from blockzoo.data.readers import Data
from blockzoo.errors import BlockzooError
from blockzoo.files import output_path
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import TRAINING_GROUPS, ExecutionOptions, RunOptions
from blockzoo.sharding import hosts
from blockzoo.training.config import RunConfig, Task, fixed_options, resolve_run, resolve_task, warn_of_ignored_noise
from blockzoo.training.loop import OnStep, Run, export_saved
from blockzoo.training.regeneration import Regeneration
from blockzoo.training.run import charts
from blockzoo.training.run.folder import RunFolder
from blockzoo.training.run.metrics import TrainResult
from blockzoo.training.run.record import ENCODING_VERSION, FORMAT, Digests, RunRecord, Settings, mask_token_of
from blockzoo.training.run.resume import StoredRun
from blockzoo.training.setup import ModelSetup
from blockzoo.training.step.memory import explaining_memory_errors


def train(
    model: Source,
    data: Data,
    output_dir: Source,
    *,
    eval_data: Data | None = None,
    on_step: OnStep | None = None,
    export_only: bool = False,
    accept_changed_data: bool = False,
    **options: Any,
) -> TrainResult:
    """Fine-tune a Hub id or a folder, and export it to `output_dir`. Called again, it resumes.

    The options are the flags of `blockzoo train`. `on_step` gets each step's metrics and the run's count of steps.
    """
    keywords = Keywords(options, *TRAINING_GROUPS)
    if not isinstance(model, str | PathLike):
        raise BlockzooError("train takes a Hub id or a folder, so that it can resume. Save a loaded model first.")
    if on_step is not None and not callable(on_step):
        raise BlockzooError(f"on_step cannot be {on_step!r}. Pass a function that takes (metrics, steps).")
    for name, switch in {"export_only": export_only, "accept_changed_data": accept_changed_data}.items():
        if not isinstance(switch, int | np.bool | None):
            raise BlockzooError(f"{name} cannot be {switch!r}. Pass True or False.")
    folder = RunFolder(output_path(output_dir, "--output-dir"))
    task = resolve_task(model, keywords)
    check_apart(task.metadata, folder.path)
    if keywords[ExecutionOptions].tensorboard:
        charts.require_tensorboard()
    try:
        with ExitStack() as stack, explaining_memory_errors():
            with hosts.together():
                stack.enter_context(folder.claimed(has_local_base=task.metadata.root.hub_id is None))
            folder.choose_checkpoint(export_only=export_only)
            if export_only:
                return _export(task, folder)
            return _train(task, folder, data, eval_data, on_step, accept_changed_data=accept_changed_data)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BlockzooError(
            f"The run in {folder.path} stopped: {error}. {folder.what_is_kept} "
            "Check that the disk has room and can be written, and run the same command again."
        ) from None


def _train(
    task: Task,
    folder: RunFolder,
    data: Data,
    eval_data: Data | None,
    on_step: OnStep | None,
    *,
    accept_changed_data: bool,
) -> TrainResult:
    def regeneration(task: Task, setup: ModelSetup) -> Regeneration | None:
        is_asked = task.options[RunOptions].regenerate
        return Regeneration(task, folder, setup.digest, data_may_change=accept_changed_data) if is_asked else None

    with hosts.together():
        if folder.record:
            stored = StoredRun(folder, folder.record, data_may_change=accept_changed_data)
            task, setup = stored.reopen(task)
            config = stored.read_data(task, data, eval_data, regeneration(task, setup))
            record = stored.continued_as(_new_record(task, setup, config), config)
        else:
            task = task._replace(metadata=task.metadata.with_date(datetime.now()))
            setup = ModelSetup(task)
            config = resolve_run(task, data, eval_data, None, regeneration(task, setup))
            record = _new_record(task, setup, config)
    hosts.require_agreement((folder.newest_step, config.options.flat, record.digests, record.reference_digest))
    warn_of_ignored_noise(task.metadata)
    return Run(config, folder, setup).train_to_end(record, on_step)


def _export(task: Task, folder: RunFolder) -> TrainResult:
    with hosts.together():
        if not folder.record:
            raise BlockzooError(f"{folder.path} holds no checkpoint to export. Leave --export-only out.")
        task, setup = StoredRun(folder, folder.record, data_may_change=True).reopen(task, only_exports=True)
    options = fixed_options(task, folder.record)
    hosts.require_agreement((folder.newest_step, options.flat, setup.digest))
    return export_saved(task.objective, options, folder, setup)


def _new_record(task: Task, setup: ModelSetup, config: RunConfig) -> RunRecord:
    store = config.data.loader.store
    held_out = config.held_out
    held_out_digest = held_out.digest(len(held_out)) if held_out else None
    assert task.metadata.date
    return RunRecord(
        format=FORMAT,
        config=Settings(**config.settings),
        digests=Digests(model=setup.digest, data=store.digest(len(store)), held_out=held_out_digest),
        examples=len(store),
        row_length=config.data.loader.row_length,
        steps=config.steps,
        started=task.metadata.date,
        finished=False,
        encoding_version=ENCODING_VERSION,
        held_out_examples=len(held_out or ()),
        mask_token=mask_token_of(task.metadata),
        reference_digest=setup.reference_digest,
    )
