"""`train`: check everything, claim the folder, and hand over to the loop."""

from contextlib import ExitStack
from os import PathLike
from typing import Any

from blockzoo.checkpoints.metadata import Source
from blockzoo.checkpoints.save import check_apart
from blockzoo.data.readers import Data
from blockzoo.errors import BlockzooError
from blockzoo.files import output_path
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import TRAINING_GROUPS, ExecutionOptions
from blockzoo.sharding import hosts
from blockzoo.training import charts
from blockzoo.training.config import resolve_run, resolve_task
from blockzoo.training.loop import OnStep, Run
from blockzoo.training.memory import explaining_memory_errors
from blockzoo.training.metrics import TrainResult
from blockzoo.training.run_folder import RunFolder
from blockzoo.training.setup import ModelSetup


def train(
    model: Source,
    data: Data,
    output_dir: Source,
    *,
    eval_data: Data | None = None,
    on_step: OnStep | None = None,
    export_only: bool = False,
    **options: Any,
) -> TrainResult:
    """Fine-tune a Hub id or a folder, and export it to `output_dir`. Called again, it resumes.

    The options are the flags of `blockzoo train`. `on_step` gets each step's metrics and the run's count of steps.
    """
    keywords = Keywords(options, *TRAINING_GROUPS)
    if not isinstance(model, str | PathLike):
        raise BlockzooError("train takes a Hub id or a folder, so that it can resume. Save a loaded model first.")
    folder = RunFolder(output_path(output_dir, "--output-dir"))
    task = resolve_task(model, keywords)
    check_apart(task.metadata, folder.path)
    if keywords[ExecutionOptions].tensorboard:
        charts.require_tensorboard()
    try:
        with ExitStack() as stack, explaining_memory_errors():
            with hosts.together():
                stack.enter_context(folder.claimed())
            with hosts.together():
                # Some chat templates write the date, and a run that resumes tomorrow must read the same data.
                task = task._replace(metadata=task.metadata.with_date(folder.started))
                setup = ModelSetup(task)
                model_digest, config = setup.digest(), resolve_run(task, data, eval_data, folder.record)
                folder.check_resumable(config, model_digest, export_only=export_only)
            hosts.require_agreement(folder.identity(config, model_digest))
            run = Run(config, folder, setup)
            if export_only:
                return run.export_saved()
            with hosts.together():
                history = folder.begin(config, model_digest)
            return run.train_to_end(history, on_step)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BlockzooError(
            f"The run in {folder.path} stopped: {error}. {folder.what_is_kept} "
            "Check that the disk has room and can be written, and run the same command again."
        ) from None
