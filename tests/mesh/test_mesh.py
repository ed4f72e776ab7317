"""These need four devices, so `make test` runs them in a process of their own, with JAX_NUM_CPU_DEVICES=4."""

import itertools
from functools import cache

import jax
import numpy as np
import pytest
import tiny
from steps import trainer_for

import blockzoo
from blockzoo import BlockzooError
from blockzoo.ops.backend import CPU
from blockzoo.options.model import MESH_AXES

pytestmark = pytest.mark.skipif(jax.device_count() != 4, reason="needs JAX_NUM_CPU_DEVICES=4")

# Every axis alone and every pair of axes, each once. Those with the experts' axis get a model that has experts.
MESHES = [f"{axis}=4" for axis in MESH_AXES] + [f"{a}=2,{b}=2" for a, b in itertools.combinations(MESH_AXES, 2)]
CASES = [("deepseek" if "expert" in mesh or mesh == "tensor=4" else "llama", mesh) for mesh in MESHES]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """As the shared fixture, but without the seconds that importing transformers takes."""
    root = tmp_path_factory.mktemp("checkpoints")
    return cache(lambda case: tiny.write(root / case, case, by_transformers=False))


@pytest.fixture
def llama(checkpoint):
    return checkpoint("llama")


@cache
def one_step(folder, mesh, rows=4, row_length=70, **options):
    """The loss, the gradient, and the state after a step. With no clipping, Adam's first moment is a tenth of it."""
    model = blockzoo.to_block_diffusion(blockzoo.load(folder, mesh=mesh))
    batch = next(blockzoo.batches(model, tiny.CHATS * 20, batch_size=rows, row_length=row_length))
    trainer = trainer_for(model, (rows, row_length), max_grad_norm=1e9, router_bias_rate=0.1, **options)
    loss = trainer.step(batch, 0.0).loss
    state = trainer.arrays()
    compared = {name: np.asarray(x) * 10 for name, x in state.items() if name.startswith(("adam.mu", "biases"))}
    return (loss, compared), state


def assert_close(found, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4, rtol=0), found, expected)


@pytest.mark.parametrize(("case", "mesh"), CASES)
def test_a_mesh_gives_the_loss_and_gradients_of_one_device_and_splits_the_state(checkpoint, case, mesh):
    result, state = one_step(checkpoint(case), mesh)
    assert_close(result, one_step(checkpoint(case), None)[0])
    parts = {"data=4": 1}.get(mesh, 2 if "data" in mesh else 4)
    for group in ("params", "adam.mu", "adam.nu"):
        arrays = [array for name, array in state.items() if name.startswith(group)]
        share = sum(array.addressable_shards[0].data.size for array in arrays) / sum(array.size for array in arrays)
        assert 1 / parts <= share < 1 / parts + 0.1  # vectors, and sizes that do not divide, stay whole


@pytest.mark.parametrize("case", ["gpt-oss", "gemma4-moe"])
def test_windows_sinks_and_fused_experts(checkpoint, case):
    result, _ = one_step(checkpoint(case), "expert=2,tensor=2")
    assert_close(result, one_step(checkpoint(case), None)[0])


def test_recurrent_layers_split_their_heads_over_the_tensor_and_context_axes(checkpoint):
    """One device takes the native kernel, and the mesh takes the chunks."""
    result, _ = one_step(checkpoint("qwen3.5"), "context=2,tensor=2")
    assert_close(result, one_step(checkpoint("qwen3.5"), None)[0])


def test_microbatches_uneven_rows_and_the_balance_loss(checkpoint):
    options = {"rows": 5, "balance_loss_weight": 0.5}
    result, _ = one_step(checkpoint("qwen3-moe"), "expert=2,context=2", micro_batch_size=1, **options)
    assert_close(result, one_step(checkpoint("qwen3-moe"), None, **options)[0])


def test_long_rows_go_through_tiles_on_the_context_axis(llama):
    options = {"rows": 1, "row_length": 5 * CPU.attention_tile + 3}
    assert_close(one_step(llama, "context=2,tensor=2", **options)[0], one_step(llama, None, **options)[0])


@pytest.mark.parametrize("mesh", [None, "fsdp=4"])
def test_offloaded_state_lives_on_the_host(llama, mesh):
    result, state = one_step(llama, mesh, offload_optimizer=True)
    assert_close(result, one_step(llama, None)[0])
    kinds = {name: array.sharding.memory_kind for name, array in state.items()}
    assert {name for name in kinds if kinds[name] == "pinned_host"} == {
        n for n in kinds if n.startswith(("adam.mu", "adam.nu"))
    }


def test_no_device_is_sent_a_whole_matrix(checkpoint, monkeypatch):
    sizes, make = [], jax.make_array_from_callback

    def watched(shape, sharding, part):
        sizes.append((np.prod(shape), part(next(iter(sharding.devices_indices_map(shape).values()))).size, len(shape)))
        return make(shape, sharding, part)

    monkeypatch.setattr(jax, "make_array_from_callback", watched)
    blockzoo.load(checkpoint("qwen3-moe"), mesh="fsdp=2,expert=2")
    assert len(sizes) > 20 and all(whole == 4 * part for whole, part, dimensions in sizes if dimensions > 1)


@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        ("llama", "tensor=4"),
        ("llama", "fsdp=2,tensor=2"),
        ("deepseek", "fsdp=2,expert=2"),
        ("gpt-oss", "fsdp=2,tensor=2"),
        ("nemotron-h", "expert=2,tensor=2"),
    ],
)
def test_generation_on_a_mesh(checkpoint, case, mesh):
    """With tensor=4, there are more devices than key-value heads."""
    one, many = (blockzoo.load(checkpoint(case), mesh=spec) for spec in (None, mesh))
    assert_close(many(tiny.token_ids(3, 9)), one(tiny.token_ids(3, 9)))
    for model in (one, many):
        blockzoo.to_block_diffusion(model, contract=tiny.SAME_POSITION)
    expected, found = (blockzoo.generate(model, ["Hi", "Tea, please"], max_new_tokens=9) for model in (one, many))
    assert [answer.token_ids for answer in found] == [answer.token_ids for answer in expected]


@pytest.mark.parametrize(("case", "mesh"), [("llama", "tensor=4"), ("deepseek", "expert=2,tensor=2")])
def test_int8_weights_on_a_mesh(checkpoint, case, mesh):
    options = {"quantize": "int8", "max_new_tokens": 9}
    one, many = (blockzoo.generate(checkpoint(case), "Tea?", mesh=spec, **options) for spec in ("data=1", mesh))
    assert many.token_ids == one.token_ids


def test_int4_experts_stay_whole_where_a_mesh_would_part_their_blocks(tmp_path):
    base = tiny.write(tmp_path / "base", "mixtral", intermediate_size=48, num_hidden_layers=1)
    options = {"quantize": "int4", "max_new_tokens": 4}
    one, many = (blockzoo.generate(base, "Tea?", mesh=spec, **options) for spec in ("data=1", "tensor=2"))
    assert many.token_ids == one.token_ids


def test_lora_on_an_int4_base_on_a_mesh(tmp_path):
    base = tiny.write(tmp_path / "base", "mixtral", intermediate_size=64, num_local_experts=4)
    options = {"quantize": "int4", "lora_rank": 2, "max_steps": 2, "batch_size": 2, "learning_rate": 0.01}
    for name, mesh in (("one", "data=1"), ("many", "expert=2,tensor=2")):
        blockzoo.train(base, tiny.CHATS, tmp_path / name, mesh=mesh, **options)
    one, many = ([x["loss"] for x in tiny.read_rows(tmp_path / name / "metrics.jsonl")] for name in ("one", "many"))
    assert many == pytest.approx(one, abs=1e-4)


def test_a_run_uses_all_devices_and_resumes_on_another_mesh(llama, tmp_path):
    def run(name, steps, **options):
        options |= {"objective": "block_diffusion", "warmup_steps": 9, "learning_rate": 0.01, "lora_rank": 4}
        result = blockzoo.train(llama, tiny.CHATS, tmp_path / name, eval_data=tiny.CHATS, max_steps=steps, **options)
        return [line["loss"] for line in result.metrics], result.eval_loss, tiny.read_tensors(tmp_path / name)

    run("moved", 2)
    assert "fsdp" in (tmp_path / "moved/state/2/default/_sharding").read_text()
    assert_close(run("moved", 4, mesh="context=2,tensor=2", offload_optimizer=True), run("one", 4, mesh="data=1"))


@pytest.mark.parametrize(("case", "mesh"), [("llama", "fsdp=2,tensor=2"), ("deepseek", "context=2,expert=2")])
def test_a_draft_head_trains_and_decodes_on_a_mesh(checkpoint, case, mesh, tmp_path):
    def run(name, mesh):
        options = {"objective": "block_draft", "batch_size": 2, "max_steps": 2, "lora_rank": 4, "mesh": mesh}
        result = blockzoo.train(checkpoint(case), tiny.CHATS, tmp_path / name, **options)
        return [(line["loss"], line["grad_norm"]) for line in result.metrics]

    np.testing.assert_allclose(run("many", mesh), run("one", "data=1"), rtol=1e-4)
    prompts, options = ["Hi", "Tea, please"], {"max_new_tokens": 9}
    plain = blockzoo.generate(blockzoo.load(checkpoint(case)), prompts, **options)
    drafted = blockzoo.generate(checkpoint(case), prompts, draft=tmp_path / "one", mesh=mesh, **options)
    assert [answer.token_ids for answer in drafted] == [answer.token_ids for answer in plain]


@pytest.mark.parametrize(
    ("case", "kind", "mesh"), [("llama", "dspark", "fsdp=2,tensor=2"), ("deepseek", "dflash", "expert=2,context=2")]
)
def test_a_dflash_head_trains_and_decodes_on_a_mesh(checkpoint, case, kind, mesh, tmp_path):
    def run(name, mesh):
        options = {"objective": "block_draft", "head_type": kind, "batch_size": 2, "max_steps": 2, "mesh": mesh}
        result = blockzoo.train(checkpoint(case), tiny.CHATS, tmp_path / name, **options)
        return [(line["loss"], line["grad_norm"]) for line in result.metrics]

    np.testing.assert_allclose(run("many", mesh), run("one", "data=1"), rtol=1e-4)
    prompts, options = ["Hi", "Tea, please"], {"max_new_tokens": 9}
    plain = blockzoo.generate(blockzoo.load(checkpoint(case)), prompts, **options)
    drafted = blockzoo.generate(checkpoint(case), prompts, draft=tmp_path / "many", mesh=mesh, **options)
    assert [answer.token_ids for answer in drafted] == [answer.token_ids for answer in plain]


def test_a_mesh_that_cannot_be_is_refused(llama):
    for mesh, message in [
        ("fsdp=8", "takes 8 devices, and there are 4"),
        ("fspd=2", "Did you mean 'fsdp'"),
        ("data", "one size"),
    ]:
        with pytest.raises(BlockzooError, match=message):
            blockzoo.load(llama, mesh=mesh)
    assert blockzoo.load(llama, mesh="tensor=2,fsdp=-1").unembedding.sharding.shard_shape((8, 8)) == (4, 4)


@pytest.mark.parametrize(("case", "mesh"), [("llama", "fsdp=2,tensor=2"), ("deepseek", "context=2,expert=2")])
def test_a_joint_model_trains_and_decodes_on_a_mesh(checkpoint, case, mesh, tmp_path):
    def run(name, mesh):
        options = {"objective": "joint", "batch_size": 2, "max_steps": 2, "mesh": mesh}
        result = blockzoo.train(checkpoint(case), tiny.CHATS, tmp_path / name, **options)
        return [(line["loss"], line["draft_loss"], line["grad_norm"]) for line in result.metrics]

    np.testing.assert_allclose(run("many", mesh), run("one", "data=1"), rtol=1e-4)
    prompts, options = ["Hi", "Tea, please"], {"max_new_tokens": 9}
    plain = blockzoo.generate(blockzoo.load(tmp_path / "one"), prompts, schedule="plain", **options)
    drafted = blockzoo.generate(tmp_path / "one", prompts, mesh=mesh, **options)
    assert [answer.token_ids for answer in drafted] == [answer.token_ids for answer in plain]


@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("fsdp=2,tensor=2", {"objective": "distill", "certainty_weight": 0.5}),
        ("data=2,context=2", {"objective": "grpo", "group_size": 3, "kl_weight": 0.1, "lora_rank": 2}),
        ("fsdp=2,context=2", {"objective": "own"}),
    ],
)
@pytest.mark.usefixtures("own_registries")
def test_post_training_and_a_registered_loss_on_a_mesh(llama, mesh, options, tmp_path):
    def own(model, batch):
        return -blockzoo.token_logprobs(model, batch).sum(), batch["targets_loss_mask"].sum()

    def run(name, mesh):
        shared = {"max_steps": 2, "batch_size": 3, "learning_rate": 1e-3, "mesh": mesh}
        result = blockzoo.train(tmp_path / "student", tiny.CHATS, tmp_path / name, **shared, **options)
        return [(line["loss"], line["grad_norm"], line.get("reward", 0)) for line in result.metrics]

    blockzoo.register_objective("own", own, base="block_diffusion")
    blockzoo.save(blockzoo.to_block_diffusion(blockzoo.load(llama)), tmp_path / "student")
    options = options | {
        "distill": {"teacher": llama, "max_new_tokens": 6},
        "grpo": {"reward": lambda completion_ids, **_: list(map(sum, completion_ids)), "max_new_tokens": 6},
    }.get(options["objective"], {})
    np.testing.assert_allclose(run("many", mesh), run("one", "data=1"), rtol=1e-4, atol=1e-5)
