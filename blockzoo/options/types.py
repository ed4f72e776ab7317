"""Value types with their allowed ranges, which flags and config files share."""

from typing import Annotated, Literal

from pydantic import Field

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(gt=0, le=1)]

Context = Literal["clean", "noisy"]
Scope = Literal["completion", "all"]
Weighting = Literal["uniform", "elbo"]
Schedule = Literal["separate", "fused"]
Dtype = Literal["float32", "bfloat16", "float16"]
