"""Resolve the settings with which a causal checkpoint is trained to draft for itself."""

from blockzoo.checkpoints.diffusion import choose_mask_token, refuse_stop_token
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.self_draft import SelfDraftSettings


def resolve_self_draft(metadata: CheckpointMetadata, slots: int, mask_token_id: int | None) -> CheckpointMetadata:
    """Without a `mask_token_id`, one is picked as it is for block diffusion."""
    if mask_token_id is None:
        mask_token_id, is_fresh = choose_mask_token(metadata)
    else:
        is_fresh = False
        refuse_stop_token(metadata, mask_token_id)
    if is_fresh:
        metadata = metadata.with_row_for(mask_token_id)
    settings = SelfDraftSettings(slots=slots, mask_token_id=mask_token_id, fresh_mask_token=is_fresh)
    return metadata.with_self_draft(settings)
