"""adapter_config.json: the settings of PEFT's LoRA that decide a model's weights. Any other is refused by name."""

import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from blockzoo.adapters.lora import is_named_by
from blockzoo.errors import BlockzooError, located, validated
from blockzoo.options.types import ALL_LINEAR, Count, Natural

MERGE_IN_PEFT = "Merge it with peft's merge_and_unload and save_pretrained, and pass the new folder."

# These act only in training, or only beside a setting that is refused. peft turns fan_in_fan_out off on a Linear.
_WITHOUT_EFFECT = """
    peft_type peft_version task_type auto_mapping inference_mode runtime_config lora_dropout fan_in_fan_out
    init_lora_weights eva_config corda_config loftq_config lora_ga_config astra_config megatron_core qalora_group_size
"""
_FEATURES = {
    "use_dora": "DoRA",
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "aLoRA",
    "arrow_config": "Arrow routing",
    "layer_replication": "replicated layers",
    "lora_bias": "a bias in the adapters",
    "megatron_config": "Megatron's layers",
    "target_parameters": "LoRA on bare parameters, such as fused experts",
}
_PLAIN_INITS = (None, True, False, "gaussian", "eva", "orthogonal", "nora")
# peft changes the base's weights again whenever it loads an adapter that began with one of these.
_INITS = {"pissa": "PiSSA", "olora": "OLoRA", "loftq": "LoftQ", "corda": "CorDA", "lora_ga": "LoRA-GA"}


def _compiles(pattern: str) -> str:
    try:
        re.compile(f"({pattern})")
    except (re.error, RecursionError, OverflowError) as error:
        raise BlockzooError(f"{pattern!r} is no regular expression ({error}). Mend it.") from None
    return pattern


_Pattern = Annotated[str, AfterValidator(_compiles)]
_Alpha = Annotated[float, Field(allow_inf_nan=False)]


@dataclass(frozen=True, kw_only=True)
class LoraSettings:
    """The fields of peft's LoraConfig, with its defaults. A `module` is named as the adapter's file has it."""

    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: Count = 8
    lora_alpha: _Alpha = 8
    use_rslora: bool = False
    rank_pattern: dict[_Pattern, Count] = field(default_factory=dict)
    alpha_pattern: dict[_Pattern, _Alpha] = field(default_factory=dict)
    target_modules: _Pattern | list[str] | None = None
    exclude_modules: _Pattern | list[str] | None = None
    layers_to_transform: Natural | list[Natural] | None = None
    layers_pattern: _Pattern | list[_Pattern] | None = None
    modules_to_save: list[str] = field(default_factory=list)
    trainable_token_indices: list[Natural] | dict[str, list[Natural]] | None = None
    ensure_weight_tying: bool = False
    bias: Literal["none", "all", "lora_only"] = "none"  # the trained ones are stored whole

    @classmethod
    def from_json(cls, config: Mapping[str, Any], source: str) -> "LoraSettings":
        if feature := _unsupported(config):
            raise BlockzooError(f"The adapter {source} uses {feature}, which blockzoo does not read. {MERGE_IN_PEFT}")
        with located(source):
            given = {key: value for key, value in config.items() if value is not None}
            return validated(cls, given, lambda key: f"{key!r} in adapter_config.json")

    def rank_of(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale_of(self, module: str) -> float:
        rank = self.rank_of(module)
        return _by_pattern(self.alpha_pattern, module, self.lora_alpha) / (math.sqrt(rank) if self.use_rslora else rank)

    @property
    def names_targets(self) -> bool:
        """Whether the config names its target modules. If not, peft chose them, and the tensors show its choice."""
        return self.target_modules not in (None, ALL_LINEAR)

    def targets(self, module: str) -> bool:
        if _matches(self.exclude_modules, module) or self.saves(module):
            return False
        if not self.names_targets:
            return True
        if isinstance(self.target_modules, list) and module not in self.target_modules and not self._in_layers(module):
            return False
        return _matches(self.target_modules, module)

    def saves(self, name: str) -> bool:
        """Whether a module or a tensor is a part of `modules_to_save`."""
        return any(f".{saved}." in f".{name}." for saved in self.modules_to_save)

    def tokens_of(self, module: str, *, is_embedding: bool) -> list[int]:
        """The tokens whose rows of a table are trained."""
        indices = self.trainable_token_indices
        if isinstance(indices, dict):
            return next((tokens for name, tokens in indices.items() if is_named_by(module, [name])), [])
        return (indices or []) if is_embedding else []

    def _in_layers(self, module: str) -> bool:
        if self.layers_to_transform is None or self.layers_to_transform == []:
            return True
        found = (re.match(rf"(?:.*?\.)??{x}\.(?P<index>\d+)\.", module) for x in _list(self.layers_pattern or "[^.]*"))
        return next((int(match["index"]) for match in found if match), None) in _list(self.layers_to_transform)


def _unsupported(config: Mapping[str, Any]) -> str | None:
    if (kind := config.get("peft_type")) != "LORA":
        return f"a method other than LoRA (peft_type is {json.dumps(kind)})"
    if (task := config.get("task_type")) not in (None, "CAUSAL_LM"):
        return f"a task other than CAUSAL_LM (task_type is {json.dumps(task)})"
    if (init := config.get("init_lora_weights")) not in _PLAIN_INITS:
        name = _INITS.get(str(init).lower().partition("_niter_")[0], "another initialisation")
        return f"{name} (init_lora_weights is {json.dumps(init)})"
    known = {*_WITHOUT_EFFECT.split(), *(setting.name for setting in fields(LoraSettings))}
    for key, value in config.items():
        if key not in known and value is not False and value not in (None, [], {}):
            return f"{_FEATURES.get(key, 'an unknown setting')} ({key} is {json.dumps(value):.80})"
    return None


def _matches(names: str | Iterable[str] | None, module: str) -> bool:
    return bool(re.fullmatch(names, module)) if isinstance(names, str) else is_named_by(module, names or ())


def _by_pattern(patterns: Mapping[str, Any], module: str, default: Any) -> Any:
    return next((value for key, value in patterns.items() if re.match(rf"(.*\.)?({key})$", module)), default)


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
