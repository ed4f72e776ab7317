"""A request to OpenAI's Responses API, which is answered as the chat that it spells. The server stores no response."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from blockzoo.options.types import Count
from blockzoo.serving.protocol import ApiError, Body, ChatBody, JsonObject

Item = dict[str, Any]

_STATEFUL = ("previous_response_id", "conversation", "prompt")


class Reasoning(JsonObject):
    effort: str | None = None
    summary: str | None = None  # the reasoning itself is returned


class Text(JsonObject):
    format: dict[str, Any] = Field(default={"type": "text"})
    verbosity: str | None = None  # a hint, which no template reads


class ResponsesBody(Body):
    neutral: ClassVar = Body.neutral | {"background": False, "truncation": "disabled", "top_logprobs": 0}

    input: str | Annotated[list[Item], Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: list[Item] = Field(default=[])
    tool_choice: str | Item = "auto"
    parallel_tool_calls: bool = True
    reasoning: Reasoning = Reasoning()
    text: Text = Text()
    include: list[Literal["reasoning.encrypted_content"]] = Field(default=[])  # it comes as plain text instead
    chat_template_kwargs: dict[str, Any] = Field(default={})

    @classmethod
    def checked(cls, fields: dict[str, Any]) -> "ResponsesBody":
        if name := next((name for name in _STATEFUL if name in fields), None):
            raise ApiError(
                f"This server stores nothing, so it takes no {name}. Send the whole conversation as input.", param=name
            )
        return super().checked(fields)

    def as_chat(self) -> ChatBody:
        items = [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input
        system = [{"role": "system", "content": self.instructions}] if self.instructions else []
        kind, schema = _typed(self.text.format)
        fields = {name: getattr(self, name) for name in Body.model_fields}
        fields |= {
            "messages": _messages(system + items),
            "max_tokens": self.max_output_tokens,
            "tools": list(map(_function, self.tools)),
            "tool_choice": self.tool_choice if isinstance(self.tool_choice, str) else _function(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort,
            "response_format": {"type": kind, "json_schema": schema or None},
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        return ChatBody.checked(fields)


def _messages(items: list[Item]) -> list[Item]:
    """An answer's reasoning, text and calls are items of their own here, and one message in a chat."""
    messages: list[Item] = []
    names: dict[str, str] = {}  # of the functions, by the ids of their calls

    def answer(*later_parts: str) -> Item:
        """The answer that the next part belongs to: the last one, unless that has got further."""
        if not messages or messages[-1].get("role") != "assistant" or any(key in messages[-1] for key in later_parts):
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        match item:
            case {"type": "reasoning"}:
                parts = item.get("content") or item.get("summary")
                texts = (
                    (part.get("text") for part in parts if isinstance(part, dict)) if isinstance(parts, list) else ()
                )
                answer("reasoning_content", "content", "tool_calls")["reasoning_content"] = "".join(map(str, texts))
            case {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}:
                call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
                answer().setdefault("tool_calls", []).append(call)
                names[str(call_id)] = name
            case {"type": "function_call_output", "call_id": call_id, "output": output}:
                messages.append(
                    {"role": "tool", "tool_call_id": call_id, "name": names.get(str(call_id)), "content": output}
                )
            case {"role": "system" | "developer", "content": content} if [x["role"] for x in messages] == ["system"]:
                # Many templates take only one system message.
                messages[0]["content"] = [*_parts(messages[0]["content"]), *_parts("\n\n"), *_parts(content)]
            case {"role": "assistant", "content": content}:
                answer("content")["content"] = content
            case {"role": role, "content": content}:
                messages.append({"role": "system" if role == "developer" else role, "content": content})
            case _:
                raise ApiError(
                    f"input has an item of the type {str(item.get('type'))[:50]!r} that cannot be read. Send whole "
                    "messages, reasoning, function calls and their outputs.",
                    param="input",
                )
    return messages


def _parts(content: Any) -> list[Any]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _function(tool: Item) -> Item:
    kind, function = _typed(tool)
    if kind != "function":
        raise ApiError(f"This server runs no tool of the type {str(kind)[:50]!r}. Offer functions.", param="tools")
    return {"type": kind, "function": function}


def _typed(item: Item) -> tuple[Any, Item]:
    """The item's type, and its other fields, which a chat puts one level deeper."""
    return item.get("type"), {key: value for key, value in item.items() if key != "type" and value is not None}
