"""A DFlash, DFlash 2 or DSpark head on disk, in the published layout. Ours add a key to the config, for their base."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from blockzoo.adapters.dflash import DFlashHead, add_dflash_head, stack_of
from blockzoo.checkpoints.export.card import dflash_card
from blockzoo.checkpoints.export.output_folder import staged_export
from blockzoo.checkpoints.heads.dflash_config import read_config, written_config
from blockzoo.checkpoints.heads.fingerprint import BaseRecord, checksum, require_causal
from blockzoo.checkpoints.metadata import CONFIG, CheckpointMetadata
from blockzoo.checkpoints.provenance import CARD
from blockzoo.checkpoints.tensors import finite, shards
from blockzoo.errors import BlockzooError, located, some, validated
from blockzoo.files import check_format_version
from blockzoo.layers.base import as_stored
from blockzoo.layers.linear import Matrix
from blockzoo.models.decoding_weights import read_by_kernels
from blockzoo.models.language_model import LanguageModel
from blockzoo.ops.quantized import WeightFormat, checksum_of, to_int8
from blockzoo.sharding.mesh import is_planned, mesh_of
from blockzoo.sharding.parameters import Placement, named_variables

FORMAT = 2
RECORD_KEY = "blockzoo_head"
_EMBEDDING = "embed_tokens.weight"
_OUTPUT = "lm_head.weight"
_CONFIDENCE = "confidence_head.proj.weight"
_REDUNDANT = ("t2d", "verifier_")  # the inverse of d2t, and copies of the base's tensors that only training reads


class StoredDFlashHead:
    """A stored head. Opening it checks all that can be checked without the base's weights."""

    def __init__(self, source: str, folder: Path, config: dict[str, Any], base: CheckpointMetadata) -> None:
        self._source = source
        self._base = base
        with located(source):
            self.config = read_config({"enable_confidence_head": True} | config)  # if it has the tensors
        self._record = _read_record(config, source)
        require_causal(base)
        self._check_sizes()
        stored = {_own_name(tensor.name): tensor for tensor in shards.list_tensors(folder, source)}
        self._stored = {name: x for name, x in stored.items() if not name.startswith(_REDUNDANT)}
        if self.config.enable_confidence_head and _CONFIDENCE in stored:
            with_markov = stored[_CONFIDENCE].shape != (1, self.config.hidden_size)
            self.config = dataclasses.replace(self.config, confidence_head_with_markov=with_markov)
        else:
            self.leave_out_confidence()
        self._check_tensors()

    def leave_out_confidence(self) -> None:
        self.config = dataclasses.replace(self.config, enable_confidence_head=False)
        self._stored = {name: x for name, x in self._stored.items() if not name.startswith("confidence_head.")}

    @property
    def training_options(self) -> dict[str, Any]:
        config = self.config
        return {
            "head_type": config.head_type,
            "head_layers": config.num_hidden_layers,
            "draft_slots": config.draft_count,
        }

    def attached(self, base: LanguageModel) -> LanguageModel:
        """A copy of the base that shares its weights, with this head. If those are quantized, the head's are int8."""
        model = nnx.clone(base)
        self.add_to(model)
        if isinstance(as_stored(base.model.embed_tokens.weight), WeightFormat):
            for name, ref in read_by_kernels(model).items():
                if name.startswith("model.head."):
                    ref.store_narrow(to_int8(ref.variable[...]))
        return model

    def add_to(self, model: LanguageModel, dtype: str | None = None) -> None:
        if self._record and not is_planned(model):  # a fine-tune of its base is allowed, as in other engines
            is_same = self._record.base_checksum == checksum(model)
            self._record.warn_of_differences(self._base, self._source, has_same_weights=is_same)
        tensors = {name: self._read(name, dtype) for name in self._stored}
        # Some heads store copies of the base's tables, which need not be held twice.
        tables: dict[str, Matrix] = {_EMBEDDING: model.model.embed_tokens}
        if not self.config.draft_vocab_size:
            tables[_OUTPUT] = model.lm_head or model.model.embed_tokens
        for name in sorted(tables.keys() & tensors.keys()):
            if is_planned(model) or checksum_of(tensors[name]) == checksum_of(as_stored(tables[name].weight)):
                del tensors[name]
        placement = Placement(mesh_of(model), {})
        placed = {name: placement.allocate(name, x.shape, x.__getitem__) for name, x in tensors.items()}
        head = DFlashHead(self.config, own_embedding=_EMBEDDING in tensors, own_output=_OUTPUT in tensors)
        add_dflash_head(model, head, placed)

    def _read(self, name: str, dtype: str | None) -> np.ndarray:
        if name != "d2t":
            return finite.cast(name, self._stored[name].read(), dtype)
        offsets = self._stored[name].read_integers()
        ids = offsets + np.arange(len(offsets))
        if ids.min() < 0 or ids.max() >= self.config.vocab_size or len(np.unique(ids)) < len(ids):
            raise BlockzooError(f"d2t of the head {self._source} does not map to distinct tokens. Download it again.")
        return offsets.astype(np.int32)

    def _check_sizes(self) -> None:
        head = self.config
        base = self._base.config
        deepest = max(head.target_layer_ids)
        fits = {
            "hidden size": head.hidden_size == base.hidden_size,
            "vocabulary": head.vocab_size == base.vocab_size and head.mask_token_id < base.vocab_size,
            "count of layers": head.num_target_layers in (None, base.num_hidden_layers)
            and deepest < base.num_hidden_layers,
        }
        if wrong := [what for what, is_same in fits.items() if not is_same]:
            raise BlockzooError(
                f"The head {self._source} was trained for another base: {self._base.source} differs in its "
                f"{' and '.join(wrong)}. Pass {(self._record and self._record.base) or 'its own base'} as --model, "
                "or train a head for this one."
            )

    def _check_tensors(self) -> None:
        config = self.config
        stored = self._stored
        own_output = _OUTPUT in stored or bool(config.draft_vocab_size)
        head = DFlashHead(config, own_embedding=_EMBEDDING in stored, own_output=own_output)
        expected = {(name, x.shape) for name, x in named_variables(head).items()}
        if config.draft_vocab_size:
            expected.add(("d2t", (config.draft_vocab_size,)))
        if misfits := sorted({name for name, _ in expected ^ {(name, x.shape) for name, x in stored.items()}}):
            raise BlockzooError(
                f"The tensors of the head {self._source} do not fit its {CONFIG}: {some(misfits)}. "
                "Copy it again, or use a plain DFlash, DFlash 2 or DSpark head."
            )


def export_dflash_head(model: LanguageModel, folder: Path, dtype: str, version: int = FORMAT) -> None:
    """Write the model's head into the folder of its run. Every process must call it."""
    base = CheckpointMetadata.of(model)
    head = stack_of(model).head
    record = {"format": version, **dataclasses.asdict(BaseRecord.of(model))}
    tensors = {name: model.backend.to_host(x[...]) for name, x in named_variables(head).items()}
    tensors["fc.weight"] = tensors["fc.weight"] * tensors.pop("feature_scales", 1)
    if head.draft_ids is not None and head.lm_head is None:  # it has trained on those rows of the base's matrix
        tensors[_OUTPUT] = model.backend.to_host(model.unembedding)[model.backend.to_host(head.draft_ids)]
    tensors = {
        _stored_name(name): x.astype(np.int64)
        if name == "d2t"
        else finite.cast(name, finite.for_export(name, x), dtype)
        for name, x in tensors.items()
    }
    config = written_config(head.config, base.config.num_hidden_layers) | {"torch_dtype": dtype, RECORD_KEY: record}
    if jax.process_index() == 0:
        with staged_export(folder) as staging:
            shards.write_shards({shards.SINGLE: list(tensors)}, tensors.__getitem__, staging)  # engines open one file
            (staging / CARD).write_text(dflash_card(base, head.config), encoding="utf-8")
            (staging / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _own_name(stored: str) -> str:
    """Files hold the selector's codebooks as bare tensors, and the head as embeddings."""
    return f"{stored}.weight" if stored.endswith("_codebook") else stored


def _stored_name(own: str) -> str:
    return own.replace("_codebook.weight", "_codebook")


def _read_record(config: dict[str, Any], source: str) -> BaseRecord | None:
    if not isinstance(record := config.get(RECORD_KEY), dict):
        return None
    where = f"{RECORD_KEY!r} in {source}/{CONFIG}"
    if record.get("format") != 1:  # the config says all in which that one differs
        check_format_version(record, FORMAT, where)
    return validated(BaseRecord, record, lambda key: f"{key!r} of {where}")
