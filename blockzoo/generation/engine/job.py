"""Post-process: a job is a request on its way through the engine. It takes each step's tokens, and makes the result."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError
from blockzoo.generation.answer_text import AnswerText
from blockzoo.generation.decoders.base import Decoder, RowState, Sequences
from blockzoo.generation.decoders.block import reopened
from blockzoo.generation.engine.page_pool import page_hash
from blockzoo.generation.parsing.parser import AnswerParser
from blockzoo.generation.request import Request
from blockzoo.generation.results import Generation, Update
from blockzoo.generation.sampling.grammar import MAX_MASKS, SchemaError
from blockzoo.generation.sampling.logprobs import Ranked, RecentLogprobs, TokenLogprob
from blockzoo.generation.sampling.sampler import NO_TOKEN, SamplingParams, TokenMasks
from blockzoo.generation.sampling.trace import Trace, TraceState
from blockzoo.models.language_model import LanguageModel


class StepFeatures(NamedTuple):
    """The optional stages of a step. Each combination is a program of its own."""

    logprobs: bool
    masks: bool
    penalty: bool = True
    temperature: bool = True

    @classmethod
    def of(cls, jobs: list["Job"]) -> "StepFeatures":
        """Only the stages that these jobs use, since each takes time to trace and compile."""
        return cls(
            logprobs=any(job.logprobs is not None for job in jobs),
            masks=any(job.constraint for job in jobs),
            penalty=any(job.params.has_penalty for job in jobs),
            temperature=any(job.params.temperature for job in jobs),
        )


class Inputs(NamedTuple):
    """What a program needs of some rows, besides their pages."""

    state: RowState
    params: SamplingParams


class Job:
    """One answer in the making, which ends with a `result` or an `error`."""

    state: RowState  # of its one row, in NumPy; `prepare` makes the first

    def __init__(self, request: Request, model: LanguageModel, tokenizer: Tokenizer, *, streams: bool) -> None:
        options = request.options
        self.request = request
        self.streams = streams
        self.params = SamplingParams.of([options], [request.number])
        self.constraint = request.grammar and request.grammar.start()
        self._model = model
        self._tokenizer = tokenizer

        # Its place in the KV cache
        self.row = 0
        self.pages: list[int] = []
        self.hashes: list[bytes] = []  # of its full pages, as far as they have been needed
        self.published = 0  # pages
        self.prefilled = 0  # tokens, since it last got a row
        self.unread = 0  # the tokens to prefill before it can decode
        self.fork = 0  # where its prefix leaves a known one, if a snapshot is to be taken there

        # Its answer
        self.has_begun = False
        self.token_ids: list[int] = []
        self.logprobs: list[TokenLogprob] | None = None if options.logprobs is None else []
        self.prompt_logprobs: list[TokenLogprob] = []  # from its second token on, if the request asks for them
        self.reused = 0  # the prompt's tokens that the prefix cache had
        self.started = math.inf  # by the engine's clock
        self.ended = 0.0
        self.result: Generation | None = None
        self.error: Exception | None = None
        self._text = AnswerText(tokenizer, request.lead, options.stop or ()) if streams or options.stop else None
        self._shown = 0  # characters
        self._parser = AnswerParser(request.expected) if streams and request.expected else None
        self._refused_at: int | None = None  # the position of the last token that its grammar refused

    @property
    def tokens(self) -> np.ndarray:
        return np.asarray(self.state.sequences.tokens)[0]

    @property
    def start(self) -> int:
        return int(self.state.sequences.start[0])

    @property
    def length(self) -> int:
        """The entries that the KV cache must hold for the next step. A prompt's last, partial block is not one."""
        return int(self.state.length[0])

    @property
    def position(self) -> int:
        """The position of the answer's next token."""
        return len(self.request.prompt) + len(self.token_ids)

    @property
    def forced(self) -> int | None:
        """How many next tokens its grammar forces, if it has one."""
        return len(self.constraint.forced) if self.constraint else None

    @property
    def needs_each_step(self) -> bool:
        return self.constraint is not None or self.logprobs is not None

    @property
    def scores_prompt(self) -> bool:
        return self.request.scores_prompt and not self.has_begun

    @property
    def watches_text(self) -> bool:
        return self._text is not None

    def prepare(self, capacity: int) -> None:
        """Lay the prompt out in a row of this capacity, unless that was done."""
        if hasattr(self, "state") and len(self.tokens) == capacity:
            return
        prompt = self.request.prompt
        stop_ids = [NO_TOKEN if self.request.options.ignore_eos else token for token in self._tokenizer.stop_ids]
        tokens = np.full((1, capacity), self._model.diffusion.mask_token_id if self._model.diffusion else 0, np.int32)
        tokens[0, : len(prompt)] = prompt
        numbers = {
            "start": len(prompt) - len(prompt) % self._model.grid.block_size,
            "end": self.request.end,
            "prompt_length": len(prompt),
            "stop_ids": [*stop_ids, *[NO_TOKEN] * (-len(stop_ids) % 4)],  # padded, so that few shapes compile
            "forwards": 0,
        }
        fields: dict[str, Any] = {"tokens": tokens, "is_open": np.arange(capacity)[None] >= len(prompt)}
        fields |= {name: np.array([value], np.int32) for name, value in numbers.items()}
        if self.request.options.trace:
            fields["trace"] = TraceState.empty(capacity, np.asarray(self.params.temperature).item() or 1)
        self.state = RowState(Sequences(**fields), length=fields["start"], decoder_state=None)

    def page_hashes(self, length: int, page_size: int) -> list[bytes]:
        """The hashes of the full pages among its first `length` tokens, which must be final."""
        count = max(length, 0) // page_size
        for first in range(len(self.hashes) * page_size, count * page_size, page_size):
            self.hashes.append(page_hash(self.hashes, self.tokens[first : first + page_size]))
        return self.hashes[:count]

    def enter(self, row: int, pages: list[int], shared: int, page_size: int) -> None:
        """Take a row, and pages of which the first `shared` are filled already."""
        self.row = row
        self.pages = pages
        self.published = shared
        self.prefilled = shared * page_size
        self.unread = max(self.length - self.prefilled, 1)  # a prompt of under a block takes a pass too
        self.fork = 0
        if not self.has_begun:
            self.reused = self.prefilled

    def note_prefill(self, end: int) -> None:
        self.prefilled = end
        self.unread = max(self.length - end, 0)

    def note_scores(self, start: int, ranked: Ranked) -> None:
        """Take the log-probabilities of the tokens that the prompt's chunk at `start` predicts."""
        slots = range(min(ranked.ids.shape[1], len(self.request.prompt) - 1 - start))
        self.prompt_logprobs[start:] = [ranked.at(slot, self.request.options.logprobs or 0) for slot in slots]

    def note_step(self, began: float, ended: float) -> None:
        self.started = min(self.started, began)
        self.ended = ended
        if self.result:
            self.result = replace(self.result, seconds=ended - self.started)

    def inputs(self, features: StepFeatures, room: int, decoder: Decoder | None = None) -> Inputs:
        """The row's inputs to a step of the `decoder`, or without one to `begin`. A step writes at most `room`."""
        state = self.state
        recent = allowed = None
        if features.logprobs:
            recent = state.sequences.logprobs or RecentLogprobs.empty(room + 2, is_wanted=self.logprobs is not None)
        if features.masks:
            allowed, state = self._masks(decoder)
        params = self.params._replace(
            allowed=allowed,
            repetition_penalty=self.params.repetition_penalty if features.penalty else None,
            temperature=self.params.temperature if features.temperature else None,
        )
        return Inputs(state._replace(sequences=state.sequences._replace(logprobs=recent)), params)

    def advance(self, state: RowState) -> None:
        """Take the tokens that now follow those before without a gap."""
        self.state = state
        self.has_begun = True
        sequences = state.sequences
        if (sequences.tokens == NO_TOKEN).any():
            raise BlockzooError(
                "The model's logits are not finite, so it has no answer. Its weights hold NaN or huge values, or "
                "its type overflows. If training diverged, train again with a lower learning rate."
            )
        while not self.result and not sequences.is_open[0, self.position]:
            token = int(sequences.tokens[0, self.position])
            if self.constraint and not self.constraint.take(token):
                self._take_back()
                return
            self._append(token)

    def update(self) -> Update:
        """What a stream shows next."""
        assert self._text
        text = (self.result.text if self.result else self._text.certain)[self._shown :]
        self._shown += len(text)
        sequences = self.state.sequences
        end = 0 if self.result else min(self.start + self._model.grid.block_size, int(sequences.end[0]))
        canvas = [
            None if sequences.is_open[0, slot] else self._tokenizer.decode([int(self.tokens[slot])])
            for slot in range(self.position, end)
        ]
        reasoning, content = self._parser.add(text, is_last=bool(self.result)) if self._parser else ("", text)
        return Update(text=text, reasoning=reasoning, content=content, canvas=canvas, result=self.result)

    def _masks(self, decoder: Decoder | None) -> tuple[TokenMasks, RowState]:
        masks = np.zeros((1, MAX_MASKS, math.ceil(self._model.config.vocab_size / 32)), np.uint32)
        known = masks[0, :0]
        state = self.state
        if self.constraint and decoder:
            known, decoder_state = decoder.look_ahead(self._model.grid, self.constraint, state.decoder_state)
            state = state._replace(decoder_state=decoder_state)
        elif self.constraint:
            known = self.constraint.look_ahead([], 0)[1]
        masks[0, : len(known)] = known[:, : masks.shape[2]]
        fields: tuple[Any, ...] = np.array([self.position], np.int32), np.array([len(known)], np.int32), masks
        return TokenMasks(*fields), state

    def _take_back(self) -> None:
        """A diffusion model writes past its grammar's known masks, so a refused token gets one more try."""
        if not self._model.diffusion or self.position == self._refused_at:
            raise SchemaError(
                "The answer has left its JSON schema, which is too complex or spells out one of the "
                "tokenizer's special tokens. Simplify it."
            )
        self._refused_at = self.position
        self.state = reopened(self._model, self.state, self.position, self.request.end)

    def _append(self, token: int) -> None:
        if self.logprobs is not None and (recent := self.state.sequences.logprobs):
            self.logprobs.append(recent.at(self.position, self.request.options.logprobs or 0))
        self.token_ids.append(token)
        is_text = token not in self._tokenizer.stop_ids
        if self._text and is_text:
            self._text.add(token)
        is_stop = not (is_text or self.request.options.ignore_eos)
        if is_stop or (self._text and self._text.has_stopped) or self.position == self.request.end:
            self._finish(is_stop=is_stop)

    def _finish(self, *, is_stop: bool) -> None:
        ids = self.token_ids
        cut = self._text.text if self._text and self._text.has_stopped else None
        spoken = [token for token in ids if token not in self._tokenizer.stop_ids]
        whole = self._tokenizer.decode_after(spoken).removeprefix(self.request.lead)
        request = self.request
        text = whole if cut is None else cut
        self.result = Generation(
            text=text,
            message=request.expected and request.expected.message(text, salt=(request.prompt, self.params.key)),
            token_ids=ids,
            prompt_token_ids=self.request.prompt,
            forwards=int(self.state.sequences.forwards[0]),
            seconds=0.0,  # until the step ends
            stopped=is_stop or cut is not None,
            logprobs=self.logprobs,
            trace=self._trace(),
        )

    def _trace(self) -> Trace | None:
        sequences = self.state.sequences
        if sequences.trace is None:
            return None
        end = self.position
        rest_of_block = range(end, end + -end % self._model.grid.block_size)
        overrun = {at: int(sequences.tokens[0, at]) for at in rest_of_block if not sequences.is_open[0, at]}
        return sequences.trace.of_answer(len(self.request.prompt), end, overrun)
