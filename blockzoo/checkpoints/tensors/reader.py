"""Match the tensors in a checkpoint with those that its config describes."""

import dataclasses
import json
import logging
from collections.abc import Container, Iterator
from functools import partial
from itertools import chain

import numpy as np

from blockzoo.checkpoints.hf_config import as_digested
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.checkpoints.multimodal import TOWER_TENSOR
from blockzoo.checkpoints.peft.merge import Merger
from blockzoo.checkpoints.tensors import finite, shards
from blockzoo.checkpoints.tensors import formats as weight_formats
from blockzoo.checkpoints.tensors.description import EMBEDDING, OUTPUT_MATRIX, Tensor, describe
from blockzoo.checkpoints.tensors.untrained import UntrainedTensors
from blockzoo.errors import BlockzooError, some
from blockzoo.files import sha256_of_parts
from blockzoo.models.config import unwrapped_name
from blockzoo.models.language_model import with_rows

log = logging.getLogger(__name__)


class WeightReader:
    """Reads a checkpoint's weights. Opening it checks every name, shape and type.

    `metadata` is corrected for what the files really hold. PEFT adapters are merged into the weights, and `folder` is
    then the folder of their base.
    """

    def __init__(self, metadata: CheckpointMetadata) -> None:
        self._format = weight_formats.format_of(metadata.json)
        named = metadata.config.tensor_name
        root = self._root = metadata.root
        self.folder = shards.fetch(root.source, root.folder.name) if root.hub_id else root.folder
        self._embedding = named(EMBEDDING)
        self._output_matrix = named(OUTPUT_MATRIX)
        shapes = _stored_shapes(metadata)
        self._stored: dict[str, shards.StoredTensor] = {}
        metadata, text_model = self._set_aside(metadata, list(shards.list_tensors(self.folder, root.source)), shapes)
        for whole in _with_prefix(text_model):
            for tensor in [whole] if named(whole.name) in shapes else weight_formats.unfused(whole):
                if (other := self._stored.setdefault(named(tensor.name), tensor)) is not tensor:
                    raise BlockzooError(
                        f"{tensor.name} is stored twice, in {other.file.name} and {tensor.file.name}. "
                        "Remove the stale file, or download the model again."
                    )
        self.metadata = self._resolve_tying(self._skip_unused(metadata))
        if self.metadata.config.tie_word_embeddings != metadata.config.tie_word_embeddings:
            shapes[self._output_matrix] = shapes[self._embedding]
        self._parts = {name: self._format.parts(name, shape, self._stored) for name, shape in shapes.items()}
        self._check()
        self._merger = Merger(self.metadata)
        if self._merger.is_tied != self.metadata.config.tie_word_embeddings:
            self.metadata = self.metadata.with_config(tie_word_embeddings=False)
            self._parts[self._output_matrix] = self._parts[self._embedding]
        self._warn_of_another_base()

    def read(self, tensor: Tensor, dtype: str | None) -> np.ndarray:
        """The tensor's values, in `dtype` or else in their `natural_dtype`."""
        parts = [self._stored[part.name] for part in self._parts[tensor.name]]
        if len(parts) == 1:
            values = parts[0].read()
        else:
            with np.errstate(over="ignore", invalid="ignore"):
                values = self._format.widen(*parts)
            finite.require_finite(f"{tensor.name} times its scales", values, "Download the model again.")
        values = self._merger.merged(tensor.name, values)
        if tensor.name in (self._embedding, self._output_matrix):
            values = np.asarray(with_rows(values, tensor.shape[0]))
        return finite.cast(tensor.name, values, tensor.dtype_for(dtype) or self.natural_dtype(tensor.name))

    def natural_dtype(self, name: str) -> str:
        """A tensor's `stored_dtype`, or float32 if an adapter is merged into it."""
        return "float32" if self.is_merged(name) else self.stored_dtype(name)

    def stored_dtype(self, name: str) -> str:
        """The type that a tensor is stored in, with a quantized one read as bfloat16."""
        first, *scales = self._parts[name]
        return "bfloat16" if scales else np.dtype(shards.DTYPES[self._stored[first.name].stored_type]).name

    def is_merged(self, name: str) -> bool:
        return self._merger.changes(name)

    @property
    def bfloat16_names(self) -> set[str]:
        """The tensors that bfloat16 holds exactly."""
        return {
            name
            for name, (first, *_) in self._parts.items()
            if self._stored[first.name].stored_type in ("BF16", "U8") and not self.is_merged(name)
        }

    def digest(self) -> str:
        """A quick fingerprint of the checkpoint: a hash of its config, and of the first values of each tensor."""
        config = json.dumps(as_digested(self.metadata.json), sort_keys=True).encode()
        return sha256_of_parts(chain([config], self._first_bytes(), self._merger.fingerprints()))

    def contents(self) -> Iterator[bytes]:
        """Every byte that decides the weights, a piece at a time. Unlike `digest`, this reads them all."""
        adapters = [adapter for adapter, _ in self.metadata.adapters]
        yield from (repr(adapter.settings).encode() for adapter in adapters)
        tensors = chain(self._stored.values(), *(adapter.tensors for adapter in adapters))
        for file in sorted({tensor.file for tensor in tensors}):
            with file.open("rb") as stream:
                yield from iter(partial(stream.read, 2**24), b"")

    def note_lineage(self) -> None:
        """Add to `metadata` what a new adapter must know of this checkpoint, whose files may change during a run."""
        lineage = self._merger.lineage(self._base_digest(), says_tied=self._root.config.tie_word_embeddings)
        self.metadata = dataclasses.replace(self.metadata, lineage=lineage)

    def _first_bytes(self) -> Iterator[bytes]:
        return (self._stored[name].first_bytes() for name in sorted(self._stored))

    def _base_digest(self) -> str:
        return sha256_of_parts(self._first_bytes())

    def _warn_of_another_base(self) -> None:
        """Warns if an adapter records another base. This is no error, since a base in another dtype differs too."""
        for adapter, base in self.metadata.adapters:
            if adapter.record and (base.adapter or adapter.record.get("base_digest") != self._base_digest()):
                log.warning(
                    "%s has other weights, or another type, than the base that the adapter %s was trained on.",
                    *(base.source, adapter.source),
                )

    def _set_aside(
        self, metadata: CheckpointMetadata, tensors: list[shards.StoredTensor], own: Container[str]
    ) -> tuple[CheckpointMetadata, list[shards.StoredTensor]]:
        """Notes in the metadata which tensors an export is to copy, and returns those of the text model."""
        config = metadata.config
        text_model: list[shards.StoredTensor] = []
        untrained: list[shards.StoredTensor] = []
        skipped: list[shards.StoredTensor] = []
        for tensor in tensors:
            if config.tensor_name(tensor.name) in own:
                text_model.append(tensor)
            elif TOWER_TENSOR.match(tensor.name):
                (untrained if metadata.wrapper else skipped).append(tensor)
            elif config.is_untrained(unwrapped_name(tensor.name)):
                untrained.append(tensor)
            else:
                (skipped if self._format.is_for_activations(tensor.name) else text_model).append(tensor)
        if skipped:
            log.info("Skipped %d tensors that blockzoo has no use for, such as %s.", len(skipped), skipped[0].name)
        is_older = any(tensor.name.startswith("language_model.") for tensor in tensors)
        noted = UntrainedTensors.of(untrained, self.folder.resolve(), has_older_names=is_older) if untrained else None
        return dataclasses.replace(metadata, untrained=noted), text_model

    def _skip_unused(self, metadata: CheckpointMetadata) -> CheckpointMetadata:
        # Old Llama files hold RoPE's frequencies, which follow from the config.
        self._stored = {name: t for name, t in self._stored.items() if not name.endswith("rotary_emb.inv_freq")}
        prefixes, description, config_changes = metadata.config.unused_tensors
        if not (skipped := [name for name in self._stored if name.startswith(prefixes)]):
            return metadata
        prefix = next(filter(skipped[0].startswith, prefixes))
        log.info("Skipped the %d tensors of %s, %s*.", len(skipped), description, prefix)
        for name in skipped:
            del self._stored[name]
        return metadata.with_config(**config_changes)

    def _resolve_tying(self, metadata: CheckpointMetadata) -> CheckpointMetadata:
        """Finds a tied matrix under either name, or both. If the two differ, they are untied, as in transformers."""
        embedding = self._embedding
        output = self._output_matrix
        if not (metadata.config.tie_word_embeddings and output in self._stored):
            return metadata
        if embedding not in self._stored:
            for part in self._format.parts(output, self._stored[output].shape, self._stored):
                if tensor := self._stored.pop(part.name, None):
                    self._stored[part.name.replace(output, embedding)] = tensor
            return metadata
        if self._stored[output].equals(self._stored[embedding]):
            del self._stored[output]
            return metadata
        log.info("The config ties the head to the embedding, but the stored head differs. It is kept, untied.")
        return metadata.with_config(tie_word_embeddings=False)

    def _check(self) -> None:
        expected = {part.name: part for parts in self._parts.values() for part in parts}
        found = self._stored
        both = [(part, found[name]) for name, part in expected.items() if name in found]
        problems = {
            "Missing": [name for name in expected if name not in found],
            "Extra": [name for name in found if name not in expected],
            "Misshapen": [
                f"{part.name} is {list(stored.shape)}, not {list(part.shape)}"
                for part, stored in both
                if stored.shape != part.shape
            ],
            "Not a float type, or FP8 without a quantization_config": [
                f"{part.name} is {stored.stored_type}" for part, stored in both if stored.stored_type not in part.types
            ],
        }
        if lines := [f"\n  {kind} ({len(names)}): {some(names, 20)}" for kind, names in problems.items() if names]:
            raise BlockzooError(
                f"The weights of {self.metadata.root.source} do not fit its config.json.{''.join(lines)}\n"
                "Check that the config and the weights belong to the same model."
            )


def _with_prefix(tensors: list[shards.StoredTensor]) -> list[shards.StoredTensor]:
    """Restores the prefix `model.`, which transformers' AutoModel leaves out when it saves."""
    if all(tensor.name != EMBEDDING.removeprefix("model.") for tensor in tensors):
        return tensors
    return [x if x.name.startswith("lm_head.") else dataclasses.replace(x, name=f"model.{x.name}") for x in tensors]


def _stored_shapes(metadata: CheckpointMetadata) -> dict[str, tuple[int, ...]]:
    """The shape of each tensor by its name, without the rows that were added to the vocabulary."""
    as_stored = metadata.with_config(vocab_size=metadata.root_vocab_size)
    return {tensor.name: tensor.shape for tensor in describe(as_stored.build())}
