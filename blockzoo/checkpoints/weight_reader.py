"""Match the tensors in a checkpoint with those that its config describes."""

import hashlib
import json
import logging

import numpy as np

from blockzoo.checkpoints import finite, shards, weight_formats
from blockzoo.checkpoints.hf_config import as_digested
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.checkpoints.tensors import EMBEDDING, OUTPUT_MATRIX, Tensor, describe
from blockzoo.errors import BlockzooError, some
from blockzoo.models.language_model import with_rows

log = logging.getLogger(__name__)


class WeightReader:
    """Opening it checks every name, shape and type. Its `metadata` is corrected for what the files really hold."""

    def __init__(self, metadata: CheckpointMetadata) -> None:
        self._fp8_block = weight_formats.fp8_block(metadata.json)
        self.folder = shards.fetch(metadata.source, metadata.folder.name) if metadata.hub_id else metadata.folder
        self._stored: dict[str, shards.StoredTensor] = {}
        for whole in shards.list_tensors(self.folder, metadata.source):
            for tensor in weight_formats.unfused(whole):
                if (other := self._stored.setdefault(tensor.name, tensor)) is not tensor:
                    raise BlockzooError(
                        f"{tensor.name} is stored twice, in {other.file.name} and {tensor.file.name}. "
                        "Remove the stale file, or download the model again."
                    )
        self.metadata = self._resolve_tying(self._skip_unused(metadata))
        self._check()

    def read(self, tensor: Tensor, dtype: str | None) -> np.ndarray:
        """The tensor's values, in `dtype` or else in their `natural_dtype`."""
        stored, dtype = self._stored[tensor.name], tensor.dtype_for(dtype) or self.natural_dtype(tensor.name)
        values = stored.read()
        if self._fp8_block and stored.stored_type == weight_formats.FP8:
            scales = self._stored[tensor.name + weight_formats.SCALE_SUFFIX].read()
            values = weight_formats.dequantized(values, scales, self._fp8_block)
            finite.require_finite(f"{tensor.name} times its scales", values, "Download the model again.")
        if tensor.name in (EMBEDDING, OUTPUT_MATRIX):
            values = np.asarray(with_rows(values, tensor.shape[0]))
        return finite.cast(tensor.name, values, dtype)

    def natural_dtype(self, name: str) -> str:
        """The type that a tensor is stored in, with FP8 read as bfloat16."""
        stored_type = self._stored[name].stored_type
        return "bfloat16" if stored_type == weight_formats.FP8 else np.dtype(shards.DTYPES[stored_type]).name

    @property
    def bfloat16_names(self) -> set[str]:
        return {name for name, tensor in self._stored.items() if tensor.stored_type == "BF16"}

    def digest(self) -> str:
        """A quick fingerprint of the checkpoint: a hash of its config, and of the first values of each tensor."""
        digest = hashlib.sha256(json.dumps(as_digested(self.metadata.json), sort_keys=True).encode())
        for name in sorted(self._stored):
            digest.update(self._stored[name].first_bytes())
        return digest.hexdigest()

    def _skip_unused(self, metadata: CheckpointMetadata) -> CheckpointMetadata:
        # Old Llama files hold RoPE's frequencies, which follow from the config.
        self._stored = {name: t for name, t in self._stored.items() if not name.endswith("rotary_emb.inv_freq")}
        prefixes, description, config_changes = metadata.config.unused_tensors
        if not (skipped := [name for name in self._stored if name.startswith(prefixes)]):
            return metadata
        log.info("Skipped the %d tensors of %s, %s*.", len(skipped), description, prefixes[0])
        for name in skipped:
            del self._stored[name]
        return metadata.with_config(**config_changes)

    def _resolve_tying(self, metadata: CheckpointMetadata) -> CheckpointMetadata:
        """A tied matrix may be stored under either name, or both. If the two differ, transformers unties them."""
        if not (metadata.config.tie_word_embeddings and OUTPUT_MATRIX in self._stored):
            return metadata
        if EMBEDDING not in self._stored:
            for suffix in ("", weight_formats.SCALE_SUFFIX):
                if tensor := self._stored.pop(OUTPUT_MATRIX + suffix, None):
                    self._stored[EMBEDDING + suffix] = tensor
            return metadata
        if self._stored[OUTPUT_MATRIX].equals(self._stored[EMBEDDING]):
            del self._stored[OUTPUT_MATRIX]
            return metadata
        log.info("The config ties the head to the embedding, but the stored head differs. It is kept, untied.")
        return metadata.with_config(tie_word_embeddings=False)

    def _check(self) -> None:
        as_stored = self.metadata.with_config(vocab_size=self.metadata.config.vocab_size - self.metadata.new_rows)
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
                f"The weights of {self.metadata.source} do not fit its config.json.{''.join(lines)}\n"
                "Check that the config and the weights belong to the same model."
            )
