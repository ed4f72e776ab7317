"""Summarise a checkpoint without reading its weights."""

import logging
from typing import Any

from blockzoo.checkpoints.diffusion import pick_mask_token, resolve_diffusion
from blockzoo.checkpoints.metadata import CheckpointMetadata, Source
from blockzoo.checkpoints.tensors.description import count_parameters
from blockzoo.checkpoints.tensors.formats import format_of
from blockzoo.errors import BlockzooError
from blockzoo.options.model import DiffusionOptions

log = logging.getLogger(__name__)


def summarise(source: Source, revision: str | None = None) -> dict[str, Any]:
    metadata = CheckpointMetadata.read(source, revision)
    if metadata.third_party:
        try:
            metadata = resolve_diffusion(metadata, DiffusionOptions())
        except BlockzooError as error:  # the rest is still worth knowing
            log.warning(str(error))
    try:
        format_of(metadata.json)
    except BlockzooError as error:
        log.warning(str(error))
    mask_id = None
    reason = "to be picked once there is a tokenizer"
    if metadata.masking:
        mask_id = metadata.masking.mask_token_id
        reason = "the checkpoint's own"
    elif metadata.has_tokenizer or "mask_token_id" in metadata.json:
        mask_id, _, reason = pick_mask_token(metadata)
    architecture = metadata.architecture
    config = metadata.config
    return {
        "architecture": architecture.model_type,
        "wrapper": metadata.wrapper.model_type if metadata.wrapper else None,
        "parameters": count_parameters(metadata.build()),
        "layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "vocab_size": config.vocab_size,
        "context_length": config.longest_input,
        "contracts": list(architecture.contracts),
        "default_contract": metadata.diffusion.contract if metadata.diffusion else architecture.default_contract,
        "mask_token_id": mask_id,
        "mask_token_source": reason,
        "block_diffusion": metadata.diffusion.to_record() if metadata.diffusion else None,
        "self_draft": metadata.self_draft.to_record() if metadata.self_draft else None,
    }
