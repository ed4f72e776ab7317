"""The architectures that blockzoo can build, by Hugging Face's `model_type`."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

from flax import nnx

from blockzoo.contracts.registry import SAME_POSITION, SHIFTED, Contract, add_contract, get_contract
from blockzoo.errors import BlockzooError
from blockzoo.models.config import DecoderConfig
from blockzoo.plugins import load_plugins


@dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str
    config: type[DecoderConfig]
    layer: Callable[[Any, int], nnx.Module]
    contracts: tuple[str, ...]
    default_contract: str
    is_built_in: bool = False


class WrapperType(NamedTuple):
    """A multimodal model, which is read as the text model that it holds."""

    class_name: str
    text_types: tuple[str, ...]  # the first is the default
    unread_keys: tuple[str, ...] = ()  # of its text_config


ARCHITECTURES: dict[str, Architecture] = {}
WRAPPERS = {
    # This class caps no logits. Stored runs hash its text config without the dtype.
    "gemma3": WrapperType("Gemma3ForConditionalGeneration", ("gemma3_text",), ("dtype", "final_logit_softcapping")),
    "gemma4": WrapperType("Gemma4ForConditionalGeneration", ("gemma4_text",)),
    "gemma4_unified": WrapperType("Gemma4UnifiedForConditionalGeneration", ("gemma4_unified_text",)),
    "mistral3": WrapperType("Mistral3ForConditionalGeneration", ("mistral", "ministral", "ministral3")),
    "qwen3_5": WrapperType("Qwen3_5ForConditionalGeneration", ("qwen3_5_text",)),
    "qwen3_5_moe": WrapperType("Qwen3_5MoeForConditionalGeneration", ("qwen3_5_moe_text",)),
}


def register_architecture(
    model_type: str,
    *,
    class_name: str,
    config: type[DecoderConfig],
    layer: Callable[[Any, int], nnx.Module],
    contracts: Sequence[str],
    default_contract: str,
) -> None:
    """Teach blockzoo a `model_type`.

    `class_name` is the class in `transformers`, `layer(config, index)` builds one decoder layer, and `contracts` are
    the names of those that the architecture supports. It replaces a built-in architecture of the same `model_type`.
    """
    if not (isinstance(config, type) and issubclass(config, DecoderConfig) and callable(layer)):
        raise BlockzooError("config must be a subclass of DecoderConfig, and layer a function of (config, index).")
    _require_names(contracts, "contracts")
    if model_type in ARCHITECTURES and not ARCHITECTURES[model_type].is_built_in:
        raise BlockzooError(f"The architecture {model_type!r} is registered already. Choose another model_type.")
    names = tuple(get_contract(name).name for name in contracts)
    if default_contract not in names:
        raise BlockzooError(f"The default contract of {model_type!r} must be among its contracts: {list(names)}.")
    # `jit` hashes a config. A family's own fields may hold lists, so they count only when two configs are compared.
    config.__hash__ = DecoderConfig.__hash__  # type: ignore[method-assign]
    ARCHITECTURES[model_type] = Architecture(model_type, class_name, config, layer, names, default_contract)


def register_built_in(
    model_type: str, class_name: str, config: type[DecoderConfig], layer: Callable[[Any, int], nnx.Module]
) -> None:
    """Registers a family with both contracts. The shifted one is the default: it keeps what an output matrix knows."""
    register_architecture(
        model_type,
        class_name=class_name,
        config=config,
        layer=layer,
        contracts=[SHIFTED, SAME_POSITION],
        default_contract=SHIFTED,
    )
    ARCHITECTURES[model_type] = dataclasses.replace(ARCHITECTURES[model_type], is_built_in=True)


def register_contract(name: str, *, offset: int, seeds: int, architectures: Sequence[str] = ()) -> None:
    """Add the contract "alignment/canvas_policy", and declare it for some registered `architectures`.

    A token is read from the output `offset` positions before it, and the first `seeds` slots of a block stay clean.
    """
    if not (isinstance(offset, Integral) and isinstance(seeds, Integral)):
        raise BlockzooError(f"offset and seeds must be integers, not {offset!r} and {seeds!r}.")
    _require_names(architectures, "architectures")
    alignment, _, canvas = str(name).partition("/")
    if not alignment or not canvas or "/" in canvas:
        raise BlockzooError(f"A contract is named 'alignment/canvas_policy', and {name!r} is not. Rename it.")
    supporting = [_registered(model_type) for model_type in architectures]
    add_contract(Contract(alignment, canvas, offset, seeds))
    for architecture in supporting:
        contracts = tuple(dict.fromkeys([*architecture.contracts, name]))
        ARCHITECTURES[architecture.model_type] = dataclasses.replace(architecture, contracts=contracts)


def get_architecture(model_type: object) -> Architecture:
    """The registered architecture. Callers do not keep it, since a contract may be declared for it later."""
    load_plugins()  # even for a known type, to which a plug-in may add contracts
    return _registered(model_type)


def is_registered(model_type: object) -> bool:
    load_plugins()
    return isinstance(model_type, str) and model_type in ARCHITECTURES


def _require_names(names: object, argument: str) -> None:
    if isinstance(names, str) or not isinstance(names, Iterable):
        raise BlockzooError(f"{argument} must be a list of names, not {names!r}.")


def _registered(model_type: object) -> Architecture:
    if isinstance(model_type, str) and model_type not in ARCHITECTURES:
        load_plugins()
        if model_type not in ARCHITECTURES and model_type in WRAPPERS:
            model_type = WRAPPERS[model_type].text_types[0]
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise BlockzooError(
            f"config.json has the model_type {model_type!r}, which is not supported. "
            f"Use a checkpoint of one of these types: {', '.join(sorted({*ARCHITECTURES, *WRAPPERS}))}."
        )
    return ARCHITECTURES[model_type]
