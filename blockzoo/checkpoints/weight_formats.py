"""Read fused experts and block-scaled FP8 as the form that models use: one unquantized tensor for each weight."""

import dataclasses
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from blockzoo.checkpoints.shards import StoredTensor
from blockzoo.errors import BlockzooError

FP8 = "F8_E4M3"
SCALE_SUFFIX = "_scale_inv"

_FUSED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")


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


def fp8_block(config: Mapping[str, Any]) -> tuple[int, int] | None:
    """The shape of the tile of a matrix that shares one FP8 scale, or None if the weights are not quantized."""
    match config.get("quantization_config"):
        case None:
            return None
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return rows, columns
        case other:
            method = other.get("quant_method") if isinstance(other, dict) else other
            raise BlockzooError(
                f"The weights are quantized with {method!r}. Only FP8 with a weight_block_size can be read. "
                "Use the model's unquantized checkpoint."
            )


def scale_shape(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    """The shape of a weight's scales: one for each tile, including a partial tile at the edge."""
    return tuple(math.ceil(length / size) for length, size in zip(shape, block, strict=False))


def dequantized(values: np.ndarray, scales: np.ndarray, block: tuple[int, int]) -> np.ndarray:
    """The FP8 matrix in float32, with each tile multiplied by its scale."""
    rows, columns = values.shape
    wide = values.astype(np.float32)
    with np.errstate(over="ignore"):  # the reader refuses that
        for index, start in enumerate(range(0, rows, block[0])):
            wide[start : start + block[0]] *= scales[index].astype(np.float32).repeat(min(block[1], columns))[:columns]
    return wide
