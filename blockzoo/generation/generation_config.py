"""The sampling settings in a checkpoint's generation_config.json or config.json, read as `transformers` does."""

import dataclasses
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Strict

from blockzoo.checkpoints.metadata import CONFIG, CheckpointMetadata
from blockzoo.errors import BlockzooError, validated
from blockzoo.files import parse_json_object
from blockzoo.options.generation import DEFAULT_NEW_TOKENS, SamplingOptions
from blockzoo.options.keywords import flag
from blockzoo.options.types import Count, Fraction, Natural, NonNegative, Positive

log = logging.getLogger(__name__)

_FILE = "generation_config.json"
TRANSFORMERS_TOP_K = 50
_OUR_DEFAULTS = {
    "temperature": 0,
    "top_k": 0,
    "top_p": 1,
    "repetition_penalty": 1,
    "max_new_tokens": DEFAULT_NEW_TOKENS,
}
# Fields that change the output of `transformers`, and that blockzoo lacks. Each has the value that changes nothing.
_UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "bad_words_ids": [],
    "force_words_ids": [],
    "constraints": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "exponential_decay_length_penalty": None,
    "min_length": 0,
    "min_new_tokens": 0,
    "max_time": None,
    "stop_strings": [],
    "token_healing": False,
    "watermarking_config": None,
}
_UNSUPPORTED_WHEN_SAMPLING = {"min_p": 0, "top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_UNSUPPORTED_WITHOUT_COUNT = {"max_length": None}  # `max_new_tokens` wins over it
_KNOWN = {"do_sample", *_OUR_DEFAULTS, *_UNSUPPORTED, *_UNSUPPORTED_WHEN_SAMPLING, *_UNSUPPORTED_WITHOUT_COUNT}


@dataclass(frozen=True, kw_only=True)
class _Fields:
    """The settings that blockzoo implements, with the defaults of `transformers`."""

    do_sample: Annotated[bool, Strict()] = False
    temperature: Annotated[NonNegative, Strict()] = 1.0
    top_k: Annotated[Natural, Strict()] | None = None
    top_p: Annotated[Fraction, Strict()] = 1.0
    repetition_penalty: Annotated[Positive, Strict()] = 1.0
    max_new_tokens: Annotated[Count, Strict()] | None = None


def stored_settings(metadata: CheckpointMetadata) -> tuple[str, dict[str, Any]]:
    """The file that holds a checkpoint's sampling settings, and those that it sets."""
    content = dict(metadata.files).get(_FILE)
    whole = metadata.json if content is None else parse_json_object(content, f"{metadata.source}/{_FILE}")
    stored = {key: value for key, value in whole.items() if key in _KNOWN and value is not None}
    return CONFIG if content is None else _FILE, stored


def resolve_sampling(metadata: CheckpointMetadata, options: SamplingOptions) -> SamplingOptions:
    """The options to decode with. `generation_config` adopts the file, False skips it, and None only notes it."""
    if options.generation_config is False:
        return options
    file, stored = stored_settings(metadata)
    name = f"{metadata.source}/{file}"
    if file == CONFIG and not stored and options.generation_config:
        log.warning("%s holds no %s, so --generation-config changes nothing.", metadata.source, _FILE)
    try:
        changes = _changes(stored, options, name)
    except BlockzooError as error:
        if options.generation_config:
            raise BlockzooError(f"{error} Mend the file, or leave out --generation-config.") from None
        log.info("%s Its sampling settings are not in use.", error)
        return options

    adopted = dataclasses.replace(options, **changes)
    as_flags = " ".join(f"{flag(key)} {value}" for key, value in changes.items())
    unsupported = ", ".join(_unsupported(stored, adopted))
    lacking = f"{name} sets {unsupported}, which blockzoo does not implement, so answers may differ from transformers'."
    if options.generation_config:
        if unsupported:
            log.warning("%s", lacking)
        return adopted
    offer = f"The model's {file} asks for {as_flags}. Add --generation-config to use that."
    if changes or unsupported:
        log.info("%s", " ".join(text for text, applies in ((offer, changes), (lacking, unsupported)) if applies))
    return options


def _changes(stored: Mapping[str, Any], options: SamplingOptions, name: str) -> dict[str, Any]:
    """The file's settings that the user did not give, that have an effect, and that are not our defaults."""

    def read(*keys: str) -> dict[str, Any]:
        """Only what is read is checked, since files hold any value where it has no effect."""
        wanted = [key for key in keys if getattr(options, key, None) is None]
        fields = validated(
            _Fields, {key: stored[key] for key in wanted if key in stored}, lambda key: f"{key} in {name}"
        )
        return {key: getattr(fields, key) for key in wanted}

    do_sample = read("do_sample")["do_sample"]
    settings = read("temperature") if do_sample else {}
    if settings.get("temperature", options.temperature):  # greedy decoding truncates nothing
        settings |= read("top_k", "top_p")
        if do_sample and settings.get("top_k", 0) is None:
            settings["top_k"] = TRANSFORMERS_TOP_K
    settings |= read("repetition_penalty", "max_new_tokens")
    return {key: value for key, value in settings.items() if value not in (None, _OUR_DEFAULTS[key])}


def _unsupported(stored: Mapping[str, Any], options: SamplingOptions) -> list[str]:
    """The file's fields that blockzoo lacks, and that would have an effect under these options."""
    neutral = dict(_UNSUPPORTED)
    if options.temperature:
        neutral |= _UNSUPPORTED_WHEN_SAMPLING
    if not options.max_new_tokens and "max_new_tokens" not in stored:
        neutral |= _UNSUPPORTED_WITHOUT_COUNT
    return [key for key, value in stored.items() if key in neutral and value != neutral[key]]
