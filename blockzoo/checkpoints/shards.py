"""Safetensors files, read and written a tensor at a time."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy

from blockzoo.errors import BlockzooError, some
from blockzoo.files import parse_json_object

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
PATTERNS = ("model*.safetensors", INDEX)
SHARD_BYTES = 2**30  # a shard is held in memory while it is written

# transformers wants "format". The other key versions our exports, and tells them from folders we must not replace.
_METADATA = {"format": "pt", "blockzoo_format": "1"}
DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16, "F8_E4M3": ml_dtypes.float8_e4m3fn}


@dataclass(frozen=True)
class StoredTensor:
    """Read by offset: the library's reader knows no FP8, and its memory map counts the whole file as in use."""

    name: str
    file: Path
    offset: int
    size: int  # in bytes
    shape: tuple[int, ...]
    stored_type: str

    def read(self) -> np.ndarray:
        if self.stored_type not in DTYPES:
            raise BlockzooError(f"{self.name} is stored as {self.stored_type}. Use weights in {', '.join(DTYPES)}.")
        return self._bytes(self.size).view(DTYPES[self.stored_type]).reshape(self.shape)

    def first_bytes(self) -> bytes:
        return self._bytes(min(self.size, 4096)).tobytes()

    def equals(self, other: "StoredTensor") -> bool:
        return np.array_equal(self.read(), other.read())

    def _bytes(self, count: int) -> np.ndarray:
        return np.fromfile(self.file, np.uint8, count, offset=self.offset)


def list_tensors(folder: Path, source: str) -> Iterator[StoredTensor]:
    for file in _weight_files(folder, source):
        header, start = _header(file)
        header.pop("__metadata__", None)
        for name, entry in header.items():
            first, end = entry["data_offsets"]
            yield StoredTensor(name, file, start + first, end - first, tuple(entry["shape"]), entry["dtype"])


def cast(name: str, values: np.ndarray, dtype: str | None) -> np.ndarray:
    if dtype == "float16" and float(np.abs(values).max()) > float(np.finfo(np.float16).max):
        raise BlockzooError(f"{name} holds values too large for float16. Use bfloat16 or float32.")
    return values.astype(dtype or values.dtype, copy=False)


def write_tensors(tensors: Iterable[tuple[str, np.ndarray]], folder: Path) -> None:
    """Write one file, or shards and their index, into an empty folder."""
    shards: list[list[str]] = []
    pending: dict[str, np.ndarray] = {}
    total = written = 0

    def flush() -> None:
        file = folder / f"{len(shards)}.part"
        try:
            safetensors.numpy.save_file(pending, file, _METADATA)
        except safetensors.SafetensorError as error:
            raise OSError(str(error)) from None
        file.chmod(folder.stat().st_mode & 0o666)  # the library leaves it private
        shards.append(list(pending))
        pending.clear()

    for name, tensor in tensors:
        if pending and total - written + tensor.nbytes > SHARD_BYTES:
            flush()
            written = total
        pending[name] = np.ascontiguousarray(tensor)  # the library would write a strided view wrongly
        total += tensor.nbytes
    flush()

    files = [f"model-{number:05}-of-{len(shards):05}.safetensors" for number in range(1, len(shards) + 1)]
    for number, file in enumerate(files if len(shards) > 1 else [SINGLE]):
        (folder / f"{number}.part").rename(folder / file)
    if len(shards) > 1:
        weight_map = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        (folder / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2))


def written_by_blockzoo(file: Path) -> bool:
    try:
        return "blockzoo_format" in (_header(file)[0].get("__metadata__") or {})
    except BlockzooError:
        return False


def _weight_files(folder: Path, source: str) -> list[Path]:
    if not (folder / INDEX).is_file():
        if files := sorted(folder.glob(PATTERNS[0])):
            return files
        raise BlockzooError(
            f"{source} holds no {SINGLE}. Pickled weights (.bin, .pt) are never opened, since they can run code. "
            "If you trust them, load them in transformers and call save_pretrained."
        )
    weight_map = parse_json_object((folder / INDEX).read_bytes(), f"{source}/{INDEX}").get("weight_map")
    if not isinstance(weight_map, dict) or any(Path(str(name)).name != name for name in weight_map.values()):
        raise BlockzooError(f"{source}/{INDEX} must map tensors to files in the same folder. Download it again.")
    names = sorted({*weight_map.values(), *([SINGLE] if (folder / SINGLE).is_file() else [])})
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise BlockzooError(f"{source} lacks {some(missing)}, which its index names. Download the model again.")
    return [folder / name for name in names]


def _header(file: Path) -> tuple[dict, int]:
    """The table of tensors, and where their data starts."""
    try:
        with safetensors.safe_open(file, "numpy"):  # checks the table against the size of the file
            pass
    except safetensors.SafetensorError as error:
        raise BlockzooError(f"{file} is cut short or damaged ({error}). Download or copy it again.") from None
    with file.open("rb") as stream:
        size = int.from_bytes(stream.read(8), "little")
        return json.loads(stream.read(size)), 8 + size
