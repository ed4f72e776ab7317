"""lm-eval's `model_args`. Where its `hf` backend has the same setting, the name is the same."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from blockzoo.errors import BlockzooError, suggestion, validated
from blockzoo.options.generation import GENERATION_GROUPS, SamplingOptions
from blockzoo.options.keywords import Keywords, field_names
from blockzoo.options.types import Count, Dtype, Natural, NonNegative, Seed

# lm-eval passes these to every model. JAX picks the device, and no code of a checkpoint is ever run.
_IGNORED = {"device", "trust_remote_code"}


def _without_auto(size: Any) -> Any:
    return SamplingOptions.batch_size if re.fullmatch(r"auto(:\d+)?", str(size)) else size


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """The model arguments that this integration reads itself. docs/reference/interface.md explains them."""

    dtype: Literal["auto", Dtype] = "auto"
    batch_size: Annotated[Count, BeforeValidator(_without_auto)] = SamplingOptions.batch_size
    max_batch_size: Count | None = None
    max_length: Count | None = None
    add_bos_token: bool | None = None
    prefix_token_id: Natural | None = None
    chat_template_args: dict[str, Any] | None = None
    enable_thinking: bool | None = None
    think_end_token: int | str | None = None
    generation_config: bool = True
    threshold: NonNegative = SamplingOptions.threshold
    seed: Seed = 0
    samples: Count = 16  # a block of 4 has at most 15 mask patterns

    @property
    def template_variables(self) -> dict[str, Any]:
        thinking = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        return (self.chat_template_args or {}) | thinking


def read_arguments(given: Mapping[str, Any]) -> tuple[Arguments, Keywords]:
    """The adapter's own arguments, and the options that open the model for generating."""
    own = field_names(Arguments)
    shared = field_names(*(group for group in GENERATION_GROUPS if group is not SamplingOptions))
    for name in sorted(given.keys() - own - shared - _IGNORED):
        if name in field_names(SamplingOptions):
            raise BlockzooError(f"{name} is no model argument. Sampling is set by the task, or by --gen_kwargs.")
        raise BlockzooError(f"Unknown model argument {name!r}. {suggestion(name, own | shared | {'pretrained'})}")
    given = {name: value for name, value in given.items() if value is not None}
    arguments = validated(Arguments, {name: given[name] for name in own & given.keys()}, "The argument {}".format)
    if arguments.enable_thinking and arguments.think_end_token is None:
        raise BlockzooError("With enable_thinking, the reasoning would be scored as the answer. Add think_end_token.")

    options = {name: given[name] for name in shared & given.keys()}
    if "mesh" in options:  # lm-eval splits its arguments at commas
        options["mesh"] = str(options["mesh"]).replace("+", ",")
    if "revision" in options:  # it reads digits as a number
        options["revision"] = str(options["revision"])
    options["batch_size"] = min(arguments.batch_size, arguments.max_batch_size or arguments.batch_size)
    # Each request has its own sampling options. False leaves out the note that would offer the file's.
    return arguments, Keywords(options | {"generation_config": False}, *GENERATION_GROUPS)
