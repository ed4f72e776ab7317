"""Read everything in a checkpoint but its weights. This is quick, so mistakes show before the slow work."""

import dataclasses
import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from os import PathLike, fsdecode, fspath
from pathlib import Path
from typing import Any, get_args

from blockzoo.checkpoints import hub
from blockzoo.checkpoints.heads.dflash_config import is_dflash
from blockzoo.checkpoints.hf_config import THIRD_PARTY, ThirdPartyFamily, as_its_family, normalise
from blockzoo.checkpoints.multimodal import TOWER_CONFIGS, Wrapper, unwrapped
from blockzoo.checkpoints.peft import files as peft
from blockzoo.checkpoints.peft.changes import vocab_size_with
from blockzoo.checkpoints.provenance import CARD, Provenance
from blockzoo.checkpoints.tensors.formats import MODELOPT_FILE
from blockzoo.checkpoints.tensors.untrained import UntrainedTensors
from blockzoo.contracts.settings import CONFIG_KEY, SELF_DRAFT_KEY, DiffusionSettings, SelfDraftSettings
from blockzoo.data.chat import template_files
from blockzoo.data.tokenizer.model_tokenizer import ModelTokenizer
from blockzoo.data.tokenizer.tokenizer import TOKENIZER_FILES, Tokenizer
from blockzoo.errors import BlockzooError, located
from blockzoo.files import read_json
from blockzoo.models import limits
from blockzoo.models.base import Model
from blockzoo.models.config import DecoderConfig
from blockzoo.models.language_model import LanguageModel
from blockzoo.models.registry import WRAPPERS, Architecture, get_architecture, is_registered
from blockzoo.ops.backend import PORTABLE, Backend
from blockzoo.options.types import Dtype

log = logging.getLogger(__name__)

Source = str | PathLike[str]

CONFIG = "config.json"
DRAFT_HEAD_KEY = "block_draft"  # the one key in the config of a draft head
HEAD_FOLDER = "draft"  # where a model keeps a head of its own
NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
_TOKENIZER_PATTERNS = (*TOKENIZER_FILES, NAMED_TEMPLATES)
_LICENCES = ("LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE")
COPIED_FILES = (*_TOKENIZER_PATTERNS, *_LICENCES)  # glob patterns
_VOCABULARY_FILES = ("tokenizer.json", "vocab.json", "merges.txt", "tokenizer.model", "tiktoken.model")


@dataclass(frozen=True)
class CheckpointMetadata:
    """A checkpoint's config, tokenizer and settings. Compared by value, since `jit` takes it as a static attribute."""

    source: str = field(compare=False)
    folder: Path = field(compare=False, repr=False)
    config_text: str = field(repr=False)  # in the form of transformers 4, without our own keys
    files: tuple[tuple[str, bytes], ...] = field(repr=False)  # by relative name; copied into every export
    diffusion: DiffusionSettings | None = None
    self_draft: SelfDraftSettings | None = None  # of a causal model that drafts for itself
    third_party: ThirdPartyFamily | None = None  # its family, until `resolve_diffusion` has run
    new_rows: int = field(default=0, compare=False)  # added to the vocabulary, and missing from the stored tensors
    date: datetime | None = field(default=None, compare=False)  # for a chat template's `strftime_now`
    revision: str | None = field(default=None, compare=False)  # as the user named it; `folder` is of one commit
    is_text_part: bool = field(default=False, compare=False)  # the text part of a multimodal model
    wrapper: Wrapper | None = field(default=None, repr=False)  # of that model, if it has towers for exports to keep
    untrained: UntrainedTensors | None = field(default=None, repr=False)  # known once the weights have been opened
    provenance: Provenance = field(default=Provenance(), compare=False)
    # If `source` is a PEFT adapter: the adapter, and the checkpoint that it is merged into.
    adapter: peft.StoredAdapter | None = field(default=None, compare=False, repr=False)
    base: "CheckpointMetadata | None" = field(default=None, compare=False, repr=False)
    lineage: peft.Lineage | None = field(default=None, compare=False, repr=False)  # in a run that writes an adapter

    @classmethod
    def read(cls, source: Source, revision: str | None = None) -> "CheckpointMetadata":
        """Reads a folder or a Hub id. `revision` is a branch, a tag or a commit of a Hub model."""
        if not isinstance(source, str | PathLike):
            raise BlockzooError(f"The model must be a Hub id or a folder, not {kind_of(source)}.")
        return cls._read(fsdecode(source), revision, above=())

    @classmethod
    def _read(cls, source: str, revision: str | None, above: tuple[Path, ...]) -> "CheckpointMetadata":
        """Reads a model, or an adapter and its bases. `above` holds the folders of the adapters that led here."""
        patterns = [CONFIG, CARD, MODELOPT_FILE, peft.ADAPTER_CONFIG, f"{HEAD_FOLDER}/{CONFIG}", *COPIED_FILES]
        folder = hub.fetch(source, patterns, revision)
        is_local = _is_local(source)
        if is_local and not find_files(folder, (CONFIG, peft.ADAPTER_CONFIG)):
            inner = folder / peft.SUBFOLDER  # all that a run with --no-merge exports
            folder = inner if (inner / peft.ADAPTER_CONFIG).is_file() else folder
        if folder.resolve() in above:
            raise BlockzooError(f"{source} is an adapter whose bases lead back to itself.")
        files = {*([] if is_local else hub.known_files(source, folder.name)), *(x.name for x in folder.iterdir())}
        if not (adapter := peft.StoredAdapter.find(source, folder, files, is_local=is_local)):
            return cls._read_whole(source, folder, revision)
        if adapter.is_beside_base:
            log.warning(
                "%s holds a PEFT adapter beside a model's weights, and it is merged into them, as in transformers. "
                "If they include it already, move the adapter's files away.",
                source,
            )
            return cls._read_whole(source, folder, revision)._with_adapter(adapter, revision)
        name, base_revision = adapter.locate_base()
        try:
            base = cls._read(name, base_revision, (*above, folder.resolve()))
        except BlockzooError as error:
            fix = "" if above else f"\nIf that is the wrong base, or it has moved: {adapter.how_to_name_base}"
            raise BlockzooError(f"The adapter {source} needs its base, {name}. {error}{fix}") from None
        return base._with_adapter(adapter, revision)

    @classmethod
    def _read_whole(cls, source: str, folder: Path, revision: str | None) -> "CheckpointMetadata":
        if not (folder / CONFIG).is_file():
            raise BlockzooError(f"{source} holds no {CONFIG}. Pass the folder of a whole Hugging Face model.")
        config = as_its_family(read_json(folder, CONFIG, source))
        if DRAFT_HEAD_KEY in config or is_dflash(config):
            raise BlockzooError(f"{source} is a draft head, not a model. Pass it as --draft, and its base as --model.")
        record = config.pop(CONFIG_KEY, None)
        diffusion = None if record is None else DiffusionSettings.from_record(record)
        self_draft = SelfDraftSettings.from_record(config.pop(SELF_DRAFT_KEY)) if SELF_DRAFT_KEY in config else None
        if third_party := THIRD_PARTY.get(str(config.get("model_type"))):
            config["model_type"] = third_party.backbone
        if "quantization_config" not in config and (folder / MODELOPT_FILE).is_file():
            config["quantization_config"] = read_json(folder, MODELOPT_FILE, source).get("quantization")
        is_text_part = "text_config" in config
        config, wrapper = _text_model(config, source)
        files = read_files(folder, COPIED_FILES)
        metadata = cls(
            source,
            folder,
            json.dumps(config),
            files,
            third_party=third_party,
            revision=revision,
            is_text_part=is_text_part,
            wrapper=wrapper,
            provenance=Provenance.read(folder, None if _is_local(source) else source),
        )
        return metadata.with_self_draft(self_draft).with_diffusion(diffusion)

    def _with_adapter(self, adapter: peft.StoredAdapter, revision: str | None) -> "CheckpointMetadata":
        files = _overlaid(dict(self.files), dict(read_files(adapter.folder, COPIED_FILES)))
        metadata = dataclasses.replace(
            self,
            source=adapter.source,
            folder=adapter.folder,
            revision=revision,
            files=files,
            adapter=adapter,
            base=self,
            provenance=self.provenance.with_datasets(Provenance.read(adapter.folder, None).datasets),
        )
        if (size := vocab_size_with(adapter, self.config)) != self.config.vocab_size:
            metadata = metadata.with_config(vocab_size=size)
        if adapter.record and adapter.record.get(peft.LONG_CONTEXT_KEY):
            metadata = metadata.with_long_context()
        diffusion = self.diffusion
        self_draft = self.self_draft
        if record := adapter.record:
            with located(f"{adapter.source}/{peft.RECORD}"):
                diffusion = DiffusionSettings.from_record(record[CONFIG_KEY]) if record.get(CONFIG_KEY) else None
                self_draft = (
                    SelfDraftSettings.from_record(record[SELF_DRAFT_KEY]) if record.get(SELF_DRAFT_KEY) else None
                )
        return metadata.with_self_draft(self_draft).with_diffusion(diffusion)

    @classmethod
    def of(cls, model: Model | Source, revision: str | None = None) -> "CheckpointMetadata":
        """The metadata of a loaded model, a Hub id or a folder."""
        if isinstance(model, str | PathLike):
            return cls.read(model, revision)
        if not isinstance(origin := getattr(model, "origin", None), cls):
            raise BlockzooError(
                f"The model must be a Hub id, a folder, or what blockzoo.load returned, not {kind_of(model)}."
            )
        if revision is not None:
            raise BlockzooError("A loaded model has its weights already. Pass the revision to blockzoo.load instead.")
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

    @cached_property
    def model_tokenizer(self) -> ModelTokenizer:
        return ModelTokenizer(self.tokenizer)

    @property
    def hub_id(self) -> str | None:
        """The model's Hub id. None for a local folder, whose path would mean nothing to others, and may be private."""
        return None if _is_local(self.source) else self.source

    @property
    def dtype(self) -> str:
        """The weights' type, as the config records it."""
        recorded = (self.wrapper and self.wrapper.dtype) or self.json.get("torch_dtype", "")
        return recorded if recorded in get_args(Dtype) else "float32"

    @property
    def exported_type(self) -> tuple[str, str]:
        """The model_type and the class by which other engines know an export."""
        if self.wrapper:
            return self.wrapper.model_type, WRAPPERS[self.wrapper.model_type].class_name
        return self.architecture.model_type, self.architecture.class_name

    @property
    def root(self) -> "CheckpointMetadata":
        """The whole model under any adapters."""
        return self.base.root if self.base else self

    @property
    def root_vocab_size(self) -> int:
        """The vocabulary size of the root model's stored tensors."""
        return self.root.config.vocab_size - self.root.new_rows

    @property
    def adapters(self) -> list[tuple[peft.StoredAdapter, "CheckpointMetadata"]]:
        """The PEFT adapters in the order in which they are merged, each with the checkpoint that it is merged into."""
        return [*self.base.adapters, (self.adapter, self.base)] if self.adapter and self.base else []

    @property
    def is_diffusion(self) -> bool:
        return bool(self.diffusion or self.third_party)

    @property
    def masking(self) -> DiffusionSettings | SelfDraftSettings | None:
        """The settings that name the model's mask token, if it uses one."""
        return self.diffusion or self.self_draft

    @property
    def has_tokenizer(self) -> bool:
        return "tokenizer.json" in dict(self.files)

    def exported_files(self, *, has_own_type: bool = False) -> dict[str, bytes]:
        """The files that an export copies. `has_own_type` is for a model_type that is unknown to transformers."""
        return template_files.for_export(dict(self.files), self.source, has_own_type=has_own_type)

    def with_config(self, **changes: Any) -> "CheckpointMetadata":
        return dataclasses.replace(self, config_text=json.dumps(self.json | changes))

    def with_long_context(self) -> "CheckpointMetadata":
        """A copy that takes its whole context, since LongRoPE has its long factors at every length."""
        if self.config.rope.rope_type != "longrope":
            raise BlockzooError(
                f"{self.source} has no LongRoPE, so it has no long factors to switch to. Leave --long-context or "
                'long_context out. To stretch its context with YaRN, set "rope_type": "yarn" and a "factor" in its '
                "config.json: in rope_parameters if it has them, or else in rope_scaling."
            )
        if not self.config.rope.longest:
            return self
        log.info("LongRoPE takes its long factors for all tokens, so short texts get other logits than before.")
        scaling = self.json["rope_scaling"]
        return self.with_config(rope_scaling=scaling | {"short_factor": scaling["long_factor"]})

    def with_row_for(self, token_id: int) -> "CheckpointMetadata":
        """A copy with the stored vocabulary size, plus one row if the token stands just past the stored rows."""
        stored_rows = self.config.vocab_size - self.new_rows
        new_rows = int(token_id == stored_rows)
        if new_rows == self.new_rows:
            return self
        return dataclasses.replace(self.with_config(vocab_size=stored_rows + new_rows), new_rows=new_rows)

    def with_self_draft(self, settings: SelfDraftSettings | None) -> "CheckpointMetadata":
        if settings:
            self._check_mask_token(settings.mask_token_id)
        return dataclasses.replace(self, self_draft=settings)

    def trained_on(self, datasets: tuple[str, ...]) -> "CheckpointMetadata":
        return dataclasses.replace(self, provenance=self.provenance.with_datasets(datasets))

    def with_date(self, date: datetime) -> "CheckpointMetadata":
        return dataclasses.replace(self, date=date)

    def with_tokenizer(self, source: Source) -> "CheckpointMetadata":
        folder = hub.fetch(fspath(source), _TOKENIZER_PATTERNS)
        return dataclasses.replace(self, files=read_files(folder, _TOKENIZER_PATTERNS))

    def with_chat_template(self, template: str | None) -> "CheckpointMetadata":
        """A copy whose only chat template is this file or built-in one. With None, the metadata as it is."""
        if template is None:
            return self
        metadata = dataclasses.replace(self, files=tuple(template_files.replaced(dict(self.files), template).items()))
        metadata.tokenizer.require_stop_after_answers()
        return metadata

    def with_diffusion(self, diffusion: DiffusionSettings | None) -> "CheckpointMetadata":
        """The one way to set diffusion settings: it checks them against the architecture and the vocabulary."""
        architecture = self.architecture
        if diffusion and diffusion.contract not in architecture.contracts:
            raise BlockzooError(
                f"The {architecture.model_type} architecture does not declare the contract {diffusion.contract}. "
                f"Choose from: {', '.join(architecture.contracts)}."
            )
        if diffusion:
            self._check_mask_token(diffusion.mask_token_id)
        if diffusion and diffusion.block_size > limits.LONGEST_BLOCK:
            raise BlockzooError(
                f"The block size is {diffusion.block_size:,}, and the limit is {limits.LONGEST_BLOCK:,}. Lower it."
            )
        replaced: dict[str, Any] = {"third_party": None, "self_draft": None} if diffusion else {}
        return dataclasses.replace(self, diffusion=diffusion, **replaced)

    def _check_mask_token(self, token_id: int) -> None:
        if token_id >= (vocab_size := self.config.vocab_size):
            raise BlockzooError(f"The mask token id {token_id} is outside the vocabulary. Use 0 to {vocab_size - 1}.")

    def build(self, backend: Backend = PORTABLE) -> LanguageModel:
        """The model, with its tensors described but not allocated."""
        config = self.config
        layer = self.architecture.layer
        layers = [layer(config, index) for index in range(config.num_hidden_layers)]
        model = LanguageModel(config, layers, self.diffusion, self, backend)
        limits.check_size(model)
        return model


def _text_model(stored: dict[str, Any], source: str) -> tuple[dict[str, Any], Wrapper | None]:
    """The normalised config of the text model, and its wrapper. A plug-in's family may unwrap its own."""
    model_type = stored.get("model_type")
    is_wrapped = str(model_type) in WRAPPERS and not is_registered(model_type)
    config = unwrapped(stored) if is_wrapped else stored
    config = normalise(config, get_architecture(config.get("model_type")).config)
    if towers := [key for key in TOWER_CONFIGS if config.get(key) is not None]:
        raise BlockzooError(
            f"{source} has a {towers[0]}, and a {model_type} model has no towers for images or audio. Use a text model."
        )
    has_towers = is_wrapped and any(stored.get(key) is not None for key in TOWER_CONFIGS)
    return config, Wrapper(json.dumps(stored), json.dumps(config)) if has_towers else None


def find_files(folder: Path, patterns: Iterable[str]) -> list[str]:
    """The names of the files that match, relative to the folder."""
    files = (file for pattern in patterns for file in sorted(folder.glob(pattern)) if file.is_file())
    return [file.relative_to(folder).as_posix() for file in files]


def kind_of(value: object) -> str:
    """What was passed in place of a model, for messages. The value itself may print as pages."""
    return "None" if value is None else f"a value of type {type(value).__name__}"


def _is_local(source: str) -> bool:
    return Path(source).expanduser().exists()


def _overlaid(base: dict[str, bytes], own: dict[str, bytes]) -> tuple[tuple[str, bytes], ...]:
    """An adapter's files over its base's. With a tokenizer of its own, the base's templates and tokens must not win."""
    if "tokenizer_config.json" in own:
        kept = ("generation_config.json", *_LICENCES, *(() if "tokenizer.json" in own else _VOCABULARY_FILES))
        base = {name: content for name, content in base.items() if name in kept}
    return tuple((base | own).items())


def read_files(folder: Path, patterns: Iterable[str]) -> tuple[tuple[str, bytes], ...]:
    return tuple((name, (folder / name).read_bytes()) for name in find_files(folder, patterns))
