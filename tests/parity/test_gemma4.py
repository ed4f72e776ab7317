"""What Gemma 4 brings: heads by layer, shared keys and values, and an embedding for each layer."""

import dflash_heads
import heads
import jax.numpy as jnp
import pytest
import tiny
from conversion import IDS, converted
from engines import finished, online
from flax import nnx
from oracle import Oracle, assert_same_logits, needs_torch

import blockzoo
from blockzoo.sharding.parameters import named_variables
from blockzoo.training.step.stacking import member_names, stack_layers

pytestmark = needs_torch


@pytest.mark.parametrize("case", ["gemma4-moe", "gemma4-edge"])
def test_the_published_spelling_of_the_global_heads(checkpoint, case, tmp_path, cli):
    """Their count applies only where keys serve as values, which they do not in the edge model."""
    assert "per_layer_config" in tiny.read_json(checkpoint(case) / "config.json")
    published = {"global_head_dim": 8, "num_global_key_value_heads": 1}
    source = tiny.edited(checkpoint(case), tmp_path / "published", without=["per_layer_config"], **published)
    assert_same_logits(blockzoo.load(source), source, IDS)
    assert published.items() <= converted(cli, source, tmp_path / "out").config.items()


def test_proportional_rope_spaces_its_angles_over_the_whole_head(checkpoint, tmp_path):
    rope = tiny.read_json(checkpoint("gemma4-unified") / "config.json")["rope_parameters"]
    rope["full_attention"] |= {"partial_rotary_factor": 0.75, "rope_theta": 30.0, "factor": 2.0}
    source = tiny.edited(checkpoint("gemma4-unified"), tmp_path / "x", rope_parameters=rope)
    assert_same_logits(blockzoo.load(source), source, IDS)


def test_the_unused_weights_of_sharing_layers_are_copied(checkpoint, tmp_path, cli):
    tensors = tiny.read_tensors(checkpoint("gemma4-edge"))
    tensors |= {name.replace(".1.", ".3."): x for name, x in tensors.items() if ".1.self_attn.k_" in name}
    source = tiny.edited(checkpoint("gemma4-edge"), tmp_path / "x", tensors)
    tiny.assert_same_tensors(converted(cli, source, tmp_path / "out").tensors, tensors)


def test_check_passes_with_shared_keys(checkpoint):
    assert blockzoo.check(checkpoint("gemma4-edge"), contract=tiny.SHIFTED)


@pytest.mark.parametrize("head", ["adapter", "dflash"])
def test_heads_decode_through_a_shared_prefix_and_sharing_layers_cache_nothing(checkpoint, head, tmp_path):
    base = checkpoint("gemma4-edge")
    if head == "adapter":
        folder = tiny.saved_head(heads.with_random_head(base), tmp_path / "head")
    else:
        folder = dflash_heads.write(tmp_path / "head", dflash_heads.dflash_config(), dflash_heads.tensors())
    engine, build = online(base, batch_size=2, draft=folder, schedule="fused")
    text = tiny.token_ids(1, 150)[0].tolist()
    jobs = finished(engine, build(text[:140], max_new_tokens=9))
    jobs += finished(engine, *(build(prompt, max_new_tokens=9) for prompt in (text, text[:3])))
    oracle = Oracle(base, mask_id=None)
    assert [job.result.token_ids for job in jobs] == [oracle.generate(job.request.prompt, 9) for job in jobs]
    assert jobs[1].reused > 0
    assert [len(states) for states in engine.runner.cached_states()[:4]] == [2, 2, 0, 0]


def test_a_scan_over_sharing_layers_gives_the_same_logits(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 4
    folder = tiny.write(tmp_path / "x", "gemma4-edge", num_hidden_layers=8, num_kv_shared_layers=6, layer_types=kinds)
    model = blockzoo.load(folder)
    arrays = {name: variable[...] for name, variable in named_variables(model).items()}
    scanning = nnx.eval_shape(lambda: model)
    group = stack_layers(scanning)
    assert group == (2, 2, 3)
    for name, variable in named_variables(scanning).items():
        members = member_names(name, group)
        variable.set_value(jnp.stack([arrays[member] for member in members]) if members else arrays[name])
    assert_same_logits(scanning, folder, IDS[:1])
