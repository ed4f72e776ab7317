"""Judge from a run's logged losses whether it learned anything."""

from collections.abc import Sequence

import numpy as np


def training_loss_change(losses: Sequence[float]) -> tuple[float, float, bool]:
    """The typical loss of the first and of the last fifth of a run, and whether it fell by more than the noise."""
    window = max(len(losses) // 5, 1)
    # The median jump between steps measures the noise without the trend.
    noise = float(np.median(np.abs(np.diff(losses)))) if len(losses) > 2 else 0.0
    # If the loss spikes early on, falling back from the spike must not count as learning.
    first = min(float(np.median(losses[:window])), losses[0] + 2 * noise)
    last = float(np.median(losses[-window:]))
    return first, last, last < first - 2.5 * noise / window**0.5
