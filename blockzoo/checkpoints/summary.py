"""What can be said of a checkpoint from its config alone."""

import logging
from typing import Any

from blockzoo.checkpoints.diffusion import pick_mask_token, settle
from blockzoo.checkpoints.metadata import Blueprint, Source
from blockzoo.checkpoints.tensors import count_parameters
from blockzoo.errors import BlockzooError
from blockzoo.options.model import DiffusionOptions

log = logging.getLogger(__name__)


def summarise(source: Source) -> dict[str, Any]:
    blueprint = Blueprint.read(source)
    if blueprint.published:
        try:
            blueprint = settle(blueprint, DiffusionOptions())
        except BlockzooError as error:  # the rest is still worth knowing
            log.warning(str(error))
    mask_id, reason = None, "to be picked once there is a tokenizer"
    if blueprint.diffusion:
        mask_id, reason = blueprint.diffusion.mask_token_id, "the checkpoint's own"
    elif blueprint.has_tokenizer or "mask_token_id" in blueprint.json:
        mask_id, _, reason = pick_mask_token(blueprint)
    architecture, config = blueprint.architecture, blueprint.config
    return {
        "architecture": architecture.model_type,
        "parameters": count_parameters(blueprint.build()),
        "layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "contracts": list(architecture.contracts),
        "default_contract": blueprint.diffusion.contract if blueprint.diffusion else architecture.default_contract,
        "mask_token_id": mask_id,
        "mask_token_source": reason,
        "block_diffusion": blueprint.diffusion.to_record() if blueprint.diffusion else None,
    }
