"""Options of `generate` and `chat`."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field
from pydantic_core import PydanticCustomError

from blockzoo.errors import BlockzooError
from blockzoo.options.functions import Function
from blockzoo.options.keywords import flag
from blockzoo.options.model import DiffusionOptions, HubOptions, MeshOptions, TemplateOptions, WeightOptions
from blockzoo.options.types import Count, Fraction, Natural, NonNegative, PathText, Positive, Schedule, Seed

DEFAULT_NEW_TOKENS = 256
DEFAULT_PREFIX_CACHE = 512  # megabytes
DEFAULT_TREE_SIZE = 15
MAX_ALTERNATIVES = 20
MAX_STOPS = 64
LONGEST_STOP = 1024
LARGEST_SCHEMA = 2**16  # characters of JSON
# The unmasking rules that do not take --threshold: the option that each takes in its place, and the default.
OWN_NUMBERS = {"fixed_count": ("unmask_count", 1), "entropy_bound": ("entropy_bound", 0.1)}


def _template_variables(given: Any) -> dict[str, Any] | None:
    """The command line gives them as JSON, and Python as a mapping."""
    if given is None:
        return None
    variables = given
    if isinstance(given, str):
        with suppress(ValueError, RecursionError):
            variables = json.loads(given)
    if not isinstance(variables, Mapping) or not all(isinstance(name, str) for name in variables):
        example = '{"enable_thinking": false}'
        raise PydanticCustomError("variables", f"It should be a JSON object such as '{example}', or in Python a dict")
    for name in ("messages", "add_generation_prompt"):
        if name in variables:
            raise PydanticCustomError("variables", f"It should leave out {name!r}, which blockzoo sets itself")
    return dict(variables)


def _schema(given: Any) -> dict[str, Any] | None:
    if not isinstance(schema := _json_in(given, "--json-schema"), Mapping | None):
        raise PydanticCustomError("schema", "It should be a JSON object, or in Python a dict")
    return None if schema is None else dict(schema)


def _tools(given: Any) -> list[dict[str, Any]] | None:
    if (tools := _json_in(given, "--tools")) is None:
        return None
    listed = tools if isinstance(tools, list | tuple) else [None]
    functions = (tool.get("function", tool) if isinstance(tool, Mapping) else None for tool in listed)
    if not all(isinstance(x, Mapping) and x.get("name") for x in functions):
        example = '[{"type": "function", "function": {"name": "weather", "parameters": {...}}}]'
        raise PydanticCustomError("tools", "It should be a list such as {example}", {"example": example})
    return [dict(tool) if "function" in tool else {"type": "function", "function": dict(tool)} for tool in tools]


def _json_in(given: Any, name: str) -> Any:
    """The command line gives JSON or the name of a file, and Python may give the value itself."""
    if not isinstance(given, str | PathLike):
        return given
    is_json = isinstance(given, str) and given.lstrip().startswith(("{", "["))
    try:
        return json.loads(str(given) if is_json else Path(given).read_bytes())
    except OSError as error:
        raise BlockzooError(f"{name} cannot be read ({error}). Give a file, or JSON itself.") from None
    except (ValueError, RecursionError) as error:
        raise BlockzooError(f"{name if is_json else given} is not valid JSON ({error}). Mend it.") from None


Penalty = Annotated[float, Field(ge=-2, le=2)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=LONGEST_STOP)]] | None,
    Field(max_length=MAX_STOPS),
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


@dataclass(frozen=True, kw_only=True)
class UnmaskOptions:
    """Every group of options that has --threshold inherits these."""

    unmask: Function = None
    """What a pass commits: threshold (default), fixed_count, left_to_right, margin, entropy_bound, module:function."""
    unmask_count: Count | None = None
    """With --unmask fixed_count: the tokens that a pass commits. Default: 1."""
    entropy_bound: NonNegative | None = None
    """With --unmask entropy_bound: the most nats of a pass's tokens, less the least certain one's. Default: 0.1."""

    def __post_init__(self) -> None:
        for rule, (name, _) in OWN_NUMBERS.items():
            if getattr(self, name) is not None and self.unmask != rule:
                raise BlockzooError(f"{flag(name)} is for --unmask {rule}. Add that, or leave it out.")


@dataclass(frozen=True, kw_only=True)
class SamplingOptions(UnmaskOptions):
    # What generation_config.json can set is None unless the user gives it, since a given value wins over the file.
    raw: bool = False
    """Continue the prompt as it is, without the chat template."""
    chat_template_kwargs: Annotated[Any, BeforeValidator(_template_variables)] = None
    """Variables for the chat template, as a JSON object, such as '{"enable_thinking": false}'."""
    tools: Annotated[Any, BeforeValidator(_tools)] = None
    """Functions that the model may call, in OpenAI's form: a JSON list, or a file."""
    generation_config: bool | None = None
    """Take the sampling settings that no flag gives from the model's generation_config.json."""
    max_new_tokens: Count | None = None
    """The most tokens to write. Default: 256, or what is left of the model's context."""
    threshold: NonNegative = 0.99
    """Block decoding keeps each token with at least this probability, and always the likeliest one of a pass."""
    repetition_penalty: Positive | None = None
    """Above 1, tokens that the prompt or the answer already holds become less likely. Default: 1, which is off."""
    presence_penalty: Penalty = 0.0
    """Taken from the logit of each token that the answer already holds."""
    frequency_penalty: Penalty = 0.0
    """Taken from a token's logit for each time that the answer holds it."""
    temperature: NonNegative | None = None
    """Logits are divided by this before sampling. Default: 0, which is greedy decoding."""
    top_k: Natural | None = None
    """Sample among this many likeliest tokens. Default: 0, which keeps all."""
    top_p: Fraction | None = None
    """Sample among the likeliest tokens that hold this much probability. Default: 1."""
    seed: Seed = 0
    """The random seed for sampling."""
    stop: Stops = None
    """End an answer where it writes this text, which is left out. May be repeated."""
    ignore_eos: bool = False
    """Write on past stop tokens, up to --max-new-tokens, as benchmarks do."""
    json_schema: Annotated[Any, BeforeValidator(_schema)] = None
    """Write only JSON that fits this schema: a JSON object, or a file."""
    logprobs: Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)] | None = None
    """With --json: give each token's log-probability, and this many likeliest alternatives."""
    trace: bool = False
    """With --json: give the pass that committed each token, and its log-probability then."""
    batch_size: Count = 8
    """Prompts decoded together. When one ends, the next takes its row."""
    kv_cache: Count | None = None
    """The most megabytes for the KV cache. When it is full, requests wait. Default: half of the free memory."""
    prefix_cache: Natural = DEFAULT_PREFIX_CACHE
    """Megabytes of it that may keep the text of finished requests. 0 switches the reuse of prefixes off."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("chat_template_kwargs", "tools"):
            if self.raw and getattr(self, name):
                raise BlockzooError(f"{flag(name)} is for the chat template, which --raw skips. Leave one out.")
        if self.json_schema is not None and self.tools:
            raise BlockzooError("--json-schema would rule out every call of --tools. Leave one out.")
        if self.json_schema is not None and self.unmask not in (None, "left_to_right"):
            raise BlockzooError("Under --json-schema, tokens are committed from left to right. Leave --unmask out.")
        if self.unmask in OWN_NUMBERS and self.threshold != SamplingOptions.threshold:
            own = flag(OWN_NUMBERS[self.unmask][0])
            raise BlockzooError(f"--unmask {self.unmask} takes {own}, and no --threshold. Leave that out.")

    @property
    def unmask_number(self) -> float:
        """What the unmasking rule gets as its last argument."""
        name, default = OWN_NUMBERS.get(self.unmask or "", ("threshold", None))
        return default if (number := getattr(self, name)) is None else number  # type: ignore[return-value]


@dataclass(frozen=True, kw_only=True)
class DraftOptions:
    draft: PathText = None
    """The folder or Hub id of a draft head that was trained for this model. Default: the model's draft/, if any."""
    schedule: Schedule | None = None
    """How a joint model or a draft head drafts; plain switches it off. Default: by the device and the batch size."""
    tree_size: Annotated[int, Field(ge=1, le=255)] | None = None
    """With --schedule tree: the drafts that one pass verifies. Default: 15."""

    def __post_init__(self) -> None:
        if self.tree_size and self.schedule != "tree":
            raise BlockzooError("--tree-size is for --schedule tree. Add that, or leave it out.")


GENERATION_GROUPS = (
    HubOptions,
    TemplateOptions,
    SamplingOptions,
    DiffusionOptions,
    DraftOptions,
    WeightOptions,
    MeshOptions,
)
