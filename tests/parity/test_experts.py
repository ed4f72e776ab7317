import numpy as np
import pytest
import tiny
from flax import nnx
from oracle import Oracle, assert_same_logits, torch

import blockzoo
from blockzoo.contracts.slots import Slots
from blockzoo.training.step.balancing import balance_loss

BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"


def test_the_balance_loss_equals_that_of_transformers_and_ignores_padding(tmp_path):
    folder = tiny.write(tmp_path, "qwen3-moe", mlp_only_layers=[], norm_topk_prob=False)
    ids, is_real = tiny.token_ids(2, 20), np.arange(20) < np.array([[20], [7]])
    reference = Oracle(folder).model
    expected = reference(torch.tensor(ids), attention_mask=torch.tensor(is_real), output_router_logits=True).aux_loss
    expected.backward()

    slots = Slots.at(np.tile(np.arange(20), (2, 1)), 1)._replace(example=np.where(is_real, 0, -1))
    differentiate = nnx.value_and_grad(lambda model: balance_loss(model.run(ids, slots).routing, is_real.sum()))
    value, gradients = nnx.jit(differentiate)(blockzoo.load(folder))
    assert float(value) == pytest.approx(expected.item(), abs=1e-5)
    ours, theirs = gradients["model"]["layers"][0]["mlp"]["gate"]["weight"], reference.model.layers[0].mlp.gate.weight
    np.testing.assert_allclose(ours[...], theirs.grad, atol=1e-6)


def test_biases_near_minus_two_still_pick_the_right_experts(checkpoint, tmp_path):
    tensors = tiny.read_tensors(checkpoint("deepseek"))
    folder = tiny.edited(checkpoint("deepseek"), tmp_path / "low", tensors | {BIAS: tensors[BIAS] - 2})
    assert_same_logits(blockzoo.load(folder), folder, tiny.token_ids(3, 40))


def test_the_router_bias_follows_its_one_rule_and_resumes(checkpoint, tmp_path):
    folder, out, batching = checkpoint("deepseek"), tmp_path / "out", {"batch_size": 2, "row_length": 80}
    options = batching | {"micro_batch_size": 1, "weight_decay": 100, "router_bias_rate": 0.01, "dtype": "bfloat16"}
    blockzoo.train(folder, tiny.CHATS, out, max_steps=1, **options)

    reference, chosen = Oracle(folder), []
    reference.model.model.layers[1].mlp.gate.register_forward_hook(lambda *call: chosen.extend(call[2][2].ravel()))
    for row in tiny.CHATS:  # the one batch holds them all
        reference.logits(tiny.encoded_chat(row)[0])
    load = np.bincount(chosen, minlength=12)
    first = tiny.read_tensors(out)[BIAS]
    assert first.dtype == np.float32
    np.testing.assert_allclose(first - tiny.read_tensors(folder)[BIAS], 0.01 * np.sign(load.mean() - load), atol=1e-7)

    blockzoo.train(folder, tiny.CHATS, out, max_steps=2, **options)
    assert set(np.abs(tiny.read_tensors(out)[BIAS] - first).astype(float).round(5)) <= {0, 0.01}
    assert tiny.read_json(out / "config.json")["torch_dtype"] == "bfloat16"
