"""A checkpoint with random weights and a tokenizer of letters, from a config alone."""

import json
import string
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from blockzoo.checkpoints.metadata import CONFIG, CheckpointMetadata
from blockzoo.checkpoints.tensors import shards
from blockzoo.checkpoints.tensors.description import count_parameters, describe
from blockzoo.errors import BlockzooError

_TOKENS = ("<unk>", "<end>", "<mask>", " ", *string.ascii_lowercase)
_MAX_PARAMETERS = 10**7


def write_random_checkpoint(config: Mapping[str, Any], folder: Path) -> Path:
    """Norms and biases are random too, so that a port which ignores one fails."""
    folder.mkdir()
    (folder / CONFIG).write_text(json.dumps({"pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1, **config}))
    model, rng = CheckpointMetadata.read(folder).build(), np.random.default_rng(0)
    if model.config.vocab_size < len(_TOKENS) or count_parameters(model) > _MAX_PARAMETERS:
        raise BlockzooError(
            f"The config must have a vocab_size of at least {len(_TOKENS)}, and at most {_MAX_PARAMETERS:,} "
            "parameters. Give it tiny sizes, such as a hidden_size of 32 and 2 layers."
        )
    means = [(tensor, getattr(tensor.variable, "init", None) == "ones") for tensor in describe(model)]
    shards.write_tensors({x.name: rng.normal(mean, 0.2, x.shape).astype("f") for x, mean in means}, folder)

    vocabulary = {token: index for index, token in enumerate(_TOKENS)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token=_TOKENS[0]))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    tokenizer.add_special_tokens(list(_TOKENS[:3]))
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "mask_token": "<mask>"}))
    return folder
