"""A user's own loss, LoRA in their own loop, and the tokenizer, through public names alone."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import tiny
from flax import nnx
from released import FIXTURES
from runs import assert_same_run, logged, saved_steps, stopped

import blockzoo
from blockzoo import BlockzooError

pytestmark = pytest.mark.usefixtures("own_registries")

BASE, EXPORT = FIXTURES / "base", FIXTURES / "export"
RUN = {"max_steps": 3, "batch_size": 2, "micro_batch_size": 1, "learning_rate": 0.01}


def doubled(model, batch):
    """The built-in loss, with twice its sum and twice its weight."""
    weights = 2 * batch["targets_loss_mask"]
    return -jnp.sum(blockzoo.token_logprobs(model, batch) * weights), weights.sum(), {"one": weights.sum()}


@pytest.mark.parametrize(("base", "case"), [("block_diffusion", "llama"), ("causal_lm", "qwen3-moe")])
def test_a_registered_loss_trains_as_its_base_and_resumes(checkpoint, tmp_path, base, case):
    blockzoo.register_objective("doubled", doubled, base=base)
    options = RUN | {"eval_data": tiny.CHATS, "balance_loss_weight": 0.5}
    ours, built_in = (
        blockzoo.train(checkpoint(case), tiny.CHATS, tmp_path / name, objective=name, **options)
        for name in ("doubled", base)
    )
    for line, expected in zip(ours.metrics, built_in.metrics, strict=True):
        assert line["one"] == pytest.approx(1)
        assert (line["loss"], line["grad_norm"]) == pytest.approx((expected["loss"], expected["grad_norm"]), rel=1e-4)
    assert ours.eval_loss == pytest.approx(built_in.eval_loss, rel=1e-4)

    folder = stopped(checkpoint(case), tiny.CHATS, tmp_path / "stopped", 2, objective="doubled", **options)
    blockzoo.train(checkpoint(case), tiny.CHATS, folder, objective="doubled", **options)
    assert_same_run(folder, tmp_path / "doubled")


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda model, batch: blockzoo.loss(model, batch)[0], r"\(total, weight\)"),
        (lambda model, batch: (blockzoo.token_logprobs(model, batch), 1), "gave the shapes"),
        (lambda model, batch: (0, 1, {"loss": 1}), "metric 'loss'"),
        (lambda model, batch: model.tokenizer, "no tokenizer"),
    ],
)
def test_a_loss_that_gives_something_else_is_refused(tmp_path, loss, message):
    blockzoo.register_objective("mine", loss, base="causal_lm")
    with pytest.raises(BlockzooError, match=message):
        blockzoo.train(BASE, tiny.CHATS, tmp_path / "out", objective="mine")
    assert not list(tmp_path.iterdir())


def test_a_noise_schedule_that_fails_loses_no_step(tmp_path):
    limit, draws = 9, []

    def noise(eligible, rng):
        if len(draws) == limit:
            raise KeyError
        draws.append(masked := eligible & (rng.random(eligible.shape) < 0.5))
        return masked, masked

    options = RUN | {"noise": noise, "max_steps": 9, "batch_size": 1}
    with pytest.raises(BlockzooError, match=r"failed with KeyError.*The checkpoint of step \d is kept"):
        blockzoo.train(EXPORT, tiny.CHATS, tmp_path / "stopped", **options)
    assert saved_steps(tmp_path / "stopped") == [str(len(logged(tmp_path / "stopped")))]
    limit = None
    for name in ("stopped", "whole"):
        blockzoo.train(EXPORT, tiny.CHATS, tmp_path / name, **options)
    assert_same_run(tmp_path / "stopped", tmp_path / "whole")


def test_token_logprobs_equals_the_loss_in_bfloat16():
    model = blockzoo.load(EXPORT)
    model = model.with_backend(replace(model.backend, compute_dtype="bfloat16"))
    batch = next(blockzoo.batches(model, tiny.CHATS))
    assert float(doubled(model, batch)[0]) == pytest.approx(2 * float(blockzoo.loss(model, batch)[0]), rel=1e-6)


def test_misuse_is_refused():
    model = blockzoo.load(EXPORT)
    for call, message in [
        (lambda: blockzoo.register_objective("joint", doubled, base="causal_lm"), "built-in"),
        (lambda: blockzoo.register_objective("mine", doubled), "base='causal_lm' or"),
        (lambda: blockzoo.register_objective("mine", lambda model: 0, base="causal_lm"), r"takes \(model, batch\)"),
        (lambda: blockzoo.logits(model, {"token_ids": np.ones((1, 4), int)}), "The batch lacks"),
        (lambda: blockzoo.token_logprobs(EXPORT, {}), "token_logprobs takes the model"),
        (lambda: blockzoo.replay(model, blockzoo.generate(model, "Tea?", max_new_tokens=20)), "trace=True"),
        (lambda: blockzoo.add_lora(model, 0), "--lora-rank cannot be 0"),
        (lambda: blockzoo.add_lora(model, 2, targets="q_prj"), "Did you mean 'q_proj'"),
        (lambda: [blockzoo.add_lora(model, 2) for _ in range(2)], "adapters already"),
        (lambda: model.tokenizer.decode([[1]]), "one row"),
        (lambda: model.tokenizer.decode([10**6]), "outside the model's vocabulary"),
    ]:
        with pytest.raises(BlockzooError, match=message):
            call()


def test_token_logprobs_holds_no_logits_of_all_slots(tmp_path):
    model = blockzoo.load(tiny.write(tmp_path / "wide", "llama", by_transformers=False, vocab_size=30_000))
    batch = next(blockzoo.batches(model, tiny.CHATS, batch_size=8, row_length=256))
    gradient = jax.jit(jax.grad(lambda model, batch: blockzoo.token_logprobs(model, batch).sum()))
    assert gradient.lower(model, batch).compile().memory_analysis().temp_size_in_bytes < 8 * 256 * 30_000 * 4 / 2


def test_lora_in_ones_own_loop_trains_only_adapters_and_the_mask_row(tmp_path):
    model = blockzoo.load(EXPORT)
    batch = next(blockzoo.batches(model, tiny.CHATS))
    before = float(blockzoo.loss(model, batch)[0])
    trained = blockzoo.add_lora(model, 2, targets="q_proj")
    assert float(blockzoo.loss(model, batch)[0]) == pytest.approx(before)
    optimizer = nnx.Optimizer(model, optax.adam(0.01), wrt=trained)
    gradient = nnx.grad(lambda model: blockzoo.loss(model, batch)[0], argnums=nnx.DiffState(0, trained))
    optimizer.update(model, nnx.jit(gradient)(model))
    blockzoo.save(model, tmp_path / "out")
    after = float(blockzoo.loss(model, batch)[0])
    assert before > after == pytest.approx(float(blockzoo.loss(blockzoo.load(tmp_path / "out"), batch)[0]), rel=1e-5)
    old, new = tiny.read_tensors(EXPORT), tiny.read_tensors(tmp_path / "out")
    assert {name.split(".")[-2] for name in old if (old[name] != new[name]).any()} == {"q_proj", "embed_tokens"}
    changed_rows = (old["model.embed_tokens.weight"] != new["model.embed_tokens.weight"]).any(axis=1)
    assert np.flatnonzero(changed_rows).tolist() == [model.diffusion.mask_token_id]


def test_the_models_tokenizer(llama):
    tokenizer, chat = blockzoo.load(llama).tokenizer, tiny.chat("Thé?", "Oui")
    ids, ((start, _),) = tiny.encoded_chat(chat)
    assert tokenizer.encode("Thé?") == tiny.byte_tokenizer().encode("Thé?").ids
    assert tokenizer.encode(chat["messages"][:1]) == ids[:start]
    assert (tokenizer.decode(jnp.array(ids[start:])), tokenizer.stop_ids) == ("Oui<end>", (tiny.END,))
