"""Where a checkpoint keeps its chat templates, and its tokenizer's files as an export holds them."""

import json
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

from blockzoo.errors import BlockzooError
from blockzoo.files import parse_json_object

_SETTINGS = "tokenizer_config.json"
_LEGACY = "chat_template.json"
_DEFAULT = "chat_template.jinja"
_BUILT_IN = {file.stem: file for file in Path(__file__).with_name("templates").glob("*.jinja")}
_PATH_KEYS = ("name_or_path", "_name_or_path")  # transformers records there, and in keys like vocab_file, what it read


def template_sources(files: Mapping[str, bytes], settings: Mapping[str, Any], source: str) -> dict[str, str]:
    """Each template by its name. As in transformers, files beat the key in the settings, which may hold several."""
    legacy = parse_json_object(files[_LEGACY], f"{source}/{_LEGACY}") if _LEGACY in files else {}
    given = legacy.get("chat_template") or settings.get("chat_template")
    if isinstance(given, list) and all(isinstance(entry, dict) for entry in given):
        given = {entry.get("name"): entry.get("template") for entry in given}
    named: dict[Any, Any] = given if isinstance(given, dict) else {"default": given}
    sources = {} if _DEFAULT in files else dict(named)
    for name, content in files.items():
        if name.endswith(".jinja"):
            key = "default" if name == _DEFAULT else PurePosixPath(name).stem
            sources[key] = content.decode("utf-8-sig", errors="replace")
    sources = {name: text for name, text in sources.items() if text}
    if not all(isinstance(text, str) for text in sources.values()):
        raise BlockzooError(f"The chat template of {source} is not text. Download its files again.")
    return sources


def replaced(files: Mapping[str, bytes], template: str) -> dict[str, bytes]:
    """The files with a built-in template, or the one in this file, in place of all their own."""
    try:
        text = _BUILT_IN.get(template, Path(template).expanduser()).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise BlockzooError(
            f"--chat-template cannot be read ({error}). Give a Jinja file in UTF-8, or {' or '.join(_BUILT_IN)}."
        ) from None
    if "messages" not in text or text.lstrip().startswith(('{"', "{\n", "{\r")):
        raise BlockzooError(f"{template} is no chat template. Give a file that holds only the template, in Jinja.")
    others = {name: content for name, content in files.items() if name != _LEGACY and not name.endswith(".jinja")}
    return others | {_DEFAULT: text.encode()}


def for_export(files: Mapping[str, bytes], source: str, *, has_own_type: bool) -> dict[str, bytes]:
    """The files with each template in one place, since engines differ in which they prefer, and with no local path."""
    files = dict(files)
    stored = parse_json_object(files[_SETTINGS], f"{source}/{_SETTINGS}") if _SETTINGS in files else {}
    settings = {key: value for key, value in stored.items() if not _is_path(key, value)}
    # This class follows tokenizer.json, as blockzoo does. No export carries a tokenizer's own code. And transformers
    # corrects a wrongly declared class by the model_type, which it cannot do under one that it does not know.
    if "tokenizer.json" in files and (settings.pop("auto_map", None) or has_own_type):
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
    if _LEGACY in files or any(name.endswith(".jinja") for name in files):
        for name, text in template_sources(files, settings, source).items():
            file = _DEFAULT if name == "default" else f"additional_chat_templates/{PurePosixPath(str(name)).name}.jinja"
            files.setdefault(file, text.encode())
        files.pop(_LEGACY, None)
        settings.pop("chat_template", None)
    if settings != stored:
        files[_SETTINGS] = json.dumps(settings, indent=2).encode()
    return files


def _is_path(key: str, value: Any) -> bool:
    return isinstance(value, str) and (key in _PATH_KEYS or key.endswith("_file"))
