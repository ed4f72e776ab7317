"""A request on its way through the engine, and what it gives its caller."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError
from blockzoo.generation.answer_text import AnswerText
from blockzoo.generation.decoders.base import Sequences
from blockzoo.generation.decoders.block import reopened
from blockzoo.generation.decoders.speculative import Speculation
from blockzoo.generation.engine.runner import Progress
from blockzoo.generation.request import Request
from blockzoo.generation.sampling.grammar import MAX_MASKS, SchemaError
from blockzoo.generation.sampling.logprobs import RecentLogprobs, TokenLogprob
from blockzoo.generation.sampling.sampler import NO_TOKEN, SamplingParams, TokenMasks
from blockzoo.generation.sampling.trace import Trace, TraceState
from blockzoo.models.language_model import LanguageModel


@dataclass(frozen=True, kw_only=True)
class Generation:
    text: str  # without the stop token or the stop string
    token_ids: list[int]  # ends with the stop id, or with the token that completes a stop string, if one was written
    prompt_token_ids: list[int]
    forwards: int  # passes after the prefill, while this row was unfinished
    seconds: float  # of its whole batch, prefill included and compiling left out
    stopped: bool  # by a stop id or a stop string, and not by the length limit
    logprobs: list[TokenLogprob] | None = None  # for each token, if they were asked for
    trace: Trace | None = None  # if it was asked for

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Update:
    text: str  # what is new since the last update; all updates together give the whole text
    canvas: list[str | None]  # the rest of the current block: each slot's token, or None while it is masked
    result: Generation | None  # in the last update


class Job:
    """It waits, is prefilled in a row of the cache, runs, and ends with a `result` or an `error`."""

    progress: Progress  # of its one row, in NumPy

    def __init__(self, request: Request, model: LanguageModel, tokenizer: Tokenizer, *, streams: bool) -> None:
        self.request, self.streams, self._model, self._tokenizer = request, streams, model, tokenizer
        options = request.options
        self.params = SamplingParams.of([options], [request.number])
        self.constraint = request.grammar and request.grammar.start()
        self._text = AnswerText(tokenizer, request.lead, options.stop or ()) if streams or options.stop else None
        self._shown = 0  # characters
        self._refused_at: int | None = None  # the position of the last token that its grammar refused
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprob] | None = None if options.logprobs is None else []
        self.page_keys: list[bytes] = []  # of the pages in its row that are final
        self.row = self.prefilled = self.reused = 0  # the last two count tokens
        self.started = self.ended = 0.0  # by the engine's clock
        self.result: Generation | None = None
        self.error: Exception | None = None

    @property
    def is_watched(self) -> bool:
        """Whether the host must see each of its steps."""
        return bool(self._text or self.constraint or self.logprobs is not None)

    @property
    def unread(self) -> int:
        """The prompt's tokens that are still to be cached. Its last, partial block is left to the first step."""
        return int(self.progress.sequences.start[0]) - self.prefilled

    def enter(self, row: int, capacity: int, now: float) -> None:
        prompt, model, stop_ids = self.request.prompt, self._model, self._tokenizer.stop_ids
        tokens = np.full((1, capacity), model.diffusion.mask_token_id if model.diffusion else 0, np.int32)
        tokens[0, : len(prompt)] = prompt
        numbers = {
            "start": len(prompt) - len(prompt) % model.grid.block_size,
            "end": self.request.end,
            "prompt_length": len(prompt),
            "stop_ids": [*stop_ids, *[NO_TOKEN] * (-len(stop_ids) % 4)],  # padded, so that few shapes compile
            "forwards": 0,
        }
        fields: dict[str, Any] = {"tokens": tokens, "is_open": np.arange(capacity)[None] >= len(prompt)}
        fields |= {name: np.array([value], np.int32) for name, value in numbers.items()}
        if self.request.options.trace:
            fields["trace"] = TraceState.empty(capacity, np.asarray(self.params.temperature).item() or 1)
        self.row, self.started, self.progress = row, now, Progress(Sequences(**fields), own=None)

    def with_logprobs(self, size: int | None) -> Progress:
        """Its progress, with room for the log-probabilities of `size` positions, or with none."""
        sequences = self.progress.sequences
        recent = size and (sequences.logprobs or RecentLogprobs.empty(size, is_wanted=self.logprobs is not None))
        return self.progress._replace(sequences=sequences._replace(logprobs=recent or None))

    def allowed(self, max_ahead: int, *, takes_drafts: bool = False) -> TokenMasks:
        """Its grammar's masks for the next step. The tokens that they look past become the decoder's drafts."""
        masks = np.zeros((1, MAX_MASKS, -(-self._model.config.vocab_size // 32)), np.uint32)
        count, own = 0, self.progress.own
        if self.constraint:
            drafts = own.drafts[0, : own.ready[0]].tolist() if takes_drafts else []
            ahead, known = self.constraint.look_ahead(drafts, max_ahead)
            masks[0, : (count := len(known))] = known[:, : masks.shape[2]]
            if isinstance(own, Speculation):
                padding = [(0, 0), (0, own.drafts.shape[1] - len(ahead))]
                new: dict[str, Any] = {
                    "drafts": np.pad(np.array([ahead], np.int32), padding),
                    "ready": np.full_like(own.ready, len(ahead)),
                }
                self.progress = self.progress._replace(own=own._replace(**new))
        fields: tuple[Any, ...] = np.array([self._position], np.int32), np.array([count], np.int32), masks
        return TokenMasks(*fields)

    def advance(self, progress: Progress, now: float) -> None:
        """Take the tokens that now follow those before without a gap."""
        self.progress, sequences = progress, progress.sequences
        if (sequences.tokens == NO_TOKEN).any():
            raise BlockzooError(
                "The model's logits are not finite, so it has no answer. Its weights hold NaN or huge values, or "
                "its type overflows. If training diverged, train again with a lower learning rate."
            )
        while not sequences.is_open[0, self._position]:
            position, token = self._position, int(sequences.tokens[0, self._position])
            if self.constraint and not self.constraint.take(token):
                if not self._model.diffusion or position == self._refused_at:  # it was written under a known mask
                    raise SchemaError(
                        "The answer has left its JSON schema, which is too complex or spells out one of the "
                        "tokenizer's special tokens. Simplify it."
                    )
                self._refused_at = position
                self.progress = Progress(*reopened(self._model, sequences, position, self.request.end))
                return
            self.token_ids.append(token)
            if self.logprobs is not None and sequences.logprobs:
                self.logprobs.append(sequences.logprobs.at(position, self.request.options.logprobs or 0))
            is_stop = token in self._tokenizer.stop_ids
            if self._text and not is_stop:
                self._text.add(token)
            if is_stop or (self._text and self._text.has_stopped) or self._position == self.request.end:
                self._finish(now, is_stop=is_stop)
                return

    def update(self) -> Update:
        """For a job that streams."""
        assert self._text
        text = (self.result.text if self.result else self._text.certain)[self._shown :]
        self._shown += len(text)
        sequences, decode = self.progress.sequences, self._tokenizer.decode
        end = 0 if self.result else min(sequences.start[0] + self._model.grid.block_size, sequences.end[0])
        slots = range(self._position, end)
        canvas = [None if sequences.is_open[0, slot] else decode([int(sequences.tokens[0, slot])]) for slot in slots]
        return Update(text=text, canvas=canvas, result=self.result)

    @property
    def _position(self) -> int:
        return len(self.request.prompt) + len(self.token_ids)

    def _finish(self, now: float, *, is_stop: bool) -> None:
        prompt, ids = self.request.prompt, self.token_ids
        cut = self._text.text if self._text and self._text.has_stopped else None
        whole = self._tokenizer.decode_after(ids[:-1] if is_stop else ids).removeprefix(self.request.lead)
        self.ended = now
        self.result = Generation(
            text=whole if cut is None else cut,
            token_ids=ids,
            prompt_token_ids=prompt,
            forwards=int(self.progress.sequences.forwards[0]),
            seconds=now - self.started,
            stopped=is_stop or cut is not None,
            logprobs=self.logprobs,
            trace=self._trace(),
        )

    def _trace(self) -> Trace | None:
        sequences, end = self.progress.sequences, self._position
        if sequences.trace is None:
            return None
        rest_of_block = range(end, end + -end % self._model.grid.block_size)
        overrun = {at: int(sequences.tokens[0, at]) for at in rest_of_block if not sequences.is_open[0, at]}
        return sequences.trace.of_answer(len(self.request.prompt), end, overrun)
