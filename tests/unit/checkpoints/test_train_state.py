import shutil
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pytest
from released import FIXTURES
from runs import files_in, flip_a_bit, largest_file

from blockzoo import BlockzooError
from blockzoo.checkpoints.train_state import StateStore

DAMAGES = [flip_a_bit, lambda file: file.write_bytes(file.read_bytes()[:-1]), lambda file: file.unlink()]


def arrays(step):
    return {"weights": jnp.asarray(np.random.default_rng(step).normal(size=2000).astype("f"))}


def opened(folder):
    store = StateStore(folder)
    store.choose_step()
    return store


@pytest.fixture
def state(tmp_path):
    for step in (1, 2, 3):
        StateStore(tmp_path).save(step, arrays(step), keep=3)
    return tmp_path


def test_an_array_may_be_larger_than_what_is_encoded_at_a_time(tmp_path):
    StateStore(tmp_path).save(1, {"weights": np.broadcast_to(np.float32(1), (1000, 250_001))}, keep=1)
    assert opened(tmp_path).step == 1


@pytest.mark.parametrize("damage", DAMAGES)
def test_damage_to_any_file_of_a_step_is_caught(state, damage):
    files = files_in(state / "3")
    assert {"checksums.json", "_CHECKPOINT_METADATA", "manifest.ocdbt"} <= {file.name for file in files}
    for file, content in files.items():
        damage(file)
        assert opened(state).step == 2, file
        file.write_bytes(content)
    (state / "3/.DS_Store").write_text("a file manager's")
    assert opened(state).step == 3


def test_the_newest_sound_step_is_restored_and_a_damaged_one_is_saved_again(state, caplog):
    for step in "32":
        flip_a_bit(largest_file(state / step))
    store = opened(state)
    assert "step 3" in caplog.text and "step 2" in caplog.text and "Falling back to the one of step 1" in caplog.text
    np.testing.assert_array_equal(store.restore(arrays(0))["weights"], arrays(1)["weights"])
    store.set_damaged_aside()
    store.save(2, arrays(2), keep=2)
    assert sorted(path.name for path in state.iterdir()) == ["1", "2", "damaged-2", "damaged-3"]
    assert opened(state).step == 2


def test_a_damaged_step_does_not_count_among_those_that_are_kept(state):
    flip_a_bit(largest_file(state / "2"))
    store = opened(state)
    store.save(4, arrays(4), keep=3)
    assert store.steps() == [4, 3, 1]


def test_a_step_whose_checksums_cannot_be_written_leaves_nothing(state):
    store, before = opened(state), files_in(state)
    full = mock.patch("blockzoo.checkpoints.train_state.flush_to_disk", side_effect=OSError("No space left"))
    with full, pytest.raises(OSError, match=r"step 4 could not be saved \(No space left"):
        store.save(4, arrays(4), keep=1)
    assert store.step == 3 and files_in(state) == before


def test_with_no_sound_step_nothing_is_changed(state):
    for step in "123":
        flip_a_bit(largest_file(state / step))
    before = files_in(state)
    with pytest.raises(BlockzooError, match=r"Every checkpoint .* is damaged: step 3 .*step 2 .*step 1 "):
        opened(state)
    assert files_in(state) == before


def test_a_step_without_checksums_falls_back_if_it_cannot_be_read(state):
    shutil.copytree(FIXTURES / "lora-run/state/3", state / "4")
    (state / "4/default/manifest.ocdbt").write_bytes(b"")
    store = opened(state)
    assert store.step == 4
    np.testing.assert_array_equal(store.restore(arrays(0))["weights"], arrays(3)["weights"])
    assert store.step == 3


def test_a_step_with_neither_metadata_nor_checksums_is_read(state, caplog):
    for name in ("_CHECKPOINT_METADATA", "checksums.json"):
        (state / "3" / name).unlink()
    np.testing.assert_array_equal(opened(state).restore(arrays(0))["weights"], arrays(3)["weights"])
    assert "read unchecked" in caplog.text and "damaged" not in caplog.text
    (state / "3/default/manifest.ocdbt").unlink()
    np.testing.assert_array_equal(opened(state).restore(arrays(0))["weights"], arrays(2)["weights"])
