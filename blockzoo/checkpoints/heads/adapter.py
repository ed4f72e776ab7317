"""An adapter head on disk: its adapters, and a config that says which base they belong to."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from blockzoo.adapters.draft_head import add_draft_head, draft_slots_of
from blockzoo.adapters.lora import Adapter
from blockzoo.checkpoints.export.card import draft_head_card
from blockzoo.checkpoints.export.output_folder import staged_export
from blockzoo.checkpoints.heads.fingerprint import BaseRecord, checksum, require_causal
from blockzoo.checkpoints.metadata import CONFIG, DRAFT_HEAD_KEY, CheckpointMetadata
from blockzoo.checkpoints.provenance import CARD
from blockzoo.checkpoints.tensors import finite, shards
from blockzoo.errors import BlockzooError, some, validated
from blockzoo.files import check_format_version
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.types import Count, Positive
from blockzoo.sharding.mesh import is_planned, mesh_of
from blockzoo.sharding.parameters import Placement, named_variables

FORMAT = 1
_OUTLINE = ("vocab_size", "hidden_size", "num_hidden_layers")


@dataclass(frozen=True, kw_only=True)
class DraftHeadRecord(BaseRecord):
    slots: Count
    rank: Count
    alpha: Positive
    base_outline: dict[str, Any]  # shows a wrong base before any weight is read


class DraftHead:
    """A stored adapter head. Opening it checks all that can be checked without the base's weights."""

    def __init__(self, source: str, folder: Path, config: dict[str, Any], base: CheckpointMetadata) -> None:
        self._source = source
        self._base = base
        where = f"{source}/{CONFIG}"
        check_format_version(config[DRAFT_HEAD_KEY], FORMAT, where)
        self.record = validated(DraftHeadRecord, config[DRAFT_HEAD_KEY], lambda key: f"{key!r} in {where}")
        require_causal(base)
        self._require(self.record.base_outline == _outline(base), "architecture or size")
        self._stored = {tensor.name: tensor for tensor in shards.list_tensors(folder, source)}
        longest = max((length for tensor in self._stored.values() for length in tensor.shape), default=0)
        if max(self.record.slots, self.record.rank) > longest:  # before adapters of that size are allocated
            raise BlockzooError(f"The tensors of the head {source} do not fit its slots and rank. Copy it again.")

    @property
    def training_options(self) -> dict[str, Any]:
        return {"head_type": "adapter", "draft_slots": self.record.slots}

    def attached(self, base: LanguageModel) -> LanguageModel:
        """A model with this head, which shares the base's weights. The base itself is left as it is."""
        model = nnx.clone(base)
        self.add_to(model)
        return model

    def add_to(self, model: LanguageModel) -> None:
        record = self.record
        placement = Placement(mesh_of(model), model.config.sharding_rules)
        self._require(is_planned(model) or record.base_checksum == checksum(model), "weights")
        record.warn_of_differences(self._base, self._source)
        add_draft_head(model, slots=record.slots, rank=record.rank, alpha=record.alpha, seed=0)
        variables = named_variables(model, Adapter)
        expected, found = ({(name, x.shape) for name, x in group.items()} for group in (variables, self._stored))
        if misfits := sorted({name for name, _ in expected ^ found}):
            raise BlockzooError(
                f"The tensors of the head {self._source} do not fit its {CONFIG}: {some(misfits)}. Copy it again."
            )
        for name, variable in variables.items():
            values = self._stored[name].read().astype(np.float32)
            variable.set_value(placement.allocate(name, values.shape, values.__getitem__))

    def _require(self, matches: bool, what: str) -> None:
        if not matches:
            raise BlockzooError(
                f"The head {self._source} was trained for another base: {self._base.source} differs in its {what}. "
                f"Pass {self.record.base or 'its own base'} as --model, or train a head for this one."
            )


def export_draft_head(model: LanguageModel, folder: Path, dtype: str, *, rank: int, alpha: float) -> None:
    """Write the model's head into the folder of its run. Every process must call it."""
    base = CheckpointMetadata.of(model)
    record = DraftHeadRecord(
        slots=draft_slots_of(model), rank=rank, alpha=alpha, base_outline=_outline(base), **vars(BaseRecord.of(model))
    )
    adapters = named_variables(model, Adapter)
    tensors = {name: finite.for_export(name, model.backend.to_host(x[...])) for name, x in adapters.items()}
    if jax.process_index() == 0:
        with staged_export(folder) as staging:
            shards.write_tensors({name: finite.cast(name, x, dtype) for name, x in tensors.items()}, staging)
            (staging / CARD).write_text(draft_head_card(base), encoding="utf-8")
            config = {DRAFT_HEAD_KEY: {"format": FORMAT, **dataclasses.asdict(record)}}
            (staging / CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def _outline(base: CheckpointMetadata) -> dict[str, Any]:
    return {"model_type": base.architecture.model_type} | {name: getattr(base.config, name) for name in _OUTLINE}
