"""Coordinate the processes of a multi-host run. With a single process, nothing here waits or communicates."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import jax
import numpy as np
from jax.experimental import multihost_utils

from blockzoo.errors import BlockzooError


def is_leader() -> bool:
    """Whether this is process 0, which writes the output folder and the log."""
    return jax.process_index() == 0


def gathered(*numbers: int) -> np.ndarray:
    """All-gathers the numbers into [processes, numbers]. Every process must call it, so it is also a barrier."""
    own = np.array(numbers, np.int32)
    return own[None] if jax.process_count() == 1 else np.asarray(multihost_utils.process_allgather(own))


def from_leader(values: np.ndarray) -> np.ndarray:
    """The values of process 0, bit for bit. Every process must call it, with an array of the same shape and type."""
    return gathered(*values.ravel().view(np.int32))[0].view(values.dtype).reshape(values.shape)


@contextmanager
def together() -> Iterator[None]:
    """Ends in a barrier. If one process raises inside the block, all of them raise, so that none waits forever."""
    try:
        yield
    except Exception:
        gathered(True)
        raise
    if failed := np.flatnonzero(gathered(False)).tolist():
        raise BlockzooError(f"Process {failed[0]} stopped with an error. See its message.")


def require_agreement(facts: object) -> None:
    """Raises unless `facts` has the same repr in every process. The processes compare a short hash of it."""
    if len(np.unique(gathered(int.from_bytes(hashlib.sha256(repr(facts).encode()).digest()[:3])))) > 1:
        raise BlockzooError(
            "The processes differ in their model, data, settings or saved step. "
            "Give each the same flags and files, and an --output-dir that all of them share."
        )
