"""Everything in a checkpoint but its weights. It is quick to read, so mistakes show before the slow work."""

import dataclasses
import json
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from blockzoo.checkpoints import hub
from blockzoo.checkpoints.hf_config import normalise
from blockzoo.checkpoints.third_party import THIRD_PARTY, ThirdPartyFamily
from blockzoo.contracts.settings import CONFIG_KEY, DiffusionSettings
from blockzoo.data.tokenizer import TOKENIZER_FILES, Tokenizer
from blockzoo.errors import BlockzooError
from blockzoo.files import parse_json_object
from blockzoo.models.base import Model
from blockzoo.models.config import DecoderConfig
from blockzoo.models.language_model import LanguageModel
from blockzoo.models.registry import Architecture, get_architecture
from blockzoo.ops.backend import PORTABLE, Backend

Source = str | PathLike[str]

CONFIG = "config.json"
DRAFT_HEAD_KEY = "block_draft"  # the one key in the config of a draft head
COPIED_FILES = (*TOKENIZER_FILES, "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")
_OTHER_MODALITIES = {"vision_config": "images", "audio_config": "audio"}


@dataclass(frozen=True)
class CheckpointMetadata:
    """Compared by value, because a model carries one as a static attribute through `jit`."""

    source: str = field(compare=False)
    folder: Path = field(compare=False, repr=False)
    config_text: str = field(repr=False)  # in the form of transformers 4, without the diffusion settings
    files: tuple[tuple[str, bytes], ...] = field(repr=False)  # copied into every export
    diffusion: DiffusionSettings | None = None
    third_party: ThirdPartyFamily | None = None  # its family, until `resolve_diffusion` has run
    new_rows: int = field(default=0, compare=False)  # added to the vocabulary, and missing from the stored tensors
    date: datetime | None = field(default=None, compare=False)  # for a chat template's `strftime_now`

    @classmethod
    def read(cls, source: Source) -> "CheckpointMetadata":
        source = fspath(source)
        folder = hub.fetch(source, [CONFIG, *COPIED_FILES])
        if not (folder / CONFIG).is_file():
            raise BlockzooError(f"{source} holds no {CONFIG}. Pass the folder of a whole Hugging Face model.")
        config = parse_json_object((folder / CONFIG).read_bytes(), f"{source}/{CONFIG}")
        if DRAFT_HEAD_KEY in config:
            raise BlockzooError(f"{source} is a draft head, not a model. Pass it as --draft, and its base as --model.")
        for key, modality in _OTHER_MODALITIES.items():
            if key in config:
                raise BlockzooError(f"{source} takes {modality}, which blockzoo does not support. Use a text model.")
        record = config.pop(CONFIG_KEY, None)
        diffusion = None if record is None else DiffusionSettings.from_record(record)
        if third_party := THIRD_PARTY.get(str(config.get("model_type"))):
            config["model_type"] = third_party.backbone
        config = normalise(config, get_architecture(config.get("model_type")).config)
        metadata = cls(source, folder, json.dumps(config), _read_files(folder, COPIED_FILES), third_party=third_party)
        return metadata.with_diffusion(diffusion)

    @classmethod
    def of(cls, model: Model | Source) -> "CheckpointMetadata":
        """That of a loaded model, or of a Hub id or a folder."""
        if isinstance(model, str | PathLike):
            return cls.read(model)
        if not isinstance(origin := getattr(model, "origin", None), cls):
            raise BlockzooError("The model must be a Hub id, a folder, or what blockzoo.load returned.")
        return origin

    @property
    def json(self) -> dict[str, Any]:
        return json.loads(self.config_text)

    @property
    def architecture(self) -> Architecture:
        return get_architecture(self.json.get("model_type"))

    @cached_property
    def config(self) -> DecoderConfig:
        return self.architecture.config.from_json(self.json)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(dict(self.files), self.json, self.source, self.date)

    @property
    def hub_id(self) -> str | None:
        """None for a local folder, whose path would mean nothing to others, and may be private."""
        return None if Path(self.source).expanduser().exists() else self.source

    @property
    def is_diffusion(self) -> bool:
        return bool(self.diffusion or self.third_party)

    @property
    def has_tokenizer(self) -> bool:
        return "tokenizer.json" in dict(self.files)

    def with_config(self, **changes: Any) -> "CheckpointMetadata":
        return dataclasses.replace(self, config_text=json.dumps(self.json | changes))

    def with_date(self, date: datetime) -> "CheckpointMetadata":
        return dataclasses.replace(self, date=date)

    def with_tokenizer(self, source: Source) -> "CheckpointMetadata":
        folder = hub.fetch(fspath(source), TOKENIZER_FILES)
        return dataclasses.replace(self, files=_read_files(folder, TOKENIZER_FILES))

    def with_diffusion(self, diffusion: DiffusionSettings | None) -> "CheckpointMetadata":
        """The one way to set diffusion settings: it checks them against the architecture and the vocabulary."""
        architecture, vocab_size = self.architecture, self.config.vocab_size
        if diffusion and diffusion.contract not in architecture.contracts:
            raise BlockzooError(
                f"The {architecture.model_type} architecture does not declare the contract {diffusion.contract}. "
                f"Choose from: {', '.join(architecture.contracts)}."
            )
        if diffusion and diffusion.mask_token_id >= vocab_size:
            raise BlockzooError(
                f"The mask token id {diffusion.mask_token_id} is outside the vocabulary. Use 0 to {vocab_size - 1}."
            )
        return dataclasses.replace(self, diffusion=diffusion, third_party=None if diffusion else self.third_party)

    def build(self, backend: Backend = PORTABLE) -> LanguageModel:
        """The model, with its tensors described but not allocated."""
        config, layer = self.config, self.architecture.layer
        layers = [layer(config, index) for index in range(config.num_hidden_layers)]
        return LanguageModel(config, layers, self.diffusion, self, backend)


def _read_files(folder: Path, names: tuple[str, ...]) -> tuple[tuple[str, bytes], ...]:
    return tuple((name, (folder / name).read_bytes()) for name in names if (folder / name).is_file())
