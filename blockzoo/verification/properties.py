"""The properties that `blockzoo check` tests.

Each function compares two sets of logits that must be equal, such as before and after changing a token that should be
hidden. It returns their largest difference, relative to the largest logit.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from blockzoo.contracts.slots import CLEAN
from blockzoo.verification.probe import Probe

# Tolerances. Changing a hidden token must change no bit, while summing in another order changes the last few.
HIDDEN = 1e-6
REORDERED = 2e-4
_MAX_CASES = 12  # tokens or blocks that a property changes, one in each pass


class Property(NamedTuple):
    name: str
    fault: str  # the message if the property fails
    tolerance: float
    measure: Callable[[Probe], float]
    needs_clean_context: bool = False  # does not hold under --context noisy, which trains on masked history


def _targets(probe: Probe) -> float:
    """Changing a scored token must not change its own prediction.

    An answer's last token is skipped, since it is also the fill, and other slots of its canvas may show it.
    """
    before = _logits(probe)
    segment = probe.segment
    errors = []
    for slot in _evenly_spaced(_scored_slots(probe)):
        position = segment["position"][slot]
        if all(position != end - 1 for _, end in probe.answers):
            is_changed = np.arange(len(probe.token_ids)) == position
            errors.append(relative_error(before[slot], _logits(probe, is_changed)[slot]))
    return max(errors, default=0.0)


def _later_blocks(probe: Probe) -> float:
    """Changing the tokens after a block must not change the predictions up to that block."""
    before = _logits(probe)
    scored = _scored_slots(probe)
    size = probe.model.grid.block_size
    errors = []
    for block in _evenly_spaced(np.unique(probe.segment["block"][scored])[:-1]):
        earlier = scored[probe.segment["block"][scored] <= block]
        is_later = np.arange(len(probe.token_ids)) // size > block
        errors.append(relative_error(before[earlier], _logits(probe, is_later)[earlier]))
    return max(errors)


def _next_turn(probe: Probe) -> float:
    """Changing the tokens after the first answer must not change its predictions, even within its last block."""
    end = probe.answers[0][1]
    first_answer = [slot for slot in _scored_slots(probe) if probe.segment["position"][slot] < end]
    return relative_error(
        _logits(probe)[first_answer], _logits(probe, np.arange(len(probe.token_ids)) >= end)[first_answer]
    )


def _other_examples(probe: Probe) -> float:
    """Packing another example into the row must change nothing."""
    scored = _scored_slots(probe)
    ahead = len(probe.neighbour["token_ids"])
    packed = probe.training_logits(probe.batch(probe.neighbour, probe.segment))
    return relative_error(_logits(probe)[scored], packed[ahead + scored])


def _padding(probe: Probe) -> float:
    """More padding, with other token ids in it, must change nothing."""
    batch = probe.batch(probe.segment, padding=5)
    batch["token_ids"] = probe.changed(batch["token_ids"], ~batch["validity_mask"])
    batch["example"][:] = 0  # the validity mask alone must be enough
    scored = _scored_slots(probe)
    return relative_error(_logits(probe)[scored], probe.training_logits(batch)[scored])


def _slot_order(probe: Probe) -> float:
    """Shuffling the slots of a row must change nothing. Context parallelism relies on that."""
    order = np.random.default_rng(0).permutation(probe.row_length)
    shuffled = {name: field[:, order] for name, field in probe.batch(probe.segment).items()}
    scored = _scored_slots(probe)
    return relative_error(_logits(probe)[scored], probe.training_logits(shuffled)[np.argsort(order)[scored]])


def _own_context(probe: Probe) -> float:
    """An output must depend on the first token that all layers see, and on the last of its block. Returns 1 if not."""
    size = probe.model.grid.block_size
    config = probe.model.config
    last_block = len(probe.token_ids) - size
    # A plug-in may apply its config's window in code of its own.
    windows = [*map(config.window_of, range(config.num_hidden_layers)), getattr(config, "sliding_window", None)]
    first = max([0, *(last_block - window + 1 for window in windows if isinstance(window, int) and window > 0)])
    before = probe.plain_logits(probe.token_ids)[last_block]
    for position in (first, last_block + size - 1):
        changed = probe.changed(probe.token_ids, np.arange(len(probe.token_ids)) == position)
        if not relative_error(before, probe.plain_logits(changed)[last_block]) > 0:
            return 1.0
    return 0.0


def _window(probe: Probe) -> float:
    """A layer must see the oldest token of its window, and not the one before. Returns 1 if it misses the first."""
    errors = [0.0]
    for unchanged, before_window, oldest in probe.window_outputs():
        errors.append(relative_error(unchanged, before_window) if relative_error(unchanged, oldest) > 0 else 1.0)
    return max(errors)


def _alignment(probe: Probe) -> float:
    """Training must score each token with the output that the contract names, in an ordinary forward pass."""
    return max(_canvas_errors(probe, probe.plain_logits))


def _training_and_sampling(probe: Probe) -> float:
    """Decoding must get the same logits for a canvas as training does."""
    return max(_canvas_errors(probe, probe.sampling_logits))


def _cache(probe: Probe) -> float:
    """Decoding block by block through the KV cache must give the logits of a single forward pass."""
    return relative_error(probe.plain_logits(probe.token_ids), probe.sampling_logits(probe.token_ids))


def _canvas_errors(probe: Probe, forward: Callable[[np.ndarray], np.ndarray]) -> Iterator[float]:
    """For each canvas, compares the training logits with `forward` over just that canvas and its clean history."""
    segment = probe.segment
    trained = _logits(probe)
    scored = _scored_slots(probe)
    for canvas in np.unique(segment["canvas"][scored]):
        tokens = probe.token_ids
        if canvas != CLEAN:
            own = segment["canvas"] == canvas
            tokens = np.append(tokens[: segment["position"][own][0]], segment["token_ids"][own])
        slots = scored[segment["canvas"][scored] == canvas]
        yield relative_error(trained[slots], forward(tokens)[segment["position"][slots] - probe.model.grid.offset])


def _logits(probe: Probe, is_changed: np.ndarray | bool = False) -> np.ndarray:
    """[slots, vocab]: the training logits, after replacing the tokens at the positions where `is_changed`."""
    return probe.training_logits(probe.batch(probe.laid_out(probe.changed(probe.token_ids, is_changed))))


def _scored_slots(probe: Probe) -> np.ndarray:
    return np.flatnonzero(probe.segment["targets_loss_mask"])


def _evenly_spaced(items: np.ndarray) -> np.ndarray:
    return items[np.linspace(0, len(items) - 1, min(len(items), _MAX_CASES)).round().astype(int)]


def relative_error(expected: np.ndarray, found: np.ndarray) -> float:
    error = np.abs(expected - found).max() / max(np.abs(expected).max(), 1e-30)
    return float(error) if np.isfinite(error) else 1.0


PROPERTIES = (
    Property("targets", "The mask leaks: a scored token changes its own prediction.", HIDDEN, _targets),
    Property("later blocks", "The mask leaks: a later block changes an earlier one.", HIDDEN, _later_blocks),
    Property("next turn", "The mask leaks: an answer sees the turn after it.", HIDDEN, _next_turn, True),
    Property("other examples", "The mask leaks: packed examples affect each other.", REORDERED, _other_examples),
    Property("padding", "Padding changes the logits of real tokens.", REORDERED, _padding),
    Property("context", "The mask is too narrow: a token misses its block or its history.", 0, _own_context),
    Property("slot order", "Alignment or attention goes by array index, not by position.", REORDERED, _slot_order),
    Property("alignment", "Wrong alignment: a token is not read where its contract says.", REORDERED, _alignment, True),
)
WINDOW = Property("window", "A layer does not keep to the window that its config declares.", HIDDEN, _window)
CACHE_PROPERTIES = (
    Property("training = sampling", "Training and sampling see other logits.", REORDERED, _training_and_sampling, True),
    Property("cached = uncached", "Decoding through the cache gives other logits.", REORDERED, _cache),
)
