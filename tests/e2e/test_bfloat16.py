"""Decoding from weights that stay in bfloat16."""

import platform

import jax
import jax.numpy as jnp
import pytest
import tiny
from flax import nnx
from oracle import Oracle

import blockzoo
from blockzoo.generation.generator import GenerationSetup
from blockzoo.layers.base import LowPrecisionParam
from blockzoo.models import GatedMLP
from blockzoo.models.decoding_weights import for_decoding
from blockzoo.ops.backend import Backend, choose_backend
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


@pytest.fixture(params=["native", "xla"])
def kernels(request, monkeypatch):
    if request.param == "xla":
        monkeypatch.setenv("BLOCKZOO_CPU_KERNELS", "xla")


def written(model, **options):
    return [answer.token_ids for answer in blockzoo.generate(model, PROMPTS, max_new_tokens=8, **options)]


def narrow_names(model):
    return {path[-2] for path, x in nnx.to_flat_state(nnx.state(model)) if x.get_raw_value().dtype != jnp.float32}


@pytest.mark.parametrize(
    ("case", "kernels"),
    [*((case, "native") for case in tiny.ONE_OF_EACH), ("llama", "xla"), ("deepseek", "xla")],
    indirect=["kernels"],
)
def test_a_bfloat16_checkpoint_writes_what_transformers_does_in_float32(checkpoint, case, kernels, tmp_path):
    folder = stored_as("bfloat16", checkpoint(case), tmp_path / "base")
    expected = [Oracle(folder, mask_id=None).generate(prompt, 8) for prompt in PROMPTS]
    head = tiny.saved_head(tiny.with_head(folder), tmp_path / "head")
    assert written(folder, batch_size=1) == written(blockzoo.load(folder), draft=head) == expected


@on_x86
@pytest.mark.parametrize(
    ("way", "batch_size"), [("causal", 1), ("causal", 32), ("separate", 1), ("fused", 32), ("blocks", 32)]
)
def test_no_program_widens_a_matrix_or_stores_the_terms_of_its_sums(large, way, batch_size, kernels, tmp_path):
    assert choose_backend().reads_bfloat16()
    model, options = large, {}
    if way == "blocks":
        model = blockzoo.to_block_diffusion(blockzoo.load(large), contract=tiny.SAME_POSITION)
    elif way != "causal":
        options = {"draft": tiny.saved_head(tiny.with_head(large), tmp_path / "head"), "schedule": way}
    setup = GenerationSetup(model, Keywords({"max_new_tokens": 2} | options, *GENERATION_GROUPS))
    loaded = setup.load_model()
    assert {"embed_tokens", "lm_head", "down_proj"} < narrow_names(loaded)
    generator = setup.generator(loaded)
    list(generator.answer([setup.requests.build([5], 0)] * batch_size))
    prefill, _, steps = (program.compiled.result() for program in generator.runner.compiler.programs.values())
    # For each slot of a pass, a few arrays of 8,192 are needed. The terms of a sum would make 136, as would a matrix.
    widths = {"causal": 1, "separate": 4, "blocks": 8, "fused": 16}
    for program, slots in [(prefill, 32), (steps, widths[way] * batch_size)]:
        assert program.memory_analysis().temp_size_in_bytes < slots * 16 * 8192 * 4


def test_a_layer_of_the_users_own_sees_float32_and_keeps_the_fast_path(llama, tmp_path):
    class OwnMLP(GatedMLP):
        def __call__(self, x):
            assert self.up_proj.weight.dtype == jnp.float32
            assert {self.up_proj.weight[...].dtype, self.up_proj.weight.T.dtype, self.up_proj.matrix.dtype} == {x.dtype}
            return super().__call__(x)

    model = blockzoo.load(stored_as("bfloat16", llama, tmp_path / "narrow"))
    expected = written(model)
    object.__setattr__(model.model.layers[0].mlp, "__class__", OwnMLP)
    assert written(model) == expected
    if choose_backend().reads_bfloat16():
        assert isinstance(for_decoding(model).model.layers[0].mlp.up_proj.weight, LowPrecisionParam)


def test_other_types_and_other_compilers_get_float32(llama, tmp_path, monkeypatch):
    def loaded(folder):
        return GenerationSetup(folder, Keywords({}, *GENERATION_GROUPS)).load_model()

    assert not narrow_names(loaded(stored_as("float16", llama, tmp_path / "half")))
    expected = written(folder := stored_as("bfloat16", llama, tmp_path / "narrow"))
    monkeypatch.setattr(Backend, "reads_bfloat16", lambda _: False)
    assert not narrow_names(loaded(folder))
    model = blockzoo.load(folder)
    assert written(folder) == written(model) == expected
    assert not narrow_names(for_decoding(model)) and "lm_head" in narrow_names(model)
