"""--quantize, against a plain checkpoint that holds the rounded matrices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from flax import nnx
from oracle import Oracle

import blockzoo
from blockzoo.generation.decoders.block import run_next
from blockzoo.generation.generator import GenerationSetup
from blockzoo.models.decoding_weights import for_decoding, quantized
from blockzoo.ops import backend
from blockzoo.ops.int4 import to_int4
from blockzoo.ops.quantized import to_int8
from blockzoo.options.generation import GENERATION_GROUPS
from blockzoo.options.keywords import Keywords

PROMPTS = [tiny.token_ids(1, length, length)[0].tolist() for length in (5, 33)]


@pytest.fixture(scope="module")
def in_blocks(tmp_path_factory):
    """Checkpoints whose matrices divide into the blocks of int4."""
    root = tmp_path_factory.mktemp("blocks")
    sizes = {"intermediate_size": 64, "moe_intermediate_size": 32}
    return lambda case: root / case if (root / case).exists() else tiny.write(root / case, case, **sizes)


def rounded(source, folder, quantize="int8"):
    def on_grid(name, matrix):
        if quantize == "int4" and "layers" in name:  # test_int4.py checks that rounding
            return np.asarray(to_int4(matrix).astype("float32"))
        step = np.abs(matrix).max(axis=-1, keepdims=True) / np.float32(127)
        return np.round(matrix / step) * step

    tensors = tiny.read_tensors(source)
    kept = (".gate.weight", "kv_b_proj.weight")  # routers, and what attention absorbs
    changed = {name: on_grid(name, x) for name, x in tensors.items() if x.ndim > 1 and not name.endswith(kept)}
    return tiny.edited(source, folder, tensors | changed)


def written(model, **options):
    return [answer.token_ids for answer in blockzoo.generate(model, PROMPTS, max_new_tokens=8, **options)]


@pytest.mark.parametrize("case", tiny.ONE_OF_EACH)
def test_it_writes_what_transformers_does_with_rounded_weights(checkpoint, case, tmp_path):
    oracle = Oracle(rounded(checkpoint(case), tmp_path / "rounded"), mask_id=None)
    assert written(checkpoint(case), quantize="int8") == [oracle.generate(prompt, 8) for prompt in PROMPTS]


@pytest.mark.parametrize(("case", "kernels"), [("qwen3-moe", "xla"), ("mistral", "")])
def test_so_does_int4_where_inputs_are_not_rounded(in_blocks, case, kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("BLOCKZOO_CPU_KERNELS", kernels)
    oracle = Oracle(rounded(in_blocks(case), tmp_path / "rounded", "int4"), mask_id=None)
    assert written(in_blocks(case), quantize="int4") == [oracle.generate(prompt, 8) for prompt in PROMPTS]


@pytest.mark.parametrize("case", ["llama", "qwen3-moe"])
def test_with_rounded_inputs_a_tokens_logits_have_the_same_bits_in_any_pass(in_blocks, case):
    model = for_decoding(quantized(blockzoo.load(in_blocks(case)), "int4"))
    graph, weights = nnx.split(model)

    def one_pass(weights, token_ids, cache):
        model = nnx.merge(graph, weights)
        output = run_next(model, token_ids, cache)
        return model.logits(output.hidden)[0], output.cache.commit(token_ids >= 0)

    def logits(rows, width):
        cache, found = model.allocate_cache(rows, 48), []
        passes = np.split(tiny.token_ids(9, 40)[:rows], 40 // width, axis=1)
        program = model.backend.compile_decoding(jax.jit(one_pass).lower(weights, passes[0], cache))
        for token_ids in passes:
            own, cache = program(weights, token_ids, cache)
            found.append(own)
        return np.concatenate(found)

    assert model.backend.rounds_inputs
    np.testing.assert_array_equal(logits(1, 1), logits(9, 20))


@pytest.mark.parametrize("case", ["deepseek", "mistral", "qwen3.5"])
def test_a_model_whose_sums_depend_on_the_pass_keeps_its_inputs(checkpoint, case):
    assert not quantized(blockzoo.load(checkpoint(case)), "int8").backend.rounds_inputs


def test_lora_learns_on_the_rounded_base_and_merges_into_the_exact_one(in_blocks, tmp_path):
    base = in_blocks("mixtral")
    options = {"lora_rank": 2, "max_steps": 3, "learning_rate": 0.01, "batch_size": 1}
    found = blockzoo.train(base, tiny.CHATS, tmp_path / "ours", quantize="int4", **options)
    plain = rounded(base, tmp_path / "rounded", "int4")
    expected = blockzoo.train(plain, tiny.CHATS, tmp_path / "plain", **options)
    for ours, theirs in zip(found.metrics, expected.metrics, strict=True):
        assert (ours["loss"], ours["grad_norm"]) == pytest.approx((theirs["loss"], theirs["grad_norm"]), rel=1e-4)
    before, merged = tiny.read_tensors(base), tiny.read_tensors(tmp_path / "ours")
    for name, tensor in before.items():
        change = np.linalg.matrix_rank(merged[name] - tensor, tol=1e-5) if tensor.ndim == 2 else 0
        assert change == 2 * ("self_attn" in name)
    with pytest.raises(blockzoo.BlockzooError, match="quantize"):
        blockzoo.train(base, tiny.CHATS, tmp_path / "ours", **options | {"max_steps": 4})


def test_a_head_learns_what_the_rounded_base_writes(in_blocks, tmp_path, caplog):
    base, rows = in_blocks("llama"), [{"prompt": "Tea?"}]
    decoding = {"quantize": "int4", "max_new_tokens": 24}
    options = {"objective": "block_draft", "regenerate": True, "learning_rate": 0.01, "max_steps": 30}
    blockzoo.train(base, rows, tmp_path / "head", **options, **decoding)
    plain, drafted = (blockzoo.generate(base, "Tea?", draft=head, **decoding) for head in (None, tmp_path / "head"))
    assert tiny.read_rows(tmp_path / "head/answers.jsonl")[0]["messages"][-1]["content"] == plain.text
    assert drafted.token_ids == plain.token_ids and drafted.passes < plain.passes and "other weights" not in caplog.text


def test_grpo_starts_at_no_divergence_from_its_rounded_base(in_blocks, tmp_path):
    options = {"objective": "grpo", "reward": "json", "kl_weight": 0.1, "lora_rank": 2, "group_size": 2}
    options |= {"max_steps": 1, "max_new_tokens": 4, "batch_size": 1, "quantize": "int4", "block_size": 2}
    blockzoo.save(blockzoo.to_block_diffusion(blockzoo.load(in_blocks("llama")), block_size=2), tmp_path / "base")
    (metrics,) = blockzoo.train(tmp_path / "base", [{"prompt": "Tea?"}], tmp_path / "out", **options).metrics
    assert metrics["kl"] == pytest.approx(0, abs=1e-5)


def test_training_refuses_it_without_a_frozen_base_and_a_plan_counts_it(in_blocks, tmp_path, cli):
    with pytest.raises(blockzoo.BlockzooError, match="--quantize is for a frozen base"):
        blockzoo.train(in_blocks("llama"), tiny.CHATS, tmp_path / "out", quantize="int8")
    (plan,) = cli("plan", model=in_blocks("llama"), objective="joint", lora_rank=1, quantize="int4", json=True).records
    arrays = jax.tree.leaves(quantized(blockzoo.load(in_blocks("llama")), "int4"))
    adapters = (plan["optimizer_bytes"] - 4) // 2
    assert plan["weight_bytes"] == sum(x.nbytes for x in arrays) + adapters


@pytest.mark.parametrize("kernels", ["xla", "portable backend"])
def test_other_kernels_write_the_same(checkpoint, kernels, monkeypatch):
    expected = written(checkpoint("deepseek"), quantize="int8")
    if kernels == "xla":
        monkeypatch.setenv("BLOCKZOO_CPU_KERNELS", "xla")
    else:
        monkeypatch.setattr(backend, "CPU", backend.PORTABLE)
    assert written(checkpoint("deepseek"), quantize="int8") == expected


def test_eval_gives_the_loss_of_the_rounded_weights(cli, checkpoint, chats, tmp_path):
    model = checkpoint("deepseek")  # its inputs are not rounded
    expected = blockzoo.evaluate(rounded(model, tmp_path / "rounded"), chats).loss
    assert expected != pytest.approx(blockzoo.evaluate(model, chats).loss, abs=1e-4)
    for flags in ({}, {"generate": True, "max_new_tokens": 2}):
        (record,) = cli("eval", model=model, data=chats, quantize="int8", json=True, **flags).records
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
    done = cli("generate", model=llama, prompt="Hi", quantize="int2")
    assert done.status == 2 and "int8" in done.err and "int4" in done.err


def test_nan_is_not_rounded_away():
    assert np.isnan(to_int8(jnp.ones((576, 576)).at[3, 5].set(jnp.nan)).astype("float32")[3, 5])


def test_tied_weights_stay_tied(llama):
    model = blockzoo.load(llama)
    model.model.layers[0].mlp.up_proj.weight = model.model.layers[0].mlp.gate_proj.weight
    mlp = quantized(model, "int8").model.layers[0].mlp
    assert mlp.up_proj.weight is mlp.gate_proj.weight and mlp.up_proj.weight.get_raw_value().values.dtype == jnp.int8
