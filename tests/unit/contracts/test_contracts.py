import jax
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import blockzoo
from blockzoo import BlockzooError
from blockzoo.contracts.settings import DiffusionSettings
from blockzoo.contracts.slots import Slots, source_slots
from blockzoo.models.llama3 import LlamaConfig, llama_layer


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"contract": "shifted/all_masked"}, "crossed pair"),
        ({"contract": "same_position/seed_and_mask"}, "crossed pair"),
        ({"contract": "shifted/seed_and_mas"}, "Did you mean 'shifted/seed_and_mask'"),
        ({"block_size": 1}, "at least 2"),
        ({"block_size": 0, "contract": tiny.SAME_POSITION}, "--block-size cannot be 0"),
        ({"mask_token_id": tiny.VOCAB}, "outside the vocabulary"),
        ({"mask_token_id": -1}, "cannot be -1"),
        ({"mask_token_id": tiny.END}, "stop token"),
        ({"blok_size": 4}, "Did you mean 'block_size'"),
    ],
)
def test_bad_settings_are_refused(llama, options, message):
    model = blockzoo.load(llama)
    with pytest.raises(BlockzooError, match=message):
        blockzoo.to_block_diffusion(model, **options)
    assert model.diffusion is None


RECORD = {"format": 1, "contract": tiny.SHIFTED, "block_size": 4, "mask_token_id": 16, "context": "clean"}


def test_format_1_of_the_settings_round_trips():
    assert DiffusionSettings.from_record(RECORD).to_record() == RECORD


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format": 2}, "Upgrade"), ({"noise": 1}, "unknown key 'noise'"), ({"block_size": "4"}, "'block_size'")],
)
def test_a_record_that_is_not_understood_is_refused(change, message):
    with pytest.raises(BlockzooError, match=message):
        DiffusionSettings.from_record(RECORD | change)


def test_registration_validates():
    parts = {"class_name": "X", "config": LlamaConfig, "layer": llama_layer}
    blockzoo.register_architecture("llama", **parts, contracts=[tiny.SHIFTED], default_contract=tiny.SHIFTED)
    with pytest.raises(BlockzooError, match="registered already"):  # only a built-in one is replaced
        blockzoo.register_architecture("llama", **parts, contracts=[tiny.SHIFTED], default_contract=tiny.SHIFTED)
    with pytest.raises(BlockzooError, match="must be among"):
        blockzoo.register_architecture("x", **parts, contracts=[tiny.SHIFTED], default_contract=tiny.SAME_POSITION)
    with pytest.raises(BlockzooError, match="crossed pair"):
        blockzoo.register_architecture("x", **parts, contracts=["shifted/all_masked"], default_contract=tiny.SHIFTED)
    with pytest.raises(BlockzooError, match="crossed pair"):
        blockzoo.register_contract("a/b", offset=2, seeds=1)
    with pytest.raises(BlockzooError, match="another meaning"):
        blockzoo.register_contract("shifted/b", offset=2, seeds=2)


# Two examples of six clean tokens, with blocks of three. One block has two canvases.
SLOTS = [(example, at, at // 3, 0) for example in (0, 1) for at in range(6)]
SLOTS += [
    (0, at, at // 3, canvas) for canvas, block in ((1, 0), (2, 1), (3, 1)) for at in range(3 * block, 3 * block + 3)
]
SLOTS += [(1, at, 1, 1) for at in (3, 4, 5)]


def as_slots(listed):
    return Slots(*np.array(listed).T[:, None])


def test_visibility_follows_the_written_rule():
    seen = as_slots(SLOTS).sees(as_slots(SLOTS))[0]
    for row, (example, _, block, canvas) in zip(seen, SLOTS, strict=True):
        for is_seen, (other_example, _, other_block, other_canvas) in zip(row, SLOTS, strict=True):
            if canvas:
                expected = other_canvas == canvas or (not other_canvas and other_block < block)
            else:
                expected = not other_canvas and other_block <= block
            assert is_seen == (expected and example == other_example)


@given(st.permutations(SLOTS), st.integers(1, 2))
def test_alignment_survives_any_order_of_slots(listed, offset):
    sources = np.asarray(jax.jit(source_slots, static_argnums=1)(as_slots(listed), offset))[0]
    for source, (example, position, block, canvas) in zip(sources, listed, strict=True):
        if (read := position - offset) >= 0:
            assert listed[source] == (example, read, read // 3, canvas if read // 3 == block else 0)
