"""Value types with their allowed ranges, which flags and config files share."""

import os
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

MAX_DRAFT_SLOTS = 15
ALL_LINEAR = "all-linear"


def _names(value: object) -> object:
    """Commas separate names too. They are sorted, so that another order resumes the same run."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple | set) or not all(isinstance(item, str) for item in items):
        return value
    return sorted({name for item in items for name in item.replace(",", " ").split()})


Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(gt=0, le=1)]
PathText = Annotated[str | None, BeforeValidator(lambda x: os.fspath(x) if isinstance(x, os.PathLike) else x)]
Names = Annotated[list[str] | None, Field(min_length=1), BeforeValidator(_names)]

Tracker = Literal["wandb", "mlflow", "trackio"]
Context = Literal["clean", "noisy"]
Scope = Literal["completion", "all"]
Weighting = Literal["uniform", "elbo"]
Quantization = Literal["int8", "int4"]
ExportFormat = Literal["hf", "stock", "sdar"]
HeadType = Literal["adapter", "dflash", "dflash2", "dspark"]
SlotWeights = Literal["decay", "reach"]
Schedule = Literal["plain", "separate", "tail", "fused", "tree"]
Dtype = Literal["float32", "bfloat16", "float16"]
