"""The bodies of OpenAI's requests, and the form of its errors."""

from typing import Annotated, Any, ClassVar, Literal, Self

import pydantic
from pydantic import BaseModel, ConfigDict, Field

from blockzoo.errors import BlockzooError
from blockzoo.files import parse_json_object
from blockzoo.options.generation import MAX_ALTERNATIVES, SamplingOptions, Stops
from blockzoo.options.types import Count, NonNegative, Positive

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


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class StreamOptions(_Object):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None  # padding against side channels, which changes no result


class NamedSchema(_Object):
    name: str | None = None
    description: str | None = None
    strict: bool | None = None  # it always is
    content: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Object):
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


class Body(_Object):
    """What both endpoints take. A field that is null counts as absent."""

    without_effect: ClassVar = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
    # These are not implemented, and are accepted with the value that changes nothing.
    neutral: ClassVar = {
        "frequency_penalty": 0,
        "presence_penalty": 0,
        "logit_bias": {},
        "best_of": 1,
        "echo": False,
        "suffix": "",
        "min_p": 0,
        "modalities": ["text"],
    }

    model: str | None = None
    max_tokens: Count | None = None
    temperature: NonNegative = 1
    top_p: Annotated[float, Field(ge=0, le=1)] = 1
    seed: int | None = None
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    stop: Stops = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: ResponseFormat = ResponseFormat(type="text")
    # Beyond OpenAI's fields
    top_k: Annotated[int, Field(ge=-1)] = 0  # vLLM's clients send -1 for all
    repetition_penalty: Positive = 1
    threshold: NonNegative = SamplingOptions.threshold

    @classmethod
    def read(cls, content: bytes) -> Self:
        given = parse_json_object(content, "The request's body", "Mend it.")
        fields = {
            name: value
            for name, value in given.items()
            if name not in cls.without_effect and value not in (None, cls.neutral.get(name))
        }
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


class CompletionBody(Body):
    prompt: str | Annotated[list[str] | list[int] | list[list[int]], Field(min_length=1)]
    logprobs: Alternatives | None = None


class Function(_Object):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(_Object):
    type: Literal["function"]
    function: Function


class ChatBody(Body):
    messages: Annotated[list[dict[str, Any]], Field(min_length=1)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: list[Tool] = []
    tool_choice: Literal["auto", "none", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
