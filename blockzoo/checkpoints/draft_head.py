"""A draft head on disk: its adapters, and a config that says which base they belong to."""

import dataclasses
import hashlib
import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np
from flax import nnx

from blockzoo.adapters.draft_head import add_draft_head, draft_slots_of
from blockzoo.adapters.lora import Adapter
from blockzoo.checkpoints import finite, head_fit, hub, shards
from blockzoo.checkpoints.metadata import CONFIG, DRAFT_HEAD_KEY, CheckpointMetadata
from blockzoo.checkpoints.model_card import draft_head_card
from blockzoo.checkpoints.output_folder import CARD, staged_export
from blockzoo.errors import BlockzooError, some, validated
from blockzoo.files import check_format_version, parse_json_object
from blockzoo.layers.narrow import as_stored
from blockzoo.models.language_model import LanguageModel
from blockzoo.ops.weights import checksum_of
from blockzoo.options.types import Count, Positive
from blockzoo.sharding.mesh import mesh_of
from blockzoo.sharding.parameters import Placement, named_variables

log = logging.getLogger(__name__)

FORMAT = 1
_OUTLINE = ("vocab_size", "hidden_size", "num_hidden_layers")


@dataclass(frozen=True, kw_only=True)
class DraftHeadRecord:
    slots: Count
    rank: Count
    alpha: Positive
    base: str | None  # its Hub id, for messages
    base_outline: dict[str, Any]  # shows a wrong base before any weight is read
    base_checksum: str
    # Older heads lack these two, and older releases ignore them.
    base_rope: dict[str, Any] | None = None
    base_tokenizer: str | None = None  # a digest


class DraftHead:
    """A stored head. Opening it checks all that can be checked without the base's weights."""

    def __init__(self, source: str, base: CheckpointMetadata) -> None:
        self._source, self._base = source, base
        folder = hub.fetch(source, [CONFIG, *shards.PATTERNS], what="draft head")
        self._record = _read_record(folder, source)
        require_causal(base)
        self._require(self._record.base_outline == _outline(base), "architecture or size")
        self._stored = {tensor.name: tensor for tensor in shards.list_tensors(folder, source)}
        longest = max((length for tensor in self._stored.values() for length in tensor.shape), default=0)
        if max(self._record.slots, self._record.rank) > longest:  # before adapters of that size are allocated
            raise BlockzooError(f"The tensors of the head {source} do not fit its slots and rank. Copy it again.")

    @property
    def slots(self) -> int:
        return self._record.slots

    def attached(self, base: LanguageModel) -> LanguageModel:
        """A model with this head, which shares the base's weights. The base itself is left as it is."""
        record, placement = self._record, Placement(mesh_of(base), base.config.sharding_rules)
        self._require(record.base_checksum == checksum(base), "weights")
        if differences := head_fit.differences(self._base, record.base_rope, record.base_tokenizer):
            log.warning(
                "%s has %s than the base that the head %s was trained for. The output is still the model's own, "
                "but fewer drafts may be accepted.",
                self._base.source,
                " and ".join(differences),
                self._source,
            )
        model = nnx.clone(base)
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
        return model

    def _require(self, matches: bool, what: str) -> None:
        if not matches:
            raise BlockzooError(
                f"The head {self._source} was trained for another base: {self._base.source} differs in its {what}. "
                f"Pass {self._record.base or 'its own base'} as --model, or train a head for this one."
            )


def export_draft_head(model: LanguageModel, folder: Path, dtype: str, *, rank: int, alpha: float) -> None:
    """Write the model's head into the folder of its run. Every process must call it."""
    base = CheckpointMetadata.of(model)
    record = DraftHeadRecord(
        slots=draft_slots_of(model),
        rank=rank,
        alpha=alpha,
        base=base.hub_id,
        base_outline=_outline(base),
        base_checksum=checksum(model),
        base_rope=head_fit.rope_settings(base),
        base_tokenizer=head_fit.tokenizer_digest(base),
    )
    adapters = named_variables(model, Adapter)
    tensors = {name: finite.for_export(name, model.backend.to_host(x[...])) for name, x in adapters.items()}
    if jax.process_index() == 0:
        with staged_export(folder, is_run_folder=True) as staging:
            shards.write_tensors({name: finite.cast(name, x, dtype) for name, x in tensors.items()}, staging)
            (staging / CARD).write_text(draft_head_card(base), encoding="utf-8")
            config = {DRAFT_HEAD_KEY: {"format": FORMAT, **dataclasses.asdict(record)}}
            (staging / CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def require_causal(base: CheckpointMetadata) -> None:
    if base.is_diffusion:
        raise BlockzooError(f"{base.source} is a block-diffusion model, and a draft head needs a causal base. Use one.")


def checksum(model: LanguageModel) -> str:
    """A hash of every weight of the base. They are rounded to bfloat16, so a float32 copy gives the same hash."""
    sums = {name: checksum_of(as_stored(x)) for name, x in named_variables(model, nnx.Not(Adapter)).items()}
    return hashlib.sha256("".join(f"{name}={int(sums[name])};" for name in sorted(sums)).encode()).hexdigest()


def _read_record(folder: Path, source: str) -> DraftHeadRecord:
    where = f"{source}/{CONFIG}"
    config = parse_json_object((folder / CONFIG).read_bytes(), where) if (folder / CONFIG).is_file() else {}
    if not isinstance(record := config.get(DRAFT_HEAD_KEY), dict):
        raise BlockzooError(
            f"{source} holds no draft head. Pass the --output-dir of a finished `train --objective block_draft`."
        )
    check_format_version(record, FORMAT, where)
    return validated(DraftHeadRecord, record, lambda key: f"{key!r} in {where}")


def _outline(base: CheckpointMetadata) -> dict[str, Any]:
    return {"model_type": base.architecture.model_type} | {name: getattr(base.config, name) for name in _OUTLINE}
