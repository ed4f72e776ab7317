"""Safetensors files, read and written a tensor at a time."""

import glob
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy
from huggingface_hub.errors import SafetensorsParsingError
from huggingface_hub.utils import SafetensorsFileMetadata

from blockzoo.checkpoints import hub
from blockzoo.checkpoints.tensors.finite import require_finite
from blockzoo.errors import BlockzooError, some
from blockzoo.files import read_json

log = logging.getLogger(__name__)

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
PATTERNS = ("model*.safetensors", INDEX)
SHARD_BYTES = 2**30  # a shard is held in memory while it is written

# transformers wants "format". The other key versions our exports, and tells them from folders we must not replace.
_METADATA = {"format": "pt", "blockzoo_format": "1"}
DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn}
_INTEGERS = {"U8": np.uint8, "I32": np.int32, "I64": np.int64}
_OTHERS = {"BOOL": np.bool, "I8": np.int8, "I16": np.int16, "U16": np.uint16, "U32": np.uint32, "F64": np.float64}
ALL_TYPES: dict[str, Any] = DTYPES | _INTEGERS | _OTHERS


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file, read by its offset. safetensors' NumPy reader knows no FP8, and maps the whole file."""

    name: str
    file: Path
    offset: int
    size: int  # in bytes
    shape: tuple[int, ...]
    stored_type: str

    def read(self) -> np.ndarray:
        if self.stored_type not in DTYPES:
            raise BlockzooError(f"{self.name} is stored as {self.stored_type}. Use weights in {', '.join(DTYPES)}.")
        fix = "Download it again, or use another checkpoint."
        return require_finite(f"{self.name} in {self.file}", self.read_unchecked(), fix)

    def read_integers(self) -> np.ndarray:
        if self.stored_type not in _INTEGERS:
            raise BlockzooError(f"{self.name} is stored as {self.stored_type}, not as integers. Download it again.")
        return self.read_unchecked()

    def read_unchecked(self) -> np.ndarray:
        return self._bytes(self.size).view(ALL_TYPES[self.stored_type]).reshape(self.shape)

    def first_bytes(self) -> bytes:
        return self._bytes(min(self.size, 4096)).tobytes()

    def equals(self, other: "StoredTensor") -> bool:
        return np.array_equal(self.read(), other.read())

    def _bytes(self, count: int) -> np.ndarray:
        """They start at a multiple of 64, where XLA can use them without a copy."""
        room = np.empty(count + 64, np.uint8)
        with self.file.open("rb") as stream:
            stream.seek(self.offset)
            aligned = room[-room.ctypes.data % 64 :][:count]
            return aligned[: stream.readinto(aligned.data)]


def fetch(source: str, commit: str) -> Path:
    """The folder with a Hub model's weights. Shards that would not be read are not downloaded."""
    folder = hub.fetch(source, [SINGLE, INDEX], commit)
    if _is_single(folder):
        return folder
    # An index may name other files too, such as mtp.safetensors.
    indexed = _indexed_files(folder, source) if (folder / INDEX).is_file() else []
    return hub.fetch(source, [*PATTERNS, *(glob.escape(x) for x in indexed if x.endswith(".safetensors"))], commit)


def list_tensors(folder: Path, source: str) -> Iterator[StoredTensor]:
    files = _weight_files(folder, source)
    present = {file for pattern in PATTERNS for file in folder.glob(pattern)}
    read, instead = ({*files}, SINGLE) if _is_single(folder) else ({*files, folder / INDEX}, f"what {INDEX} names")
    if stale := sorted(file.name for file in present - read):
        log.warning("Only %s is read from %s, as in transformers. Not read: %s.", instead, source, some(stale))
    for file in files:
        yield from tensors_in(file)


def tensors_in(file: Path) -> Iterator[StoredTensor]:
    tensors = _header(file).tensors
    # The tensors' data ends where the file does, which `_header` has checked.
    start = file.stat().st_size - max((info.data_offsets[1] for info in tensors.values()), default=0)
    for name, info in tensors.items():
        first, end = info.data_offsets
        yield StoredTensor(name, file, start + first, end - first, tuple(info.shape), info.dtype)


def plan_shards(sizes: Mapping[str, int]) -> dict[str, list[str]]:
    """The names of the tensors in each file, from their sizes in bytes."""
    return huggingface_hub.split_state_dict_into_shards_factory(
        dict(sizes), get_storage_size=int, filename_pattern="model{suffix}.safetensors", max_shard_size=SHARD_BYTES
    ).filename_to_tensors


def write_shards(plan: Mapping[str, list[str]], read: Callable[[str], np.ndarray], folder: Path) -> None:
    """Write the planned files, and their index if there are several. Only one file's tensors are held at a time."""
    total = sum(_write_shard(folder / file, names, read) for file, names in plan.items())
    if len(plan) > 1:
        weight_map = {name: file for file, names in plan.items() for name in names}
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2))


def write_tensors(tensors: Mapping[str, np.ndarray], folder: Path) -> None:
    """Write tensors that are all in memory already."""
    write_shards(plan_shards({name: tensor.nbytes for name, tensor in tensors.items()}), tensors.__getitem__, folder)


def written_by_blockzoo(file: Path) -> bool:
    try:
        return "blockzoo_format" in (_header(file).metadata or {})
    except BlockzooError:
        return False


def _write_shard(file: Path, names: list[str], read: Callable[[str], np.ndarray]) -> int:
    """Writes one safetensors file, and returns the size of its tensors in bytes."""
    tensors = {name: np.asarray(read(name), order="C") for name in names}  # safetensors writes a strided view wrongly
    try:
        safetensors.numpy.save_file(tensors, file, _METADATA)
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from None
    _order_metadata(file)
    file.chmod(file.parent.stat().st_mode & 0o666)  # safetensors leaves it private
    return sum(tensor.nbytes for tensor in tensors.values())


def _order_metadata(file: Path) -> None:
    """Fixes the order of the header's metadata. safetensors shuffles it, so equal weights would hash differently."""
    opening = json.dumps({"__metadata__": _METADATA}, separators=(",", ":")).encode().removesuffix(b"}")
    with file.open("r+b") as stream:
        length = stream.read(8)
        found = stream.read(len(opening))
        if sorted(found) == sorted(opening):
            stream.seek(len(length))
            stream.write(opening)


def _is_single(folder: Path) -> bool:
    """Whether model.safetensors is the whole model. It is, unless an index lists it among other files."""
    if not (folder / SINGLE).is_file():
        return False
    try:
        names = _indexed_files(folder, str(folder)) if (folder / INDEX).is_file() else []
    except BlockzooError:  # a stale index may be damaged too
        return True
    return SINGLE not in names or len(names) == 1


def _weight_files(folder: Path, source: str) -> list[Path]:
    if _is_single(folder):
        return [folder / SINGLE]
    if not (folder / INDEX).is_file():
        if files := sorted(folder.glob(PATTERNS[0])):
            return files
        raise BlockzooError(
            f"{source} holds no {SINGLE}. If only a part of it was downloaded, fetch the rest while online. "
            "Pickled weights (.bin, .pt) are never opened, since they can run code. "
            "If you trust them, load them in transformers and call save_pretrained."
        )
    names = _indexed_files(folder, source)
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise BlockzooError(f"{source} lacks {some(missing)}, which its index names. Download the model again.")
    return [folder / name for name in names]


def _indexed_files(folder: Path, source: str) -> list[str]:
    weight_map = read_json(folder, INDEX, source).get("weight_map")
    if not isinstance(weight_map, dict) or any(Path(str(name)).name != name for name in weight_map.values()):
        raise BlockzooError(f"{source}/{INDEX} must map tensors to files in the same folder. Download it again.")
    return sorted(set(weight_map.values()))


def _header(file: Path) -> SafetensorsFileMetadata:
    try:
        with safetensors.safe_open(file, "numpy"):  # checks the header against the size of the file
            return huggingface_hub.parse_local_safetensors_file_metadata(file)
    except (safetensors.SafetensorError, SafetensorsParsingError) as error:
        raise BlockzooError(f"{file} is cut short or damaged ({error}). Download or copy it again.") from None
