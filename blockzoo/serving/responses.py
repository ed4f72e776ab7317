"""The reply of OpenAI's Responses API: a list of items, and in a stream the events that build each up."""

import secrets
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.generation.request import Request
from blockzoo.generation.results import Generation
from blockzoo.serving.protocol import ApiError
from blockzoo.serving.replies import Json, Reply, calls_in
from blockzoo.serving.responses_body import ResponsesBody
from blockzoo.serving.worker import Event

_ECHOED = {"instructions", "max_output_tokens", "parallel_tool_calls", "temperature", "tool_choice", "tools", "top_p"}


class _TextKind(NamedTuple):
    id_prefix: str
    item: Json
    part: Json
    in_events: Json


_REASONING = _TextKind("rs_", {"type": "reasoning", "summary": []}, {"type": "reasoning_text"}, {})
_MESSAGE = _TextKind(
    "msg_", {"type": "message", "role": "assistant"}, {"type": "output_text", "annotations": []}, {"logprobs": []}
)


class ResponsesReply(Reply[ResponsesBody]):
    id_prefix = "resp_"
    last_frame = ""

    def __init__(self, body: ResponsesBody, requests: list[Request], model: str, tokenizer: Tokenizer) -> None:
        super().__init__(body, requests, model, tokenizer)
        self._numbers = count()
        self._items: list[Json] = []  # those that are done
        self._kind: _TextKind | None = None  # of the item that is being written
        self._id = self._text = ""
        self._state: Json = {"status": "in_progress", "error": None, "incomplete_details": None, "usage": None}

    def openings(self) -> Iterator[Json]:
        yield self._event("created", response=self.whole())
        yield self._event("in_progress", response=self.whole())

    def chunks(self, event: Event) -> Iterator[Json]:
        for kind, text in ((_REASONING, event.reasoning), (_MESSAGE, event.content)):
            if text:
                yield from self._write(kind, text)
        if not (result := event.result):
            return
        calls = calls_in(result)
        if result.stopped and not calls and self._kind is not _MESSAGE:  # clients wait for one or the other
            yield from self._write(_MESSAGE, "")
        status = "completed" if result.stopped else "incomplete"
        yield from self._close("completed" if calls else status)
        for call in calls:
            yield from self._call(call)
        self.unfinished = 0
        details = None if result.stopped else {"reason": "max_output_tokens"}
        self._state |= {"status": status, "incomplete_details": details, "usage": self._usage(result, event.reused)}
        yield self._event(status, response=self.whole())

    def whole(self) -> Json:
        head = {"id": self.head["id"], "object": "response", "created_at": self.head["created"]}
        head |= {"model": self.head["model"], "store": False}
        return head | self.body.model_dump(include=_ECHOED) | self._state | {"output": list(self._items)}

    def failure(self, error: ApiError) -> Json:
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        self._state |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        return self._event("failed", response=self.whole())

    def framed(self, chunk: Json) -> str:
        return f"event: {chunk['type']}\n{super().framed(chunk)}"

    def _write(self, kind: _TextKind, text: str) -> Iterator[Json]:
        if kind is not self._kind:
            yield from self._close("completed")
            self._kind = kind
            self._id = kind.id_prefix + secrets.token_hex(12)
            yield self._added(kind.item | {"id": self._id, "content": []})
            yield self._of_part("content_part.added", part=kind.part | {"text": ""})
        self._text += text
        yield self._of_part(f"{kind.part['type']}.delta", delta=text, **kind.in_events)

    def _close(self, status: str) -> Iterator[Json]:
        if kind := self._kind:
            part = kind.part | {"text": self._text}
            yield self._of_part(f"{kind.part['type']}.done", text=self._text, **kind.in_events)
            yield self._of_part("content_part.done", part=part)
            yield self._done(kind.item | {"id": self._id, "content": [part]}, status)
        self._kind = None
        self._text = ""

    def _call(self, call: Json) -> Iterator[Json]:
        self._id = f"fc_{secrets.token_hex(12)}"
        item = {"type": "function_call", "id": self._id, "call_id": call["id"]} | call["function"]
        yield self._added(item | {"arguments": ""})
        yield self._of_item("function_call_arguments.delta", delta=item["arguments"])
        yield self._of_item("function_call_arguments.done", **call["function"])
        yield self._done(item, "completed")

    def _added(self, item: Json) -> Json:
        return self._event("output_item.added", output_index=len(self._items), item=item | {"status": "in_progress"})

    def _done(self, item: Json, status: str) -> Json:
        self._items.append(item | {"status": status})
        return self._event("output_item.done", output_index=len(self._items) - 1, item=self._items[-1])

    def _of_part(self, event: str, **fields: object) -> Json:
        return self._of_item(event, content_index=0, **fields)

    def _of_item(self, event: str, **fields: object) -> Json:
        return self._event(event, item_id=self._id, output_index=len(self._items), **fields)

    def _event(self, event: str, **fields: object) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}

    def _usage(self, result: Generation, reused: int) -> Json:
        read = len(result.prompt_token_ids)
        written = len(result.token_ids)
        reasoning = (result.message or {}).get("reasoning_content", "")
        return {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": reused, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {
                "reasoning_tokens": min(len(self.tokenizer.encode(reasoning, add_special_tokens=False)), written)
            },
            "total_tokens": read + written,
        }
