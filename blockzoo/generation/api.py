"""`generate` and `stream`."""

from collections.abc import Iterator, Sequence
from typing import Any, overload

from blockzoo.checkpoints.metadata import Source
from blockzoo.data.prompts import Prompt
from blockzoo.generation.arguments import check_one_prompt, list_prompts
from blockzoo.generation.generator import GenerationSetup
from blockzoo.generation.results import Generation, Update
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.generation import GENERATION_GROUPS
from blockzoo.options.keywords import Keywords


@overload
def generate(model: LanguageModel | Source, prompts: str, **options: Any) -> Generation: ...
@overload
def generate(model: LanguageModel | Source, prompts: Sequence[Prompt], **options: Any) -> list[Generation]: ...
def generate(model: LanguageModel | Source, prompts: str | Sequence[Prompt], **options: Any) -> Any:
    """Answer one string, or a list of prompts: each a string, a list of messages, or a list of token ids.

    Options: the flags of `blockzoo generate`, such as `max_new_tokens`, `temperature`, `tools`, `json_schema`, `draft`
    and `quantize`. docs/reference/generation.md lists them.
    """
    listed = list_prompts(prompts)
    setup = GenerationSetup(model, Keywords(options, *GENERATION_GROUPS))
    requests = [setup.requests.build(prompt, number) for number, prompt in enumerate(listed)]
    results = list(setup.generator(setup.load_model()).answer(requests))
    return results[0] if isinstance(prompts, str) else results


def stream(model: LanguageModel | Source, prompt: Prompt, **options: Any) -> Iterator[Update]:
    """Answer one prompt, with an update after every pass or pair of draft passes. Options are those of `generate`."""
    check_one_prompt(prompt)
    setup = GenerationSetup(model, Keywords(options, *GENERATION_GROUPS))
    request = setup.requests.build(prompt, 0)
    return setup.generator(setup.load_model()).stream(request)
