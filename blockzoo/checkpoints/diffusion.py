"""Resolve a checkpoint's diffusion or self-draft settings, from what it records and what the user asks for."""

import dataclasses
import logging
import re
from typing import Any

from blockzoo.checkpoints.hf_config import ThirdPartyFamily
from blockzoo.checkpoints.metadata import CheckpointMetadata, Source, kind_of
from blockzoo.contracts.settings import DiffusionSettings, SelfDraftSettings
from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError, validated
from blockzoo.models.base import Model
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.keywords import Keywords, flag, given
from blockzoo.options.model import DiffusionOptions

log = logging.getLogger(__name__)

DEFAULT_BLOCK_SIZE = 4
_RESERVED_TOKEN = re.compile(r"reserved|place.?holder|unused|^<empty_output>$", re.IGNORECASE)


def to_block_diffusion(model: LanguageModel, **options: Any) -> LanguageModel:
    """Make a loaded model ready for block-diffusion training, in place, and return it.

    Options: `contract`, `block_size`, `mask_token_id`, `context`. A fresh mask token's row is initialised.
    """
    asked = Keywords(options, DiffusionOptions)[DiffusionOptions]
    if not isinstance(model, LanguageModel):
        raise BlockzooError(
            f"to_block_diffusion takes the model that blockzoo.load returned, not {kind_of(model)}. "
            "Call it as to_block_diffusion(blockzoo.load(folder))."
        )
    return convert_in_place(model, resolve_diffusion(CheckpointMetadata.of(model), asked))


def convert_in_place(model: LanguageModel, metadata: CheckpointMetadata) -> LanguageModel:
    """Give a loaded model the diffusion settings of `metadata`, and initialise its mask token if that is fresh."""
    assert metadata.diffusion
    initialised = dataclasses.replace(metadata.diffusion, fresh_mask_token=False)
    origin = metadata if initialised == metadata.diffusion else metadata.with_diffusion(initialised)
    model.convert_to_diffusion(metadata.config, metadata.diffusion, origin)
    return model


def open_checkpoint(
    model: Model | Source, options: DiffusionOptions, revision: str | None = None
) -> CheckpointMetadata:
    """The metadata for inference. A causal checkpoint stays causal, and options override a diffusion one's settings."""
    metadata = CheckpointMetadata.of(model, revision)
    if isinstance(model, Model):
        refuse_diffusion_options(given(options), "For a loaded model, set it with blockzoo.to_block_diffusion.")
    elif metadata.is_diffusion:
        return resolve_diffusion(metadata, options)
    refuse_diffusion_options(given(options), "This model is causal: train it with --objective block_diffusion first.")
    return metadata


def resolve_diffusion(metadata: CheckpointMetadata, options: DiffusionOptions) -> CheckpointMetadata:
    """The metadata with diffusion settings: from the options first, then from the checkpoint, then the defaults."""
    asked = given(options)
    if recorded := metadata.diffusion:
        settings = _overridden(recorded, asked)
    elif metadata.third_party:
        settings = _from_third_party(metadata, metadata.third_party, asked)
    else:
        settings = _from_causal(metadata, asked)
        if settings.fresh_mask_token:
            metadata = metadata.with_row_for(settings.mask_token_id)
    if "mask_token_id" in asked:
        _refuse_stop_token(metadata, settings.mask_token_id)
    return metadata.with_diffusion(settings)


def resolve_self_draft(metadata: CheckpointMetadata, slots: int, mask_token_id: int | None) -> CheckpointMetadata:
    """The metadata of a causal model that drafts for itself. The default mask token is that of block diffusion."""
    if mask_token_id is None:
        mask_token_id, is_fresh = _choose_mask_token(metadata)
    else:
        is_fresh = False
        _refuse_stop_token(metadata, mask_token_id)
    if is_fresh:
        metadata = metadata.with_row_for(mask_token_id)
    settings = SelfDraftSettings(slots=slots, mask_token_id=mask_token_id, fresh_mask_token=is_fresh)
    return metadata.with_self_draft(settings)


def _refuse_stop_token(metadata: CheckpointMetadata, mask_token_id: int) -> None:
    if metadata.has_tokenizer and mask_token_id in metadata.tokenizer.stop_ids:
        raise BlockzooError(
            f"The mask token id {mask_token_id} is a stop token, and a mask is never written, so answers "
            "could not end. Choose another --mask-token-id, or leave the flag out."
        )


def refuse_diffusion_options(options: dict[str, Any], fix: str) -> None:
    if options:
        raise BlockzooError(f"{flag(next(iter(options)))} is a diffusion setting. {fix}")


def _overridden(recorded: DiffusionSettings, asked: dict[str, Any]) -> DiffusionSettings:
    changes = {name: value for name, value in asked.items() if value != getattr(recorded, name)}
    for name, value in changes.items():
        log.info("%s %s overrides the checkpoint's %s.", flag(name), value, getattr(recorded, name))
    if "mask_token_id" in changes:
        changes["fresh_mask_token"] = False
    return dataclasses.replace(recorded, **changes)


def _from_third_party(
    metadata: CheckpointMetadata, family: ThirdPartyFamily, asked: dict[str, Any]
) -> DiffusionSettings:
    config = metadata.json
    found = {"block_size": config.get(family.block_size_key), "mask_token_id": config.get("mask_token_id")}
    assumed: dict[str, Any] = {"contract": family.contract, "block_size": family.block_size, "context": "clean"}
    assumed["mask_token_id"] = family.mask_token_id or (metadata.tokenizer.mask_id if metadata.has_tokenizer else None)
    values = assumed | asked | {name: value for name, value in found.items() if value is not None}
    for name in found:
        if values[name] is None:
            raise BlockzooError(
                f"This {family.family} checkpoint does not record its {name.replace('_', ' ')}. Give the {flag(name)} "
                "that it was trained with. A fully bidirectional model has no blocks, and is not supported."
            )
    guesses = [
        f"{flag(name)} {value}" for name, value in assumed.items() if name not in asked and found.get(name) is None
    ]
    log.info("Reading this as a checkpoint of %s. Assumed: %s.", family.family, ", ".join(guesses) or "nothing")
    return _overridden(validated(DiffusionSettings, values, lambda name: f"{name!r} in config.json"), asked)


def _from_causal(metadata: CheckpointMetadata, asked: dict[str, Any]) -> DiffusionSettings:
    values: dict[str, Any] = {"contract": metadata.architecture.default_contract, "block_size": DEFAULT_BLOCK_SIZE}
    settings = DiffusionSettings(**{**values, "mask_token_id": 0, **asked})
    if "mask_token_id" in asked:
        return settings
    token_id, fresh = _choose_mask_token(metadata)
    return dataclasses.replace(settings, mask_token_id=token_id, fresh_mask_token=fresh)


def _choose_mask_token(metadata: CheckpointMetadata) -> tuple[int, bool]:
    """Picks a mask token, and logs the choice."""
    token_id, fresh, reason = pick_mask_token(metadata)
    log.info("The mask token is %d, %s.", token_id, reason)
    return token_id, fresh


def pick_mask_token(metadata: CheckpointMetadata) -> tuple[int, bool, str]:
    """A mask token's id, whether its embedding row is untrained, and why it was chosen."""
    if metadata.self_draft:
        return metadata.self_draft.mask_token_id, False, "the checkpoint's own"
    if isinstance(own := metadata.json.get("mask_token_id"), int):
        return own, False, "the checkpoint's own"
    return pick_from_tokenizer(metadata.tokenizer, metadata.config.vocab_size)


def pick_from_tokenizer(tokenizer: Tokenizer, vocab_size: int) -> tuple[int, bool, str]:
    if tokenizer.mask_id is not None:
        return tokenizer.mask_id, False, "the tokenizer's own"
    for token_id, token in sorted(tokenizer.added_tokens.items()):
        if _RESERVED_TOKEN.search(token) and token_id < vocab_size:
            return token_id, True, f"the reserved token {token}"
    if tokenizer.size < vocab_size:
        return tokenizer.size, True, "a spare row of the embedding"
    return vocab_size, True, "a new row of the embedding"
