"""What `generate` and `stream` give their caller."""

from dataclasses import asdict, dataclass
from typing import Any

from blockzoo.generation.sampling.logprobs import TokenLogprob
from blockzoo.generation.sampling.trace import Trace


@dataclass(frozen=True, kw_only=True)
class Generation:
    text: str  # without the stop token or the stop string
    token_ids: list[int]  # ends with the stop id, or with the token that completes a stop string, if one was written
    prompt_token_ids: list[int]
    forwards: int  # passes after the prefill, while this row was unfinished
    seconds: float  # of its whole batch, prefill included and compiling left out
    stopped: bool  # by a stop id or a stop string, and not by the length limit
    # Of a chat: the text as an assistant's message, with `content`, and any `reasoning_content` and `tool_calls`
    message: dict[str, Any] | None = None
    logprobs: list[TokenLogprob] | None = None  # for each token, if they were asked for
    trace: Trace | None = None  # if it was asked for

    @property
    def passes(self) -> int:
        """All passes of the model, with the prefill as one."""
        return 1 + self.forwards

    def as_json(self) -> dict[str, Any]:
        return {name: value for name, value in asdict(self).items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Update:
    text: str  # what is new since the last update; all updates together give the whole text
    reasoning: str  # the same for the message's reasoning
    content: str  # and for its content; a call is only in the result
    canvas: list[str | None]  # the rest of the current block: each slot's token, or None while it is masked
    result: Generation | None  # in the last update
