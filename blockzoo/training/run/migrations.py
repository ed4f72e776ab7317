"""Everything that resuming needs to know about the run folders of earlier releases."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

from blockzoo.checkpoints.diffusion import pick_from_tokenizer
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.settings import DiffusionSettings
from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError
from blockzoo.objectives.registry import get_objective
from blockzoo.options.keywords import Keywords
from blockzoo.training.run.record import ENCODING_VERSION, MEND_RECORD, MaskToken, RunRecord, mask_token_of

log = logging.getLogger(__name__)

# The settings that the first release wrote. The list never grows: an option that came later may be absent.
_FIRST_SETTINGS = """
    model data eval_data objective max_steps epochs eval_split eval_fraction lora_rank lora_alpha draft_slots
    from_scratch tokenizer dtype contract block_size mask_token_id context columns split subset streaming encoding scope
    max_length batch_size row_length loss_weighting min_noise seed learning_rate warmup_steps weight_decay max_grad_norm
    balance_loss_weight router_bias_rate micro_batch_size remat compute_dtype offload_optimizer attention eval_every
    save_every keep_checkpoints tensorboard mesh
"""
# Options that came later, and that must not be set on a run from before them.
_UNSET_BEFORE = dict.fromkeys(("chat_template", "lora_targets", "noise", "draft_vocab", "quantize"))
# How a head with layers was trained before these options came.
_FIRST_HEADS = {"head_format": 1, "slot_weights": "decay", "draft_vocab": 0}


def read_record(file: Path) -> RunRecord:
    """Reads the `run.json` of any release."""
    record = RunRecord.read(file)
    for name in _FIRST_SETTINGS.split():
        if name not in record.settings:
            raise BlockzooError(f"{file} is damaged: 'config.{name}' is missing. {MEND_RECORD}")
    if record.finished and not record.exported_step:  # earlier releases did not note it
        record.exported_step = record.steps
    return record


def with_earlier_defaults(options: Keywords, record: RunRecord | None) -> Keywords:
    """Keeps the defaults that a stored run began with: its dtype if a head is added, and the kind of its head."""
    earlier = record.settings if record else {}
    if options.flat["with_head"] and not options.flat["dtype"]:
        options = options.replace(dtype=earlier.get("dtype"))
    options = options.replace(**{name: x for name, x in _head_settings(earlier).items() if options.flat[name] is None})
    name = options.flat["objective"]
    is_adapter_head = (
        name and name == earlier.get("objective") and earlier["lora_rank"] and get_objective(name).imitates_base
    )
    return options.replace(head_type="adapter") if is_adapter_head and not options.flat["head_type"] else options


def recorded_settings(record: RunRecord, current: dict[str, Any]) -> dict[str, Any]:
    """The settings of a stored run. An option that its release lacked counts as unchanged from `current`."""
    return current | _UNSET_BEFORE | record.settings | _head_settings(record.settings)


def _head_settings(settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("head_type") in (None, "adapter"):
        return {}
    return {name: settings.get(name) or first for name, first in _FIRST_HEADS.items()}


def encoded_differently(record: RunRecord) -> bool:
    """Whether the release that started the run may have turned the same data into other examples."""
    return record.encoding_version != ENCODING_VERSION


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
    """Gives the metadata a run's own mask token, though this release may pick another for the same model.

    Only a token just past the stored vocabulary adds a row.
    """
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


def warn_if_taken(mask_token: MaskToken | None, metadata: CheckpointMetadata) -> None:
    """Warns if a run's mask token is a real token. An earlier release could mistake an added token's row for spare."""
    if mask_token is None or mask_token == mask_token_of(metadata) or not metadata.has_tokenizer:
        return
    if token := metadata.tokenizer.added_tokens.get(mask_token.id):
        log.warning(
            "This run's mask token, %d, is the tokenizer's token %r, so the model can never write that token. "
            "If it must, start again in another --output-dir.",
            *(mask_token.id, token),
        )
