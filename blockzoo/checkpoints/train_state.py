"""Training state on disk, through Orbax: a flat dict of named arrays for each saved step, with checksums."""

import json
import logging
import os
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any, Literal

import jax
import orbax.checkpoint as ocp
import pydantic

from blockzoo.errors import BlockzooError
from blockzoo.files import flush_to_disk, sha256_of
from blockzoo.sharding import hosts

log = logging.getLogger(__name__)

CHECKSUMS = "checksums.json"
_ITEM = "default"  # the subfolder of a step that holds the arrays
_METADATA = "_CHECKPOINT_METADATA"  # Orbax's own file of a step, which reading does not need
_LATE_WRITE_SECONDS = 2
_UNFINISHED = ("*.partial", "*.orbax-checkpoint-tmp*")
# In Orbax's metadata of a step. It tells a step that lost its checksums from one that a release saved without any.
_MARK = {"checksums": CHECKSUMS}


class StateStore:
    """The saved steps of a run. Every process calls every method, and process 0 checks and moves the files.

    Saving is atomic: a step and its checksums are written under a temporary name, which is then changed.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.step = 0  # the step to resume from, or 0 if there is none
        self._sound: set[int] = set()
        self._damaged: dict[int, str] = {}  # what is wrong with each

    def steps(self) -> list[int]:
        """All steps in the folder, sound or not, with the newest first."""
        return sorted((int(path.name) for path in self._folder.glob("[0-9]*") if path.name.isdecimal()), reverse=True)

    def choose_step(self) -> None:
        """Chooses the newest sound step to resume from, without changing any file."""
        step = 0
        with hosts.together():
            if hosts.is_leader():
                step = next(filter(self._is_sound, self.steps()), 0)
                self._report_damage(step)
        self.step = int(hosts.gathered(step)[0, 0])

    def restore(self, like: dict[str, Any]) -> dict[str, Any]:
        """The arrays of the chosen step, with the shapes, dtypes and shardings of those in `like`.

        In a step without checksums, damage shows only now. An earlier one is then chosen.
        """
        while True:
            log.info("Restoring step %d.", self.step)
            with hosts.together():
                arrays, fault = self._read(self.step, like)
            if not hosts.gathered(bool(fault)).any():
                return arrays
            del arrays
            self._damaged[self.step] = fault or "another process cannot read it"
            self.choose_step()

    def restore_earlier(self, step: int, like: dict[str, Any]) -> dict[str, Any]:
        """The arrays of another step than the chosen one, with no falling back."""
        with hosts.together():
            arrays, fault = self._read(step, like) if self._is_sound(step) else ({}, self._damaged[step])
            if fault:
                raise BlockzooError(f"{self._path(step)} is damaged ({fault}). Remove it, to export another step.")
        return arrays

    def save(self, step: int, arrays: dict[str, Any], keep: int, also_keep: int | None = None) -> None:
        """Saves a step, and removes all but the newest `keep` sound steps and the step `also_keep`."""
        partial = (self._folder / f"{step}.partial").resolve()
        try:
            self._remove_unfinished()
            with closing(ocp.Checkpointer(_writer_for(arrays))) as checkpointer:
                items = ocp.args.Composite(**{_ITEM: ocp.args.StandardSave(arrays)})
                checkpointer.save(partial, args=items, force=True, custom_metadata=_MARK)
            with hosts.together():
                if hosts.is_leader():
                    _write_checksums(partial)
                    partial.rename(self._path(step))
        except BlockzooError:
            raise
        except (OSError, ValueError) as error:  # TensorStore raises a ValueError that holds the system's error code
            for pause in (0, _LATE_WRITE_SECONDS):  # a write that is still on its way makes its folder anew
                time.sleep(pause)
                self._remove_unfinished()
            code = re.search(r"(?:os_error_code='|Errno )(\d+)", str(error))
            cause = os.strerror(int(code[1])) if code else _first_line(error)
            raise OSError(f"step {step} could not be saved ({cause})") from None
        self.step = step
        self._sound.add(step)
        with hosts.together():
            if hosts.is_leader():
                self._keep_newest(keep, also_keep)

    def set_damaged_aside(self) -> None:
        """Renames damaged steps, so that they can be saved again. They are kept, since the disk may be at fault."""
        for step in self._damaged if hosts.is_leader() else ():
            aside = self._folder / f"damaged-{step}"
            shutil.rmtree(aside, ignore_errors=True)
            self._path(step).rename(aside)
            log.warning("Moved the damaged checkpoint of step %d to %s. You can delete it.", step, aside)
        self._sound -= self._damaged.keys()
        self._damaged.clear()

    def _path(self, step: int) -> Path:
        return self._folder / str(step)

    def _is_sound(self, step: int) -> bool:
        is_new = step not in self._sound and step not in self._damaged
        if is_new and _is_sealed(self._path(step)) and (damage := _find_damage(self._path(step))):
            self._damaged[step] = damage
        elif is_new:
            self._sound.add(step)
        return step not in self._damaged

    def _report_damage(self, sound_step: int) -> None:
        if not self._damaged:
            return
        faults = "; ".join(f"step {step} ({fault})" for step, fault in self._damaged.items())
        if not sound_step:
            raise BlockzooError(
                f"Every checkpoint in {self._folder} is damaged: {faults}. Nothing was changed. "
                "Restore one from a backup, or start again in another --output-dir."
            )
        log.warning(
            "A checkpoint in %s is damaged: %s. Falling back to the one of step %d.", self._folder, faults, sound_step
        )

    def _read(self, step: int, like: dict[str, Any]) -> tuple[dict[str, Any], str | None]:
        """Reads the arrays, or says what is damaged. A checkpointer would hang in a barrier if a process fails."""
        path = self._path(step)
        if not (path / _METADATA).exists():
            log.warning("%s has neither %s nor checksums, so it is read unchecked.", path, _METADATA)
        try:
            with closing(ocp.StandardCheckpointHandler()) as handler:
                return handler.restore(path.resolve() / _ITEM, args=ocp.args.StandardRestore(like)), None
        except (MemoryError, jax.errors.JaxRuntimeError):
            raise
        except Exception as error:  # Orbax raises plain exceptions for damaged files
            if not _is_sealed(path):
                return {}, f"it cannot be read: {_first_line(error)}"
            raise BlockzooError(
                f"The checkpoint {path} matches its checksums, but cannot be read ({_first_line(error)}). "
                "Try again, or move it away to resume from the one before."
            ) from None

    def _keep_newest(self, count: int, also_keep: int | None) -> None:
        """Removes all but `count` sound steps. Each is checked first, so that a damaged one displaces no sound one."""
        if len(steps := self.steps()) <= count:
            return
        for step in steps:
            if count:
                count -= self._is_sound(step)
            elif step != also_keep:
                # Renamed first, so that a kill leaves no half of a step.
                self._path(step).rename(self._folder / f"{step}.partial")
        self._remove_unfinished()
        self.set_damaged_aside()

    def _remove_unfinished(self) -> None:
        for pattern in _UNFINISHED if hosts.is_leader() else ():
            for path in self._folder.glob(pattern):
                shutil.rmtree(path, ignore_errors=True)


def _writer_for(arrays: dict[str, Any]) -> ocp.CompositeCheckpointHandler:
    """A handler that encodes about a gigabyte at a time. Orbax's own would hold a copy of all arrays at once."""
    gigabytes = 1 + max(getattr(x, "nbytes", 0) for x in arrays.values()) // 10**9  # the largest array must fit
    registry = ocp.handlers.DefaultCheckpointHandlerRegistry()
    registry.add(_ITEM, ocp.args.StandardSave, ocp.StandardCheckpointHandler(save_concurrent_gb=gigabytes))
    return ocp.CompositeCheckpointHandler(handler_registry=registry)


class _Checksums(pydantic.BaseModel, strict=True):
    format: Literal[1]
    sha256: dict[str, str] = pydantic.Field(min_length=1)  # by the file's path inside the folder


def _write_checksums(folder: Path) -> None:
    """Seals a step: writes the checksum of each of its files, and flushes all of them to the disk."""
    checksums = _checksums(folder)
    (folder / CHECKSUMS).write_text(_Checksums(format=1, sha256=checksums).model_dump_json(indent=2))
    for name in (*checksums, CHECKSUMS):
        flush_to_disk(folder / name)


def _find_damage(folder: Path) -> str | None:
    """What is wrong with a sealed folder, if anything. Added files, such as a file manager's, do no harm."""
    try:
        expected = _Checksums.model_validate_json((folder / CHECKSUMS).read_bytes())
        found = _checksums(folder)
    except pydantic.ValidationError:
        return f"{CHECKSUMS} is not valid"
    except OSError as error:
        return f"a file cannot be read: {error}"
    for name, checksum in expected.sha256.items():
        if found.get(name) != checksum:
            return f"{name} does not match its checksum" if name in found else f"{name} is missing"
    return None


def _checksums(folder: Path) -> dict[str, str]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    with ThreadPoolExecutor() as pool:
        checksums = pool.map(sha256_of, files)
    return {file.relative_to(folder).as_posix(): checksum for file, checksum in zip(files, checksums, strict=True)}


def _is_sealed(step: Path) -> bool:
    """Whether anything shows that a step was saved with checksums. If not, only reading it can find damage."""
    try:
        mark = json.loads((step / _METADATA).read_bytes()).get("custom_metadata")
    except (OSError, ValueError, AttributeError):
        mark = None
    return bool(mark) or (step / CHECKSUMS).exists()


def _first_line(error: Exception) -> str:
    return (str(error) or repr(error)).splitlines()[0][:200]
