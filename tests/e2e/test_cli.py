import io
import sys

import tiny

import blockzoo
from blockzoo.cli import terminal


def test_json_keys(llama, chats, tmp_path, cli):
    out = tmp_path / "out"
    trained = cli("train", model=llama, data=chats, output_dir=out, objective="block_diffusion", max_steps=2, json=True)
    assert trained.records == tiny.read_rows(out / "metrics.jsonl")
    assert list(trained.records[0]) == ["step", "loss", "learning_rate", "grad_norm", "num_tokens", "tokens_per_second"]
    for command, flags, keys in [
        ("eval", {"data": chats}, "loss perplexity tokens standard_error is_bound"),
        ("generate", {"prompt": "-x"}, "text token_ids prompt_token_ids forwards seconds stopped"),
        ("data", {"data": chats}, "token_ids completion_mask"),
        ("inspect", {}, "architecture parameters contracts mask_token_id block_diffusion"),
    ]:
        assert cli(command, model=out, json=True, **flags).records[0].keys() >= set(keys.split())


def test_flags_override_a_config_and_the_saved_config_repeats_the_run(llama, chats, tmp_path, cli):
    config = tmp_path / "run.yaml"
    config.write_text(
        f"model: {llama}\ndata: {chats}\nlearning-rate: 1e-2\nepochs: 50\nbatch_size: 1\nremat: true\nseed: 1"
    )
    assert (
        cli("train", config=config, output_dir=tmp_path / "a", objective="block_diffusion", max_steps=2, seed=2).status
        == 0
    )
    saved = tmp_path / "a/train_config.yaml"
    assert {"seed: 2", "learning_rate: 0.01", "remat: true", "block_size: 4"} <= set(saved.read_text().splitlines())
    assert cli("train", config=saved, output_dir=tmp_path / "b").status == 0
    tiny.assert_same_tensors(tiny.read_tensors(tmp_path / "a"), tiny.read_tensors(tmp_path / "b"))


def test_a_file_of_prompts_becomes_rows_that_train_reads(llama, tmp_path, cli):
    rows = [{"prompt": "a", "id": 1}, {"text": "b"}, tiny.chat("c", "d", "e", "replaced")]
    prompts, output = tiny.write_rows(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl"
    flags = {"model": llama, "data": prompts, "output": output, "max_new_tokens": 5, "batch_size": 2}
    assert "cut short" in cli("generate", **flags).err
    asked = [["a"], ["b"], ["c", "d", "e"]]
    answers = blockzoo.generate(
        llama, [tiny.chat(*turns)["messages"] for turns in asked], max_new_tokens=5, batch_size=2
    )
    expected = [tiny.chat(*turns, one.text) for turns, one in zip(asked, answers, strict=True)]
    expected[2]["messages"][1]["weight"] = 0
    assert tiny.read_rows(output) == expected
    assert len(cli("data", model=llama, data=output, json=True).records) == 3
    assert "exists already" in cli("generate", **flags).err

    tiny.write_rows(prompts, [*rows, {"prompt": "x" * 300}])
    assert "line 4" in cli("generate", **flags | {"output": tmp_path / "never.jsonl"}).err
    assert not list(tmp_path.glob("never*"))


def test_chat_keeps_and_forgets_the_conversation(llama, cli, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\n\nb\n/reset\na\n/exit\nnever\n"))
    first, second, third = cli("chat", model=llama, max_new_tokens=5, json=True).records
    history = tiny.byte_tokenizer().decode(second["prompt_token_ids"], skip_special_tokens=False)
    assert history == f"<turn>u:a<end>\n<turn>a:{first['text']}<end>\n<turn>u:b<end>\n<turn>a:"
    assert third["token_ids"] == first["token_ids"]


def test_chat_draws_masked_slots_on_a_terminal(llama, tmp_path, cli, monkeypatch):
    cli("convert", model=llama, output_dir=tmp_path / "model", block_size=4)
    monkeypatch.setattr(sys, "stdin", io.StringIO("a\n"))
    monkeypatch.setattr(terminal, "out", terminal.Console(force_terminal=True, markup=False, _environ={}))
    assert "░" in cli("chat", model=tmp_path / "model", max_new_tokens=9).out


def test_data_is_drawn_and_its_text_stays_text(llama, tmp_path, cli):
    file = tiny.write_rows(tmp_path / "a.jsonl", [{"prompt": "[red]\x1b[2J:smile:", "completion": "é[/]"}])
    shown = cli("data", model=llama, data=file).out
    assert "[red]\\x1b[2J:smile:⟦é[/]<end>⟧" in shown and "1 rows of 32 slots" in shown
    assert {"│", "░"} <= set(cli("data", model=llama, data=file, objective="block_diffusion").out.split("Example 1")[1])
