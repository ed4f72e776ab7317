"""From a task's `generation_kwargs` to a request, and from the generation to the text that the task scores."""

from collections.abc import Mapping
from typing import Any

from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.errors import BlockzooError, validated
from blockzoo.generation.generation_config import TRANSFORMERS_TOP_K, stored_settings
from blockzoo.generation.request import Request, RequestBuilder
from blockzoo.generation.results import Generation
from blockzoo.integrations.lm_eval.arguments import Arguments
from blockzoo.options.generation import DEFAULT_NEW_TOKENS, LONGEST_STOP, MAX_STOPS, SamplingOptions

_FOLLOWED = ("until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p", "repetition_penalty", "seed")
# Task files spell out some settings that blockzoo lacks, at the value that changes nothing.
_NEUTRAL = {"num_beams": 1, "num_return_sequences": 1, "min_p": 0, "min_new_tokens": 0, "no_repeat_ngram_size": 0}


class AnswerRules:
    """Builds requests and cuts their answers, for all requests that have the same `generation_kwargs`."""

    def __init__(
        self, metadata: CheckpointMetadata, arguments: Arguments, max_length: int, kwargs: Mapping[str, Any]
    ) -> None:
        self._tokenizer = metadata.tokenizer
        self._think_end = arguments.think_end_token
        settings = _checked(kwargs)
        self._until = [stop for stop in settings.pop("until") if stop]
        new_tokens = settings.pop("max_gen_toks")
        self.prompt_room = max_length - new_tokens
        if self.prompt_room < 1:
            raise BlockzooError(
                f"max_gen_toks is {new_tokens}, which leaves no room for a prompt in {max_length} tokens. "
                "Lower it with --gen_kwargs, or raise max_length."
            )
        defaults = {"temperature": 0, "seed": arguments.seed, "threshold": arguments.threshold}
        if settings.pop("do_sample") and arguments.generation_config and "top_k" not in stored_settings(metadata)[1]:
            defaults["top_k"] = TRANSFORMERS_TOP_K
        fixed: dict[str, Any] = {"raw": True, "max_new_tokens": new_tokens}
        fixed["generation_config"] = arguments.generation_config
        if self._think_end is None:  # reasoning may hold a stop string
            # `text` cuts at all of them, so those that the engine cannot take only cost time.
            fixed["stop"] = [stop for stop in self._until if len(stop) <= LONGEST_STOP][:MAX_STOPS]
        options = validated(SamplingOptions, defaults | settings | fixed, "{} in generation_kwargs".format)
        self._requests = RequestBuilder(metadata, options)

    def request(self, prompt: list[int], number: int) -> Request:
        return self._requests.build(prompt[-self.prompt_room :], number)

    def text(self, generation: Generation) -> str:
        """Decodes an answer without its prompt and without special tokens, as the `hf` backend does."""
        ids = generation.token_ids
        added = self._tokenizer.added_tokens
        # A special token may be a stop string, and is gone after decoding.
        ids = ids[: next((at for at, token in enumerate(ids) if added.get(token) in self._until), None)]
        if isinstance(self._think_end, int):
            start = max((at + 1 for at, token in enumerate(ids) if token == self._think_end), default=0)
            return self._cut(self._decode(ids[start:]).lstrip())
        return postprocess_generated_text(self._cut(self._decode(ids)), None, self._think_end)

    def _cut(self, text: str) -> str:
        return postprocess_generated_text(text, self._until, None)

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.core.decode(ids, skip_special_tokens=True)


def _checked(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that have an effect. `until`, `max_gen_toks` and `do_sample` are always among them."""
    given = {name: value for name, value in kwargs.items() if value is not None and value != _NEUTRAL.get(name)}
    try:
        settings = dict(normalize_gen_kwargs(given, DEFAULT_NEW_TOKENS))
    except (TypeError, ValueError) as error:
        raise BlockzooError(f"max_gen_toks or temperature is no number ({error}). Mend generation_kwargs.") from None
    if unknown := sorted(settings.keys() - set(_FOLLOWED)):
        raise BlockzooError(
            f"blockzoo cannot follow {', '.join(unknown)} in generation_kwargs. Remove that from the task or from "
            f"--gen_kwargs. It takes {', '.join(_FOLLOWED)}."
        )
    if not all(isinstance(stop, str) for stop in settings["until"]):
        raise BlockzooError(f"until cannot be {kwargs['until']!r}. Give a string, or a list of strings.")
    if settings["do_sample"] and not settings.get("temperature"):
        raise BlockzooError("do_sample needs a temperature above 0. Add one to generation_kwargs.")
    return settings
