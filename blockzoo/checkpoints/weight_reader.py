"""Match the tensors in a checkpoint with those that its config describes."""

import hashlib
import json
import logging
from pathlib import Path

import numpy as np

from blockzoo.checkpoints import hub, shards, weight_formats
from blockzoo.checkpoints.diffusion import grown
from blockzoo.checkpoints.metadata import Blueprint
from blockzoo.checkpoints.tensors import EMBEDDING, HEAD, Tensor, describe
from blockzoo.errors import BlockzooError, some

log = logging.getLogger(__name__)


class WeightReader:
    """Opening checks every name, shape and type. `blueprint` is then the one that the weights really fit."""

    def __init__(self, blueprint: Blueprint) -> None:
        self._fp8_block = weight_formats.fp8_block(blueprint.json)
        self.folder = blueprint.folder
        if not Path(blueprint.source).expanduser().is_dir():
            self.folder = hub.fetch(blueprint.source, shards.PATTERNS, revision=self.folder.name)
        self._stored: dict[str, shards.StoredTensor] = {}
        for whole in shards.list_tensors(self.folder, blueprint.source):
            for tensor in weight_formats.unfused(whole):
                if (other := self._stored.setdefault(tensor.name, tensor)) is not tensor:
                    raise BlockzooError(
                        f"{tensor.name} is stored twice, in {other.file.name} and {tensor.file.name}. "
                        "Remove the stale file, or download the model again."
                    )
        self.blueprint = self._settle_head(self._skip_unused(blueprint))
        self._check()

    def read(self, tensor: Tensor, dtype: str | None) -> np.ndarray:
        """In `dtype`, or else as stored, with FP8 as bfloat16."""
        stored, dtype = self._stored[tensor.name], tensor.dtype_for(dtype)
        values = stored.read()
        if self._fp8_block and stored.stored_type == weight_formats.FP8:
            scales = self._stored[tensor.name + weight_formats.SCALE_SUFFIX].read()
            values, dtype = weight_formats.dequantized(values, scales, self._fp8_block), dtype or "bfloat16"
        if tensor.name in (EMBEDDING, HEAD):
            values = np.asarray(grown(values, tensor.shape[0]))
        return shards.cast(tensor.name, values, dtype)

    @property
    def bfloat16_names(self) -> set[str]:
        return {name for name, tensor in self._stored.items() if tensor.stored_type == "BF16"}

    def digest(self) -> str:
        """Tells one checkpoint from another quickly: by its config, and the first values of each tensor."""
        digest = hashlib.sha256(json.dumps(self.blueprint.json, sort_keys=True).encode())
        for name in sorted(self._stored):
            digest.update(self._stored[name].first_bytes())
        return digest.hexdigest()

    def _skip_unused(self, blueprint: Blueprint) -> Blueprint:
        # Old Llama files hold RoPE's frequencies, which follow from the config.
        self._stored = {name: t for name, t in self._stored.items() if not name.endswith("rotary_emb.inv_freq")}
        first, count = blueprint.config.num_hidden_layers, blueprint.config.prediction_layers
        prefixes = tuple(f"model.layers.{index}." for index in range(first, first + count))
        if not (skipped := [name for name in self._stored if name.startswith(prefixes)]):
            return blueprint
        log.info("Skipped the %d tensors of the multi-token-prediction layer, %s*.", len(skipped), prefixes[0])
        for name in skipped:
            del self._stored[name]
        return blueprint.with_config(num_nextn_predict_layers=0)

    def _settle_head(self, blueprint: Blueprint) -> Blueprint:
        """A tied checkpoint may store its head too. If the two differ, transformers uses the stored one."""
        if not (blueprint.config.tie_word_embeddings and self._stored.keys() >= {EMBEDDING, HEAD}):
            return blueprint
        if self._stored[HEAD].equals(self._stored[EMBEDDING]):
            del self._stored[HEAD]
            return blueprint
        log.info("The config ties the head to the embedding, but the stored head differs. It is kept, untied.")
        return blueprint.with_config(tie_word_embeddings=False)

    def _check(self) -> None:
        as_stored = self.blueprint.with_config(vocab_size=self.blueprint.config.vocab_size - self.blueprint.new_rows)
        expected = {tensor.name: tensor.shape for tensor in describe(as_stored.build())}
        unreadable = []
        for name in filter(expected.__contains__, self._stored):
            stored_type = self._stored[name].stored_type
            if stored_type == weight_formats.FP8 and self._fp8_block and len(expected[name]) == 2:
                expected[name + weight_formats.SCALE_SUFFIX] = weight_formats.scale_shape(
                    expected[name], self._fp8_block
                )
            elif stored_type == weight_formats.FP8 or stored_type not in shards.DTYPES:
                unreadable.append(f"{name} is {stored_type}")
        found = {name: tensor.shape for name, tensor in self._stored.items()}
        problems = {
            "Missing": [name for name in expected if name not in found],
            "Extra": [name for name in found if name not in expected],
            "Misshapen": [
                f"{name} is {list(found[name])}, not {list(shape)}"
                for name, shape in expected.items()
                if found.get(name, shape) != shape
            ],
            "Not a float type, or FP8 without a quantization_config": unreadable,
        }
        if lines := [f"\n  {kind} ({len(names)}): {some(names, 20)}" for kind, names in problems.items() if names]:
            raise BlockzooError(
                f"The weights of {self.blueprint.source} do not fit its config.json.{''.join(lines)}\n"
                "Check that the config and the weights belong to the same model."
            )
