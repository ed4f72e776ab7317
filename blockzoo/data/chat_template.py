"""Chat templates, rendered in a sandbox with the helpers that `transformers` gives them."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from blockzoo.errors import BlockzooError

Message = Mapping[str, Any]


class ChatTemplate:
    def __init__(self, text: str, special_tokens: Mapping[str, str], now: datetime) -> None:
        """`now` is fixed, so that two renderings of a chat agree."""
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        names = {**special_tokens, "raise_exception": _raise_exception, "strftime_now": now.strftime}
        try:
            self._template = environment.from_string(text, globals=names)
        except jinja2.TemplateSyntaxError as error:
            raise BlockzooError(f"The chat template is broken at line {error.lineno}: {error} Mend it.") from None

    def render(self, messages: Sequence[Message], *, add_generation_prompt: bool = False, **variables: Any) -> str:
        variables = {"tools": None, "documents": None, **variables}
        try:
            return self._template.render(variables, messages=messages, add_generation_prompt=add_generation_prompt)
        except Exception as error:  # a template is a program, and can fail in any way
            raise BlockzooError(
                f"The chat template refused the messages ({error}). Change them to what the model expects."
            ) from None


class _GenerationTag(Extension):
    """Accepts the {% generation %} tag, which some templates put around answers. Its body is rendered unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson` filter, which would escape HTML and sort keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
