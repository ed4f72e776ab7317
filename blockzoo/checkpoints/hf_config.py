"""config.json has two spellings. Both are read; the old one is kept, since every `transformers` reads it rightly."""

from typing import Any

from blockzoo.errors import BlockzooError

_RENAMED = {"dtype": "torch_dtype", "num_local_experts": "num_experts"}


def normalise(config: dict[str, Any]) -> dict[str, Any]:
    config = dict(config)
    for new, old in _RENAMED.items():
        if (value := config.pop(new, None)) is not None:
            config[old] = value
    # As in transformers, rope_scaling wins over rope_parameters, and a theta inside either wins over the outer one.
    parameters = config.pop("rope_parameters", None)
    if rope := config.get("rope_scaling") or parameters:
        if not isinstance(rope, dict) or any(isinstance(value, dict) for value in rope.values()):
            raise BlockzooError("The RoPE settings in config.json must be one flat object, the same for all layers.")
        scaling = dict(rope)
        if "rope_theta" in scaling:
            config["rope_theta"] = scaling.pop("rope_theta")
        config["rope_scaling"] = None if scaling in ({}, {"rope_type": "default"}) else scaling
    return config
