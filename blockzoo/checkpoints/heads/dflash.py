"""A DFlash or DSpark head on disk, in the published layout. Ours add one key to the config, which names their base."""

import dataclasses
import json
import logging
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
from blockzoo.models.language_model import LanguageModel
from blockzoo.ops.quantized import checksum_of
from blockzoo.sharding.mesh import is_planned, mesh_of
from blockzoo.sharding.parameters import Placement, named_variables

log = logging.getLogger(__name__)

FORMAT = 1
RECORD_KEY = "blockzoo_head"
_EMBEDDING = "embed_tokens.weight"
_OUTPUT = "lm_head.weight"
_REDUNDANT = ("t2d", "verifier_")  # the inverse of d2t, and copies of the base's tensors that only training reads


class StoredDFlashHead:
    """A stored DFlash or DSpark head. Opening it checks all that can be checked without the base's weights."""

    def __init__(self, source: str, folder: Path, config: dict[str, Any], base: CheckpointMetadata) -> None:
        self._source = source
        self._base = base
        with located(source):
            self.config = read_config(config)
        self._record = _read_record(config, source)
        require_causal(base)
        self._check_sizes()
        stored = {tensor.name: tensor for tensor in shards.list_tensors(folder, source)}
        if any(name.startswith("confidence_head.") for name in stored):
            log.info("The head's confidence layer is left out: the count of drafts follows the measured acceptance.")
        self._stored = {name: x for name, x in stored.items() if not name.startswith(("confidence_head.", *_REDUNDANT))}
        self._check_tensors()

    @property
    def training_options(self) -> dict[str, Any]:
        config = self.config
        kind = "dspark" if config.markov_rank else "dflash"
        return {"head_type": kind, "head_layers": config.num_hidden_layers, "draft_slots": config.draft_count}

    def attached(self, base: LanguageModel) -> LanguageModel:
        """A model with this head, which shares the base's weights. The base itself is left as it is."""
        model = nnx.clone(base)
        self.add_to(model)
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
                "Copy it again, or use a plain DFlash or DSpark head."
            )


def export_dflash_head(model: LanguageModel, folder: Path, dtype: str) -> None:
    """Write the model's head into the folder of its run. Every process must call it."""
    base = CheckpointMetadata.of(model)
    head = stack_of(model).head
    record = {"format": FORMAT, **dataclasses.asdict(BaseRecord.of(model))}
    tensors = {name: model.backend.to_host(x[...]) for name, x in named_variables(head).items()}
    tensors["fc.weight"] = tensors["fc.weight"] * tensors.pop("feature_scales", 1)
    tensors = {
        name: x.astype(np.int64) if name == "d2t" else finite.cast(name, finite.for_export(name, x), dtype)
        for name, x in tensors.items()
    }
    config = written_config(head.config, base.config.num_hidden_layers) | {"torch_dtype": dtype, RECORD_KEY: record}
    if jax.process_index() == 0:
        with staged_export(folder) as staging:
            shards.write_shards({shards.SINGLE: list(tensors)}, tensors.__getitem__, staging)  # engines open one file
            (staging / CARD).write_text(dflash_card(base, head.config), encoding="utf-8")
            (staging / CONFIG).write_text(json.dumps(config, indent=2, sort_keys=True) + "\n")


def _read_record(config: dict[str, Any], source: str) -> BaseRecord | None:
    if not isinstance(record := config.get(RECORD_KEY), dict):
        return None
    where = f"{RECORD_KEY!r} in {source}/{CONFIG}"
    check_format_version(record, FORMAT, where)
    return validated(BaseRecord, record, lambda key: f"{key!r} of {where}")
