"""An example: the tokens of one chat, completion or chunk of text."""

from dataclasses import dataclass

import numpy as np

from blockzoo.data.chat.spans import Span


@dataclass(frozen=True)
class Example:
    token_ids: np.ndarray  # ends with the last answer
    answers: tuple[Span, ...]
    repeated: int = 0  # leading tokens that an earlier part of the same chat holds too, and has counted

    def up_to(self, answers: int) -> "Example":
        """The example, ended after this many answers."""
        return Example(self.token_ids[: self.answers[answers - 1][1]], self.answers[:answers], self.repeated)


def covered(spans: tuple[Span, ...], length: int) -> np.ndarray:
    """[length]: true inside the spans."""
    mask = np.zeros(length, bool)
    for start, end in spans:
        mask[start:end] = True
    return mask
