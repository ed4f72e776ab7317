"""Logits, gradients and round trips of every architecture. Slower comparisons run on some."""

import itertools

import jax
import numpy as np
import pytest
import tiny
from flax import nnx
from oracle import Oracle, assert_same_logits, needs_torch, torch, transformers

import blockzoo
from blockzoo.checkpoints.tensors.description import describe
from blockzoo.models.registry import ARCHITECTURES

pytestmark = needs_torch
over_cases = pytest.mark.parametrize("case", tiny.CASES)
# No family knows its contract, so the cases take turns with them.
over_contracts = pytest.mark.parametrize(
    ("case", "contract"),
    [*zip(["llama", *tiny.CORE_CASES, "gemma4-edge", "mistral", "gemma3"], itertools.cycle(tiny.CONTRACTS))],
)
FAMILIES = ["llama-tied-biased", "qwen3-moe", "deepseek"]


def test_every_architecture_has_a_case():
    assert {kind for kind, _ in tiny.CASES.values()} | {"kimi_k2"} == set(ARCHITECTURES)  # another name


@over_cases
def test_logits_match_transformers(checkpoint, case):
    model = blockzoo.load(checkpoint(case))
    assert_same_logits(model, checkpoint(case), tiny.token_ids(3, 40))
    assert_same_logits(blockzoo.to_block_diffusion(model, block_size=3), checkpoint(case), tiny.token_ids(3, 40))


@over_cases
def test_causal_loss_and_gradients_match_transformers(checkpoint, case, tmp_path):
    model, reference = blockzoo.load(checkpoint(case)), Oracle(checkpoint(case))
    (batch,) = blockzoo.batches(model, tiny.CHATS, batch_size=2, row_length=80)
    graph, params, rest = nnx.split(model, nnx.Param, ...)
    differentiate = jax.value_and_grad(
        lambda p: blockzoo.loss(nnx.merge(graph, p, rest, copy=True), batch), has_aux=True
    )
    (total, weight), gradients = jax.jit(differentiate)(params)

    expected = 0
    for ids, spans in map(tiny.encoded_chat, tiny.CHATS):
        log_probs = reference.logits(ids).log_softmax(-1)
        expected -= sum(log_probs[at - 1, ids[at]] for span in spans for at in range(*span))
    (expected / float(weight)).backward()
    assert float(total / weight) == pytest.approx(expected.item() / float(weight), abs=1e-5)

    # transformers keeps experts in another layout than its files, so its gradients go through a file too.
    with torch.no_grad():
        for parameter in reference.model.parameters():
            parameter.copy_(parameter.grad)
    reference.model.save_pretrained(tmp_path)
    theirs = tiny.read_tensors(tmp_path)
    for tensor in describe(nnx.merge(graph, gradients, rest)):
        if isinstance(tensor.variable, nnx.Param):
            ours = tensor.part_of(np.asarray(tensor.variable[...])) / float(weight)
            np.testing.assert_allclose(ours, theirs[tensor.name], atol=2e-5, rtol=1e-4, err_msg=tensor.name)


@over_cases
def test_an_untouched_model_round_trips_bit_for_bit(checkpoint, case, tmp_path):
    model = blockzoo.load(checkpoint(case))
    blockzoo.save(model, tmp_path / "out")
    tiny.assert_same_tensors(tiny.read_tensors(checkpoint(case)), tiny.read_tensors(tmp_path / "out"))
    assert_same_logits(model, tmp_path / "out", tiny.token_ids(3, 40))


@over_contracts
def test_exact_bound_and_greedy_output_equal_the_slow_ones(checkpoint, case, contract):
    model = blockzoo.to_block_diffusion(blockzoo.load(checkpoint(case)), contract=contract)
    reference = Oracle(checkpoint(case), *model.grid)

    answers = [(ids[:end], start) for ids, spans in map(tiny.encoded_chat, tiny.CHATS[:2]) for start, end in spans]
    result = blockzoo.evaluate(model, tiny.CHATS[:2], exact=True)
    assert result.tokens == sum(len(ids) - start for ids, start in answers)
    assert result.loss == pytest.approx(sum(reference.bound(*answer) for answer in answers) / result.tokens, abs=1e-4)

    prompts = [tiny.token_ids(1, length, length)[0].tolist() for length in (1, 3, 4, 5, 8, 38)]
    for prompt, answer in zip(
        prompts, blockzoo.generate(model, prompts, max_new_tokens=9, threshold=0.07), strict=True
    ):
        assert answer.token_ids == reference.generate(prompt, 9, 0.07)


@pytest.mark.parametrize("case", FAMILIES)
@pytest.mark.parametrize("lora_rank", [None, 2])
def test_a_trained_export_is_the_trained_model(checkpoint, case, lora_rank, tmp_path, monkeypatch):
    from blockzoo.objectives import base

    ids, live = tiny.token_ids(3, 40), []

    def export(model, *arguments, **keywords):
        live.append(np.asarray(model(ids)))
        real_export(model, *arguments, **keywords)

    real_export = base.export
    monkeypatch.setattr(base, "export", export)
    options = {"objective": "block_diffusion", "max_steps": 2, "batch_size": 1, "learning_rate": 0.02}
    blockzoo.train(checkpoint(case), tiny.CHATS, tmp_path / "out", lora_rank=lora_rank, **options)

    reloaded = blockzoo.load(tmp_path / "out")
    np.testing.assert_allclose(reloaded(ids), live[0], atol=1e-4, rtol=0)
    reference = Oracle(tmp_path / "out", 4)
    np.testing.assert_allclose([reference.logits(row).detach() for row in ids], live[0], atol=1e-4, rtol=0)

    before, after = tiny.read_tensors(checkpoint(case)), tiny.read_tensors(tmp_path / "out")
    assert before.keys() == after.keys()  # a tied head stays tied
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    adapted = {name for name in before if "_proj" in name and name.endswith("weight") and ".experts." not in name}
    if lora_rank:
        assert changed == adapted | {"model.embed_tokens.weight"}
        moved = (before["model.embed_tokens.weight"] != after["model.embed_tokens.weight"]).any(axis=1)
        assert np.flatnonzero(moved).tolist() == [tiny.MASK]
    else:
        assert changed >= {name for name in before if not name.endswith("k_proj.bias")}


@pytest.mark.parametrize("case", ["llama", "deepseek"])
def test_from_scratch_draws_weights_as_transformers_does(checkpoint, case, tmp_path):
    from blockzoo.checkpoints.metadata import CheckpointMetadata
    from blockzoo.training.setup import initialise

    folder = tiny.edited(checkpoint(case), tmp_path / "config", initializer_range=0.05, pad_token_id=1)
    blockzoo.save(initialise(CheckpointMetadata.read(folder).build(), seed=0), tmp_path / "ours")
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "theirs")
    ours, theirs = tiny.read_tensors(tmp_path / "ours"), tiny.read_tensors(tmp_path / "theirs")
    assert ours.keys() == theirs.keys()
    for name, tensor in theirs.items():
        error = 6 * 0.05 / np.sqrt(tensor.size) if tensor.std() else 0
        assert (ours[name].mean(), ours[name].std()) == pytest.approx((tensor.mean(), tensor.std()), abs=error), name
    assert not ours["model.embed_tokens.weight"][1].any()


@pytest.mark.hub
def test_smollm2_matches_transformers():
    name = "HuggingFaceTB/SmolLM2-135M"
    model = blockzoo.load(name)
    ids = model.origin.tokenizer.encode("A flat white is an espresso with steamed milk. " * 3, add_special_tokens=True)
    assert_same_logits(model, name, np.array([ids]), tolerance=1e-3)
