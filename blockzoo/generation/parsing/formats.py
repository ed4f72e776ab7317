"""How a model spells reasoning and calls in its answers. Its chat template shows that when it renders a sample."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from blockzoo.data.chat.rendering import render_chat
from blockzoo.data.rows.cells import parse_cell
from blockzoo.data.rows.formats import Chat
from blockzoo.data.rows.messages import Message
from blockzoo.data.rows.tools import as_function, with_parameters
from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError
from blockzoo.generation.parsing.calls import FAMILIES, Call, CallFormat, Tools
from blockzoo.generation.parsing.literals import Cursor
from blockzoo.generation.parsing.schemas import Schema
from blockzoo.generation.results import Generation


class ReasoningFormat(NamedTuple):
    opening: str
    closing: str
    # With channels, an answer is several messages. These head or end the others, and the first heads the content.
    channel_marks: tuple[str, ...] = ()


_CHANNEL_MARKS = (
    "<|channel|>final<|message|>",
    "<|channel|>final <|constrain|>json<|message|>",
    "<|channel|>commentary<|message|>",
    "<|end|>",
    "<|start|>assistant",
)
_THINK = ReasoningFormat("<think>", "</think>")
_REASONING = (
    ReasoningFormat("<|channel|>analysis<|message|>", "<|end|><|start|>assistant", _CHANNEL_MARKS),  # gpt-oss
    ReasoningFormat("<|channel>thought", "<channel|>"),  # Gemma 4
    ReasoningFormat("[THINK]", "[/THINK]"),  # Mistral
    _THINK,
)

_SAMPLE = "sample123"  # as long as the id that Mistral's templates want for a call
_SAMPLE_TOOL = {"name": _SAMPLE, "description": "", "parameters": {"type": "object", "properties": {}}}
_SAMPLE_CALL = {"id": _SAMPLE, "type": "function", "function": {"name": _SAMPLE, "arguments": {"x": 1}}}
_QUESTION = {"role": "user", "content": "Any news?"}
_OFFER = {"tools": [as_function(_SAMPLE_TOOL)]}


class AnswerFormat:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    @cached_property
    def own_reasoning(self) -> ReasoningFormat | None:
        """The format of reasoning that the template writes or the vocabulary has tags for."""
        shown = self._answer({"content": "Hello", "reasoning_content": _SAMPLE}) + self._rendered([_QUESTION], {})
        return next((form for form in _REASONING if self._knows(form.opening, shown)), None)

    @property
    def reasoning(self) -> ReasoningFormat:
        """A model without a format of its own may have been taught the commonest."""
        return self.own_reasoning or _THINK

    @cached_property
    def calls(self) -> tuple[CallFormat, ...]:
        """The formats that the template writes. If it writes no call, those whose tag it or the vocabulary has."""
        families = FAMILIES.values()
        if self._writes_calls:
            return next((forms for forms in families if _reads_sample(forms[0], self._sample_call)), ())
        return next((forms for forms in families if self._knows(forms[0].openings[0], self._sample_prompt)), ())

    def require_calls(self) -> None:
        if not self.calls:
            raise BlockzooError(
                "This model's chat template has no format of tool calls that blockzoo knows. Leave the tools out, "
                "or teach the model one: train it with --chat-template chatml-tools."
            )

    def as_rendered(self, chat: Chat) -> Chat:
        """The chat, with any tools and calls that the template would leave out of a prompt put into its messages."""
        tools = chat.variables.get("tools")
        if not (tools and self.calls):
            return chat
        messages = chat.messages if self._writes_calls else list(map(self._with_calls_as_text, chat.messages))
        if self._lists_tools:
            return replace(chat, messages=messages)
        has_system = bool(messages) and messages[0]["role"] == "system"
        system = messages[0] if has_system else {"role": "system", "content": ""}
        others = {name: value for name, value in chat.variables.items() if name != "tools"}
        return replace(chat, messages=[self._with_tools(system, tools), *messages[has_system:]], variables=others)

    def for_template(self, answer: Generation) -> Message:
        """An answer as a later rendering needs it: in its parts if the template writes those, or else as its text."""
        if (message := answer.message) is None:
            return {"role": "assistant", "content": answer.text}
        loses_reasoning = "reasoning_content" in message and not self._writes_reasoning
        if "tool_calls" in message and self._writes_calls:
            if not loses_reasoning:
                return message
            thought = self.reasoning.opening + message["reasoning_content"] + self.reasoning.closing
            return {
                "role": "assistant",
                "content": thought + (message["content"] or ""),
                "tool_calls": message["tool_calls"],
            }
        is_cut_in_reasoning = not message["content"] and not self.reasoning.channel_marks
        if loses_reasoning or "tool_calls" in message or is_cut_in_reasoning:
            return {"role": "assistant", "content": answer.text}
        return message

    @cached_property
    def _sample_prompt(self) -> str:
        return self._rendered([_QUESTION], _OFFER)

    @cached_property
    def _sample_call(self) -> str:
        return self._answer({"content": "", "tool_calls": [_SAMPLE_CALL]})

    @property
    def _writes_calls(self) -> bool:
        return _SAMPLE in self._sample_call

    @cached_property
    def _writes_reasoning(self) -> bool:
        """Gemma 4 writes it only before calls."""
        answers = {"content": "Hello"}, {"content": "", "tool_calls": [_SAMPLE_CALL]}
        return any("Hmm" in self._answer({**answer, "reasoning_content": "Hmm"}) for answer in answers)

    @property
    def _lists_tools(self) -> bool:
        return _SAMPLE in self._sample_prompt

    @cached_property
    def _tools_key(self) -> str | None:
        """The key of a system message from which the template takes tools as text, as Phi-4's does."""
        systems = {key: {"role": "system", "content": "", key: _SAMPLE} for key in ("tools", "functions")}
        return next(
            (key for key, system in systems.items() if _SAMPLE in self._rendered([system, _QUESTION], {})), None
        )

    def _with_tools(self, system: Message, tools: Sequence[Mapping]) -> Message:
        listed = json.dumps([as_function(tool)["function"] for tool in tools], ensure_ascii=False, default=str)
        if self._tools_key:
            return {**system, self._tools_key: listed}
        return {**system, "content": f"{system['content']}\n\nYou can call these tools: {listed}".lstrip()}

    def _with_calls_as_text(self, message: Message) -> Message:
        if "tool_calls" not in message:
            return message
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": (message["content"] or "") + self.calls[0].write(calls_of(message))}

    def _knows(self, opening: str, shown: str) -> bool:
        tag = re.match(r"<[^>]+>|\[\w+\]", opening)
        return bool(tag and (tag[0] in shown or tag[0] in self._tokenizer.added_tokens.values()))

    def _answer(self, answer: Mapping[str, Any]) -> str:
        """What the template writes for this answer, after the prompt."""
        whole = self._rendered([_QUESTION, {"role": "assistant", **answer}], _OFFER)
        prompt = self._sample_prompt
        return whole.removeprefix(prompt) if whole.startswith(prompt) else whole.rpartition(_QUESTION["content"])[2]

    def _rendered(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        as_prompt = messages[-1]["role"] == "user"
        with suppress(BlockzooError):  # a real prompt gets the message
            return render_chat(self._tokenizer.require_template(), messages, variables, as_prompt=as_prompt).text
        return ""


@lru_cache(4)
def answer_format(tokenizer: Tokenizer) -> AnswerFormat:
    return AnswerFormat(tokenizer)


def tools_of(chat: Chat) -> Tools:
    """The tools that a chat offers. A row of data may describe them in its text, and then they are those it calls."""
    given = chat.variables.get("tools") or [{"name": name} for name in chat.called]
    tools = [tool for tool in given if isinstance(tool, Mapping)] if isinstance(given, list | tuple) else []
    functions = [as_function(with_parameters(tool))["function"] for tool in tools]
    named = [x for x in functions if isinstance(x, Mapping) and isinstance(x.get("name"), str)]
    return {x["name"]: Schema.of(x["parameters"] if isinstance(x.get("parameters"), Mapping) else {}) for x in named}


def calls_of(message: Message) -> list[Call]:
    """Arguments that are raw text, and no JSON, count as one named `input`."""
    functions = (call["function"] for call in message.get("tool_calls", ()))
    parsed = ((function["name"], parse_cell(function["arguments"])) for function in functions)
    return [Call(name, dict(given) if isinstance(given, Mapping) else {"input": given}) for name, given in parsed]


def _reads_sample(form: CallFormat, answer: str) -> bool:
    starts = [0] if form.is_bare else [answer.find(opening) for opening in form.openings if opening in answer]
    with suppress(ValueError):
        return any(form.read_first(Cursor(answer, at), {_SAMPLE: Schema.of({})}).arguments == {"x": 1} for at in starts)
    return False
