"""The CPU's spellings of a product, and decoding from weights that stay in bfloat16."""

import platform

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tiny
from flax import nnx
from slow import Slow

import blockzoo
from blockzoo.checkpoints.heads import export_head
from blockzoo.models import widening
from blockzoo.models.draft import add_draft_head
from blockzoo.models.products import can_read_bfloat16, project, reading_bfloat16
from blockzoo.options import GENERATION_GROUPS, Keywords
from blockzoo.sampling.generation import Generator

PROMPTS = [tiny.token_ids(1, length, length)[0].tolist() for length in (1, 5, 33)]

on_x86 = pytest.mark.skipif(
    (jax.default_backend(), platform.machine()) != ("cpu", "x86_64"), reason="only known of x86 CPUs"
)


def stored_as(dtype, source, folder):
    blockzoo.save(blockzoo.load(source, dtype), folder, dtype=dtype)
    return folder


def written(model, **options):
    return [answer.token_ids for answer in blockzoo.generate(model, PROMPTS, max_new_tokens=8, **options)]


def narrow_names(model):
    return {path[-2] for path, x in nnx.to_flat_state(nnx.state(model)) if x.dtype != jnp.float32}


@pytest.mark.parametrize("tokens", [1, 2, 4, 17, 130])
@pytest.mark.parametrize("narrow", [False, True])
def test_every_spelling_keeps_the_precision_of_float32(tokens, narrow):
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=(1, tokens, 200)).astype("f"), rng.normal(size=(300, 200)).astype(jnp.bfloat16)
    with reading_bfloat16(narrow):
        found = jax.jit(project)(x, weight)
    np.testing.assert_allclose(found, x.astype(float) @ weight.astype(float).T, atol=1e-4)


@pytest.mark.parametrize("case", tiny.ONE_OF_EACH)
def test_a_bfloat16_checkpoint_writes_what_transformers_does_in_float32(checkpoint, case, tmp_path):
    folder = stored_as("bfloat16", checkpoint(case), tmp_path / "base")
    expected = [Slow(folder, mask_id=None).generate(prompt, 8) for prompt in PROMPTS]
    model = blockzoo.load(folder)
    add_draft_head(model, slots=3, rank=2, alpha=4.0, seed=0)
    export_head(model, tmp_path / "head", "float32", rank=2, alpha=4.0)
    assert written(folder, batch_size=1) == written(blockzoo.load(folder), draft=tmp_path / "head") == expected


@on_x86
@pytest.mark.parametrize("batch_size", [1, 4])
def test_no_pass_makes_a_wide_copy_of_a_matrix(tmp_path, batch_size):
    assert can_read_bfloat16()
    large = tiny.write(tmp_path / "wide", "llama", vocab_size=8192, hidden_size=128, intermediate_size=8192)
    generator = Generator(stored_as("bfloat16", large, tmp_path / "narrow"), Keywords({}, *GENERATION_GROUPS))
    assert {"embed_tokens", "lm_head", "down_proj"} < narrow_names(generator.base)
    list(generator.sampler.decode([generator.request([5], 0)._replace(new_tokens=2)], batch_size))
    ((_, later),) = generator.sampler._compiled.values()
    assert later[False].memory_analysis().temp_size_in_bytes < 8192 * 128


def test_other_types_and_other_compilers_get_float32(llama, tmp_path, monkeypatch):
    def loaded(folder):
        return Generator(folder, Keywords({}, *GENERATION_GROUPS)).base

    assert not narrow_names(loaded(stored_as("float16", llama, tmp_path / "half")))
    expected = written(folder := stored_as("bfloat16", llama, tmp_path / "narrow"))
    monkeypatch.setattr(widening, "can_read_bfloat16", lambda: False)
    assert not narrow_names(loaded(folder))
    model = blockzoo.load(folder)
    assert written(folder) == written(model) == expected
    assert not narrow_names(widening.widened(model, but_for=set())) and "lm_head" in narrow_names(model)
