"""The process in which chat templates run. It is started as a script, and imports nothing of blockzoo.

A template is a program that comes with a checkpoint. Jinja's sandbox keeps it away from Python and from files, but not
from looping for ever or filling memory. The operating system does that, by limits on this process.

Each line of standard input is a request in JSON, and gets one line in reply.
"""

import json
import signal
import sys
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import jinja2
from jinja2 import nodes
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_BYTES = 2**29
MAX_OUTPUT = 2**25  # characters


class _GenerationTag(Extension):
    """Accepts the {% generation %} tag, which some templates put around answers. Its body is rendered unchanged."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@jinja2.pass_context
def _to_json(
    context: Context,
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's `tojson` filter, which would escape HTML and sort keys."""
    if isinstance(value, str) and value in context["json texts"]:
        return value
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


@lru_cache(16)
def _compiled(source: str) -> tuple[jinja2.Template, list[str]]:
    """The template, with the helpers that `transformers` gives it, and the variables and keys that it mentions."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    environment.filters["tojson"] = _to_json
    tree = environment.parse(source)
    names = {node.name for node in tree.find_all(nodes.Name) if node.ctx == "load"}
    names |= {node.attr for node in tree.find_all(nodes.Getattr)}
    names |= {node.value for node in tree.find_all(nodes.Const) if str(node.value).isidentifier()}
    return environment.from_string(tree, globals={"raise_exception": _raise_exception}), list(names)


def _reply(request: dict[str, Any]) -> dict[str, Any]:
    try:
        template, names = _compiled(request["source"])
    except jinja2.TemplateSyntaxError as error:
        return {"broken": f"is broken at line {error.lineno}: {error}"}
    except (RecursionError, SyntaxError):  # Jinja's parser recurses, and Python limits the code that it is turned into
        return {"broken": "nests deeper than the limit of about 50 brackets or 20 loops."}
    if "variables" not in request:
        return {"names": names}
    helpers = {"strftime_now": datetime.fromisoformat(request["now"]).strftime}
    # No template can name this variable, since it holds a space.
    text = template.render(helpers | request["variables"] | {"json texts": set(request["json_texts"])})
    if len(text) > MAX_OUTPUT:
        return {"broken": f"writes more than the limit of {MAX_OUTPUT:,} characters."}
    return {"text": text}


def _serve() -> None:
    if is_limited := sys.platform == "linux":
        import resource

        present = [limit for limit in resource.getrlimit(resource.RLIMIT_AS) if limit != resource.RLIM_INFINITY]
        resource.setrlimit(resource.RLIMIT_AS, (min([MAX_BYTES, *present]),) * 2)
    for line in sys.stdin.buffer:
        try:
            request = json.loads(line)
            if is_limited:  # the timer's signal ends the process, even in the middle of a call into C
                signal.setitimer(signal.ITIMER_PROF, request["seconds"])
            reply = json.dumps(_reply(request))
        except MemoryError:
            reply = json.dumps({"broken": f"needs more than the limit of {MAX_BYTES // 2**20} MiB of memory."})
        except Exception as error:  # a template can fail in any way
            reply = json.dumps({"refused": str(error)[:500]})
        sys.stdout.write(reply + "\n")
        sys.stdout.flush()


if __name__ == "__main__":
    _serve()
