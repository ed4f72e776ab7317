import re

import numpy as np
import tiny
from heads import LEARNING

import blockzoo


def test_adapters_take_muons_step_and_masks_take_adams(llama, tmp_path):
    options = LEARNING | {"lora_rank": 2, "max_steps": 1, "warmup_steps": 1, "weight_decay": 0}
    blockzoo.train(llama, tiny.CHATS, tmp_path / "head", **options)
    head, rate = tiny.read_tensors(tmp_path / "head"), options["learning_rate"]
    moved = head["model.embed_tokens.masks"] - blockzoo.load(llama).model.embed_tokens.weight[...].mean(0)
    np.testing.assert_allclose(np.abs(moved), rate, rtol=1e-2)
    # Each `up` started from zero. The first layer's are left out: its inputs are all alike, which gives rank one.
    ups = [tensor for name, tensor in head.items() if re.fullmatch(r"model\.layers\.1\..*\.adapter\.up", name)]
    assert len(ups) == 7
    for up in ups:
        values = np.linalg.svdvals(up) / (rate * 0.5 * len(up) ** 0.5)
        assert 0.65 < values.min() <= values.max() < 1.25


def test_a_run_resumes_and_microbatches_and_remat_change_nothing(llama, tmp_path):
    def run(name, steps, **options):
        options |= LEARNING | {"batch_size": 2, "warmup_steps": 9, "row_length": 48}
        result = blockzoo.train(llama, tiny.CHATS, tmp_path / name, eval_data=tiny.CHATS, max_steps=steps, **options)
        assert result.eval_loss < result.initial_eval_loss
        return tiny.read_tensors(tmp_path / name)

    run("resumed", 2)
    whole = run("whole", 4)
    tiny.assert_same_tensors(run("resumed", 4), whole)
    assert all("adapter" in name or name.endswith("masks") for name in whole)
    for name, tensor in run("split", 4, micro_batch_size=1, remat=True).items():
        np.testing.assert_allclose(tensor, whole[name], atol=1e-4)


def test_data_and_plan_describe_the_run_that_train_makes(llama, cli, chats, tmp_path):
    flags = {"model": llama, "objective": "block_draft", "lora_rank": 32, "max_length": 48}
    trained = cli("train", data=chats, output_dir=tmp_path / "head", lora_alpha=8, max_steps=1, **flags)
    slots = int(re.search(r"1 x (\d+) slots", trained.err)[1])
    shown, causal = (cli("data", data=chats, **flags | change).out for change in ({}, {"objective": "causal_lm"}))
    assert f"rows of {slots} slots" in shown and re.search(r"which \d+ are in scope", causal)[0] in shown
    assert cli("plan", json=True, **flags).records[0]["row_length"] == 96 >= slots


def test_of_an_answered_file_only_the_models_own_answers_are_taught(llama, cli, tmp_path):
    data, output = tiny.write_rows(tmp_path / "chats.jsonl", tiny.CHATS[2:3]), tmp_path / "answers.jsonl"
    cli("generate", model=llama, data=data, output=output, max_new_tokens=3)
    (example,) = cli("data", model=llama, data=output, json=True).records
    assert example["completion_mask"].index(True) == tiny.encoded_chat(tiny.CHATS[2])[1][-1][0]
