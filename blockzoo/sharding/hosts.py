"""Several processes on one run. With a single one, all of this does nothing."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jax.experimental import multihost_utils

from blockzoo.errors import BlockzooError


def is_leader() -> bool:
    """The one process that writes the folder and the log."""
    return jax.process_index() == 0


def gathered(*numbers: int) -> np.ndarray:
    """[processes, numbers]. Every process must call it, so it is also a barrier."""
    own = np.array(numbers, np.int32)
    return own[None] if jax.process_count() == 1 else np.asarray(multihost_utils.process_allgather(own))


@contextmanager
def together() -> Iterator[None]:
    """All wait for each other at the end. If one process fails inside, all do, so that none waits forever."""
    try:
        yield
    except Exception:
        gathered(True)
        raise
    if failed := np.flatnonzero(gathered(False)).tolist():
        raise BlockzooError(f"Process {failed[0]} stopped with an error. See its message.")


def require_agreement(facts: object) -> None:
    if len(np.unique(gathered(int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:3])))) > 1:
        raise BlockzooError(
            "The processes differ in their model, data, settings or saved step. "
            "Give each the same flags and files, and an --output-dir that all of them share."
        )
