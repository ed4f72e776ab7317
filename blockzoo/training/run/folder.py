"""The output folder of a run: who owns it, what it was started with, and its log."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock
import yaml

from blockzoo.checkpoints.export.output_folder import EXPORTED_PATTERNS, check_destination
from blockzoo.checkpoints.metadata import CONFIG as MODEL_CONFIG
from blockzoo.checkpoints.metadata import HEAD_FOLDER
from blockzoo.checkpoints.peft.files import ADAPTER_CONFIG, SUBFOLDER
from blockzoo.checkpoints.provenance import CARD
from blockzoo.checkpoints.tensors.shards import SINGLE
from blockzoo.checkpoints.train_state import StateStore
from blockzoo.errors import BlockzooError
from blockzoo.files import atomic_write, flush_to_disk
from blockzoo.sharding import hosts
from blockzoo.training.run.charts import loss_plot
from blockzoo.training.run.metrics import Metrics, read_metrics
from blockzoo.training.run.migrations import read_record
from blockzoo.training.run.record import RunRecord

log = logging.getLogger(__name__)

STATE = "state"
METRICS = "metrics.jsonl"
CONFIG = "train_config.yaml"
PLOT = "loss.png"
TENSORBOARD = "tensorboard"
ELSEWHERE = "or choose another --output-dir."
_END_OF_OUR_RULES = "# blockzoo rewrites the lines above. Yours go below.\n"


class RunFolder:
    def __init__(self, path: Path, elsewhere: str = ELSEWHERE) -> None:
        self.path = path
        self.elsewhere = elsewhere  # ends a message: how to start afresh
        self.state = path / STATE
        self._record_file = self.state / "run.json"
        self.answers, self.answers_record = path / "answers.jsonl", self.state / "answers.json"  # of --regenerate
        self._writes = hosts.is_leader()  # the other processes of a run only read
        self.store = StateStore(self.state)
        self.newest_step = 0  # when the folder was claimed, be it sound or damaged
        self.record: RunRecord | None = None  # until the run begins, only if there is a checkpoint to resume
        self._logged: list[Metrics] = []

    @property
    def saved_step(self) -> int:
        return self.store.step

    @property
    def saved_history(self) -> list[Metrics]:
        return [line for line in self._logged if line["step"] <= self.saved_step]

    @property
    def what_is_kept(self) -> str:
        return f"The checkpoint of step {self.saved_step} is kept." if self.saved_step else "Nothing was saved yet."

    @contextmanager
    def claimed(self, *, has_local_base: bool) -> Iterator[None]:
        """Lock the folder against other processes. A run that never began leaves nothing behind."""
        if not self._writes:
            self._read_record()
            yield
            return
        lock_file = self.state / "lock"
        if not lock_file.exists() and not self._record_file.exists() and not self.answers_record.exists():
            check_destination(self.path)
            if self.path.exists() and any(self.path.iterdir()):
                raise BlockzooError(f"{self.path} holds a model, and no run to resume. Remove it, {self.elsewhere}")
        created = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        lock = filelock.FileLock(lock_file, blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise BlockzooError(f"Another process is training in {self.path}. Wait for it, {self.elsewhere}") from None
        ignored = self.path / ".gitignore"
        earlier = ignored.read_text("utf-8", "surrogateescape") if ignored.exists() else ""
        try:
            self._write(ignored, _gitignore(earlier, has_local_base=has_local_base).encode("utf-8", "surrogateescape"))
            self._read_record()
            yield
        finally:
            if not self._record_file.exists():
                if not self.newest_step and not self.answers_record.exists():
                    ignored.unlink(missing_ok=True)
                lock_file.unlink(missing_ok=True)
                for folder in (self.state, *created):
                    with suppress(OSError):
                        folder.rmdir()
            lock.release()

    def choose_checkpoint(self, *, export_only: bool) -> None:
        """Find the newest sound checkpoint, and read the log up to it. Every process must call it."""
        self.store.choose_step()
        with hosts.together():
            self._logged = read_metrics(self.path / METRICS, self.saved_step, skip_damaged=export_only)
        if len(self._logged) < self.saved_step:
            log.warning("%s holds only %d of the %d saved steps.", METRICS, len(self._logged), self.saved_step)

    def refuse_older_export(self) -> None:
        """Refuses to replace an export of a later step, which may be the only copy. Every process must call it."""
        exported = self.record.exported_step if self.record else None
        with hosts.together():
            # An export's config is written last, so it marks a whole one.
            configs = (self.path / MODEL_CONFIG, self.path / SUBFOLDER / ADAPTER_CONFIG)
            places = [str(file.parent) for file in configs if file.exists() and any(file.parent.glob("*.safetensors"))]
            if places and exported and exported > self.saved_step:
                raise BlockzooError(
                    f"{self.path} holds the export of step {exported}, and its newest sound checkpoint is of step "
                    f"{self.saved_step}. Nothing was changed. Leave --export-only out to train the lost steps again, "
                    f"or remove the export's *.safetensors files, in {' and '.join(places)}, to export step "
                    f"{self.saved_step} in its place."
                )

    def begin(self, record: RunRecord, settings: dict[str, Any]) -> list[Metrics]:
        """Record the run, and return its log. Steps past the checkpoint are dropped, since they will be run again."""
        self.record = record
        self.update_record()
        self.store.set_damaged_aside()
        config = settings | {"output_dir": str(self.path.resolve())}
        self._write(self.path / CONFIG, yaml.safe_dump(config, sort_keys=False).encode())
        history = self.saved_history
        self._write(self.path / METRICS, "".join(json.dumps(line) + "\n" for line in history).encode())
        return history

    def update_record(self, **changes: Any) -> None:
        assert self.record
        self.record = self.record.model_copy(update=changes)
        self._write(self._record_file, self.record.to_json())

    def log(self, metrics: Metrics) -> None:
        if self._writes:
            with (self.path / METRICS).open("a") as file:
                file.write(json.dumps(metrics) + "\n")

    def sync_log(self) -> None:
        """Flushes the log, which must reach the disk before a checkpoint that builds on it."""
        if self._writes:
            flush_to_disk(self.path / METRICS)

    def draw(self, history: list[Metrics], *, is_bound: bool) -> None:
        self._write(self.path / PLOT, loss_plot(history, "held-out bound" if is_bound else "held-out"))

    def stored_record(self) -> RunRecord | None:
        """The record as it is on disk. It can be read before the folder is claimed."""
        return read_record(self._record_file) if os.path.exists(self._record_file) else None  # noqa: PTH110

    def _read_record(self) -> None:
        self.newest_step = max(self.store.steps(), default=0)
        if record := self.stored_record():
            if record.finished and not self.newest_step:
                raise BlockzooError(
                    f"The run in {self.path} is finished, and its checkpoints are gone. Remove it, {self.elsewhere}"
                )
            if self.newest_step:
                self.record = record
        elif self.newest_step:
            raise BlockzooError(
                f"{self._record_file} is missing, so the run cannot resume. Restore it, {self.elsewhere}"
            )

    def _write(self, file: Path, content: bytes) -> None:
        if self._writes:
            with atomic_write(file, partial=self.state / "writing") as stream:
                stream.write(content)


def _gitignore(earlier: str, *, has_local_base: bool) -> str:
    """A .gitignore that lets git and `hf upload` publish only the model. The user's `earlier` rules stay, and win."""
    lines = ["# Checkpoints, answers, logs and settings hold training text and local paths.", "/*"]
    names = (".gitignore", ".gitattributes", *(pattern.partition("/")[0] for pattern in EXPORTED_PATTERNS))
    lines += [f"!/{name}" for name in dict.fromkeys(names)]
    lines += [f"!/{HEAD_FOLDER}", f"/{HEAD_FOLDER}/*"]
    lines += [f"!/{HEAD_FOLDER}/{name}" for name in (MODEL_CONFIG, CARD, SINGLE)]
    if has_local_base:
        lines.append(f"# {SUBFOLDER}/ is left out too, since an adapter's config names the path of its base.")
    else:
        lines += [f"!/{SUBFOLDER}", f"/{SUBFOLDER}/edited"]  # the Hub reads only the outermost .gitignore
    return "\n".join([*lines, _END_OF_OUR_RULES]) + earlier.rpartition(_END_OF_OUR_RULES)[2]
