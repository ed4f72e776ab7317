"""What a draft head notes of its base besides the weights. If these differ, it still works, but drafts worse."""

import dataclasses
import hashlib
import json
from typing import Any

from blockzoo.checkpoints.metadata import CheckpointMetadata

# Stored digests depend on this text, so it must never change.
_SAMPLE = "The quick brown fox didn't jump.\n\n    def f(x):\treturn 12345 + x  # Größe, ﬁne, cafe\u0301, 咖啡!"


def rope_settings(base: CheckpointMetadata) -> dict[str, Any]:
    """However config.json spells them, and with a family's own, such as `rope_interleave`."""
    settings = dataclasses.asdict(rope := base.config.rope)
    del settings["partial_rotary_factor"]  # None and 1 mean the same
    if rope.rope_type in ("default", "linear"):  # it follows the context length, and these types do not use it
        del settings["original_max_position_embeddings"]
    own = {name: x for name, x in vars(base.config).items() if name.startswith("rope_") and isinstance(x, int | float)}
    return settings | own


def tokenizer_digest(base: CheckpointMetadata) -> str | None:
    """A hash of the vocabulary, and of how a sample is split. How the files are laid out has no effect on it."""
    if not base.has_tokenizer:
        return None
    core = base.tokenizer.core
    behaviour = [core.get_vocab(), core.encode(_SAMPLE, add_special_tokens=False).ids]
    return hashlib.sha256(json.dumps(behaviour, sort_keys=True).encode()).hexdigest()


def differences(base: CheckpointMetadata, rope: dict[str, Any] | None, tokenizer: str | None) -> list[str]:
    """How `base` departs from what a head has recorded. An older head has recorded nothing."""
    found, now = [], rope_settings(base)
    changed = {name: was for name, was in (rope or {}).items() if now.get(name, was) != was}
    if changes := [f"{name} is {now[name]}, not {was}" for name, was in changed.items()]:
        found.append(f"other RoPE settings ({'; '.join(changes)})")
    if tokenizer and tokenizer_digest(base) not in (tokenizer, None):
        found.append("another tokenizer")
    return found
