"""A run keeps the mask token that it started with, though a later release may pick another for the same model."""

import dataclasses
import logging

from blockzoo.checkpoints.diffusion import pick_from_tokenizer
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.settings import DiffusionSettings
from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError
from blockzoo.training.run.record import MaskToken, RunRecord

log = logging.getLogger(__name__)


def mask_token_of(metadata: CheckpointMetadata) -> MaskToken | None:
    settings = metadata.masking
    return MaskToken(id=settings.mask_token_id, fresh=settings.fresh_mask_token) if settings else None


def recorded_mask_token(record: RunRecord, metadata: CheckpointMetadata) -> MaskToken | None:
    """The mask token of a stored run. Where a record names none, it was picked from tokenizer.json alone."""
    today = mask_token_of(metadata)
    if record.mask_token or not today or not metadata.has_tokenizer or record.settings.get("mask_token_id") is not None:
        return record.mask_token or today
    stored_rows = metadata.config.vocab_size - metadata.new_rows
    if pick_from_tokenizer(metadata.tokenizer, stored_rows)[:2] != (today.id, today.fresh):
        return today  # the checkpoint names its own
    tokenizer = Tokenizer(dict(metadata.files), metadata.json, metadata.source, adds_tokens=False)
    token_id, fresh, _ = pick_from_tokenizer(tokenizer, stored_rows)
    return MaskToken(id=token_id, fresh=fresh)


def with_mask_token(metadata: CheckpointMetadata, token: MaskToken | None) -> CheckpointMetadata:
    """The metadata as if this token had been picked. Only a token just past the stored vocabulary adds a row."""
    if metadata.masking is None or token is None or token == mask_token_of(metadata):
        return metadata
    stored_rows = metadata.config.vocab_size - metadata.new_rows
    if token.id > stored_rows:
        raise BlockzooError(
            f"The run's mask token, {token.id}, is outside the vocabulary of {metadata.source}. "
            "Give the model that the run started from, or choose another --output-dir."
        )
    log.info("This run was started with the mask token %d, and keeps it.", token.id)
    settings = dataclasses.replace(metadata.masking, mask_token_id=token.id, fresh_mask_token=token.fresh)
    resized = metadata.with_row_for(token.id)
    return (
        resized.with_diffusion(settings)
        if isinstance(settings, DiffusionSettings)
        else resized.with_self_draft(settings)
    )
