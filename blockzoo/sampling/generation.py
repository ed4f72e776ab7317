"""From prompts to text."""

import logging
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

import numpy as np

from blockzoo.checkpoints.blueprint import Source
from blockzoo.checkpoints.diffusion import open_checkpoint
from blockzoo.checkpoints.loading import for_inference
from blockzoo.contracts.settings import grid_of
from blockzoo.data.rows import read_messages
from blockzoo.data.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError
from blockzoo.models.decoder import LanguageModel
from blockzoo.options import GENERATION_GROUPS, DiffusionOptions, Keywords, SamplingOptions
from blockzoo.sampling.sampler import Request, Sampler, Snapshot

log = logging.getLogger(__name__)

DEFAULT_NEW_TOKENS = 256

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int]


@dataclass(frozen=True, kw_only=True)
class Generation:
    text: str  # without the stop token
    token_ids: list[int]  # ends with the stop id, if one was written
    prompt_token_ids: list[int]
    forwards: int  # passes after the prefill, while this row was unfinished
    seconds: float  # of its whole batch, prefill included and compiling left out
    stopped: bool  # by a stop id, and not by the length limit


@overload
def generate(model: LanguageModel | Source, prompts: str, **options: Any) -> Generation: ...
@overload
def generate(model: LanguageModel | Source, prompts: Sequence[Prompt], **options: Any) -> list[Generation]: ...
def generate(model: LanguageModel | Source, prompts: str | Sequence[Prompt], **options: Any) -> Any:
    """Answer one string, or a list of prompts: each a string, a list of messages, or a list of token ids.

    Options: `raw`, `max_new_tokens`, `threshold`, `temperature`, `top_k`, `top_p`, `seed`, `batch_size`, and the
    overrides that `load` takes.
    """
    generator = Generator(model, Keywords(options, *GENERATION_GROUPS))
    listed = [prompts] if isinstance(prompts, str) else prompts
    results = list(generator.answer([generator.request(prompt, number) for number, prompt in enumerate(listed)]))
    return results[0] if isinstance(prompts, str) else results


class Generator:
    """The weights load when first needed, so that bad prompts are refused before."""

    def __init__(self, model: LanguageModel | Source, keywords: Keywords) -> None:
        options = keywords[SamplingOptions]
        self._model, self._options = model, options
        self._blueprint = open_checkpoint(model, keywords[DiffusionOptions])
        self._tokenizer = self._blueprint.tokenizer
        self._raw = options.raw or self._tokenizer.template is None
        if self._raw and not options.raw:
            log.info("The model has no chat template, so a prompt is continued as it is.")

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(for_inference(self._model, self._blueprint), self._tokenizer.stop_ids, self._options)

    def request(self, prompt: Prompt, number: int) -> Request:
        ids = encode_prompt(self._tokenizer, prompt, raw=self._raw)
        shortest = max(grid_of(self._blueprint.diffusion).offset, 1)
        if len(ids) < shortest:
            raise BlockzooError(f"The prompt has {len(ids)} tokens, and this model needs {shortest}. Give more text.")
        context = self._blueprint.config.max_position_embeddings
        room = context - len(ids)
        new_tokens = self._options.max_new_tokens or min(DEFAULT_NEW_TOKENS, room)
        if not 0 < new_tokens <= room:
            fix = f"Use --max-new-tokens {room} or less." if room > 0 else "Shorten the prompt."
            raise BlockzooError(f"The prompt takes {len(ids)} of the {context} tokens in the model's context. {fix}")
        return Request(ids, new_tokens, number)

    def answer(self, requests: Sequence[Request]) -> Iterator[Generation]:
        batch_size = max(min(self._options.batch_size, len(requests)), 1)
        for first in range(0, len(requests), batch_size):
            batch = requests[first : first + batch_size]
            last = deque(self._sampler.decode(batch, batch_size), maxlen=1)[0]
            yield from (self._result(request, last, row) for row, request in enumerate(batch))

    def _result(self, request: Request, snapshot: Snapshot, row: int) -> Generation:
        rows = snapshot.rows
        ids = rows.tokens[row, len(request.prompt) : rows.end[row]].tolist()
        stopped = ids[-1] in self._tokenizer.stop_ids
        return Generation(
            text=self._tokenizer.decode_after(request.prompt, ids[:-1] if stopped else ids),
            token_ids=ids,
            prompt_token_ids=request.prompt,
            forwards=int(rows.forwards[row]),
            seconds=snapshot.seconds,
            stopped=stopped,
        )


def encode_prompt(tokenizer: Tokenizer, prompt: Any, *, raw: bool) -> list[int]:
    if isinstance(prompt, str):
        if raw:
            return tokenizer.encode(prompt, add_special_tokens=True)
        prompt = [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list | tuple | np.ndarray):
        raise BlockzooError(
            "Each prompt must be a string, a list of messages or a list of token ids. "
            "Put a single conversation in a list of its own."
        )
    if all(isinstance(token, int | np.integer) for token in prompt):
        return tokenizer.checked([int(token) for token in prompt])
    text = tokenizer.require_template().render(read_messages(list(prompt)), add_generation_prompt=True)
    return tokenizer.encode(text, add_special_tokens=False)
