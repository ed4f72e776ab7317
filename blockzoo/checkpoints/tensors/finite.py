"""Keep NaN and infinity out of weights. One such value spreads to every logit, even through masked attention."""

import ml_dtypes
import numpy as np

from blockzoo.errors import BlockzooError


def is_finite(values: np.ndarray) -> bool:
    """Whether no value is NaN or infinite.

    In each float type, the bits of NaN and infinity are those above the largest number's, apart from the sign.
    Two integer maxima need no temporary array, and on narrow types they are several times faster than np.isfinite.
    """
    signed = f"i{values.itemsize}"
    unsigned = f"u{values.itemsize}"
    largest = np.array(ml_dtypes.finfo(values.dtype).max, values.dtype)
    return bool(
        values.view(signed).max(initial=0) <= largest.view(signed)  # as signed integers, positive values are on top
        and values.view(unsigned).max(initial=0) <= np.array(-largest).view(unsigned)  # and as unsigned, negative ones
    )


def require_finite(name: str, values: np.ndarray, fix: str) -> np.ndarray:
    if not is_finite(values):
        raise BlockzooError(f"{name} is not finite: it holds NaN or infinity. {fix}")
    return values


def for_export(name: str, values: np.ndarray) -> np.ndarray:
    return require_finite(name, values, "Nothing was exported. If training diverged, lower the learning rate.")


def cast(name: str, values: np.ndarray, dtype: str | None) -> np.ndarray:
    """Casts finite values to `dtype`, and refuses them if they overflow."""
    with np.errstate(over="ignore"):
        result = values.astype(dtype or values.dtype, copy=False)
    if result is not values and result.itemsize <= values.itemsize and not is_finite(result):
        wider = "bfloat16 or float32" if dtype == "float16" else "float32"
        raise BlockzooError(f"{name} holds values too large for {dtype}. Use {wider}.")
    return result
