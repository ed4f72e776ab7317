"""What an export copies from the checkpoint's own folder: untrained tensors, and a multimodal model's processors."""

import math

import numpy as np

from blockzoo.checkpoints import hub
from blockzoo.checkpoints.metadata import CheckpointMetadata, read_files
from blockzoo.checkpoints.multimodal import PROCESSOR_FILES, TOWER_CONFIGS, TOWER_TENSOR
from blockzoo.checkpoints.tensors.formats import FP8, WeightFormat, format_of
from blockzoo.checkpoints.tensors.shards import ALL_TYPES, StoredTensor
from blockzoo.errors import BlockzooError, some
from blockzoo.models.config import unwrapped_name, wrapped_name

_TOWERS = "The towers for images or audio are copied from the base."
_NOT_REFITTED = (
    "The multi-token-prediction layers (`mtp.*`) are copied from the base, and were not refitted. After a fine-tune, "
    "an engine that drafts with them may accept fewer drafts."
)


class CopiedParts:
    """The parts that an export copies. The constructor finds them all, so it serves as a check before the slow work."""

    def __init__(self, metadata: CheckpointMetadata) -> None:
        root = metadata.root
        self._is_wrapped = metadata.wrapper is not None
        self._has_older_names = bool(metadata.untrained and metadata.untrained.has_older_names)
        self._format = format_of(metadata.json)
        stored = metadata.untrained.find() if metadata.untrained else {}
        self._tensors = {
            name if self._is_wrapped else unwrapped_name(name): parts
            for name, parts in _with_scales(stored, self._format, root.source).items()
        }
        self.files: dict[str, bytes] = {}
        if self._is_wrapped:
            if not any(map(TOWER_TENSOR.match, stored)):
                raise BlockzooError(
                    f"{root.source} lacks the weights of the towers that its config.json describes, so an export would "
                    f"not load. Download it again, or for the text model alone, remove {' and '.join(TOWER_CONFIGS)} "
                    "from that file."
                )
            folder = hub.fetch(root.source, PROCESSOR_FILES, root.folder.name) if root.hub_id else root.folder
            self.files = dict(read_files(folder, PROCESSOR_FILES))

    def name_of(self, tensor: str) -> str:
        """The exported name of one of the text model's tensors."""
        if not self._is_wrapped:
            return tensor
        return f"language_model.{tensor}" if self._has_older_names else wrapped_name(tensor)

    @property
    def sizes(self) -> dict[str, int]:
        """Each tensor's size in bytes. A quantized one becomes bfloat16."""
        return {name: 2 * math.prod(x.shape) if scales else x.size for name, (x, *scales) in self._tensors.items()}

    def read(self, name: str) -> np.ndarray:
        values, *scales = self._tensors[name]
        return self._format.widen(values, *scales).astype(ALL_TYPES["BF16"]) if scales else values.read_unchecked()

    @property
    def note(self) -> str:
        """What a user must know of these parts, if anything."""
        has_mtp = any(name.startswith("mtp.") for name in self._tensors)
        return " ".join([_TOWERS] * self._is_wrapped + [_NOT_REFITTED] * has_mtp)


def _with_scales(stored: dict[str, StoredTensor], form: WeightFormat, source: str) -> dict[str, list[StoredTensor]]:
    """Each weight, followed by its scales if it is quantized. An export's config names no quantization."""
    parts = {name: form.parts(name, tensor.shape, stored) for name, tensor in stored.items()}
    scales = {part.name for _, *others in parts.values() for part in others}
    weights = {name: parts[name] for name in stored if name not in scales and not form.is_for_activations(name)}

    def can_be_copied(name: str) -> bool:
        kind = stored[name].stored_type
        has_scales = [x.name in stored and stored[x.name].shape == x.shape for x in weights[name][1:]] == [True]
        return has_scales if kind == FP8 else kind in ALL_TYPES

    if faulty := [name for name in weights if not can_be_copied(name)]:
        raise BlockzooError(
            f"{source} holds {some(faulty)} in an unknown type, or in FP8 without fitting scales, so an export cannot "
            "copy that. Use the model's unquantized checkpoint."
        )
    return {name: [stored[part.name] for part in own] for name, own in weights.items()}
