"""The kinds of draft head, by the value of --head-type."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from blockzoo.checkpoints.heads.stored import open_head
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.errors import BlockzooError
from blockzoo.objectives.heads.adapter import AdapterDraft
from blockzoo.objectives.heads.base import BlockDraft, require_as_stored
from blockzoo.objectives.heads.dflash import DFlash2Draft, DFlashDraft, DSparkDraft
from blockzoo.options.types import MAX_DRAFT_SLOTS, HeadType

HEAD_TYPES: dict[HeadType, type[BlockDraft]] = {
    "adapter": AdapterDraft,
    "dflash": DFlashDraft,
    "dflash2": DFlash2Draft,
    "dspark": DSparkDraft,
}


@dataclass(frozen=True, kw_only=True)
class AnyHead(BlockDraft):
    """The entry for --objective block_draft. `create` gives the kind that is asked for, or that --draft holds."""

    @classmethod
    def create(cls, metadata: CheckpointMetadata, given: dict[str, Any], options: Mapping[str, Any]) -> BlockDraft:
        if (source := given.get("draft")) is not None:
            given = given | require_as_stored(given, open_head(source, metadata).training_options, source)
            if given["draft_slots"] > MAX_DRAFT_SLOTS:
                raise BlockzooError(
                    f"The head {source} drafts {given['draft_slots']} tokens, and training takes {MAX_DRAFT_SLOTS} at "
                    "most. Lower block_size in a copy of its config.json."
                )
        wants_adapters = options.get("lora_rank") or options.get("lora_alpha")
        given = {"head_type": "adapter" if wants_adapters else "dspark"} | given
        return HEAD_TYPES[given["head_type"]](**given).sized_for(metadata)
