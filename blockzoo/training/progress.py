"""How far a run has come. The command line draws that in the terminal, and `train` itself in a notebook."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

OnProgress = Callable[[str, int, int, str], None]  # the stage's title, its work done and in all, and a status


def ignore_progress(stage: str, done: int, total: int, status: str) -> None:
    """Outside a notebook, the library prints nothing."""


@contextmanager
def default_progress() -> Iterator[OnProgress]:
    if "ipykernel" not in sys.modules:
        yield ignore_progress
        return
    from tqdm.auto import tqdm

    bars: dict[str, tqdm] = {}
    with ExitStack() as stack:

        def show(stage: str, done: int, total: int, status: str) -> None:
            if stage not in bars:
                stack.close()
                bars[stage] = stack.enter_context(tqdm(desc=stage, total=total, initial=done))
            bars[stage].set_postfix_str(status, refresh=False)
            bars[stage].update(done - bars[stage].n)

        yield show
