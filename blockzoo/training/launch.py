"""Start one run: claim its folder, check it against what is stored there, and hand over to the loop."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import datetime
from typing import NamedTuple

from blockzoo.data.readers import Data
from blockzoo.errors import BlockzooError
from blockzoo.options.training import RunOptions
from blockzoo.sharding import hosts
from blockzoo.training.config import RunConfig, Task, fixed_options, resolve_run, warn_of_ignored_noise
from blockzoo.training.loop import OnStep, Run, export_saved
from blockzoo.training.progress import OnProgress
from blockzoo.training.regeneration import Regeneration
from blockzoo.training.run.folder import RunFolder
from blockzoo.training.run.metrics import Metrics, TrainResult, has_answers, summarise_run
from blockzoo.training.run.record import ENCODING_VERSION, FORMAT, Digests, RunRecord, Settings, mask_token_of
from blockzoo.training.run.resume import FinishedError, StoredRun
from blockzoo.training.setup import ModelSetup
from blockzoo.training.step.memory import explaining_memory_errors

log = logging.getLogger(__name__)


class Listeners(NamedTuple):
    """The caller's two functions, and how one run is named to them."""

    on_step: OnStep | None
    on_progress: OnProgress
    title: str = "Training"
    answering_title: str = "Answering the prompts"
    marks: Mapping[str, str] = {}  # are added to the metrics that `on_step` gets

    def step(self, metrics: Metrics, steps: int) -> None:
        status = f"loss {metrics['loss']:.3f}  {metrics['tokens_per_second']:,.0f} tokens/s"
        if has_answers(metrics):
            status += f"  reward {metrics['reward']:.3f}  {metrics['tokens_per_pass']:.2f} tokens a pass"
        self.on_progress(self.title, metrics["step"], steps, status)
        if self.on_step:
            self.on_step({**metrics, **self.marks}, steps)

    def answered(self, done: int, total: int) -> None:
        self.on_progress(self.answering_title, done, total, "")


@contextmanager
def claimed(task: Task, folder: RunFolder, *, export_only: bool = False) -> Iterator[None]:
    """Holds the folder's lock, and explains a full disk or memory."""
    try:
        with ExitStack() as stack, explaining_memory_errors():
            with hosts.together():
                stack.enter_context(folder.claimed(has_local_base=task.metadata.root.hub_id is None))
            folder.choose_checkpoint(export_only=export_only)
            yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise BlockzooError(
            f"The run in {folder.path} stopped: {error}. {folder.what_is_kept} "
            "Check that the disk has room and can be written, and run the same command again."
        ) from None


def launch(
    task: Task,
    folder: RunFolder,
    data: Data,
    eval_data: Data | None,
    listeners: Listeners,
    *,
    data_may_change: bool,
    may_be_done: bool = False,
) -> tuple[RunConfig, TrainResult]:
    """Trains in a claimed folder. A run that is finished already is refused, unless it `may_be_done`."""

    def regeneration(task: Task, setup: ModelSetup) -> Regeneration | None:
        if not task.options[RunOptions].regenerate:
            return None
        return Regeneration(task, folder, setup.digest, listeners.answered, data_may_change=data_may_change)

    with hosts.together():
        if folder.record:
            stored = StoredRun(folder, folder.record, data_may_change=data_may_change)
            task, setup = stored.reopen(task)
            config = stored.read_data(task, data, eval_data, regeneration(task, setup))
            try:
                record = stored.continued_as(_new_record(task, setup, config), config)
            except FinishedError:
                if not may_be_done:
                    raise
                log.info("The run in %s is finished already.", folder.path)
                return config, _as_finished(config, folder, setup)
        else:
            task = task._replace(metadata=task.metadata.with_date(datetime.now()))
            setup = ModelSetup(task)
            config = resolve_run(task, data, eval_data, None, regeneration(task, setup))
            record = _new_record(task, setup, config)
    hosts.require_agreement((folder.newest_step, config.options.flat, record.digests, record.reference_digest))
    warn_of_ignored_noise(task.metadata)
    return config, Run(config, folder, setup).train_to_end(record, listeners.step)


def _as_finished(config: RunConfig, folder: RunFolder, setup: ModelSetup) -> TrainResult:
    """The result of a finished run, which is exported again if the options for that have changed."""
    record = folder.record
    assert record
    asked = {name: config.settings[name] for name in ("dtype", "no_merge", "keep_best")}
    if all(record.settings.get(name, False) == value for name, value in asked.items()):
        return summarise_run(folder.saved_history, record, config.objective.judged_by)
    result = export_saved(config.objective, config.options, folder, setup)
    folder.update_record(config=record.config.model_copy(update=asked))
    return result


def export_checkpoint(task: Task, folder: RunFolder) -> TrainResult:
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
