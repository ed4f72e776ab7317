"""From the engine's events to OpenAI's responses. A whole response is made of the chunks of a stream."""

import json
import secrets
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.generation.sampling.logprobs import TokenLogprob
from blockzoo.serving.protocol import ChatBody
from blockzoo.serving.requests import ParsedRequest
from blockzoo.serving.worker import Event

Json = dict[str, Any]


@dataclass
class _Choice:
    """What one answer has got so far."""

    text: str = ""
    sent: int = 0  # characters of content
    offset: int = 0  # characters in the tokens whose log-probabilities were sent
    whole: Json = field(default_factory=dict)  # its last chunk


class Reply:
    def __init__(self, parsed: ParsedRequest, model: str, tokenizer: Tokenizer) -> None:
        self._parsed = parsed
        self._tokenizer = tokenizer
        self._is_chat = isinstance(parsed.body, ChatBody)
        name = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}
        self._chunk_head = self._head | {"object": "chat.completion.chunk" if self._is_chat else "text_completion"}
        self._choices = [_Choice() for _ in parsed.requests]
        self.unfinished = len(parsed.requests)
        self._written = self._reused = 0

    def openings(self) -> Iterator[Json]:
        """OpenAI's client needs a chat's choices to begin in their order."""
        for index in range(len(self._choices) if self._is_chat else 0):
            part = {"index": index, "finish_reason": None, "logprobs": None}
            yield self._chunk_head | {"choices": [part | {"delta": {"role": "assistant", "content": ""}}]}

    def chunks(self, event: Event) -> Iterator[Json]:
        """Take an event, and yield what a stream sends for it."""
        choice = self._choices[event.choice]
        content, calls = self._content(choice, event)
        reason = event.result and ("length" if not event.result.stopped else "tool_calls" if calls else "stop")
        part: Json = {"index": event.choice, "finish_reason": reason, "logprobs": self._logprobs(choice, event)}
        if self._is_chat:
            part["delta"] = {"content": content or None, "tool_calls": calls} if calls else {"content": content}
        else:
            part["text"] = content
        choice.whole = part
        if event.result:
            self.unfinished -= 1
            self._written += len(event.result.token_ids)
            self._reused += event.reused * (event.choice % self._parsed.body.n == 0)
        yield self._chunk_head | {"choices": [part]}
        if not self.unfinished and self._parsed.body.stream_options.include_usage:
            yield self._chunk_head | {"choices": [], "usage": self._usage()}

    def whole(self) -> Json:
        """Without a stream, each answer has come as one event."""
        parts = [choice.whole for choice in self._choices]
        for part in parts if self._is_chat else ():
            part["message"] = {"role": "assistant"} | part.pop("delta")
            for call in part["message"].get("tool_calls", ()):
                del call["index"]
        kind = "chat.completion" if self._is_chat else "text_completion"
        return self._head | {"object": kind, "choices": parts, "usage": self._usage()}

    def _content(self, choice: _Choice, event: Event) -> tuple[str, list[Json]]:
        """The new content, and at the end the tool calls."""
        body = self._parsed.body
        tool_format = self._parsed.calls
        choice.text += event.text
        if tool_format is None:
            return event.text, []
        content, calls = (
            tool_format.parse(choice.text) if event.result else (tool_format.content_so_far(choice.text), [])
        )
        new = content[choice.sent :]
        choice.sent = max(len(content), choice.sent)
        assert isinstance(body, ChatBody)
        return new, [
            {
                "index": index,
                "id": f"call_{secrets.token_hex(12)}",
                "type": "function",
                "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
            }
            for index, call in enumerate(calls if body.parallel_tool_calls else calls[:1])
        ]

    def _logprobs(self, choice: _Choice, event: Event) -> Json | None:
        if event.logprobs is None:
            return None
        entries = [entry for entry in event.logprobs if entry.token_id not in self._tokenizer.stop_ids]
        if self._is_chat:
            return {"content": [self._chat_logprob(entry) for entry in entries]}
        tokens = [self._token(entry.token_id) for entry in entries]
        offsets = []
        for token in tokens:
            offsets.append(choice.offset)
            choice.offset += len(token)
        # Where tokens have the same text, the likelier one stays.
        top = [{self._token(token): value for token, value in reversed(entry.top)} for entry in entries]
        return {
            "tokens": tokens,
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": top,
            "text_offset": offsets,
        }

    def _chat_logprob(self, entry: TokenLogprob) -> Json:
        def described(token_id: int, logprob: float) -> Json:
            return {
                "token": self._token(token_id),
                "logprob": logprob,
                "bytes": [*self._tokenizer.token_bytes(token_id)],
            }

        return described(entry.token_id, entry.logprob) | {"top_logprobs": [described(*pair) for pair in entry.top]}

    def _token(self, token_id: int) -> str:
        return self._tokenizer.decode_after([token_id])

    def _usage(self) -> Json:
        read = sum(len(request.prompt) for request in self._parsed.requests[:: self._parsed.body.n])
        counts = {"prompt_tokens": read, "completion_tokens": self._written, "total_tokens": read + self._written}
        return counts | {"prompt_tokens_details": {"cached_tokens": self._reused}}
