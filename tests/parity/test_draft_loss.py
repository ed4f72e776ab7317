import numpy as np
import pytest
import tiny
from flax import nnx
from heads import with_random_head
from oracle import Oracle

from blockzoo.adapters.draft_head import draft_slots_of
from blockzoo.data.batches.batch import collate
from blockzoo.data.example import Example
from blockzoo.objectives.heads.adapter import AdapterDraft
from blockzoo.objectives.heads.base import DraftRows


def slow_draft_logits(folder, model, history):
    """On transformers, with hooks that add the adapters to the canvas's rows."""
    import torch

    reference, size = Oracle(folder).model, draft_slots_of(model)
    tensors = {".".join(map(str, p)): torch.tensor(np.array(v[...])) for p, v in nnx.to_flat_state(nnx.state(model))}
    for name, module in reference.named_modules():
        if (down := tensors.get(f"{name}.adapter.down")) is not None:

            def adapt(_, inputs, output, matrix=2 * tensors[f"{name}.adapter.up"] @ down):
                output[..., -size:, :] += inputs[0][..., -size:, :] @ matrix.T

            module.register_forward_hook(adapt)
    inputs = torch.cat([tensors["model.embed_tokens.weight"][history], tensors["model.embed_tokens.masks"]])
    block = np.minimum(np.arange(len(inputs)), len(history))
    bias = torch.tensor(np.where(np.less.outer(block, block), -1e30, 0), dtype=torch.float32)
    with torch.no_grad():
        return reference(inputs_embeds=inputs[None], attention_mask=bias[None, None]).logits[0, -size:]


@pytest.mark.parametrize("case", ["llama", "qwen3-moe", "deepseek"])
def test_the_loss_equals_a_slow_spelling_for_packed_and_shuffled_slots(checkpoint, case):
    base, model, rng = Oracle(checkpoint(case)), with_random_head(checkpoint(case)), np.random.default_rng(0)
    examples = [Example(np.array(ids), tuple(spans)) for ids, spans in map(tiny.encoded_chat, tiny.CHATS[:3])]
    segments = [DraftRows().lay_out(example, rng) for example in examples]
    expected = canvases = 0
    for example, segment in zip(examples, segments, strict=True):
        ids = example.token_ids.tolist()
        teacher = (base.logits(ids).detach() / 0.5).log_softmax(-1)
        for start in np.flatnonzero(segment["targets_loss_mask"]):
            drafts = slow_draft_logits(checkpoint(case), model, ids[:start]).log_softmax(-1)
            (end,) = (end for first, end in example.answers if first <= start < end)
            for slot, wanted in enumerate(teacher[start : min(start + 3, end - 1)]):
                expected += 0.6**slot / 1.96 * float((wanted.exp() * (wanted - drafts[slot])).sum())
            canvases += 1
    order = rng.permutation(90)
    batch = {name: field[:, order] for name, field in collate([segments], 2, 90).items()}
    total, weight = nnx.jit(AdapterDraft().loss)(model, batch).total, AdapterDraft().weight(batch)
    assert canvases > 10 and (float(total), weight) == (pytest.approx(expected, rel=1e-4), canvases)
