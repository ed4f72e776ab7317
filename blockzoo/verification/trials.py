"""The inputs on which `parity` compares two models, and the positions at which it does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from blockzoo.checkpoints.diffusion import DEFAULT_BLOCK_SIZE
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.errors import BlockzooError

Outputs = dict[str, np.ndarray]  # each module's input and output, in the order in which the modules finish

_TEXT = "A block-diffusion model writes several tokens in one pass, and 12 + 30 = 42. Größe, 咖啡, café au lait.\n"
_OPENING = "1, 2, 3, "
_LENGTH = 48
_WIDEST_WINDOW = 8192


@dataclass(frozen=True)
class Trial:
    attention: str
    block_size: int
    token_ids: np.ndarray  # [rows, length]
    positions: np.ndarray  # the compared positions; all modules' outputs at thousands would fill the memory

    def cut(self, length: int | None) -> "Trial":
        token_ids = self.token_ids[:, :length]
        return replace(self, token_ids=token_ids, positions=self.positions[self.positions < token_ids.shape[1]])

    def kept(self, arrays: Mapping[str, Any]) -> Outputs:
        """Copies of the arrays [rows, length, size], at the compared positions.

        Outputs that are split into heads are laid out differently in the two models, and show in their parent anyway.
        """
        whole = {name: x for name, x in arrays.items() if getattr(x, "shape", ())[:-1] == self.token_ids.shape}
        return {name: np.asarray(x)[:, self.positions] for name, x in whole.items()}


def trials(metadata: CheckpointMetadata, windows: Sequence[int]) -> list[Trial]:
    """A causal input that is longer than every attention window, and a block-causal one that fits into each.

    The reference is given the block-causal mask in place of its own, so it would know no window there.
    """
    context = metadata.config.longest_input
    longest = metadata.config.rope.longest
    if too_wide := [window for window in windows if _WIDEST_WINDOW < window < context]:
        raise BlockzooError(
            f"parity must read past the attention window of {max(too_wide):,} tokens, and its limit is "
            f"{_WIDEST_WINDOW:,}. Compare a copy of the model whose config.json has a narrower window."
        )
    windows = [window for window in windows if window <= _WIDEST_WINDOW]  # the others lie beyond the context
    short = _token_ids(metadata, _TEXT * 4, (2, _LENGTH))
    causal = _past_windows(metadata, windows) if windows else Trial("causal", 1, short, np.arange(_LENGTH))
    block_size = max(metadata.diffusion.block_size if metadata.diffusion else DEFAULT_BLOCK_SIZE, 2)
    length = min([_LENGTH, *windows])
    return [causal.cut(longest), Trial("block-causal", block_size, short[:, :length], np.arange(length)).cut(longest)]


def _past_windows(metadata: CheckpointMetadata, windows: Sequence[int]) -> Trial:
    """One row, whose opening is unlike the rest. So it shows clearly if the last tokens still see the opening."""
    widest = max(windows)
    opening = _token_ids(metadata, _OPENING * _LENGTH, (1, max(_LENGTH, widest // 8)))
    token_ids = np.concatenate([opening, _token_ids(metadata, _TEXT, (1, widest), is_start=False)], axis=1)
    # The start, the end, and where each window first leaves a token behind.
    position = np.arange(length := token_ids.shape[1])
    distance = np.abs(position[:, None] - np.array([0, *windows, length])).min(axis=1)
    return Trial("causal", 1, token_ids, position[distance <= _LENGTH // 2])


def _token_ids(metadata: CheckpointMetadata, text: str, shape: tuple[int, int], *, is_start: bool = True) -> np.ndarray:
    """The text, repeated. Its bytes serve only if there is no tokenizer: odd tokens amplify a model's rounding."""
    if metadata.has_tokenizer:
        return np.resize(metadata.tokenizer.encode(text, add_special_tokens=is_start), shape)
    return np.resize(list(text.encode()), shape) % metadata.config.vocab_size
