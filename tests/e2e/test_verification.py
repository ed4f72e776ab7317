import sys

import jax
import jax.numpy as jnp
import pytest
import tiny
from oracle import needs_torch

import blockzoo
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.checkpoints.tensors.reader import WeightReader
from blockzoo.contracts import slots
from blockzoo.models.language_model import LanguageModel
from blockzoo.objectives import predictions
from blockzoo.ops import cross_entropy
from blockzoo.verification.parity import compare
from blockzoo.verification.reference import Reference

SEES = slots.Slots.sees
PATCHED_FOR = jax.make_user_context()  # part of the key of every cache of jit


@pytest.fixture
def broken(monkeypatch, request):
    """Patch the library, and keep compiled code from crossing the patch in either direction."""
    with PATCHED_FOR(request.node.nodeid):
        yield monkeypatch.setattr


def failures(model, **options):
    report = blockzoo.check(model, **options)
    assert not report.passed
    return {finding.name for finding in report.findings if not finding.passed}, repr(report)


def test_a_causal_model_is_checked_under_every_contract(llama, cli):
    result = cli("check", model=llama, json=True)
    assert (result.status, result.records[0]["passed"]) == (0, True)
    assert {finding["contract"] for finding in result.records[0]["findings"]} == {"causal", *tiny.CONTRACTS}


@pytest.mark.parametrize(
    ("case", "options"),
    [("qwen3-moe", {"contract": tiny.SHIFTED, "context": "noisy"}), ("deepseek", {"contract": tiny.SAME_POSITION})],
)
@needs_torch
def test_sound_models_pass(checkpoint, case, options, cli):
    assert blockzoo.check(checkpoint(case), block_size=3, **options)
    (record,) = cli("parity", model=checkpoint(case), json=True).records
    assert record["passed"] and record["max_abs_error"] < 1e-4


def outer(queries, keys, name):
    return getattr(queries, name)[:, :, None], getattr(keys, name)[:, None, :]


@pytest.mark.parametrize(
    ("mask", "fault"),
    [
        (
            lambda q, k: SEES(q, k._replace(canvas=k.canvas * 0)) | SEES(q._replace(canvas=q.canvas * 0), k),
            "targets",
        ),
        (lambda q, k: jnp.equal(*outer(q, k, "example")), "later blocks"),
        (
            lambda q, k: SEES(*(s._replace(example=jnp.minimum(s.example, 0)) for s in (q, k))),
            "other examples",
        ),
        (lambda q, k: SEES(*(s._replace(example=jnp.maximum(s.example, 0)) for s in (q, k))), "padding"),
        (lambda q, k: SEES(q, k) & jnp.greater_equal(*outer(q, k, "position")), "context"),
    ],
)
def test_check_names_a_wrong_mask(llama, broken, mask, fault):
    broken(slots.Slots, "sees", lambda queries, keys, window=None: mask(queries, keys))
    assert fault in failures(llama, contract=tiny.SHIFTED)[0]


def test_check_names_a_wrong_alignment(llama, broken):
    broken(predictions, "align", lambda hidden, fields, offset: cross_entropy.align(hidden, fields, 1 - offset))
    for contract in tiny.CONTRACTS:
        names, text = failures(llama, contract=contract)
        assert {"alignment", "training = sampling"} <= names and "Wrong alignment" in text


def test_check_names_outputs_that_are_moved_by_array_index(llama):
    class Rolled(LanguageModel):
        def run(self, *arguments):
            result = super().run(*arguments)
            return result._replace(hidden=jnp.roll(result.hidden, 1, axis=1))

    model = blockzoo.load(llama)
    object.__setattr__(model, "__class__", Rolled)
    assert {"slot order", "alignment", "cached = uncached"} <= failures(model, contract=tiny.SAME_POSITION)[0]


@needs_torch
def test_parity_names_a_permuted_projection(llama):
    model = blockzoo.load(llama)
    weight = model.model.layers[1].self_attn.k_proj.weight
    weight[...] = weight[...][::-1]
    for comparison in compare(model, Reference(WeightReader(CheckpointMetadata.read(llama))), 1e-3):
        assert (comparison.passed, comparison.first_departure) == (False, "model.layers.1.self_attn.k_proj")


@needs_torch
def test_parity_names_a_mask_that_is_wrong_only_in_blocks(llama, broken, cli):
    broken(slots.Slots, "sees", lambda q, k, window=None: jnp.greater_equal(*outer(q, k, "position")))
    result = cli("parity", model=llama)
    assert result.status == 1
    assert result.out.splitlines()[-2].endswith("passed")
    assert result.out.splitlines()[-1].endswith(
        "FAILED, first departing at the input of model.layers.0.self_attn.o_proj"
    )


def test_parity_says_what_to_install(llama, cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert '".[parity]"' in cli("parity", model=llama).err
