"""The architectures that blockzoo can build, by Hugging Face's `model_type`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from blockzoo.contracts.registry import get_contract
from blockzoo.errors import BlockzooError
from blockzoo.models.config import DecoderConfig
from blockzoo.models.decoder import DecoderLayer, LanguageModel


@dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str
    config: type[DecoderConfig]
    layer: Callable[[Any, int], DecoderLayer]
    contracts: tuple[str, ...]
    default_contract: str

    def build(self, config: DecoderConfig) -> LanguageModel:
        """A model whose tensors are described but not allocated."""
        return LanguageModel(config, [self.layer(config, index) for index in range(config.num_hidden_layers)])


ARCHITECTURES: dict[str, Architecture] = {}


def register_architecture(
    model_type: str,
    *,
    class_name: str,
    config: type[DecoderConfig],
    layer: Callable[[Any, int], DecoderLayer],
    contracts: Sequence[str],
    default_contract: str,
) -> None:
    """Teach blockzoo a `model_type`.

    `class_name` is the class in `transformers`, `layer(config, index)` builds one decoder layer, and `contracts` are
    the names of those that the architecture supports.
    """
    if model_type in ARCHITECTURES:
        raise BlockzooError(f"The architecture {model_type!r} is registered already. Choose another model_type.")
    names = tuple(get_contract(name).name for name in contracts)
    if default_contract not in names:
        raise BlockzooError(f"The default contract of {model_type!r} must be among its contracts: {list(names)}.")
    ARCHITECTURES[model_type] = Architecture(model_type, class_name, config, layer, names, default_contract)


def get_architecture(model_type: object) -> Architecture:
    if not isinstance(model_type, str) or model_type not in ARCHITECTURES:
        raise BlockzooError(
            f"config.json has the model_type {model_type!r}, which is not supported. "
            f"Use a checkpoint of one of these types: {', '.join(sorted(ARCHITECTURES))}."
        )
    return ARCHITECTURES[model_type]
