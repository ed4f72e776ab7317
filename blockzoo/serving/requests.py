"""From the body of an HTTP request to the engine's requests. All that can be wrong with it shows here."""

import secrets
from collections.abc import Sequence
from typing import Any, NamedTuple

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.settings import grid_of
from blockzoo.data.prompts import Prompt, encode_prompt, lead_of
from blockzoo.data.rows.formats import Chat, recognise
from blockzoo.generation.request import Request
from blockzoo.generation.sampling.grammar import Grammar
from blockzoo.options.generation import SamplingOptions
from blockzoo.serving.protocol import MAX_CHOICES, ApiError, Body, ChatBody, CompletionBody, Tool
from blockzoo.serving.tool_calls import CallFormat, ForcedCall, call_format, call_schema

_COMPLETION_TOKENS = 16  # OpenAI's default


class ParsedRequest(NamedTuple):
    body: Body
    requests: list[Request]  # one for each choice: `n` for the first prompt, then `n` for the next
    calls: CallFormat | None = None  # if the answers are to be searched for tool calls


class RequestParser:
    def __init__(self, metadata: CheckpointMetadata, longest: int) -> None:
        self._metadata = metadata
        self._tokenizer = metadata.tokenizer
        self._longest = longest
        self._calls = call_format(self._tokenizer)

    def __call__(self, body: Body) -> ParsedRequest:
        if isinstance(body, ChatBody):
            return self._chat(body)
        assert isinstance(body, CompletionBody)
        schema = body.response_format.required_schema()
        return ParsedRequest(
            body, self._requests(body, prompts_of(body), body.max_tokens, _COMPLETION_TOKENS, body.logprobs, schema)
        )

    def _chat(self, body: ChatBody) -> ParsedRequest:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        if body.max_tokens and body.max_completion_tokens not in (None, body.max_tokens):
            raise ApiError("max_tokens and max_completion_tokens differ. Give one.", param="max_tokens")
        calls, schema = self._calls_for(body)
        row: dict[str, Any] = {"messages": body.messages, "chat_template_kwargs": body.chat_template_kwargs}
        if calls:
            row["tools"] = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in body.tools]
        chat = recognise(row, {}, needs_answer=False)
        assert isinstance(chat, Chat)
        count = body.max_completion_tokens or body.max_tokens
        logprobs = body.top_logprobs if body.logprobs else None
        return ParsedRequest(body, self._requests(body, [chat], count, self._longest, logprobs, schema), calls)

    def _calls_for(self, body: ChatBody) -> tuple[CallFormat | None, dict[str, Any] | None]:
        """How calls are to be found, and the schema of the answer."""
        choice = body.tool_choice
        schema = body.response_format.required_schema()
        if choice == "none" or (choice == "auto" and not body.tools):
            return None, schema
        if self._calls is None:
            raise ApiError(
                "This model's chat template writes no tool calls as Qwen's or Llama 3's do. Leave tools out.",
                param="tools",
            )
        if schema is not None:
            raise ApiError(
                "response_format would rule out every tool call. Leave it out, or the tools.", param="response_format"
            )
        functions = [tool.function for tool in body.tools]
        if choice == "auto":
            if any(function.strict for function in functions):
                raise ApiError(
                    "strict holds only if tool_choice requires a call. Set that, or leave strict out.", param="tools"
                )
            return self._calls, None
        if isinstance(choice, Tool):
            functions = [function for function in functions if function.name == choice.function.name]
        if not functions:
            raise ApiError("tool_choice asks for a function that is not among the tools. Add it.", param="tool_choice")
        return ForcedCall(), call_schema(functions)

    def _requests(
        self,
        body: Body,
        prompts: Sequence[Prompt | Chat],
        count: int | None,
        default_count: int,
        logprobs: int | None,
        schema: dict[str, Any] | None,
    ) -> list[Request]:
        metadata = self._metadata
        grammar = None if schema is None else Grammar(schema, self._tokenizer, metadata.config.vocab_size)
        options = SamplingOptions(
            temperature=body.temperature,
            top_k=max(body.top_k, 0) if body.top_p else 1,
            top_p=body.top_p or 1,
            repetition_penalty=body.repetition_penalty,
            threshold=body.threshold,
            seed=secrets.randbits(32) if body.seed is None else body.seed % 2**32,
            stop=body.stop,
            logprobs=logprobs,
        )
        requests: list[Request] = []
        for prompt in prompts:
            ids = encode_prompt(self._tokenizer, prompt, raw=True)
            if len(ids) < (shortest := max(grid_of(metadata.diffusion).offset, 1)):
                raise ApiError(f"The prompt has {len(ids)} tokens, and this model needs {shortest}.", param="prompt")
            if len(ids) + (count or 1) > self._longest:
                raise ApiError(
                    f"The prompt has {len(ids):,} tokens, and with {count or 1:,} more that is over this server's "
                    f"maximum context length of {self._longest:,}. Shorten it, or lower max_tokens.",
                    code="context_length_exceeded",
                )
            new_tokens = count or min(default_count, self._longest - len(ids))
            request = Request(
                ids, new_tokens, len(requests), options, grammar, lead_of(self._tokenizer, prompt, raw=True)
            )
            requests += [request._replace(number=request.number + index) for index in range(body.n)]
        return requests


def prompts_of(body: CompletionBody) -> list[Any]:
    return [body.prompt] if isinstance(body.prompt, str) or isinstance(body.prompt[0], int) else body.prompt


def choice_count(body: Body) -> int:
    count = body.n * (len(prompts_of(body)) if isinstance(body, CompletionBody) else 1)
    if count > MAX_CHOICES:
        raise ApiError(f"The request asks for {count:,} answers, and the limit is {MAX_CHOICES}. Split it.", param="n")
    return count
