"""The tensors that a checkpoint holds beside its text model. They stay on disk until an export copies them."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from blockzoo.checkpoints.tensors import shards
from blockzoo.checkpoints.tensors.shards import StoredTensor
from blockzoo.errors import BlockzooError
from blockzoo.files import sha256_of_parts


@dataclass(frozen=True)
class UntrainedTensors:
    digest: str
    folder: Path = field(compare=False)
    names: frozenset[str] = field(compare=False)
    # Whether the text model is under `language_model.model.`, as transformers 4 stores it, or `model.language_model.`.
    has_older_names: bool = field(compare=False)

    @classmethod
    def of(cls, tensors: Collection[StoredTensor], folder: Path, *, has_older_names: bool) -> Self:
        return cls(_digest(tensors), folder, frozenset(tensor.name for tensor in tensors), has_older_names)

    def find(self) -> dict[str, StoredTensor]:
        """The tensors as the folder holds them now. It may have been rewritten since the model was loaded."""
        try:
            found = {x.name: x for x in shards.list_tensors(self.folder, str(self.folder)) if x.name in self.names}
        except (BlockzooError, OSError):
            found = {}
        if _digest(found.values()) != self.digest:
            raise BlockzooError(
                f"An export copies {len(self.names):,} tensors, such as {min(self.names)}, from {self.folder}, and "
                "they are gone or have changed since the model was loaded. Restore that folder, and export again."
            )
        return found


def _digest(tensors: Iterable[StoredTensor]) -> str:
    ordered = sorted(tensors, key=lambda tensor: tensor.name)
    return sha256_of_parts(repr((x.name, x.shape, x.stored_type)).encode() + x.first_bytes() for x in ordered)
