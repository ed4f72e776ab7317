"""Whether a stored run may go on with today's settings, model, data and length, and what it then records."""

import logging

from blockzoo.data.readers import Data
from blockzoo.errors import BlockzooError
from blockzoo.options.data import SourceOptions
from blockzoo.options.keywords import field_names, flag
from blockzoo.options.training import HEAD_FLAGS, ExecutionOptions, HeadOptions
from blockzoo.training.config import Regenerate, RunConfig, Task, fixed_options, resolve_run
from blockzoo.training.run import migrations
from blockzoo.training.run.best_step import evaluations_since_best
from blockzoo.training.run.folder import CONFIG, RunFolder
from blockzoo.training.run.record import RunRecord, Stage
from blockzoo.training.setup import ModelSetup

log = logging.getLogger(__name__)

# A run's length is compared in steps. Its model, teacher and data are compared by their content, so they may move.
_FREE_TO_CHANGE = {"max_steps", "epochs", "mesh", "dtype", "no_merge", "revision", "teacher"}
_FREE_TO_CHANGE |= field_names(ExecutionOptions, HeadOptions)
# These say only what the data is, so they may change with it.
_OF_THE_DATA = {"max_length", "row_length", "eval_split", "eval_fraction"} | field_names(SourceOptions)


class FinishedError(BlockzooError):
    """The run has nothing left to train."""


class StoredRun:
    """The run in a folder that has a checkpoint."""

    def __init__(self, folder: RunFolder, record: RunRecord, *, data_may_change: bool) -> None:
        self._folder, self._record, self._data_may_change = folder, record, data_may_change

    def reopen(self, task: Task, *, only_exports: bool = False) -> tuple[Task, ModelSetup]:
        """The task as the run was started, if its settings and its model are the same. No data is read."""
        self._check_settings(task)
        # Some chat templates write the date, and a run that resumes tomorrow must read the same data.
        metadata = task.metadata.with_date(self._record.started)
        mask_token = migrations.recorded_mask_token(self._record, metadata)
        task = task._replace(metadata=migrations.with_mask_token(metadata, mask_token))
        setup = ModelSetup(task, only_exports=only_exports)
        if setup.digest != self._record.digests.model:
            raise self._started_otherwise("the model differs")
        if not only_exports and setup.reference_digest != self._record.reference_digest:
            raise self._started_otherwise("the teacher differs")
        migrations.warn_if_taken(mask_token, metadata)
        return task, setup

    def read_data(self, task: Task, data: Data, eval_data: Data | None, regenerate: Regenerate | None) -> RunConfig:
        try:
            return resolve_run(task, data, eval_data, self._record, regenerate)
        except BlockzooError as refusal:
            is_older = migrations.encoded_differently(self._record)
            cause = " Another release started this run, and may have read the data differently." if is_older else ""
            raise BlockzooError(
                f"{refusal}{cause} {self._folder.what_is_kept} --export-only exports it without the data. "
                "If the data must change, correct it, and add --accept-changed-data to go on from that step."
            ) from None

    def continued_as(self, new: RunRecord, config: RunConfig) -> RunRecord:
        """The record of the run as it goes on. `new` is what a run that started now would record."""
        old = self._record
        changes = "; ".join(self._data_changes(new, config))
        if changes and not self._data_may_change:
            raise self._data_changed(changes)
        self._check_length(new.steps, config.options[ExecutionOptions].patience)
        if changes:
            log.warning("Going on from the stored weights and moments, although %s.", changes)
        kept = {
            "initial_eval_loss": old.initial_eval_loss if old.digests.held_out == new.digests.held_out else None,
            "earlier_stages": self._stages_before(new),
            "exported_step": old.exported_step,
        }
        return new.model_copy(update=kept)

    def _check_settings(self, task: Task) -> None:
        current = fixed_options(task, self._record).flat
        earlier = migrations.recorded_settings(self._record, current)
        free = _FREE_TO_CHANGE | (_OF_THE_DATA if self._data_may_change else set())
        if earlier["draft"] and current["draft"]:  # it may move; the checkpoint replaces its values
            free |= {"draft"}
        if earlier["with_head"] or current["with_head"]:  # the head's own run compares these
            free |= set(HEAD_FLAGS) - field_names(type(task.objective))
            free |= set() if task.objective.freezes_base(task.options) else {"quantize"}
        if changes := [
            f"{flag(name)} was {_shown(earlier[name])} and is now {_shown(value)}"
            for name, value in current.items()
            if name not in free and earlier[name] != value
        ]:
            raise self._started_otherwise("; ".join(changes))

    def _data_changes(self, new: RunRecord, config: RunConfig) -> list[str]:
        old = self._record
        loader = config.data.loader
        changes = []
        # A stream that is extended reads further, so only the part that was read before is compared.
        if (loader.store.digest(old.examples) if loader.windowed else new.digests.data) != old.digests.data:
            changes.append(f"the data differs{_counts(old.examples, new.examples)}")
        if bool(old.digests.held_out) != bool(new.digests.held_out):
            changes.append(
                "held-out data was added or removed, which --eval-every, --keep-best and --patience do if none is named"
            )
        elif old.digests.held_out != new.digests.held_out:
            changes.append(f"the held-out data differs{_counts(old.held_out_examples, new.held_out_examples)}")
        if old.row_length != new.row_length:
            changes.append(f"a row had {old.row_length:,} slots and now has {new.row_length:,}")
        return changes

    def _check_length(self, steps: int, patience: int | None) -> None:
        folder = self._folder
        planned = self._record.steps
        has_stopped = self._record.finished and self._record.stopped_at == folder.saved_step
        if has_stopped and patience and evaluations_since_best(folder.saved_history) >= patience:
            raise FinishedError(
                f"The run in {folder.path} stopped early, at step {folder.saved_step}. Raise --patience to go on, "
                f"{self._folder.elsewhere}"
            )
        # A finished run that has lost its last checkpoint can be finished again.
        if self._record.finished and steps <= planned == folder.saved_step:
            raise FinishedError(
                f"The run in {folder.path} is finished, at step {planned}. Raise --max-steps to extend it, "
                f"{self._folder.elsewhere}"
            )
        if steps < planned:
            raise BlockzooError(
                f"The run in {folder.path} was started for {planned} steps, and a run cannot be shortened. "
                f"Give that --max-steps or more, or add --export-only to export step {folder.saved_step}."
            )

    def _stages_before(self, new: RunRecord) -> list[Stage]:
        """The run's earlier lengths. After a fallback, steps from before an extension are repeated as they were."""
        old = self._record
        if (old.steps, old.config.epochs) == (new.steps, new.config.epochs):
            return old.earlier_stages
        reached = old.last_step if old.finished else self._folder.newest_step
        return [*old.earlier_stages, Stage(until=reached, steps=old.steps, epochs=old.config.epochs)]

    def _started_otherwise(self, changes: str) -> BlockzooError:
        return BlockzooError(
            f"{self._folder.path} holds a run that was started otherwise: {changes}. "
            f"Go back to the settings in its {CONFIG}, {self._folder.elsewhere}"
        )

    def _data_changed(self, changes: str) -> BlockzooError:
        cause = (
            "The data has changed since, or the tokenizer or its chat template has."
            if not migrations.encoded_differently(self._record)
            else "Unless you changed the data, the cause is that this release of blockzoo encodes it differently "
            "than the one that started the run."
        )
        return BlockzooError(
            f"{self._folder.path} holds a run that was started on other examples: {changes}. {cause} "
            f"Add --accept-changed-data to go on from the weights and moments of step {self._folder.saved_step} with "
            f"the data as it is now, or --export-only to export that step, {self._folder.elsewhere}"
        )


def _counts(before: int | None, now: int | None) -> str:
    if before is None:
        return ""
    return " (as many examples, with other tokens)" if before == now else f" ({before:,} examples then, {now:,} now)"


def _shown(value: object) -> str:
    if isinstance(value, list):
        return ",".join(map(str, value))
    return "not given" if value is None else str(value)
