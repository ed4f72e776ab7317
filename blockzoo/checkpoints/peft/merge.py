"""Merge the adapters of a checkpoint into its tensors as they are read."""

import logging
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from blockzoo.adapters.lora import linear_layers_by_path
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.checkpoints.peft.changes import AdapterChanges, Change
from blockzoo.checkpoints.peft.files import Lineage
from blockzoo.checkpoints.tensors import finite
from blockzoo.checkpoints.tensors.description import EMBEDDING, OUTPUT_MATRIX, describe
from blockzoo.errors import BlockzooError

log = logging.getLogger(__name__)


class Merger:
    """Applies a checkpoint's adapters, if any. `metadata` says whether the base's files really hold a tied model."""

    def __init__(self, metadata: CheckpointMetadata) -> None:
        self._metadata = metadata
        self.is_tied = metadata.config.tie_word_embeddings
        self._changes: dict[str, list[Change]] = defaultdict(list)
        self._linear: list[str] = []
        self._unportable: set[str] = set()
        if not metadata.base:
            return
        named = metadata.config.tensor_name
        model = metadata.with_config(tie_word_embeddings=False).build()
        tensors = describe(model)
        shapes = {tensor.name: tensor.shape for tensor in tensors}
        self._linear = [named(f"{path}.weight") for path in linear_layers_by_path(model)]
        # Versions of transformers disagree on the modules of these.
        self._unportable = {x.name for x in tensors if x.name != x.path or ".experts." in x.name}
        for adapter, base in metadata.adapters:
            changes = AdapterChanges(adapter, base.config, shapes, self._linear, is_tied=self.is_tied)
            if self.is_tied and not changes.is_tied:
                log.info("The adapter changes the embedding and the output matrix differently, so they are untied.")
            self.is_tied = changes.is_tied
            for name, change in changes.by_name.items():
                self._changes[name].append(change)

    def changes(self, name: str) -> bool:
        return name in self._changes

    def merged(self, name: str, values: np.ndarray) -> np.ndarray:
        if not self.changes(name):
            return values
        with np.errstate(over="ignore", invalid="ignore"):
            for change in self._changes[name]:
                values = change.apply(values)
        return finite.require_finite(f"{name} with its adapter", values, "Check the adapter's lora_alpha.")

    def fingerprints(self) -> Iterator[bytes]:
        for name, changes in sorted(self._changes.items()):
            for change in changes:
                yield repr((name, change.scale, change.tokens)).encode()
                yield from (entry.stored.first_bytes() for entry in change.entries)

    def lineage(self, base_digest: str, *, says_tied: bool) -> Lineage:
        """The changes that a new adapter must include. Refuses a checkpoint whose changes no adapter could carry."""
        metadata = self._metadata
        named = self._metadata.config.tensor_name
        is_beside_base = any(adapter.is_beside_base for adapter, _ in metadata.adapters)
        if is_beside_base or self._unportable & self._changes.keys():
            fault = "lies in its base's folder" if is_beside_base else "changes experts or their routers"
            raise BlockzooError(
                f"A LoRA run's adapter must include that of {metadata.source}, and cannot, since that {fault}. "
                "Merge it with `blockzoo convert`, and train the result."
            )
        lineage = Lineage(base_digest, says_tied)
        tables = (named(EMBEDDING), named(OUTPUT_MATRIX))
        for name, changes in self._changes.items():
            if any(change.whole or (change.factors and name not in self._linear) for change in changes):
                lineage.replaced.add(name)
            elif name in tables:
                lineage.tokens[name] = {token for change in changes for token in change.tokens}
            else:
                lineage.factors[name] = [change.scaled_factors() for change in changes]
        return lineage
