import itertools

import jax
import numpy as np
import pytest
import tiny
from steps import trainer_for

import blockzoo


@pytest.mark.parametrize("contract", tiny.CONTRACTS)
def test_an_overfitted_string_comes_back_with_no_flags(llama, contract, tmp_path):
    options = {"objective": "block_diffusion", "contract": contract, "learning_rate": 0.02, "batch_size": 4}
    result = blockzoo.train(llama, [tiny.chat("Hi", "One latte.")], tmp_path / "out", max_steps=80, **options)
    answer = blockzoo.generate(tmp_path / "out", "Hi")
    assert (answer.text, answer.stopped, result.loss_fell) == ("One latte.", True, True)
    assert answer.forwards < len(answer.token_ids) - 1


def test_a_batch_with_nothing_to_score_changes_nothing(checkpoint):
    model = blockzoo.load(checkpoint("deepseek"))
    batch = next(blockzoo.batches(model, tiny.CHATS, batch_size=1))
    trainer = trainer_for(model, batch["token_ids"].shape, router_bias_rate=0.1)
    trainer.step(batch, 0.1)  # so that there is momentum
    before = jax.tree.map(np.array, trainer.arrays())
    assert trainer.step(batch | {"targets_loss_mask": 0 * batch["targets_loss_mask"]}, 0.1) == (0, 0, {})
    tiny.assert_same_tensors(jax.tree.map(np.array, trainer.arrays()), before)
    # Checkpoints of format 1 hold these names.
    bias = "biases.model.layers.1.mlp.gate.e_score_correction_bias"
    assert before.keys() >= {
        "adam.count",
        "adam.mu.lm_head.weight",
        "adam.nu.lm_head.weight",
        "params.lm_head.weight",
        bias,
    }


def test_remat_changes_nothing_and_bfloat16_little(checkpoint, tmp_path):
    def run(name, **options):
        result = blockzoo.train(
            checkpoint("qwen3-moe"), tiny.CHATS, tmp_path / name, max_steps=2, batch_size=2, **options
        )
        return [line[key] for line in result.metrics for key in ("loss", "grad_norm")]

    plain, narrow = run("plain"), run("narrow", compute_dtype="bfloat16")
    assert run("remat", remat=True, micro_batch_size=1) == pytest.approx(plain, rel=1e-5)
    assert plain != narrow == pytest.approx(plain, rel=0.05)
    assert {tensor.dtype.name for tensor in tiny.read_tensors(tmp_path / "narrow").values()} == {"float32"}


def test_an_epoch_counts_each_token_once_under_noisy_context(llama, tmp_path):
    options = {"objective": "block_diffusion", "context": "noisy", "batch_size": 4}
    result = blockzoo.train(llama, tiny.CHATS, tmp_path / "out", epochs=2, **options)
    assert result.metrics[-1]["num_tokens"] == 2 * sum(len(tiny.encoded_chat(row)[0]) for row in tiny.CHATS)


def test_evaluation_during_a_run_and_its_charts(llama, tmp_path, caplog):
    from tensorboard.backend.event_processing.event_file_loader import EventFileLoader

    out, rows = tmp_path / "out", [tiny.chat(str(number), "yes") for number in range(40)]
    options = {"max_steps": 5, "batch_size": 1, "learning_rate": 1e-12, "eval_every": 2, "tensorboard": True}
    with caplog.at_level("INFO", "blockzoo"):
        result = blockzoo.train(llama, rows, out, **options)
    assert [line["step"] for line in result.metrics if "eval_loss" in line] == [2, 4, 5]
    assert "Holding out 2 of 40" in caplog.text and "Training on 38 examples" in caplog.text
    assert not result.loss_fell and "The loss has not fallen" in caplog.text
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    events = EventFileLoader(str(next((out / "tensorboard").iterdir()))).Load()
    assert [event.step for event in events for value in event.summary.value if value.tag == "loss"] == [1, 2, 3, 4, 5]


def test_from_scratch_needs_only_a_config_and_a_tokenizer(llama, tmp_path):
    (tmp_path / "config").mkdir()
    (tmp_path / "config/config.json").write_bytes((llama / "config.json").read_bytes())
    options = {"from_scratch": True, "tokenizer": str(llama), "max_steps": 20, "batch_size": 1, "learning_rate": 0.01}
    result = blockzoo.train(tmp_path / "config", tiny.CHATS, tmp_path / "out", eval_data=tiny.CHATS, **options)
    assert result.initial_eval_loss == pytest.approx(np.log(tiny.VOCAB), abs=0.1)
    assert (
        result.initial_eval_loss - 1
        > result.eval_loss
        == pytest.approx(blockzoo.evaluate(tmp_path / "out", tiny.CHATS).loss)
    )


def test_an_endless_stream_is_read_only_as_far_as_needed_and_can_be_extended(llama, tmp_path):
    def run(name, steps):
        rows = ({"text": f"{number:07}"} for number in itertools.count())
        options = {"batch_size": 4, "row_length": 256, "warmup_steps": 99}
        return [
            line["loss"] for line in blockzoo.train(llama, rows, tmp_path / name, max_steps=steps, **options).metrics
        ]

    run("extended", 2)
    assert run("extended", 12) == run("whole", 12)


def test_a_diffusion_checkpoint_continues_as_recorded(llama, tmp_path, chats, cli):
    cli("convert", model=llama, output_dir=tmp_path / "start", contract=tiny.SAME_POSITION, block_size=2)
    common = {"model": tmp_path / "start", "data": chats, "output_dir": tmp_path / "out", "max_steps": 1}
    assert "causal_lm cannot train" in cli("train", **common, objective="causal_lm").err
    assert "--block-size 3 overrides the checkpoint's 2" in cli("train", **common, block_size=3).err
    assert blockzoo.load(tmp_path / "out").grid == (3, 0)
