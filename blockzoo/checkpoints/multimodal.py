"""The config of a multimodal model, which wraps that of a text model beside those of image and audio towers.

blockzoo runs and trains the text model. Other engines load the folder by the wrapper's class, so exports keep it.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from blockzoo.checkpoints.hf_config import UNEXPORTED_KEYS
from blockzoo.contracts.settings import CONFIG_KEY, SELF_DRAFT_KEY
from blockzoo.errors import BlockzooError
from blockzoo.models.registry import WRAPPERS

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
TOWER_CONFIGS = ("vision_config", "audio_config")
TOWER_TENSOR = re.compile(
    r"(model\.)?(visual|vision_tower|vision_embedder|embed_vision|multi_modal_projector|audio_tower|embed_audio)\."
)

# In these, the wrapper's value wins over the text model's.
_OUTER_KEYS = ("bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings", "quantization_config")
_RECORDS = (CONFIG_KEY, SELF_DRAFT_KEY)
_DTYPE_KEYS = ("dtype", "torch_dtype")


def unwrapped(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the text model in a wrapper's."""
    model_type = config["model_type"]
    kind = WRAPPERS[model_type]
    if not isinstance(text := config.get("text_config"), dict):
        raise BlockzooError(f"The config.json of a {model_type} model needs a 'text_config'. Download it again.")
    inner = {key: value for key, value in text.items() if key not in (*kind.unread_keys, *_RECORDS)}
    outer = {key: config[key] for key in _OUTER_KEYS if config.get(key) is not None}
    named = text.get("model_type")
    if named not in (*kind.text_types, model_type, None):
        raise BlockzooError(
            f"This {model_type} model has a text model of the type {named!r}, which is not supported in it. "
            f"Use one whose text model is {' or '.join(kind.text_types)}."
        )
    return inner | outer | {"model_type": named if named in kind.text_types else kind.text_types[0]}


@dataclass(frozen=True)
class Wrapper:
    config_text: str  # as it is stored
    read_text: str  # the text model's config, as blockzoo read it from that

    @property
    def json(self) -> dict[str, Any]:
        return json.loads(self.config_text)

    @property
    def model_type(self) -> str:
        return self.json["model_type"]

    @property
    def dtype(self) -> Any:
        return next(filter(None, map(self.json.get, _DTYPE_KEYS)), None)

    def around(self, text: Mapping[str, Any], dtype: str) -> dict[str, Any]:
        """The stored config, with what has changed in the text model's since it was read, such as its vocabulary."""
        read = json.loads(self.read_text)
        changes = {key: value for key, value in text.items() if key not in read or read[key] != value}
        records = {key: text[key] for key in _RECORDS if key in text}

        def updated(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
            kept = {key: value for key, value in config.items() if key not in (*_RECORDS, *UNEXPORTED_KEYS)}
            return kept | changes | {key: dtype for key in _DTYPE_KEYS if key in config}

        # The text model has the records too, since transformers loads some of these folders as that model alone.
        outer = {key: value for key, value in changes.items() if key in _OUTER_KEYS} | records
        outer |= {} if self.dtype else {"torch_dtype": dtype}
        return updated(self.json, outer) | {"text_config": updated(self.json["text_config"], changes)}
