"""The objectives by name. This is the only list of them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.errors import BlockzooError, suggestion
from blockzoo.objectives.base import Objective
from blockzoo.objectives.block_diffusion import BlockDiffusion
from blockzoo.objectives.causal import CausalLM
from blockzoo.objectives.head_types import AnyHead
from blockzoo.objectives.joint import Joint
from blockzoo.options.keywords import flag, refuse_unsupported_mode

OBJECTIVES: dict[str, type[Objective]] = {kind.name: kind for kind in (CausalLM, Joint, BlockDiffusion, AnyHead)}


def get_objective(name: str) -> type[Objective]:
    if name not in OBJECTIVES:
        refuse_unsupported_mode(name)
        raise BlockzooError(f"Unknown --objective {name!r}. {suggestion(name, OBJECTIVES)}")
    return OBJECTIVES[name]


def choose_objective(metadata: CheckpointMetadata, options: Mapping[str, Any]) -> Objective:
    """The one that the flat `options` name, or else the checkpoint's default. Another one's options are refused."""
    name = options.get("objective")
    if name is None:
        name = next(name for name, kind in OBJECTIVES.items() if kind.is_default_for(metadata))
    chosen = get_objective(name)
    given = {
        other: {
            field.name: options[field.name] for field in dataclasses.fields(kind) if options.get(field.name) is not None
        }
        for other, kind in OBJECTIVES.items()
    }
    if foreign := sorted(set().union(*given.values()) - given[name].keys()):
        owners = " or ".join(sorted(other for other, values in given.items() if foreign[0] in values))
        raise BlockzooError(f"{flag(foreign[0])} does not apply to {name}. Add --objective {owners}, or leave it out.")
    if options.get("regenerate") and not chosen.imitates_base:
        owners = " or ".join(other for other, kind in OBJECTIVES.items() if kind.imitates_base)
        raise BlockzooError(f"--regenerate is for a draft head. Add --objective {owners}, or leave it out.")
    return chosen.create(metadata, given[name])
