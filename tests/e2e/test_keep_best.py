"""--keep-best and --patience, on a run that overfits."""

import numpy as np
import pytest
import tiny
from runs import stopped

import blockzoo
from blockzoo import BlockzooError

ROWS = [tiny.chat("Tea?", "Green tea, no milk.")]
HELD_OUT = [tiny.chat("Tea?", "Green tea, or one more toast.")]
OPTIONS = {"eval_data": HELD_OUT, "max_steps": 60, "batch_size": 1, "row_length": 96, "learning_rate": 0.02}
OPTIONS |= {"keep_checkpoints": 1}


def losses_of(result):
    return {line["step"]: line["eval_loss"] for line in result.metrics if "eval_loss" in line}


@pytest.fixture(scope="module")
def whole(llama, tmp_path_factory):
    folder = tmp_path_factory.mktemp("best") / "out"
    return folder, blockzoo.train(llama, ROWS, folder, keep_best=True, **OPTIONS)


def test_the_export_has_the_lowest_held_out_loss(llama, whole):
    folder, result = whole
    losses = losses_of(result)
    best = min(losses, key=losses.get)
    assert list(losses) == list(range(6, 61, 6)) and result.exported_step == best < 48
    assert blockzoo.evaluate(folder, HELD_OUT).loss == pytest.approx(result.eval_loss, abs=1e-5)
    assert result.eval_loss == losses[best]
    assert {path.name for path in (folder / "state").glob("[0-9]*")} == {str(best), "60"}
    assert blockzoo.train(llama, ROWS, folder, keep_best=True, export_only=True, **OPTIONS).exported_step == best


def test_patience_stops_a_resumed_run_where_it_stops_a_whole_one(llama, whole, tmp_path):
    best = whole[1].exported_step
    options = OPTIONS | {"keep_best": True, "patience": 2}
    stopped(llama, ROWS, tmp_path / "out", at=best + 7, **options)
    result = blockzoo.train(llama, ROWS, tmp_path / "out", **options)
    assert (result.metrics[-1]["step"], result.exported_step) == (best + 12, best)
    np.testing.assert_equal(tiny.read_tensors(tmp_path / "out"), tiny.read_tensors(whole[0]))
    with pytest.raises(BlockzooError, match="Raise --patience"):
        blockzoo.train(llama, ROWS, tmp_path / "out", **options)
    rest = blockzoo.train(llama, ROWS, tmp_path / "out", **OPTIONS | {"eval_every": 6})
    assert losses_of(rest) == losses_of(whole[1]) and rest.exported_step == 60
