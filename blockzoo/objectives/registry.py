"""The objectives by name: the built-in ones, and those that users register."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.errors import BlockzooError, suggestion
from blockzoo.objectives.base import Objective
from blockzoo.objectives.block_diffusion import BlockDiffusion
from blockzoo.objectives.causal import CausalLM
from blockzoo.objectives.heads.types import AnyHead
from blockzoo.objectives.joint import Joint
from blockzoo.objectives.on_policy.base import OnPolicy
from blockzoo.objectives.on_policy.distill import Distill
from blockzoo.objectives.on_policy.grpo import GRPO
from blockzoo.objectives.user_loss import LossFunction, UserLoss, with_loss
from blockzoo.options.keywords import flag, refuse_unsupported_mode
from blockzoo.options.training import HEAD_FLAGS
from blockzoo.plugins import load_plugins

OBJECTIVES: dict[str, type[Objective]] = {
    kind.name: kind for kind in (CausalLM, Joint, BlockDiffusion, AnyHead, Distill, GRPO)
}
_BASES = {kind.name: kind for kind in (CausalLM, BlockDiffusion)}  # those whose batches `blockzoo.batches` gives


def register_objective(name: str, loss: LossFunction, *, base: str | None = None) -> None:
    """Make `name` a value of --objective, which trains as `base` does, but with this loss.

    `loss(model, batch)` gives a sum and its weight, as `blockzoo.loss` does, and may add a dict of further sums to log.
    """
    if not (isinstance(name, str) and name):
        raise BlockzooError("register_objective takes a name, and then a loss function.")
    if name in OBJECTIVES and not issubclass(OBJECTIVES[name], UserLoss):
        raise BlockzooError(f"{name} is a built-in objective. Choose another name.")
    if not (isinstance(base, str) and base in _BASES):
        raise BlockzooError(f"Say which batches {name} trains on, with base={' or base='.join(map(repr, _BASES))}.")
    OBJECTIVES[name] = with_loss(_BASES[base], name, loss)


def get_objective(name: str) -> type[Objective]:
    if name not in OBJECTIVES:
        load_plugins()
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
    is_on_policy = issubclass(chosen, OnPolicy)
    if options.get("with_head"):  # the head's flags reach the fine-tune only if it has them too
        own = {field.name for field in dataclasses.fields(chosen)} | ({"max_new_tokens"} if is_on_policy else set())
        options = {key: value for key, value in options.items() if key in own or key not in HEAD_FLAGS}
    if options.get("regenerate"):  # which takes these itself
        options = {**options, "raw": None, "temperature": None}
    given = {
        other: {
            field.name: options[field.name] for field in dataclasses.fields(kind) if options.get(field.name) is not None
        }
        for other, kind in OBJECTIVES.items()
    }
    if foreign := sorted(set().union(*given.values()) - given[name].keys()):
        takers = (other for other, values in given.items() if foreign[0] in values)
        owners = " or ".join(sorted(takers, key=lambda other: (issubclass(OBJECTIVES[other], OnPolicy), other)))
        raise BlockzooError(f"{flag(foreign[0])} does not apply to {name}. Add --objective {owners}, or leave it out.")
    if options.get("regenerate") and not chosen.imitates_base:
        owners = " or ".join(other for other, kind in OBJECTIVES.items() if kind.imitates_base)
        raise BlockzooError(f"--regenerate is for a draft head. Add --objective {owners}, or leave it out.")
    if options.get("max_new_tokens") and not (options.get("regenerate") or is_on_policy):
        owners = " or ".join(other for other, kind in OBJECTIVES.items() if issubclass(kind, OnPolicy))
        raise BlockzooError(f"--max-new-tokens is for the answers of --regenerate, or of {owners}. Leave it out.")
    return chosen.create(metadata, given[name], options)
