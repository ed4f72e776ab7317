"""--config: a YAML file whose keys are the flags of `train`."""

from pathlib import Path
from typing import Any

import yaml

from blockzoo.errors import BlockzooError, suggestion
from blockzoo.options.data import join_columns
from blockzoo.options.keywords import field_names, flag, refuse_unsupported_mode
from blockzoo.options.training import TRAINING_GROUPS

_KEYS = {"model", "data", "output_dir", "eval_data", *field_names(*TRAINING_GROUPS)}
# Either flag of a pair overrides both keys.
_ALTERNATIVES = ({"max_steps", "epochs"}, {"head_steps", "head_epochs"}, {"eval_data", "eval_fraction"})


def with_config(arguments: list[str]) -> list[str]:
    """Returns the command-line arguments, plus a flag for each key of the --config file that they do not override."""
    given = {}
    for argument, following in zip(arguments, [*arguments[1:], ""], strict=True):
        if argument.startswith("--"):
            name, _, value = argument[2:].partition("=")
            given[name.replace("-", "_")] = value or following
    if not given.get("config") or "help" in given:
        return arguments
    overridden = set(given).union(*(pair for pair in _ALTERNATIVES if pair & given.keys()))
    settings = _read(Path(given["config"]).expanduser())
    return arguments + [
        word for key, value in settings.items() if key not in overridden for word in _as_flags(key, value)
    ]


def _read(path: Path) -> dict[str, Any]:
    """The file's settings. It is also parsed into YAML nodes, which keep line numbers and duplicate keys."""
    try:
        content = path.read_bytes()
        settings = yaml.safe_load(content)
        node = yaml.compose(content, yaml.SafeLoader)
    except OSError as error:
        raise BlockzooError(f"The config file {path} cannot be read ({error.strerror}). Check the path.") from None
    except (yaml.YAMLError, RecursionError) as error:
        raise BlockzooError(f"{path} is not valid YAML ({' '.join(str(error).split())}). Mend it.") from None
    if not isinstance(settings, dict) or node is None:
        raise BlockzooError(f"{path} must hold 'key: value' lines, such as 'learning_rate: 1e-4'.")
    seen = set()
    for key, _ in node.value:
        name = _normalise_key(key.value)
        place = f"{path}, line {key.start_mark.line + 1}"
        if name not in _KEYS:
            refuse_unsupported_mode(name)
            raise BlockzooError(f"{place}: unknown key {key.value!r}. {suggestion(name, _KEYS)}")
        if name in seen:
            raise BlockzooError(f"{place}: {name} is set twice. Keep one.")
        seen.add(name)
    return {_normalise_key(key): value for key, value in settings.items()}


def _normalise_key(name: object) -> str:
    return str(name).replace("-", "_")


def _as_flags(key: str, value: Any) -> list[str]:
    if isinstance(value, dict):
        value = join_columns(value)
    values = value if isinstance(value, list) else [] if value is None else [value]
    if any(isinstance(item, list | dict) for item in values):
        raise BlockzooError(f"{key} in the config file must be a value or a flat list.")
    return [f"{flag(key)}={item}" for item in values]
