import pytest
import tiny
from oracle import Oracle, torch

import blockzoo


def test_a_run_equals_adamw_in_torch(llama, tmp_path):
    """Each step holds all the data, so the order of the rows does not matter."""
    options = {"learning_rate": 0.01, "warmup_steps": 2, "weight_decay": 0.3, "max_grad_norm": 0.5}
    result = blockzoo.train(llama, tiny.CHATS, tmp_path / "out", max_steps=5, batch_size=1, row_length=128, **options)

    reference = Oracle(llama)
    parameters = list(reference.model.parameters())
    groups = [
        {"params": [p for p in parameters if p.ndim == n], "weight_decay": decay} for n, decay in ((1, 0), (2, 0.3))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95))
    examples = list(map(tiny.encoded_chat, tiny.CHATS))
    for line, rate in zip(result.metrics, (0.005, 0.01, 0.01, 0.0055, 0.001), strict=True):
        losses = []
        for ids, spans in examples:
            log_probs = reference.logits(ids).log_softmax(-1)
            losses += [-log_probs[at - 1, ids[at]] for span in spans for at in range(*span)]
        optimizer.zero_grad()
        (loss := torch.stack(losses).mean()).backward()
        norm = torch.nn.utils.clip_grad_norm_(parameters, 0.5)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        assert (line["loss"], line["grad_norm"], line["learning_rate"]) == pytest.approx(
            (loss.item(), norm.item(), rate), rel=1e-4
        )
        assert line["num_tokens"] == line["step"] * sum(len(ids) for ids, _ in examples)
    assert tiny.read_rows(tmp_path / "out/metrics.jsonl") == result.metrics
