"""Limits on what a config may describe. They lie well above any real model, and refuse a damaged config at once."""

import math
import re
from collections.abc import Mapping
from typing import Any

from flax import nnx

from blockzoo.errors import BlockzooError
from blockzoo.sharding.parameters import named_variables

# Limits go by a pattern for a setting's name, so that they hold for a plug-in's own settings too.
_LIMITS = {
    r"(num|n)_(.*_)?layers": 2**9,
    r"(num|n)_(.*_)?heads": 2**12,
    r"(.*_)?(num|n)_(.*_)?experts": 2**13,
    r"(.*_)?head_dim": 2**14,
    r"hidden_size|.*_lora_rank": 2**17,
    r"(.*_)?intermediate_size": 2**19,
    r"vocab_size": 2**22,
}
_MAX_TENSORS = 2**18
_MAX_PARAMETERS = 2**45
LONGEST_BLOCK = 2**16


def check_settings(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        for pattern, limit in _LIMITS.items():
            if isinstance(value, int) and value > limit and re.fullmatch(pattern, name):
                raise BlockzooError(f"{name!r} in config.json is {value:,}, and the limit is {limit:,}. Correct it.")


def check_size(model: nnx.Module) -> None:
    """Refuses a model whose settings, each within its limit, multiply to too much. It need not be allocated."""
    variables = named_variables(model).values()
    tensors = sum(variable.shape[0] if getattr(variable, "stacked", False) else 1 for variable in variables)
    parameters = sum(math.prod(variable.shape) for variable in variables)
    for count, limit, unit in ((tensors, _MAX_TENSORS, "tensors"), (parameters, _MAX_PARAMETERS, "parameters")):
        if count > limit:
            raise BlockzooError(
                f"config.json describes {count:,} {unit}, and the limit is {limit:,}. Correct its sizes."
            )
