"""--quantize int8, against a checkpoint whose matrices were rounded in NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from flax import nnx
from oracle import Oracle

import blockzoo
from blockzoo.generation.generator import GenerationSetup
from blockzoo.models.decoding_weights import quantized
from blockzoo.ops import backend
from blockzoo.ops.quantized import to_int8
from blockzoo.options.generation import GENERATION_GROUPS
from blockzoo.options.keywords import Keywords

PROMPTS = [tiny.token_ids(1, length, length)[0].tolist() for length in (5, 33)]


def rounded(source, folder):
    def on_grid(matrix):
        step = np.abs(matrix).max(axis=-1, keepdims=True) / np.float32(127)
        return np.round(matrix / step) * step

    tensors = tiny.read_tensors(source)
    kept = ("mlp.gate.weight", "kv_b_proj.weight")  # routers, and what attention absorbs
    changed = {name: on_grid(x) for name, x in tensors.items() if x.ndim > 1 and not name.endswith(kept)}
    return tiny.edited(source, folder, tensors | changed)


def written(model, **options):
    return [answer.token_ids for answer in blockzoo.generate(model, PROMPTS, max_new_tokens=8, **options)]


@pytest.mark.parametrize("case", tiny.ONE_OF_EACH)
def test_it_writes_what_transformers_does_with_rounded_weights(checkpoint, case, tmp_path):
    oracle = Oracle(rounded(checkpoint(case), tmp_path / "rounded"), mask_id=None)
    assert written(checkpoint(case), quantize="int8") == [oracle.generate(prompt, 8) for prompt in PROMPTS]


@pytest.mark.parametrize("kernels", ["xla", "portable backend"])
def test_other_kernels_write_the_same(checkpoint, kernels, monkeypatch):
    expected = written(checkpoint("deepseek"), quantize="int8")
    if kernels == "xla":
        monkeypatch.setenv("BLOCKZOO_CPU_KERNELS", "xla")
    else:
        monkeypatch.setattr(backend, "CPU", backend.PORTABLE)
    assert written(checkpoint("deepseek"), quantize="int8") == expected


def test_eval_gives_the_loss_of_the_rounded_weights(cli, llama, chats, tmp_path):
    expected = blockzoo.evaluate(rounded(llama, tmp_path / "rounded"), chats).loss
    assert expected != pytest.approx(blockzoo.evaluate(llama, chats).loss, abs=1e-4)
    for flags in ({}, {"generate": True, "max_new_tokens": 2}):
        (record,) = cli("eval", model=llama, data=chats, quantize="int8", json=True, **flags).records
        assert record["loss"] == pytest.approx(expected, abs=1e-5)


def test_a_head_knows_its_base_when_that_is_rounded(llama, random_head, tmp_path):
    expected = written(llama, quantize="int8")
    for base in (llama, blockzoo.load(llama)):
        assert written(base, quantize="int8", draft=random_head) == expected
    with pytest.raises(blockzoo.BlockzooError, match="differs in its weights"):
        written(rounded(llama, tmp_path / "other"), quantize="int8", draft=random_head)


def test_block_decoding_takes_it_and_a_loaded_model_is_left_as_it_is(llama, tmp_path):
    folders = (llama, rounded(llama, tmp_path / "rounded"))
    model, reference = (blockzoo.to_block_diffusion(blockzoo.load(folder), mask_token_id=5) for folder in folders)
    before = np.array(model.unembedding)
    assert written(model, quantize="int8") == written(reference)
    np.testing.assert_array_equal(model.unembedding, before)


def test_loading_holds_the_matrices_in_int8(checkpoint):
    model = GenerationSetup(checkpoint("deepseek"), Keywords({"quantize": "int8"}, *GENERATION_GROUPS)).load_model()
    stored = {path: x.get_raw_value() for path, x in nnx.to_flat_state(nnx.state(model))}
    wide = {path[-2] for path, x in stored.items() if len(x.shape) > 1 and not hasattr(x, "scales")}
    assert wide == {"gate", "kv_b_proj"}


def test_a_row_of_zeros_stays_zero():
    np.testing.assert_allclose(to_int8(jnp.array([[0.0, 0.0], [1.0, -127.0]])).astype("float32"), [[0, 0], [1, -127]])


def test_another_type_is_refused(cli, llama):
    done = cli("generate", model=llama, prompt="Hi", quantize="int4")
    assert done.status == 2 and "int8" in done.err


def test_nan_is_not_rounded_away():
    assert np.isnan(to_int8(jnp.ones((576, 576)).at[3, 5].set(jnp.nan)).astype("float32")[3, 5])


def test_tied_weights_stay_tied(llama):
    model = blockzoo.load(llama)
    model.model.layers[0].mlp.up_proj.weight = model.model.layers[0].mlp.gate_proj.weight
    mlp = quantized(model).model.layers[0].mlp
    assert mlp.up_proj.weight is mlp.gate_proj.weight and mlp.up_proj.weight.get_raw_value().values.dtype == jnp.int8
