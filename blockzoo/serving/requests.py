"""From the body of an HTTP request to the engine's requests. All that can be wrong with it shows here."""

import secrets
from collections.abc import Mapping
from typing import Any

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.settings import grid_of
from blockzoo.data.chat.template import RefusedMessages
from blockzoo.data.rows.cells import parse_cell
from blockzoo.data.rows.formats import Chat, recognise
from blockzoo.generation.parsing.answer_grammar import AnswerRules, answer_grammar
from blockzoo.generation.parsing.formats import answer_format
from blockzoo.generation.parsing.parser import ExpectedAnswer
from blockzoo.generation.parsing.schemas import Schema, closed
from blockzoo.generation.request import EncodedPrompt, Request
from blockzoo.generation.sampling.grammar import Grammar, SchemaError
from blockzoo.options.generation import SamplingOptions
from blockzoo.serving.protocol import ApiError, Body, ChatBody, ChoicesBody, CompletionBody, Function, Tool
from blockzoo.serving.responses_body import ResponsesBody

_OPTIONAL = {"description": "", "parameters": {"type": "object", "properties": {}}}


class RequestParser:
    def __init__(self, metadata: CheckpointMetadata, longest: int) -> None:
        self._metadata = metadata
        self._tokenizer = metadata.tokenizer
        self._longest = longest

    def __call__(self, body: Body) -> list[Request]:
        """A request for each choice: `n` for the first prompt, then `n` for the next."""
        if isinstance(body, CompletionBody):
            return self._completion(body)
        chat = body.as_chat() if isinstance(body, ResponsesBody) else body
        assert isinstance(chat, ChatBody)
        return self._chat(chat)

    def _completion(self, body: CompletionBody) -> list[Request]:
        if not (body.max_tokens or body.echo):
            raise ApiError("max_tokens is 0, which is of use only with echo. Raise it.", param="max_tokens")
        scores_prompt = body.echo and body.logprobs is not None
        if scores_prompt and self._metadata.diffusion:
            raise ApiError(
                "A diffusion model gives a prompt no log-probabilities from left to right. Leave echo out, or use "
                "blockzoo's own model in lm-eval.",
                param="echo",
            )
        schema = body.response_format.required_schema()
        vocab_size = self._metadata.config.vocab_size
        grammar = None if schema is None else Grammar.of_schema(schema, self._tokenizer, vocab_size)
        prompts = [EncodedPrompt.of(self._tokenizer, prompt, raw=True) for prompt in body.prompts]
        requests = self._requests(body, prompts, body.max_tokens or 1, body.logprobs, grammar)
        return [request._replace(scores_prompt=scores_prompt) for request in requests]

    def _chat(self, body: ChatBody) -> list[Request]:
        if body.top_logprobs and not body.logprobs:
            raise ApiError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        if body.max_tokens and body.max_completion_tokens not in (None, body.max_tokens):
            raise ApiError("max_tokens and max_completion_tokens differ. Give one.", param="max_tokens")
        rules = _rules(body)
        form = answer_format(self._tokenizer)
        row: dict[str, Any] = {
            "messages": list(map(_with_objects_as_arguments, body.messages)),
            "chat_template_kwargs": body.chat_template_kwargs,
        }
        if body.tools and (body.tool_choice != "none" or form.calls):
            form.require_calls()
            row["tools"] = [tool.model_dump(exclude_none=True, exclude={"function": {"strict"}}) for tool in body.tools]
        prompt = self._encoded(row, self._effort(body))
        assert prompt.expected
        grammar = None
        if rules and (rules.schema is not None or prompt.expected.formats):
            grammar = self._grammar(
                prompt.expected, rules, strict={x.function.name for x in body.tools if x.function.strict}
            )
            if rules.calls == "none":  # nor is JSON that looks like a call one
                prompt = prompt._replace(expected=prompt.expected._replace(tools={}))
        count = body.max_completion_tokens or body.max_tokens or self._longest
        return self._requests(body, [prompt], count, body.top_logprobs if body.logprobs else None, grammar)

    def _encoded(self, row: dict[str, Any], variables: dict[str, Any]) -> EncodedPrompt:
        chat = recognise(row, {}, needs_answer=False)
        assert isinstance(chat, Chat)
        try:
            return EncodedPrompt.of(self._tokenizer, chat, raw=False, variables=variables)
        except RefusedMessages:  # some templates need the fields of a function that OpenAI lets it leave out
            tools = [tool | {"function": _OPTIONAL | tool["function"]} for tool in row.get("tools", [])]
            if tools == row.get("tools", []):
                raise
            return self._encoded(row | {"tools": tools}, variables)

    def _grammar(self, expected: ExpectedAnswer, rules: AnswerRules, strict: set[str]) -> Grammar:
        """A schema that cannot be enforced is refused if its tool is strict, and else held to its outline."""

        def compiled(rules: AnswerRules) -> Grammar:
            source = answer_grammar(self._tokenizer, expected, rules)
            return Grammar(source, self._tokenizer, self._metadata.config.vocab_size)

        def enforceable(name: str, schema: Schema) -> Schema:
            try:
                compiled(AnswerRules("required", {name: schema}, is_parallel=False, schema=None))
            except SchemaError as error:
                if name in strict:
                    raise ApiError(f"The tool {name} is strict. {error}", param="tools") from None
                return schema.outline
            return schema

        try:
            return compiled(rules)
        except SchemaError:
            return compiled(rules._replace(tools={name: enforceable(name, x) for name, x in rules.tools.items()}))

    def _effort(self, body: ChatBody) -> dict[str, Any]:
        """`reasoning_effort`, as those of the usual variables that the chat template reads."""
        if (effort := body.reasoning_effort) is None:
            return {}
        variables = {"reasoning_effort": effort, "enable_thinking": effort != "none", "thinking": effort != "none"}
        unread = self._tokenizer.unread_variables(variables)
        return {name: value for name, value in variables.items() if name not in unread}

    def _requests(
        self, body: ChoicesBody, prompts: list[EncodedPrompt], count: int, logprobs: int | None, grammar: Grammar | None
    ) -> list[Request]:
        options = SamplingOptions(
            temperature=body.temperature,
            top_k=max(body.top_k, 0) if body.top_p else 1,
            top_p=body.top_p or 1,
            repetition_penalty=body.repetition_penalty,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            threshold=body.threshold,
            seed=secrets.randbits(32) if body.seed is None else body.seed % 2**32,
            stop=body.stop,
            ignore_eos=body.ignore_eos,
            logprobs=logprobs,
        )
        requests: list[Request] = []
        for ids, lead, expected in prompts:
            if len(ids) < (shortest := max(grid_of(self._metadata.diffusion).offset, 1)):
                raise ApiError(f"The prompt has {len(ids)} tokens, and this model needs {shortest}.", param="prompt")
            if len(ids) >= self._longest:
                raise ApiError(
                    f"The prompt has {len(ids):,} tokens, which leaves no room in this server's maximum context length "
                    f"of {self._longest:,}. Shorten it.",
                    code="context_length_exceeded",
                )
            request = Request(
                ids, min(count, self._longest - len(ids)), len(requests), options, grammar, lead, expected
            )
            requests += [request._replace(number=request.number + index) for index in range(body.n)]
        return requests


def _rules(body: ChatBody) -> AnswerRules | None:
    """What a grammar must enforce, if anything. A call that the model chooses to make is free unless it is strict."""
    choice = body.tool_choice
    schema = body.response_format.required_schema()
    functions = [tool.function for tool in body.tools]
    if len({function.name for function in functions}) < len(functions):
        raise ApiError("Two tools have the same name. Rename one.", param="tools")
    if isinstance(choice, Tool):
        functions = [function for function in functions if function.name == choice.function.name]
    if not functions and choice not in ("auto", "none"):
        raise ApiError("tool_choice asks for a function that is not among the tools. Add it.", param="tool_choice")
    is_free = choice == "auto" and body.parallel_tool_calls and not any(function.strict for function in functions)
    if schema is None and (is_free or not functions):
        return None
    tools = {
        x.name: _parameters(x) if x.strict or choice != "auto" else Schema.of({"type": "object"}) for x in functions
    }
    if isinstance(choice, Tool):
        return AnswerRules("required", tools, is_parallel=False, schema=schema)
    return AnswerRules(choice, tools, body.parallel_tool_calls, schema)


def _parameters(function: Function) -> Schema:
    parameters = closed(function.parameters or {"properties": {}})
    if parameters.keywords["type"] != "object":
        raise ApiError(f"The parameters of {function.name} are no object. Give them that type.", param="tools")
    return parameters


def _with_objects_as_arguments(message: dict[str, Any]) -> dict[str, Any]:
    """Clients send back the broken JSON that a model once wrote. Templates need an object, so it is put into one."""

    def mended(call: Any) -> Any:
        function = call.get("function") if isinstance(call, dict) else None
        text = function.get("arguments") if isinstance(function, dict) else None
        if not isinstance(text, str) or not text.strip() or isinstance(parse_cell(text), Mapping):
            return call
        return call | {"function": call["function"] | {"arguments": {"invalid_json": text}}}

    calls = message.get("tool_calls")
    return message | {"tool_calls": list(map(mended, calls))} if isinstance(calls, list) else message
