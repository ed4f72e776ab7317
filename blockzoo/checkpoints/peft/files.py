"""Find a PEFT adapter's files, and its base."""

import fnmatch
import os
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from blockzoo.checkpoints import hub
from blockzoo.checkpoints.peft.config import LoraSettings
from blockzoo.checkpoints.tensors import shards
from blockzoo.errors import BlockzooError, some
from blockzoo.files import check_format_version, read_json

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
RECORD = "blockzoo_adapter.json"  # a file of its own, since peft warns of keys that it does not know
MASK_ROWS = "blockzoo_mask_rows.safetensors"  # of a joint model; vLLM refuses an adapter with rows in its own file
MASK_TOKENS_KEY = "mask_token_indices"  # in the record: for those rows, what trainable_token_indices is in the config
LONG_CONTEXT_KEY = "long_context"  # in the record, if the run gave LongRoPE its long factors
FORMAT = 2  # 1 is the same, without `MASK_ROWS`
LONG_CONTEXT_FORMAT = 3  # only with `LONG_CONTEXT_KEY`, which a reader of format 2 would ignore
SUBFOLDER = "adapter"  # the adapter's place in a run's folder
PREFIX = "base_model.model."  # starts each tensor's name


@dataclass(frozen=True)
class StoredAdapter:
    source: str
    folder: Path
    settings: LoraSettings
    record: dict[str, Any] | None  # if blockzoo wrote it
    tensors: tuple[shards.StoredTensor, ...]
    is_beside_base: bool

    @classmethod
    def find(cls, source: str, folder: Path, files: Collection[str], *, is_local: bool) -> "StoredAdapter | None":
        """The folder's adapter, if it has one. `files` names all known files of the folder or repository."""
        found = sorted(name for name in files if name == ADAPTER_CONFIG or name.startswith("adapter_model."))
        if not found:
            return None
        if ADAPTER_CONFIG not in found:
            raise BlockzooError(
                f"{source} holds a PEFT adapter ({some(found)}) without its {ADAPTER_CONFIG}. Restore that file. "
                "To use a model in the same folder alone, move the adapter's files away."
            )
        config = read_json(folder, ADAPTER_CONFIG, source)
        settings = LoraSettings.from_json(config, source)
        if not is_local:  # the weights come now, since their shapes may resize the vocabulary
            hub.fetch(source, [ADAPTER_CONFIG, ADAPTER_WEIGHTS, RECORD, MASK_ROWS], folder.name)
        if not (folder / ADAPTER_WEIGHTS).is_file():
            raise BlockzooError(
                f"The adapter {source} holds no {ADAPTER_WEIGHTS}. A pickled adapter_model.bin is never opened, since "
                "it can run code. If you trust it, load it in peft and call save_pretrained."
            )
        record = read_json(folder, RECORD, source) if (folder / RECORD).is_file() else None
        if record is not None and record.get("format") not in (1, FORMAT):
            check_format_version(record, LONG_CONTEXT_FORMAT, f"{source}/{RECORD}")
        tensors = list(shards.tensors_in(folder / ADAPTER_WEIGHTS))
        if record and record.get(MASK_TOKENS_KEY):
            if not (folder / MASK_ROWS).is_file():
                raise BlockzooError(f"The adapter {source} lacks {MASK_ROWS}, which its drafts need. Copy it again.")
            settings = LoraSettings.from_json(config | {"trainable_token_indices": record[MASK_TOKENS_KEY]}, source)
            tensors += shards.tensors_in(folder / MASK_ROWS)
        has_weights = any(fnmatch.filter(files, pattern) for pattern in ("model*.safetensors", "pytorch_model*.bin"))
        return cls(source, folder, settings, record, tuple(tensors), has_weights)

    @property
    def mask_tokens(self) -> set[int]:
        """The mask tokens whose embedding rows are stored apart, in a file that only blockzoo reads."""
        return {token for tokens in ((self.record or {}).get(MASK_TOKENS_KEY) or {}).values() for token in tokens}

    def locate_base(self) -> tuple[str, str | None]:
        """The base's source and revision. A relative path starts from the working folder, or else the adapter's."""
        if not (name := self.settings.base_model_name_or_path):
            raise BlockzooError(f"The adapter {self.source} names no base. {self.how_to_name_base}")
        for path in (os.path.expanduser(name), self.folder / name):  # noqa: PTH111  (pathlib raises for some strings)
            if any(os.path.isfile(Path(path, file)) for file in ("config.json", ADAPTER_CONFIG)):  # noqa: PTH113
                return str(path), None
        return name, self.settings.revision

    @property
    def how_to_name_base(self) -> str:
        return f"Set base_model_name_or_path in the adapter's {ADAPTER_CONFIG} to the base's folder or Hub id."


@dataclass(frozen=True)
class Lineage:
    """How the model that a LoRA run starts from differs from its stored base, by tensor name.

    peft applies only one adapter, so a run that starts from an adapter includes that adapter in its own.
    """

    base_digest: str
    says_tied: bool  # the base's config does, whatever its files hold
    factors: dict[str, list[tuple[np.ndarray, np.ndarray]]] = field(default_factory=dict)  # down, and up with its scale
    tokens: dict[str, set[int]] = field(default_factory=dict)  # whose rows were replaced
    replaced: set[str] = field(default_factory=set)
