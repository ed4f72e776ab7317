"""The benchmarks' baseline must train what we train, or the comparison would mean nothing."""

import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tiny
from losses import loss

import blockzoo
from blockzoo.data.batches.batch import collate
from blockzoo.data.batches.canvases import canvas_blocks, with_canvases
from blockzoo.data.example import Example
from blockzoo.objectives.block_diffusion import BlockDiffusion


def test_the_pytorch_recipe_has_our_loss_for_the_same_masks(llama, chats, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    with mock.patch.dict(os.environ):  # the benchmarks set some
        import recipe

    monkeypatch.setattr(recipe, "MASK_ID", tiny.MASK)
    torch.manual_seed(0)
    reference, tokenizer = recipe.load(llama)
    examples = recipe.read_examples(chats, tokenizer, 99)
    assert examples == [tiny.encoded_chat(row) for row in tiny.CHATS]
    clean, noisy, targets = recipe.corrupted(examples)

    model = blockzoo.to_block_diffusion(blockzoo.load(llama))
    ours, segments = BlockDiffusion().rows_for(model.diffusion), []
    for (ids, spans), is_masked in zip(examples, (noisy == tiny.MASK).cpu().numpy(), strict=True):
        example = Example(np.array(ids), tuple(spans))
        blocks = canvas_blocks(example, ours)
        masked = is_masked[blocks.position]
        segments.append(with_canvases(example, ours, blocks, masked, masked | blocks.seed, mask_token_id=tiny.MASK))
    total, weight = loss(model, collate([segments], 1, 200))
    assert recipe.loss(reference, clean, noisy, targets).item() == pytest.approx(float(total / weight), abs=1e-4)
