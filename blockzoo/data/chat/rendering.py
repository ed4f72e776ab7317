"""Render a chat, in a spelling of its tool calls that the template takes, and see what the template has left out."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

from blockzoo.data.chat.marks import MarkedChat, Part, Place
from blockzoo.data.chat.template import ChatTemplate, RefusedMessages
from blockzoo.data.rows.cells import opens_object, parse_cell, to_json
from blockzoo.data.rows.messages import HELD_RESULT, Message, ReadMessage
from blockzoo.data.rows.tools import Call, as_function, with_parameters

_AS_GIVEN = object()


class ToolFormat(NamedTuple):
    """One spelling of tools and calls, on which templates disagree. `all` yields that of `transformers` first."""

    wraps_tools: bool  # a bare definition is put inside {"type": "function", "function": ...}
    flat_calls: bool  # a call's name and arguments stand in the call itself
    text_arguments: bool  # arguments are JSON text, and not an object
    no_content: object  # the content of an answer that has none: as given, with null left out, or "", or None

    @classmethod
    def all(cls) -> Iterator["ToolFormat"]:
        either = (False, True)
        return (cls(*choice) for choice in product(either, either, either, (_AS_GIVEN, "", None)))

    def of_variables(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        if self.wraps_tools and variables.get("tools"):
            return {**variables, "tools": list(map(as_function, variables["tools"]))}
        return variables

    def of_message(self, message: Message) -> Message:
        spelled = dict(message)
        if "tool_calls" not in message:
            return spelled | {"content": message["content"] or ""}
        if self.no_content is not _AS_GIVEN:
            spelled["content"] = message["content"] or self.no_content
        elif message["content"] is None:
            del spelled["content"]
        return spelled | {"tool_calls": list(map(self._of_call, message["tool_calls"]))}

    def _of_call(self, call: Call) -> Call:
        arguments = parse_cell(call["function"]["arguments"])
        if self.text_arguments and not isinstance(arguments, str):
            arguments = to_json(arguments)
        function = call["function"] | {"arguments": arguments}
        if self.flat_calls:
            return {key: value for key, value in call.items() if key != "function"} | function
        return call | {"function": function}


class Rendering:
    """A chat as text, with the place of each of its parts."""

    def __init__(
        self, template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any], *, as_prompt: bool
    ) -> None:
        self._template = template
        self._messages = messages
        self._variables = variables
        self._as_prompt = as_prompt
        self.text = template.render(messages, variables, add_generation_prompt=as_prompt)
        try:
            self._mark(as_prompt, marks_names=True)
        except RefusedMessages:
            self._mark(as_prompt, marks_names=False)

    @property
    def parts(self) -> list[Part]:
        return self._marked.parts

    def lost(self) -> Iterator[Part]:
        """The parts that the template has not written whole."""
        for number, part in enumerate(self.parts):
            if number not in self.places or not self.places[number].is_whole:
                yield part

    def last_written(self) -> int:
        """The message of the last part in the text. Gemma writes an answer's text after the results of its calls."""
        return self.parts[max(self.places, key=self.places.__getitem__)].message if self.places else -1

    def is_changed_by(self, change: Callable[[Message], Message]) -> bool:
        """Whether applying `change` to each message changes the rendered text."""
        changed = list(map(change, self._messages))
        try:
            return self._template.render(changed, self._variables, add_generation_prompt=self._as_prompt) != self.text
        except RefusedMessages:
            return True

    def text_of_first(self, count: int, *, as_prompt: bool) -> str:
        """The first `count` messages, rendered alone. That need not be a prefix of the whole."""
        return self._template.render(self._messages[:count], self._variables, add_generation_prompt=as_prompt)

    def places_in_first(self, count: int, text: str, *, as_prompt: bool) -> dict[int, Place]:
        """The places of the parts in what `text_of_first` returned."""
        marked = self._template.render(self._marked.messages[:count], self._variables, add_generation_prompt=as_prompt)
        return self._marked.places(marked, text)

    def _mark(self, as_prompt: bool, *, marks_names: bool) -> None:
        self._marked = MarkedChat(self._messages, self.text, marks_names=marks_names)
        self.places = self.places_in_first(len(self._messages), self.text, as_prompt=as_prompt)


def render_chat(
    template: ChatTemplate, messages: Sequence[Message], variables: Mapping[str, Any], *, as_prompt: bool = False
) -> Rendering:
    """The first rendering that holds every tool call, or else the one that holds the most of them."""
    names = template.names(variables)
    if "tool_responses" in names:
        messages = list(map(_as_held, messages))
    if "parameters" in names and "input_schema" not in names and isinstance(variables.get("tools"), list):
        variables = {**variables, "tools": list(map(with_parameters, variables["tools"]))}
    tried = []
    refusals = []
    renderings = []
    for spelling in ToolFormat.all():
        spelled = list(map(spelling.of_message, messages)), spelling.of_variables(variables)
        if spelled in tried:  # so a chat without tools is rendered in one spelling only
            continue
        tried.append(spelled)
        try:
            rendering = Rendering(template, *spelled, as_prompt=as_prompt)
        except RefusedMessages as refusal:
            refusals.append(refusal)
            continue
        if not _faults(rendering, messages):
            return rendering
        renderings.append(rendering)
    if not renderings:
        raise refusals[0]
    return min(renderings, key=lambda rendering: _faults(rendering, messages))


def _as_held(message: Message) -> Message:
    """Tags a result from `tool_responses` to be passed on as given, if it has a name by which to find its place."""
    held = message.held if isinstance(message, ReadMessage) else None
    is_named = held and isinstance(held["name"], str) and held["name"].strip()
    return {**message, HELD_RESULT: held} if is_named else message


def _faults(rendering: Rendering, messages: Sequence[Message]) -> int:
    """Counts what is lost of the calls, and arguments that were JSON text and came out as Python prints a dict."""
    given = (call["function"]["arguments"] for message in messages for call in message.get("tool_calls", ()))
    printed = next((repr(parse_cell(text)) for text in given if opens_object(text) and '"' in text), None)
    is_printed = printed is not None and printed in rendering.text
    return sum(part.kind in ("name", "argument") for part in rendering.lost()) + is_printed
