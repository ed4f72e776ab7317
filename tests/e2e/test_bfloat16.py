"""Decoding from weights that stay in bfloat16."""

import platform

import jax
import jax.numpy as jnp
import pytest
import tiny
from flax import nnx
from oracle import Oracle

import blockzoo
from blockzoo.generation.generator import Generator
from blockzoo.layers import bfloat16
from blockzoo.models import GatedMLP
from blockzoo.ops.matmul import can_read_bfloat16
from blockzoo.options.generation import GENERATION_GROUPS
from blockzoo.options.keywords import Keywords

PROMPTS = [tiny.token_ids(1, length, length)[0].tolist() for length in (1, 5, 33)]

on_x86 = pytest.mark.skipif(
    (jax.default_backend(), platform.machine()) != ("cpu", "x86_64"), reason="only known of x86 CPUs"
)


def stored_as(dtype, source, folder):
    blockzoo.save(blockzoo.load(source, dtype), folder, dtype=dtype)
    return folder


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    wide = tiny.write(root / "wide", "llama", vocab_size=8192, hidden_size=136, intermediate_size=8192, head_dim=16)
    return stored_as("bfloat16", wide, root / "narrow")


def written(model, **options):
    return [answer.token_ids for answer in blockzoo.generate(model, PROMPTS, max_new_tokens=8, **options)]


def narrow_names(model):
    return {path[-2] for path, x in nnx.to_flat_state(nnx.state(model)) if x.dtype != jnp.float32}


@pytest.mark.parametrize("case", tiny.ONE_OF_EACH)
def test_a_bfloat16_checkpoint_writes_what_transformers_does_in_float32(checkpoint, case, tmp_path):
    folder = stored_as("bfloat16", checkpoint(case), tmp_path / "base")
    expected = [Oracle(folder, mask_id=None).generate(prompt, 8) for prompt in PROMPTS]
    head = tiny.saved_head(tiny.with_head(folder), tmp_path / "head")
    assert written(folder, batch_size=1) == written(blockzoo.load(folder), draft=head) == expected


@on_x86
@pytest.mark.parametrize(
    ("way", "batch_size"), [("causal", 1), ("causal", 32), ("separate", 1), ("fused", 32), ("blocks", 32)]
)
def test_no_program_widens_a_matrix_or_stores_the_terms_of_its_sums(large, way, batch_size, tmp_path):
    assert can_read_bfloat16()
    model, options = large, {}
    if way == "blocks":
        model = blockzoo.to_block_diffusion(blockzoo.load(large), contract=tiny.SAME_POSITION)
    elif way != "causal":
        options = {"draft": tiny.saved_head(tiny.with_head(large), tmp_path / "head"), "schedule": way}
    generator = Generator(model, Keywords({"max_new_tokens": 2} | options, *GENERATION_GROUPS))
    assert {"embed_tokens", "lm_head", "down_proj"} < narrow_names(generator.base)
    runner = generator.runner
    first, later = runner._compile(*runner._rows([generator.request([5], 0)], batch_size, 64))
    # For each slot of a pass, a few arrays of 8,192 are needed. The terms of a sum would make 136, as would a matrix.
    widths = {"causal": 1, "separate": 4, "blocks": 8, "fused": 16}
    for program, slots in [
        (first, 32 * min(batch_size, 4)),
        *((x.result(), widths[way] * batch_size) for x in later.values()),
    ]:
        assert program.memory_analysis().temp_size_in_bytes < slots * 16 * 8192 * 4


def test_a_layer_of_the_users_own_gets_float32(llama, tmp_path):
    class OwnMLP(GatedMLP):
        def __call__(self, x):
            assert self.up_proj.weight.dtype == jnp.float32
            return super().__call__(x)

    model = blockzoo.load(stored_as("bfloat16", llama, tmp_path / "narrow"))
    expected = written(model)
    object.__setattr__(model.model.layers[0].mlp, "__class__", OwnMLP)
    assert written(model) == expected


def test_other_types_and_other_compilers_get_float32(llama, tmp_path, monkeypatch):
    def loaded(folder):
        return Generator(folder, Keywords({}, *GENERATION_GROUPS)).base

    assert not narrow_names(loaded(stored_as("float16", llama, tmp_path / "half")))
    expected = written(folder := stored_as("bfloat16", llama, tmp_path / "narrow"))
    monkeypatch.setattr(bfloat16, "can_read_bfloat16", lambda: False)
    assert not narrow_names(loaded(folder))
    model = blockzoo.load(folder)
    assert written(folder) == written(model) == expected
    assert not narrow_names(bfloat16.widened(model, but_for=set())) and "lm_head" in narrow_names(model)
