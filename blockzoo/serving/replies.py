"""From the engine's events to OpenAI's responses. A whole response is made of the chunks of a stream."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Any, ClassVar, Generic, TypeVar

from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.generation.request import Request
from blockzoo.generation.results import Generation
from blockzoo.generation.sampling.logprobs import TokenLogprob
from blockzoo.serving.protocol import ApiError, Body, ChatBody, ChoicesBody, CompletionBody
from blockzoo.serving.worker import Event

Json = dict[str, Any]
B = TypeVar("B", bound=Body)
C = TypeVar("C", bound=ChoicesBody)


class Reply(Generic[B]):
    """The response to one HTTP request, as it grows."""

    id_prefix: ClassVar[str]
    last_frame: ClassVar = "data: [DONE]\n\n"

    def __init__(self, body: B, requests: list[Request], model: str, tokenizer: Tokenizer) -> None:
        self.body = body
        self.requests = requests
        self.tokenizer = tokenizer
        self.head = {"id": self.id_prefix + secrets.token_hex(12), "created": int(time.time()), "model": model}
        self.unfinished = len(requests)

    def openings(self) -> Iterator[Json]:
        """What a stream sends before any event."""
        return iter(())

    def chunks(self, event: Event) -> Iterator[Json]:
        """Take an event, and yield what a stream sends for it."""
        raise NotImplementedError

    def whole(self) -> Json:
        raise NotImplementedError

    def failure(self, error: ApiError) -> Json:
        return error.as_json()

    def framed(self, chunk: Json) -> str:
        return f"data: {json.dumps(chunk)}\n\n"


class _ChoicesReply(Reply[C]):
    kind: ClassVar[str]
    chunk_kind: ClassVar[str]

    def __init__(self, body: C, requests: list[Request], model: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, requests, model, tokenizer)
        self._last: list[Json] = [{} for _ in requests]
        self._written = self._reused = 0

    def chunks(self, event: Event) -> Iterator[Json]:
        choice = {"index": event.choice, "finish_reason": _finish_reason(event.result)} | self._choice(event)
        self._last[event.choice] = choice
        if event.result:
            self.unfinished -= 1
            self._written += len(event.result.token_ids) * (self.body.max_tokens != 0)
            self._reused += event.reused * (event.choice % self.body.n == 0)
        yield self._chunk([choice])
        if not self.unfinished and self.body.stream_options.include_usage:
            yield self._chunk([]) | {"usage": self._usage()}

    def whole(self) -> Json:
        """Without a stream, each answer has come as one event."""
        return self.head | {"object": self.kind, "choices": self._last, "usage": self._usage()}

    def _choice(self, event: Event) -> Json:
        raise NotImplementedError

    def _chunk(self, choices: list[Json]) -> Json:
        return self.head | {"object": self.chunk_kind, "choices": choices}

    def _spoken(self, entries: list[TokenLogprob]) -> list[TokenLogprob]:
        return [entry for entry in entries if entry.token_id not in self.tokenizer.stop_ids]

    def _token(self, token_id: int) -> str:
        return self.tokenizer.decode_after([token_id])

    def _usage(self) -> Json:
        read = sum(len(request.prompt) for request in self.requests[:: self.body.n])
        counts = {"prompt_tokens": read, "completion_tokens": self._written, "total_tokens": read + self._written}
        return counts | {"prompt_tokens_details": {"cached_tokens": self._reused}}


class ChatReply(_ChoicesReply[ChatBody]):
    id_prefix = "chatcmpl-"
    kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def openings(self) -> Iterator[Json]:
        """OpenAI's client needs the choices to begin in their order."""
        for index in range(len(self.requests)):
            delta = {"role": "assistant", "content": ""}
            yield self._chunk([{"index": index, "finish_reason": None, "logprobs": None, "delta": delta}])

    def _choice(self, event: Event) -> Json:
        new: Json = {"content": event.content}
        if event.reasoning:
            new["reasoning_content"] = event.reasoning
        if calls := calls_in(event.result):
            numbered = [call | {"index": index} for index, call in enumerate(calls)]
            new |= {"content": event.content or None, "tool_calls": numbered if self.body.stream else calls}
        logprobs = None if event.logprobs is None else {"content": [*map(self._logprob, self._spoken(event.logprobs))]}
        return {"logprobs": logprobs} | (
            {"delta": new} if self.body.stream else {"message": {"role": "assistant"} | new}
        )

    def _logprob(self, entry: TokenLogprob) -> Json:
        def described(token_id: int, logprob: float) -> Json:
            return {
                "token": self._token(token_id),
                "logprob": logprob,
                "bytes": [*self.tokenizer.token_bytes(token_id)],
            }

        return described(entry.token_id, entry.logprob) | {"top_logprobs": [described(*pair) for pair in entry.top]}


class CompletionReply(_ChoicesReply[CompletionBody]):
    id_prefix = "cmpl-"
    kind = chunk_kind = "text_completion"

    def __init__(self, body: CompletionBody, requests: list[Request], model: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, requests, model, tokenizer)
        self._offsets = [0] * len(requests)  # the characters in the tokens whose log-probabilities were sent

    def _choice(self, event: Event) -> Json:
        if not self.body.max_tokens:  # the engine has written one token all the same
            return self._with_echo(event, "", event.logprobs and []) | {"finish_reason": "length"}
        # A scorer counts on one entry for each token, so with `echo` a stop token has one too.
        entries = event.logprobs if self.body.echo or event.logprobs is None else self._spoken(event.logprobs)
        return self._with_echo(event, event.content, entries)

    def _with_echo(self, event: Event, text: str, entries: list[TokenLogprob] | None) -> Json:
        scored: list[TokenLogprob | None] = [*(entries or ())]
        ids = [entry.token_id for entry in entries or ()]
        if self.body.echo and event.prompt_logprobs is not None:
            given = self.body.prompts[event.choice // self.body.n]
            text = (given if isinstance(given, str) else self.tokenizer.decode(given)) + text
            scored = [None, *event.prompt_logprobs, *scored]  # nothing predicts the first token
            ids = self.requests[event.choice].prompt + ids
        return {"text": text, "logprobs": None if entries is None else self._logprobs(event.choice, ids, scored)}

    def _logprobs(self, choice: int, ids: list[int], entries: list[TokenLogprob | None]) -> Json:
        tokens = list(map(self._token, ids))
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[choice])
            self._offsets[choice] += len(token)
        # Where tokens have the same text, the likelier one stays.
        top = [entry and {self._token(token): value for token, value in reversed(entry.top)} for entry in entries]
        values = [entry and entry.logprob for entry in entries]
        return {"tokens": tokens, "token_logprobs": values, "top_logprobs": top, "text_offset": offsets}


def calls_in(result: Generation | None) -> list[Json]:
    """An answer's calls, with their arguments as JSON text."""
    calls = (result.message or {}).get("tool_calls", ()) if result else ()
    texts = (json.dumps(call["function"]["arguments"], ensure_ascii=False) for call in calls)
    return [
        call | {"function": call["function"] | {"arguments": text}} for call, text in zip(calls, texts, strict=True)
    ]


def _finish_reason(result: Generation | None) -> str | None:
    if result is None:
        return None
    return "length" if not result.stopped else "tool_calls" if calls_in(result) else "stop"
