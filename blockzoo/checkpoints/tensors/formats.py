"""Read fused experts and quantized weights as the form that models use: one unquantized tensor for each weight."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from blockzoo.checkpoints.tensors.shards import StoredTensor
from blockzoo.errors import BlockzooError

FP8 = "F8_E4M3"
PLAIN_TYPES = ("F32", "F16", "BF16")
MODELOPT_FILE = "hf_quant_config.json"  # where NVIDIA's checkpoints may have their quantization_config

_FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")
_ACTIVATION_SCALE = re.compile(r"\.(activation|input|output|q|k|v|kv)_scale$")


def unfused(tensor: StoredTensor) -> Iterator[StoredTensor]:
    """Splits fused experts, [experts, out, in], into a tensor for each expert and projection.

    No data is read: each part is a byte range of the same file. Any other tensor is yielded unchanged.
    """
    fused = _FUSED.fullmatch(tensor.name)
    projections = ("gate_proj", "up_proj") if fused and fused[2] == "gate_up_proj" else ("down_proj",)
    if not fused or not tensor.size or len(tensor.shape) != 3 or tensor.shape[1] % len(projections):
        yield tensor
        return
    names = [f"{fused[1]}.{expert}.{name}.weight" for expert in range(tensor.shape[0]) for name in projections]
    shape = (tensor.shape[1] // len(projections), tensor.shape[2])
    for index, name in enumerate(names):
        size = tensor.size // len(names)
        yield dataclasses.replace(tensor, name=name, shape=shape, offset=tensor.offset + index * size, size=size)


class Part(NamedTuple):
    """One of the tensors in which a file holds a weight."""

    name: str
    shape: tuple[int, ...]
    types: tuple[str, ...] = PLAIN_TYPES


class WeightFormat:
    """How a file stores a weight. The default is one tensor of floats, which quantized checkpoints use for some too."""

    def parts(self, name: str, shape: tuple[int, ...], stored: Mapping[str, StoredTensor]) -> list[Part]:
        """What the file must hold for this weight."""
        return [Part(name, shape)]

    def widen(self, values: StoredTensor, scales: StoredTensor) -> np.ndarray:
        """Dequantizes a weight from its values and scales. The result may overflow, which the reader refuses."""
        raise NotImplementedError

    def is_for_activations(self, name: str) -> bool:
        """Whether a tensor only says how to round activations or the KV cache, which blockzoo leaves unrounded."""
        return False


@dataclass(frozen=True)
class TensorFP8(WeightFormat):
    """FP8 with one scale for a whole matrix, or one for each of its rows."""

    def parts(self, name: str, shape: tuple[int, ...], stored: Mapping[str, StoredTensor]) -> list[Part]:
        if name not in stored or stored[name].stored_type != FP8 or len(shape) != 2:
            return super().parts(name, shape, stored)
        scale = f"{name}_scale_inv" if f"{name}_scale_inv" in stored else f"{name}_scale"  # either one multiplies
        found = stored[scale].shape if scale in stored else ()
        is_known = math.prod(found) == 1 or found in (shape[:1], (shape[0], 1))
        return [Part(name, shape, (FP8,)), Part(scale, found if is_known else ())]

    def widen(self, values: StoredTensor, scales: StoredTensor) -> np.ndarray:
        return values.read().astype(np.float32) * scales.read().astype(np.float32).reshape(-1, 1)

    def is_for_activations(self, name: str) -> bool:
        return bool(_ACTIVATION_SCALE.search(name))


@dataclass(frozen=True)
class BlockFP8(TensorFP8):
    """Block-wise FP8: each tile of a matrix has a scale. A tile at the edge may be partial."""

    rows: int
    columns: int
    suffix: str = "_scale_inv"  # of the scales' name

    def parts(self, name: str, shape: tuple[int, ...], stored: Mapping[str, StoredTensor]) -> list[Part]:
        if name not in stored or stored[name].stored_type != FP8 or len(shape) != 2:
            return super().parts(name, shape, stored)
        tiles = math.ceil(shape[0] / self.rows), math.ceil(shape[1] / self.columns)
        return [Part(name, shape, (FP8,)), Part(name + self.suffix, tiles)]

    def widen(self, values: StoredTensor, scales: StoredTensor) -> np.ndarray:
        wide = values.read().astype(np.float32)
        columns = values.shape[1]
        for start, row in zip(range(0, len(wide), self.rows), scales.read().astype(np.float32), strict=True):
            wide[start : start + self.rows] *= row.repeat(min(self.columns, columns))[:columns]
        return wide


class MXFP4(WeightFormat):
    """Experts [count, in, out], stored by output. 32 inputs share a power of two, and a byte holds two 4-bit floats."""

    def parts(self, name: str, shape: tuple[int, ...], stored: Mapping[str, StoredTensor]) -> list[Part]:
        if f"{name}_blocks" not in stored or len(shape) != 3 or shape[1] % 32:
            return super().parts(name, shape, stored)
        groups = shape[0], shape[2], shape[1] // 32
        return [Part(f"{name}_blocks", (*groups, 16), ("U8",)), Part(f"{name}_scales", groups, ("U8",))]

    def widen(self, values: StoredTensor, scales: StoredTensor) -> np.ndarray:
        """Dequantizes to bfloat16, which holds each value exactly."""
        byte = np.arange(256, dtype=np.uint8)
        pairs = np.stack([byte & 15, byte >> 4], axis=1).view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        powers = scales.read_integers().view(ml_dtypes.float8_e8m0fnu)
        count, outputs, groups = scales.shape
        wide = np.empty((count, outputs, 32 * groups), ml_dtypes.bfloat16)
        for expert, blocks in enumerate(values.read_integers()):
            wide[expert] = (pairs[blocks] * powers[expert, ..., None, None].astype(np.float32)).reshape(outputs, -1)
        return wide.mT


def format_of(config: Mapping[str, Any]) -> WeightFormat:
    match config.get("quantization_config"):
        case None:
            return WeightFormat()
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return BlockFP8(rows, columns)
        case {"quant_method": "fp8"} as fp8 if fp8.get("weight_block_size") is None:
            return TensorFP8()
        case {"format": "float-quantized", "config_groups": dict(groups)} if groups:
            formats = set(map(_format_of_group, groups.values()))
            if len(formats) > 1:
                raise BlockzooError(
                    "The config_groups in config.json scale FP8 weights by blocks of different sizes, or only some by "
                    "blocks, which cannot be read. Use the model's unquantized checkpoint."
                )
            return formats.pop()
        case {"quant_algo": "FP8"} | {"quant_method": "fbgemm_fp8"} | {"format": "float-quantized"}:
            return TensorFP8()
        case {"quant_method": "mxfp4"}:
            return MXFP4()
        case other:
            method = other.get("quant_algo") or other.get("quant_method") if isinstance(other, dict) else other
            raise BlockzooError(
                f"The weights are quantized with {method!r}. Only FP8 and MXFP4 can be read. "
                "Use the model's unquantized checkpoint."
            )


def _format_of_group(group: Any) -> TensorFP8:
    """The format of a group of layers, as compressed-tensors describes it."""
    match group:
        case {"weights": {"block_structure": [int(rows), int(columns)]}} if min(rows, columns) > 0:
            return BlockFP8(rows, columns, "_scale")
        case {"weights": {"strategy": "block"}}:
            raise BlockzooError("'block_structure' in config.json must be two sizes, such as [128, 128]. Correct it.")
        case _:
            return TensorFP8()
