"""The bodies of OpenAI's requests, and the form of its errors."""

from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field

from blockzoo.errors import BlockzooError
from blockzoo.files import parse_json_object
from blockzoo.options.generation import MAX_ALTERNATIVES, Penalty, SamplingOptions, Stops
from blockzoo.options.types import Count, Natural, NonNegative, Positive

MAX_CHOICES = 128  # of one request

Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]


class ApiError(BlockzooError):
    def __init__(self, message: str, status: int = 400, *, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    def as_json(self) -> dict[str, Any]:
        kinds = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
        kind = kinds.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}


class JsonObject(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class StreamOptions(JsonObject):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # padding against side channels, which changes no result


class NamedSchema(JsonObject):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # it always is
    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(JsonObject):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None

    def required_schema(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ApiError(
                "response_format has a json_schema if its type is that, and else none.", param="response_format"
            )
        return (
            self.json_schema.content if self.json_schema else {"type": "object"} if self.type == "json_object" else None
        )


class Body(JsonObject):
    """What all endpoints take. A field that is null counts as absent."""

    without_effect: ClassVar[set[str]] = {
        *("user", "metadata", "store", "service_tier", "safety_identifier"),
        *("prompt_cache_key", "prompt_cache_retention", "client_metadata"),
    }
    # These are not implemented, and are accepted with the value that changes nothing.
    neutral: ClassVar[dict[str, Any]] = {
        "logit_bias": {},
        "best_of": 1,
        "suffix": "",
        "min_p": 0,
        "modalities": ["text"],
    }

    model: str | None = None
    temperature: NonNegative = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    seed: int | None = None
    stop: Stops = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # Beyond OpenAI's fields
    top_k: Annotated[int, Field(ge=-1)] = 0  # vLLM's clients send -1 for all
    repetition_penalty: Positive = 1
    threshold: NonNegative = SamplingOptions.threshold
    ignore_eos: bool = False

    @property
    def answers(self) -> int:
        return 1

    @classmethod
    def read(cls, content: bytes) -> Self:
        given = parse_json_object(content, "The request's body", "Mend it.")
        fields = {
            name: value
            for name, value in given.items()
            if name not in cls.without_effect and value not in (None, cls.neutral.get(name))
        }
        return cls.checked(fields)

    @classmethod
    def checked(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except pydantic.ValidationError as error:
            problem = error.errors(include_input=False)[0]
            name = ".".join(map(str, problem["loc"]))[:100]
            if problem["type"] == "extra_forbidden":
                raise ApiError(
                    f"{name} is not supported. Leave it out.", param=name, code="unsupported_parameter"
                ) from None
            raise ApiError(
                f"{name}: {problem['msg']}.", param=str(problem["loc"][0]) if problem["loc"] else None
            ) from None


class ChoicesBody(Body):
    max_tokens: Count | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    response_format: ResponseFormat = ResponseFormat(type="text")

    @property
    def answers(self) -> int:
        return self.n


class CompletionBody(ChoicesBody):
    prompt: str | Annotated[list[str] | list[int] | list[list[int]], Field(min_length=1)]
    max_tokens: Natural = 16  # OpenAI's default
    logprobs: Alternatives | None = None
    echo: bool = False

    @property
    def prompts(self) -> list[Any]:
        return [self.prompt] if isinstance(self.prompt, str) or isinstance(self.prompt[0], int) else self.prompt

    @property
    def answers(self) -> int:
        return self.n * len(self.prompts)


class Function(JsonObject):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(JsonObject):
    type: Literal["function"]
    function: Function


class ChatBody(ChoicesBody):
    neutral: ClassVar = Body.neutral | {"echo": False}

    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    chat_template_kwargs: dict[str, Any] = {}
