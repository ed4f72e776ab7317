"""What a conforming model does. Each property returns the largest change in the logits that it must not allow."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from blockzoo.contracts.slots import CLEAN
from blockzoo.verification.probe import Probe

# Relative to the largest logit. A hidden token changes no bit; another order of summation changes the last few.
_HIDDEN, _REORDERED = 1e-6, 2e-4


class Property(NamedTuple):
    name: str
    fault: str
    tolerance: float
    measure: Callable[[Probe], float]
    needs_clean_context: bool = False  # a noisy stream shows masked history, which sampling never does


def _targets(probe: Probe) -> float:
    """Change one scored token, and watch its own prediction. An answer's last token is its fill, and stays."""
    before, segment = _logits(probe), probe.segment
    gaps = []
    for slot in _spread(_scored(probe)):
        position = segment["position"][slot]
        if all(position != end - 1 for _, end in probe.answers):
            is_changed = np.arange(len(probe.token_ids)) == position
            gaps.append(_gap(before[slot], _logits(probe, is_changed)[slot]))
    return max(gaps, default=0.0)


def _later_blocks(probe: Probe) -> float:
    before, scored, size = _logits(probe), _scored(probe), probe.model.grid.block_size
    gaps = []
    for block in _spread(np.unique(probe.segment["block"][scored])[:-1]):
        earlier = scored[probe.segment["block"][scored] <= block]
        is_later = np.arange(len(probe.token_ids)) // size > block
        gaps.append(_gap(before[earlier], _logits(probe, is_later)[earlier]))
    return max(gaps)


def _next_turn(probe: Probe) -> float:
    end = probe.answers[0][1]
    first_answer = [slot for slot in _scored(probe) if probe.segment["position"][slot] < end]
    return _gap(_logits(probe)[first_answer], _logits(probe, np.arange(len(probe.token_ids)) >= end)[first_answer])


def _other_examples(probe: Probe) -> float:
    scored, ahead = _scored(probe), len(probe.neighbour["token_ids"])
    packed = probe.training_logits(probe.batch(probe.neighbour, probe.segment))
    return _gap(_logits(probe)[scored], packed[ahead + scored])


def _padding(probe: Probe) -> float:
    batch = probe.batch(probe.segment, padding=5)
    batch["token_ids"] = probe.changed(batch["token_ids"], ~batch["validity_mask"])
    batch["example"][:] = 0  # the validity mask alone must be enough
    scored = _scored(probe)
    return _gap(_logits(probe)[scored], probe.training_logits(batch)[scored])


def _slot_order(probe: Probe) -> float:
    order = np.random.default_rng(0).permutation(probe.row_length)
    shuffled = {name: field[:, order] for name, field in probe.batch(probe.segment).items()}
    scored = _scored(probe)
    return _gap(_logits(probe)[scored], probe.training_logits(shuffled)[np.argsort(order)[scored]])


def _own_context(probe: Probe) -> float:
    """The one property that wants a change: 1 if an output ignores the start of the text or the end of its block."""
    size = probe.model.grid.block_size
    last_block = len(probe.token_ids) - size
    before = probe.plain_logits(probe.token_ids)[last_block]
    for position in (0, last_block + size - 1):
        changed = probe.changed(probe.token_ids, np.arange(len(probe.token_ids)) == position)
        if not _gap(before, probe.plain_logits(changed)[last_block]) > 0:
            return 1.0
    return 0.0


def _alignment(probe: Probe) -> float:
    return max(_canvas_gaps(probe, probe.plain_logits))


def _training_and_sampling(probe: Probe) -> float:
    return max(_canvas_gaps(probe, probe.sampling_logits))


def _cache(probe: Probe) -> float:
    return _gap(probe.plain_logits(probe.token_ids), probe.sampling_logits(probe.token_ids))


def _canvas_gaps(probe: Probe, forward: Callable[[np.ndarray], np.ndarray]) -> Iterator[float]:
    """Hold what training scores against a forward pass over the clean history and that one canvas."""
    segment, trained, scored = probe.segment, _logits(probe), _scored(probe)
    for canvas in np.unique(segment["canvas"][scored]):
        tokens = probe.token_ids
        if canvas != CLEAN:
            own = segment["canvas"] == canvas
            tokens = np.append(tokens[: segment["position"][own][0]], segment["token_ids"][own])
        slots = scored[segment["canvas"][scored] == canvas]
        yield _gap(trained[slots], forward(tokens)[segment["position"][slots] - probe.model.grid.offset])


def _logits(probe: Probe, is_changed: np.ndarray | bool = False) -> np.ndarray:
    return probe.training_logits(probe.batch(probe.laid_out(probe.changed(probe.token_ids, is_changed))))


def _scored(probe: Probe) -> np.ndarray:
    return np.flatnonzero(probe.segment["targets_loss_mask"])


def _spread(items: np.ndarray, most: int = 12) -> np.ndarray:
    return items[np.linspace(0, len(items) - 1, min(len(items), most)).round().astype(int)]


def _gap(expected: np.ndarray, found: np.ndarray) -> float:
    gap = np.abs(expected - found).max() / max(np.abs(expected).max(), 1e-30)
    return float(gap) if np.isfinite(gap) else 1.0


PROPERTIES = (
    Property("targets", "The mask leaks: a scored token changes its own prediction.", _HIDDEN, _targets),
    Property("later blocks", "The mask leaks: a later block changes an earlier one.", _HIDDEN, _later_blocks),
    Property("next turn", "The mask leaks: an answer sees the turn after it.", _HIDDEN, _next_turn, True),
    Property("other examples", "The mask leaks: packed examples affect each other.", _REORDERED, _other_examples),
    Property("padding", "Padding changes the logits of real tokens.", _REORDERED, _padding),
    Property("context", "The mask is too narrow: a token misses its block or its history.", 0, _own_context),
    Property("slot order", "Alignment or attention goes by array index, not by position.", _REORDERED, _slot_order),
    Property(
        "alignment", "Wrong alignment: a token is not read where its contract says.", _REORDERED, _alignment, True
    ),
)
CACHE_PROPERTIES = (
    Property(
        "training = sampling", "Training and sampling see other logits.", _REORDERED, _training_and_sampling, True
    ),
    Property("cached = uncached", "Decoding through the cache gives other logits.", _REORDERED, _cache),
)
