"""The output folder of a run: who owns it, what it was started with, and its log."""

import dataclasses
import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import filelock
import yaml

from blockzoo.checkpoints.output_folder import check_destination
from blockzoo.checkpoints.train_state import latest_step
from blockzoo.errors import BlockzooError
from blockzoo.files import atomic_write, check_format_version, flush_to_disk, parse_json_object
from blockzoo.options.keywords import flag
from blockzoo.options.training import ExecutionOptions
from blockzoo.sharding import hosts
from blockzoo.training.charts import loss_plot
from blockzoo.training.config import RunConfig

FORMAT = 1
STATE = "state"
METRICS = "metrics.jsonl"
CONFIG = "train_config.yaml"
PLOT = "loss.png"
TENSORBOARD = "tensorboard"
# Sources are compared by their content, so they may move. A run's length is compared in steps.
_FREE_TO_CHANGE = {"model", "data", "eval_data", "max_steps", "epochs", "mesh", "dtype"} | {
    field.name for field in dataclasses.fields(ExecutionOptions)
}
_ELSEWHERE = "or choose another --output-dir."


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path, self.state = path, path / STATE
        self._record_file = self.state / "run.json"
        self._writes = hosts.is_leader()  # the other processes of a run only read
        self.saved_step, self.started = 0, datetime.now()
        self.record: dict[str, Any] = {}  # empty unless there is a checkpoint to resume

    @property
    def what_is_kept(self) -> str:
        return f"The checkpoint of step {self.saved_step} is kept." if self.saved_step else "Nothing was saved yet."

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Lock the folder against other processes. A run that never began leaves nothing behind."""
        if not self._writes:
            self._read_record()
            yield
            return
        lock_file = self.state / "lock"
        if not lock_file.exists() and not self._record_file.exists():
            check_destination(self.path)
            if self.path.exists() and any(self.path.iterdir()):
                raise BlockzooError(f"{self.path} holds a model, and no run to resume. Remove it, {_ELSEWHERE}")
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        lock = filelock.FileLock(lock_file, blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise BlockzooError(f"Another process is training in {self.path}. Wait for it, {_ELSEWHERE}") from None
        try:
            self._read_record()
            yield
        finally:
            if not self._record_file.exists():
                lock_file.unlink(missing_ok=True)
                for folder in (self.state, *created):
                    with suppress(OSError):
                        folder.rmdir()
            lock.release()

    def check_resumable(self, run_config: RunConfig, model_digest: str, *, export_only: bool) -> None:
        if not self.record:
            if export_only:
                raise BlockzooError(f"{self.path} holds no checkpoint to export. Leave --export-only out.")
            return
        earlier, config, steps = self.record["config"], run_config.settings, run_config.steps
        # A stream that is extended reads further, so only the part that was read before is compared.
        digests = _digests(run_config, model_digest, self.record["examples"] if run_config.loader.windowed else None)
        changes = [
            f"{flag(name)} was {_shown(earlier[name])} and is now {_shown(value)}"
            for name, value in config.items()
            if name not in _FREE_TO_CHANGE and earlier.get(name, value) != value
        ]
        if bool(run_config.held_out) != bool(self.record["digests"]["held-out data"]):
            changes.append("held-out data was added or removed, which --eval-every does if none is named")
        changes = changes or [
            f"the {name} differs" for name in digests if digests[name] != self.record["digests"][name]
        ]
        if changes:
            raise BlockzooError(
                f"{self.path} holds a run that was started otherwise: {'; '.join(changes)}. "
                f"Go back to the settings in its {CONFIG}, {_ELSEWHERE}"
            )
        if export_only:
            return
        if self.record["finished"] and steps <= self.record["steps"]:
            raise BlockzooError(
                f"The run in {self.path} is finished, at step {self.record['steps']}. "
                f"Raise --max-steps to extend it, {_ELSEWHERE}"
            )
        if steps < self.record["steps"]:
            raise BlockzooError(
                f"The run in {self.path} was started for {self.record['steps']} steps, and a run cannot be shortened. "
                f"Give that --max-steps or more, or add --export-only to export step {self.saved_step}."
            )

    def begin(self, run_config: RunConfig, model_digest: str) -> list[dict[str, Any]]:
        """Record the run, and return its log. Steps past the checkpoint are dropped, since they will be run again."""
        self.update_record(
            format=FORMAT,
            config=run_config.settings,
            digests=_digests(run_config, model_digest),
            examples=len(run_config.loader.store),
            row_length=run_config.loader.row_length,
            steps=run_config.steps,
            started=self.started.isoformat(),
            finished=False,
        )
        config = run_config.settings | {"output_dir": str(self.path.resolve())}
        self._write(self.path / CONFIG, yaml.safe_dump(config, sort_keys=False).encode())
        history = self.saved_history()
        self._write(self.path / METRICS, "".join(json.dumps(line) + "\n" for line in history).encode())
        return history

    def saved_history(self) -> list[dict[str, Any]]:
        log = self.path / METRICS
        lines = log.read_text().splitlines()[: self.saved_step] if log.exists() else []
        return [parse_json_object(line.encode(), f"{log}, line {number},") for number, line in enumerate(lines, 1)]

    def update_record(self, **changes: Any) -> None:
        self.record |= changes
        self._write(self._record_file, json.dumps(self.record, indent=2).encode())

    def identity(self, run_config: RunConfig, model_digest: str) -> tuple:
        """What all processes of a run must agree on."""
        settings = {name: value for name, value in run_config.settings.items() if name not in run_config.sources}
        return self.saved_step, settings, _digests(run_config, model_digest)

    def log(self, metrics: dict[str, Any]) -> None:
        if self._writes:
            with (self.path / METRICS).open("a") as file:
                file.write(json.dumps(metrics) + "\n")

    def sync_log(self) -> None:
        """The log must reach the disk before a checkpoint that builds on it."""
        if self._writes:
            flush_to_disk(self.path / METRICS)

    def draw(self, history: list[dict[str, Any]], *, is_bound: bool) -> None:
        self._write(self.path / PLOT, loss_plot(history, "held-out bound" if is_bound else "held-out"))

    def _read_record(self) -> None:
        self.saved_step = latest_step(self.state)
        if self._record_file.exists():
            record = parse_json_object(self._record_file.read_bytes(), str(self._record_file))
            check_format_version(record, FORMAT, f"The run in {self.path}")
            if record["finished"] and not self.saved_step:
                raise BlockzooError(
                    f"The run in {self.path} is finished, and its checkpoints are gone. Remove it, {_ELSEWHERE}"
                )
            if self.saved_step:
                self.record, self.started = record, datetime.fromisoformat(record["started"])
        elif self.saved_step:
            raise BlockzooError(f"{self._record_file} is missing, so the run cannot resume. Restore it, {_ELSEWHERE}")

    def _write(self, file: Path, content: bytes) -> None:
        if self._writes:
            with atomic_write(file, partial=self.state / "writing") as stream:
                stream.write(content)


def _digests(run_config: RunConfig, model_digest: str, examples: int | None = None) -> dict[str, str | None]:
    store, held_out = run_config.loader.store, run_config.held_out
    return {
        "model": model_digest,
        "data": store.digest(examples or len(store)),
        "held-out data": held_out.digest(len(held_out)) if held_out else None,
    }


def _shown(value: object) -> str:
    return "not given" if value is None else str(value)
