"""Training state on disk, through Orbax: a flat dict of named arrays for each saved step."""

import shutil
from pathlib import Path
from typing import Any

import orbax.checkpoint as ocp

from blockzoo.errors import BlockzooError


class StateStore:
    """Keeps the last `keep` saved steps. Saving is atomic: a step is written under a temporary name, then renamed."""

    def __init__(self, folder: Path, keep: int) -> None:
        self._folder = folder
        options = ocp.CheckpointManagerOptions(
            max_to_keep=keep, enable_async_checkpointing=False, cleanup_tmp_directories=True
        )
        self._manager = ocp.CheckpointManager(folder.resolve(), options=options)

    def save(self, step: int, arrays: dict[str, Any]) -> None:
        try:
            self._manager.save(step, args=ocp.args.StandardSave(arrays), force=True)
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError
            for partial in self._folder.glob(f"{step}.*"):
                shutil.rmtree(partial, ignore_errors=True)
            is_full = "No space left" in str(error)
            raise OSError("No space left on device" if is_full else str(error).splitlines()[0][:200]) from None

    def restore(self, step: int, like: dict[str, Any]) -> dict[str, Any]:
        """The arrays of a saved step, with the shapes, dtypes and shardings of those in `like`."""
        try:
            return self._manager.restore(step, args=ocp.args.StandardRestore(like))
        except Exception as error:  # Orbax raises plain exceptions for damaged files
            raise BlockzooError(
                f"The checkpoint {self._folder / str(step)} cannot be read ({str(error).splitlines()[0][:200]}). "
                "Move it away to resume from the one before."
            ) from None

    def close(self) -> None:
        self._manager.close()


def latest_step(folder: Path) -> int:
    """The number of the last step saved in `folder`, or 0 if there is none."""
    return max((int(path.name) for path in folder.glob("[0-9]*") if path.name.isdigit()), default=0)
