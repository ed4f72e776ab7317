"""The fingerprint that a draft head records of its base model, to detect a different base later."""

import dataclasses
import hashlib
import json
import logging
from dataclasses import dataclass
from typing import Any

from flax import nnx

from blockzoo.adapters.dflash import Frozen
from blockzoo.adapters.lora import Adapter
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.errors import BlockzooError
from blockzoo.layers.base import as_stored
from blockzoo.models.language_model import LanguageModel
from blockzoo.ops.quantized import checksum_of
from blockzoo.sharding.parameters import named_variables

log = logging.getLogger(__name__)

# Stored digests depend on this text, so it must never change.
_SAMPLE = "The quick brown fox didn't jump.\n\n    def f(x):\treturn 12345 + x  # Größe, ﬁne, cafe\u0301, 咖啡!"


@dataclass(frozen=True, kw_only=True)
class BaseRecord:
    base: str | None  # the base's Hub id, for messages
    base_checksum: str
    # Older heads lack these two, and older releases ignore them.
    base_rope: dict[str, Any] | None = None
    base_tokenizer: str | None = None  # a digest

    @staticmethod
    def of(model: LanguageModel) -> "BaseRecord":
        base = CheckpointMetadata.of(model)
        return BaseRecord(
            base=base.hub_id,
            base_checksum=checksum(model),
            base_rope=rope_settings(base),
            base_tokenizer=tokenizer_digest(base),
        )

    def warn_of_differences(self, base: CheckpointMetadata, head: str, *, has_same_weights: bool = True) -> None:
        """Warns if `base` differs from the recorded one. The head still works, but fewer drafts are accepted."""
        found = [] if has_same_weights else ["other weights"]
        now = rope_settings(base)
        changed = {name: was for name, was in (self.base_rope or {}).items() if now.get(name, was) != was}
        if changes := [f"{name} is {now[name]}, not {was}" for name, was in changed.items()]:
            found.append(f"other RoPE settings ({'; '.join(changes)})")
        if self.base_tokenizer and tokenizer_digest(base) not in (self.base_tokenizer, None):
            found.append("another tokenizer")
        if found:
            log.warning(
                "%s has %s than the base that the head %s was trained for. The output is still the model's own, "
                "but fewer drafts may be accepted.",
                *(base.source, " and ".join(found), head),
            )


def require_causal(base: CheckpointMetadata) -> None:
    if base.is_diffusion:
        raise BlockzooError(f"{base.source} is a block-diffusion model, and a draft head needs a causal base. Use one.")


def checksum(model: LanguageModel) -> str:
    """A hash of every weight of the base. They are rounded to bfloat16, so a float32 copy gives the same hash."""
    weights = named_variables(model, nnx.Not((Adapter, Frozen)))
    sums = {name: checksum_of(as_stored(x)) for name, x in weights.items()}
    return hashlib.sha256("".join(f"{name}={int(sums[name])};" for name in sorted(sums)).encode()).hexdigest()


def rope_settings(base: CheckpointMetadata) -> dict[str, Any]:
    """The base's RoPE settings in one spelling, including a family's own, such as `rope_interleave`."""
    settings = json.loads(json.dumps(dataclasses.asdict(rope := base.config.rope)))  # with lists, as a record has
    if settings["partial_rotary_factor"] in (None, 1):
        del settings["partial_rotary_factor"]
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
