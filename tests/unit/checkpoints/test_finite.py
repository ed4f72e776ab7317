import ml_dtypes
import numpy as np
import pytest
import tiny
from conversion import QUERY

import blockzoo
from blockzoo import BlockzooError
from blockzoo.checkpoints.tensors import finite, shards


@pytest.mark.parametrize("dtype", shards.DTYPES.values())
def test_the_bit_test_agrees_with_numpy(dtype):
    bits = 8 * np.dtype(dtype).itemsize
    # Every sign and exponent, with the smallest and the largest mantissas.
    tops = np.arange(2 ** min(bits, 10), dtype=f"u{bits // 8}") << max(bits - 10, 0)
    for value in np.concatenate([tops, tops + 1, tops - 1]).view(dtype):
        with np.errstate(invalid="ignore"):
            assert finite.is_finite(np.array([[1, value], [-1, 0]], dtype).T) == np.isfinite(value)


@pytest.mark.parametrize(("dtype", "value"), [("f", np.nan), (ml_dtypes.bfloat16, -np.inf), ("e", np.inf)])
def test_every_command_names_the_tensor_and_writes_nothing(llama, chats, tmp_path, cli, dtype, value):
    tensors = tiny.read_tensors(llama)
    tensors[QUERY] = tensors[QUERY].astype(dtype)
    tensors[QUERY][-1, -1] = value
    model, out = tiny.edited(llama, tmp_path / "bad", tensors), tmp_path / "out"
    for command, flags in {
        "convert": {"output_dir": out},
        "generate": {"prompt": "Hi"},
        "eval": {"data": chats},
        "train": {"data": chats, "output_dir": out},
    }.items():
        result = cli(command, model=model, **flags)
        assert result.status == 2 and QUERY in result.err and "not finite" in result.err
    assert {path.name for path in tmp_path.iterdir()} == {"bad", chats.name}


@pytest.mark.parametrize(
    ("weight", "scale", "message"),
    [(np.nan, 1, "weight in"), (1, np.inf, "weight_scale_inv in"), (400, 1e38, "weight times its scales")],
)
def test_fp8_and_its_scales(llama, tmp_path, weight, scale, message):
    tensors = tiny.read_tensors(llama)
    tensors[QUERY] = np.full(tensors[QUERY].shape, weight, ml_dtypes.float8_e4m3fn)
    tensors[f"{QUERY}_scale_inv"] = np.full((1, 1), scale, "f")
    quantization = {"quant_method": "fp8", "weight_block_size": [10**12, 10**12]}
    with pytest.raises(BlockzooError, match=f"q_proj.{message}.* not finite"):
        blockzoo.load(tiny.edited(llama, tmp_path / "bad", tensors, quantization_config=quantization))


@pytest.mark.parametrize(("value", "message"), [(np.nan, "is not finite"), (3.4e38, "holds values too large")])
def test_nothing_infinite_is_saved(llama, tmp_path, value, message):
    model = blockzoo.load(llama)
    model.model.norm.weight[...] = np.full(32, value, "f")
    with pytest.raises(BlockzooError, match=f"model.norm.weight {message}"):
        blockzoo.save(model, tmp_path / "out", dtype="bfloat16")
    assert not list(tmp_path.iterdir())
