"""Options whose value is a function: a built-in one's name, `module:function`, or in Python the function itself."""

import sys
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import WrapValidator

from blockzoo.errors import BlockzooError, suggestion


class FunctionError(BlockzooError):
    """A user's function has failed, in every process. If that was between two steps, the run can still be saved."""


class PassedFunction(str):
    """The name that a run records for a function from Python, together with that function."""

    function: Callable[..., Any]

    def __deepcopy__(self, _: object) -> Self:
        return self  # the function may be an object that holds a whole model


def _named(given: Any, as_text: Callable[[Any], str | None]) -> str | None:
    if not callable(given):
        return given if isinstance(given, PassedFunction) else as_text(given)
    owner = given if hasattr(given, "__qualname__") else type(given)
    name = PassedFunction(f"{owner.__module__}:{owner.__qualname__}")
    name.function = given
    return name


Function = Annotated[str | None, WrapValidator(_named)]


def find_function(name: str, built_in: Mapping[str, Callable[..., Any]], flag: str) -> Callable[..., Any]:
    if isinstance(name, PassedFunction):
        return name.function
    if name in built_in:
        return built_in[name]
    module, _, attribute = name.partition(":")
    if not (module and attribute):
        raise BlockzooError(f"Unknown {flag} {name!r}. {suggestion(name, built_in)} Your own is module:function.")
    if (here := str(Path.cwd())) not in sys.path:  # a command's path lacks it, unlike that of `python`
        sys.path.append(here)
    try:
        function = getattr(import_module(module), attribute)
    except Exception as error:  # importing runs the user's code
        raise BlockzooError(
            f"{flag} {name} cannot be imported ({error!r}). "
            "Name a module that is installed or in this folder, without .py, and a function in it."
        ) from error
    if not callable(function):
        raise BlockzooError(f"{flag} {name} is no function, but a value of type {type(function).__name__}. Name one.")
    return function
