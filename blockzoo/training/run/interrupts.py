"""Defer Ctrl-C, SIGTERM and SIGHUP (a closed terminal) until the training state is saved."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yields a list that collects the stop signals received inside the `with` block, for the caller to poll.

    When the block ends, the first signal raises KeyboardInterrupt or SystemExit. A second Ctrl-C raises at once.
    """
    received: list[int] = []

    def record(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)

    # Python lets only the main thread handle signals.
    numbers = _stop_signals() if threading.current_thread() is threading.main_thread() else []
    previous = {number: signal.signal(number, record) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
    if received:
        raise KeyboardInterrupt if received[0] == signal.SIGINT else SystemExit(128 + received[0])


def _stop_signals() -> list[int]:
    # Windows has no SIGHUP, and under nohup it must stay ignored.
    stops_on_hangup = hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) == signal.SIG_DFL
    return [signal.SIGINT, signal.SIGTERM, *([signal.SIGHUP] if stops_on_hangup else [])]
