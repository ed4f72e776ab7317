"""A checkpoint's chat templates. They get the same variables as in `transformers`, and run in `template_worker`."""

import atexit
import copy
import json
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from blockzoo.data.rows.cells import plain_value
from blockzoo.data.rows.messages import HELD_RESULT, REASONING_KEYS, JsonText, Message
from blockzoo.errors import BlockzooError

SECONDS = 3  # of processor time, for one rendering
SECONDS_PER_MESSAGE = 0.01  # more, since some published templates look through the whole chat for each message
_REPLACE_IT = "Put a working chat_template.jinja in the model's folder."


class RefusedMessages(BlockzooError):
    """The template raised an error for these messages, though it may accept them in another spelling."""


class ChatTemplate:
    def __init__(self, sources: Mapping[str, str], special_tokens: Mapping[str, str], now: datetime) -> None:
        """`sources` has each template by its name. `now` is fixed, so that two renderings of a chat agree."""
        self._sources = sources
        self._special_tokens = special_tokens
        self._now = now
        self._names: dict[str, frozenset[str]] = {}

    def prepare(self) -> None:
        """Start the process that renders, so that it is ready for the first chat."""
        _worker.start()

    def at(self, now: datetime) -> "ChatTemplate":
        later = copy.copy(self)
        later._now = now
        return later

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any], *, add_generation_prompt: bool = False
    ) -> str:
        given = {"tools": None, "documents": None, **self._special_tokens, **variables}
        given |= {"messages": _as_passed(messages), "add_generation_prompt": add_generation_prompt}
        return _worker.ask(
            source=self._source(variables),
            variables=given,
            json_texts=[message["content"] for message in messages if isinstance(message.get("content"), JsonText)],
            now=self._now.isoformat(),
            seconds=SECONDS + SECONDS_PER_MESSAGE * len(messages),
        )["text"]

    def names(self, variables: Mapping[str, Any]) -> frozenset[str]:
        """The variables and keys that the template for such a chat mentions. It cannot read any other."""
        if (source := self._source(variables)) not in self._names:
            self._names[source] = frozenset(_worker.ask(source=source, seconds=SECONDS)["names"])
        return self._names[source]

    def _source(self, variables: Mapping[str, Any]) -> str:
        name = "tool_use" if variables.get("tools") is not None and "tool_use" in self._sources else "default"
        if name not in self._sources:
            raise BlockzooError(f"No chat template is the default: there are {', '.join(self._sources)}. {_REPLACE_IT}")
        return self._sources[name]


def _as_passed(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """The messages as a template gets them: `tool_responses` restored, and reasoning under each of its usual keys."""
    passed: list[dict[str, Any]] = []
    for message in messages:
        if HELD_RESULT in message:
            passed[-1].setdefault("tool_responses", []).append(message[HELD_RESULT])
        else:
            reasoning = message.get("reasoning_content") if message["role"] == "assistant" else None
            passed.append({**message, **dict.fromkeys(() if reasoning is None else REASONING_KEYS, reasoning)})
    return passed


class _Worker:
    """The one process that renders for all templates and threads. It starts on first use, and again after a fault."""

    _process: subprocess.Popen[bytes] | None

    def __init__(self) -> None:
        self._forget()
        atexit.register(self._stop)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget)

    def ask(self, **request: Any) -> dict[str, Any]:
        try:
            line = json.dumps(request, default=plain_value).encode() + b"\n"
        except (TypeError, ValueError, RecursionError) as error:
            raise BlockzooError(f"The chat holds a value that has no form in JSON ({error}). Remove it.") from None
        with self._lock:
            answer = self._exchange(line)
        if not answer.endswith(b"\n"):
            raise BlockzooError(
                f"The chat template did not finish within its limit of {round(request['seconds'], 1):g} seconds, "
                f"or its process was stopped. {_REPLACE_IT}"
            )
        reply = json.loads(answer)
        if "broken" in reply:
            raise BlockzooError(f"The chat template {reply['broken']} {_REPLACE_IT}")
        if "refused" in reply:
            raise RefusedMessages(
                f"The chat template refused the messages ({reply['refused']}). Change them to what the model expects."
            )
        return reply

    def start(self) -> None:
        with self._lock:
            self._running()

    def _running(self) -> subprocess.Popen[bytes]:
        if self._process is None or self._process.poll() is not None:
            self._stop()
            self._process = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("template_worker.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,  # Ctrl-C is for the command to handle
            )
        return self._process

    def _exchange(self, line: bytes) -> bytes:
        process = self._running()
        assert process.stdin and process.stdout
        answer = b""
        try:
            with suppress(BrokenPipeError):
                process.stdin.write(line)
                process.stdin.flush()
                answer = process.stdout.readline()
            return answer
        finally:
            if not answer.endswith(b"\n"):  # after an interruption, a late reply would be taken for the next one
                self._stop()

    def _stop(self) -> None:
        if self._process:
            with suppress(BrokenPipeError), self._process:
                self._process.kill()
        self._process = None

    def _forget(self) -> None:
        self._process = None
        self._lock = threading.Lock()


_worker = _Worker()
