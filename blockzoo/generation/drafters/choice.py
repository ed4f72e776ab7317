"""Which drafter serves a model, with a head or by itself."""

from blockzoo.checkpoints.heads.dflash import StoredDFlashHead
from blockzoo.checkpoints.heads.stored import StoredHead
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.generation.drafters.base import Drafter
from blockzoo.generation.drafters.canvas import HeadDrafter, SelfDrafter
from blockzoo.generation.drafters.dflash import DFlashDrafter


def choose_drafter(metadata: CheckpointMetadata, head: StoredHead | None) -> Drafter | None:
    if isinstance(head, StoredDFlashHead):
        return DFlashDrafter.for_head(head.config, metadata.config)
    if head:
        return HeadDrafter(head.record.slots)
    settings = metadata.self_draft
    return SelfDrafter(settings.slots, settings.mask_token_id) if settings else None
