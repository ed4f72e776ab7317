"""Settle a checkpoint's diffusion settings from what it records and what the user asks for."""

import dataclasses
import logging
import re
from typing import Any

import jax.numpy as jnp

from blockzoo.checkpoints.blueprint import Blueprint
from blockzoo.contracts.settings import DiffusionSettings
from blockzoo.errors import BlockzooError
from blockzoo.models.decoder import LanguageModel
from blockzoo.options import DiffusionOptions, Keywords, flag, given

log = logging.getLogger(__name__)

DEFAULT_BLOCK_SIZE = 4
_RESERVED_TOKEN = re.compile(r"reserved|place.?holder|unused|^<empty_output>$", re.IGNORECASE)


def to_block_diffusion(model: LanguageModel, **options: Any) -> LanguageModel:
    """Make a loaded model ready for block-diffusion training, in place, and return it.

    Options: `contract`, `block_size`, `mask_token_id`, `context`. A fresh mask token's row is initialised.
    """
    blueprint = settle(Blueprint.of(model), Keywords(options, DiffusionOptions)[DiffusionOptions])
    for table in filter(None, (model.model.embed_tokens, model.lm_head)):
        table.weight.set_value(grown(table.weight[...], blueprint.config.vocab_size))
    return initialise_mask_token(blueprint.attach(model))


def settle(blueprint: Blueprint, options: DiffusionOptions) -> Blueprint:
    """The blueprint as a diffusion model. Options beat recorded settings, which beat defaults."""
    asked = given(options)
    if recorded := blueprint.diffusion:
        changes = {name: value for name, value in asked.items() if value != getattr(recorded, name)}
        for name, value in changes.items():
            log.info("%s %s overrides the checkpoint's %s.", flag(name), value, getattr(recorded, name))
        if "mask_token_id" in changes:
            changes["fresh_mask_token"] = False
        settings = dataclasses.replace(recorded, **changes)
    else:
        defaults: dict[str, Any] = {"contract": blueprint.architecture.default_contract}
        settings = DiffusionSettings(**defaults | {"block_size": DEFAULT_BLOCK_SIZE, "mask_token_id": 0} | asked)
        if options.mask_token_id is None:
            token_id, fresh, reason = _pick_mask_token(blueprint)
            log.info("The mask token is %d, %s.", token_id, reason)
            settings = dataclasses.replace(settings, mask_token_id=token_id, fresh_mask_token=fresh)
            if fresh and token_id == blueprint.config.vocab_size:
                blueprint = dataclasses.replace(blueprint.with_config(vocab_size=token_id + 1), new_rows=1)
    if asked and blueprint.has_tokenizer and settings.mask_token_id in blueprint.tokenizer.stop_ids:
        raise BlockzooError(
            f"The mask token id {settings.mask_token_id} is a stop token, and a mask is never written, so answers "
            "could not end. Choose another --mask-token-id, or leave the flag out."
        )
    return blueprint.with_diffusion(settings)


def refuse_diffusion_options(options: dict[str, Any], fix: str) -> None:
    if options:
        raise BlockzooError(f"{flag(next(iter(options)))} applies to block diffusion only. {fix}")


def grown(table: Any, rows: int) -> Any:
    """The table [vocab, size], with rows added that hold its mean."""
    if len(table) == rows:
        return table
    mean = jnp.mean(table, axis=0, dtype=jnp.float32).astype(table.dtype)
    return jnp.concatenate([table, jnp.tile(mean, (rows - len(table), 1))])


def initialise_mask_token(model: LanguageModel) -> LanguageModel:
    """An unused token's row was never trained. Start it at the mean embedding, once."""
    if model.diffusion is None or not model.diffusion.fresh_mask_token:
        return model
    table = model.model.embed_tokens.weight
    mean = jnp.mean(table[...], axis=0, dtype=jnp.float32).astype(table.dtype)
    table[...] = table[...].at[model.diffusion.mask_token_id].set(mean)
    settings = dataclasses.replace(model.diffusion, fresh_mask_token=False)
    return Blueprint.of(model).with_diffusion(settings).attach(model)


def _pick_mask_token(blueprint: Blueprint) -> tuple[int, bool, str]:
    """The id, whether its row is untrained, and why it was chosen."""
    if isinstance(own := blueprint.json.get("mask_token_id"), int):
        return own, False, "the checkpoint's own"
    tokenizer = blueprint.tokenizer
    if tokenizer.mask_id is not None:
        return tokenizer.mask_id, False, "the tokenizer's own"
    for token_id, token in sorted(tokenizer.added_tokens.items()):
        if _RESERVED_TOKEN.search(token) and token_id < blueprint.config.vocab_size:
            return token_id, True, f"the reserved token {token}"
    if tokenizer.size < blueprint.config.vocab_size:
        return tokenizer.size, True, "a spare row of the embedding"
    return blueprint.config.vocab_size, True, "a new row of the embedding"
