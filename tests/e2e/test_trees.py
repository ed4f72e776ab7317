"""Trees of drafts, in layers that cannot simply forget a rejected node: recurrent ones, and rings."""

import numpy as np
import pytest
import tiny

import blockzoo

JOINT = {"format": 1, "slots": 2, "mask_token_id": tiny.MASK}
PROMPTS = [tiny.token_ids(1, length, length)[0].tolist() for length in (2, 90)]


@pytest.mark.parametrize("case", ["qwen3.5", "gemma3"])
def test_sampled_answers_are_those_of_plain_decoding(checkpoint, tmp_path, case):
    """The model writes only a few letters, so that a tree's later siblings are often right."""
    model = blockzoo.load(checkpoint(case))
    table = (model.lm_head or model.model.embed_tokens).weight
    table[...] *= np.where(np.isin(np.arange(tiny.VOCAB), range(70, 76)), 1, 0.05).astype("f")[:, None]
    blockzoo.save(model, tmp_path / "base")
    joint = tiny.edited(tmp_path / "base", tmp_path / "joint", self_draft=JOINT)
    options = {"max_new_tokens": 120, "ignore_eos": True, "temperature": 0.5, "top_k": 4, "presence_penalty": 0.1}
    plain = blockzoo.generate(joint, PROMPTS, schedule="plain", **options)
    drafted = blockzoo.generate(joint, PROMPTS, schedule="tree", tree_size=20, **options)
    assert [answer.token_ids for answer in drafted] == [answer.token_ids for answer in plain]
    assert all(answer.forwards < 100 for answer in drafted)


def test_a_size_without_a_tree_is_refused(llama, cli):
    assert "is for --schedule tree" in cli("generate", model=llama, prompt="Hi", tree_size=7).err
