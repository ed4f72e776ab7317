"""config.json as transformers 4 and transformers 5 write it.

Both are read. The older form is the one that is kept and exported, since every version of transformers reads it.
"""

import dataclasses
from typing import Any

from blockzoo.models.config import RENAMED_FIELDS, DecoderConfig


def normalise(config: dict[str, Any], family: type[DecoderConfig]) -> dict[str, Any]:
    """The config in the older form."""
    config, fields = dict(config), {field.name for field in dataclasses.fields(family)}
    renamed = {new: old if old in fields else new for new, old in RENAMED_FIELDS.items()}
    for new, old in {"dtype": "torch_dtype", **renamed}.items():
        if (value := config.pop(new, None)) is not None:
            config[old] = value
    return family.read_json(config)


def as_digested(config: dict[str, Any]) -> dict[str, Any]:
    """The config as a run of format 1 hashes it: with the older name of every field, whatever the family."""
    return {RENAMED_FIELDS.get(key, key): value for key, value in config.items()}
