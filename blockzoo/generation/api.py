"""From prompts to text."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import Any, overload

from blockzoo.checkpoints.diffusion import open_checkpoint
from blockzoo.checkpoints.draft_head import DraftHead
from blockzoo.checkpoints.load import for_inference
from blockzoo.checkpoints.metadata import Source
from blockzoo.contracts.settings import grid_of
from blockzoo.data.formats import Chat
from blockzoo.data.prompts import Prompt, encode_prompt
from blockzoo.errors import BlockzooError
from blockzoo.generation.request import Request
from blockzoo.generation.runner import Runner, Snapshot
from blockzoo.models.base import Model
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.generation import GENERATION_GROUPS, DraftOptions, SamplingOptions
from blockzoo.options.keywords import Keywords
from blockzoo.options.model import DiffusionOptions, MeshOptions

log = logging.getLogger(__name__)

DEFAULT_NEW_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class Generation:
    text: str  # without the stop token
    token_ids: list[int]  # ends with the stop id, if one was written
    prompt_token_ids: list[int]
    forwards: int  # passes after the prefill, while this row was unfinished
    seconds: float  # of its whole batch, prefill included and compiling left out
    stopped: bool  # by a stop id, and not by the length limit


@dataclass(frozen=True, kw_only=True)
class Update:
    text: str  # newly settled; all updates together give the whole text
    canvas: list[str | None]  # the rest of the current block: each slot's token, or None while it is masked
    result: Generation | None  # in the last update


@overload
def generate(model: LanguageModel | Source, prompts: str, **options: Any) -> Generation: ...
@overload
def generate(model: LanguageModel | Source, prompts: Sequence[Prompt], **options: Any) -> list[Generation]: ...
def generate(model: LanguageModel | Source, prompts: str | Sequence[Prompt], **options: Any) -> Any:
    """Answer one string, or a list of prompts: each a string, a list of messages, or a list of token ids.

    Options: `raw`, `max_new_tokens`, `threshold`, `temperature`, `top_k`, `top_p`, `seed`, `batch_size`, `draft`,
    `schedule`, and the overrides that `load` takes.
    """
    generator = Generator(model, Keywords(options, *GENERATION_GROUPS))
    listed = [prompts] if isinstance(prompts, str) else prompts
    results = list(generator.answer([generator.request(prompt, number) for number, prompt in enumerate(listed)]))
    return results[0] if isinstance(prompts, str) else results


def stream(model: LanguageModel | Source, prompt: Prompt, **options: Any) -> Iterator[Update]:
    """Answer one prompt, with an update after every pass, or pair of them. It takes the options of `generate`."""
    generator = Generator(model, Keywords(options, *GENERATION_GROUPS))
    return generator.stream(generator.request(prompt, 0))


class Generator:
    """The weights load when first needed, so that bad prompts are refused before."""

    def __init__(self, model: Model | Source, keywords: Keywords) -> None:
        self._model, self._options = model, keywords[SamplingOptions]
        self.metadata = open_checkpoint(model, keywords[DiffusionOptions])
        self._mesh, self._drafting = keywords[MeshOptions].mesh, keywords[DraftOptions]
        self._head = None if self._drafting.draft is None else DraftHead(self._drafting.draft, self.metadata)
        self._grid = grid_of(self.metadata.diffusion)
        self.tokenizer = self.metadata.tokenizer
        self.only_decodes = True  # if `base` is for more than that, it needs all of its weights widened
        self.raw = self._options.raw or self.tokenizer.template is None
        if self.raw and not self._options.raw:
            log.info("The model has no chat template, so a prompt is continued as it is.")

    @cached_property
    def base(self) -> LanguageModel:
        model = for_inference(
            self._model, self.metadata, self._mesh, default_axis="tensor", is_decoding=self.only_decodes
        )
        if not isinstance(model, LanguageModel):
            raise BlockzooError("This model has no KV cache, so it cannot generate. Load it with blockzoo.load.")
        return model

    @cached_property
    def runner(self) -> Runner:
        model = self._head.attached(self.base) if self._head else self.base
        return Runner(model, self.tokenizer.stop_ids, self._options, self._drafting.schedule)

    def request(self, prompt: Prompt | Chat, number: int) -> Request:
        ids = encode_prompt(self.tokenizer, prompt, raw=self.raw)
        if len(ids) < (shortest := max(self._grid.offset, 1)):
            raise BlockzooError(f"The prompt has {len(ids)} tokens, and this model needs {shortest}. Give more text.")
        context = self.metadata.config.max_position_embeddings
        room = context - len(ids)
        new_tokens = self._options.max_new_tokens or min(DEFAULT_NEW_TOKENS, room)
        if not 0 < new_tokens <= room:
            fix = f"Use --max-new-tokens {room} or less." if room > 0 else "Shorten the prompt."
            raise BlockzooError(f"The prompt takes {len(ids)} of the {context} tokens in the model's context. {fix}")
        return Request(ids, new_tokens, number)

    def answer(self, requests: Iterable[Request]) -> Iterator[Generation]:
        waiting, batch_size = iter(requests), 0
        while batch := list(islice(waiting, self._options.batch_size)):
            batch_size = max(batch_size, len(batch))  # a short last batch keeps the shape that is compiled
            rows = sorted(batch, key=lambda request: len(request.prompt))  # neighbours share a prefill
            last = deque(self.runner.decode(rows, batch_size), maxlen=1)[0]
            yield from (self._result(request, last, rows.index(request)) for request in batch)

    def stream(self, request: Request) -> Iterator[Update]:
        shown = ""
        for snapshot in self.runner.decode([request], 1, streams=True):
            tokens, is_open, start, end = (field[0] for field in snapshot.rows[:4])
            if not snapshot.rows.unfinished[0]:
                result = self._result(request, snapshot, 0)
                yield Update(text=result.text[len(shown) :], canvas=[], result=result)
                return
            settled = int(is_open.argmax())
            # A token may end inside a character, which then waits for the next one.
            text = self.tokenizer.decode_after(request.prompt, tokens[len(request.prompt) : settled].tolist())
            text = text.rstrip("\ufffd")
            slots = range(settled, min(start + self._grid.block_size, end))
            canvas = [None if is_open[slot] else self.tokenizer.decode([int(tokens[slot])]) for slot in slots]
            yield Update(text=text[len(shown) :], canvas=canvas, result=None)
            shown = max(shown, text, key=len)

    def _result(self, request: Request, snapshot: Snapshot, row: int) -> Generation:
        rows = snapshot.rows
        ids = rows.tokens[row, len(request.prompt) : rows.end[row]].tolist()
        stopped = ids[-1] in self.tokenizer.stop_ids
        return Generation(
            text=self.tokenizer.decode_after(request.prompt, ids[:-1] if stopped else ids),
            token_ids=ids,
            prompt_token_ids=request.prompt,
            forwards=int(rows.forwards[row]),
            seconds=snapshot.seconds,
            stopped=stopped,
        )
