"""--report-to. The real clients run offline, in the environment of `make test-trackers`."""

import json
from contextlib import contextmanager

import pytest
import tiny
from runs import stopped

import blockzoo
from blockzoo.training.run import trackers

OPTIONS = {"max_steps": 3, "batch_size": 1, "row_length": 96}


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("base") / "llama", "llama", by_transformers=False)


@pytest.fixture
def resumed(llama, tmp_path, monkeypatch, caplog):
    """Trains in two sittings, and gives each step's loss."""
    monkeypatch.chdir(tmp_path)
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    offline |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HOME": str(tmp_path)}
    places = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/mlflow.db", "TRACKIO_DIR": str(tmp_path / "trackio")}
    for name, value in (offline | places).items():
        monkeypatch.setenv(name, value)

    def run(name):
        pytest.importorskip(name)
        stopped(llama, tiny.CHATS, tmp_path / "out", at=2, report_to=name, **OPTIONS)
        metrics = blockzoo.train(llama, tiny.CHATS, tmp_path / "out", report_to=name, **OPTIONS).metrics
        assert "gets no more metrics" not in caplog.text
        return {line["step"]: line["loss"] for line in metrics}

    return run


def test_wandb(resumed, tmp_path):
    losses = resumed("wandb")
    first, second = sorted((tmp_path / "out/wandb").glob("offline-run-*/*.wandb"))
    # The client has no reader for its log, which holds each value as JSON.
    steps = [[step for step in losses if json.dumps(losses[step]).encode() in x.read_bytes()] for x in (first, second)]
    assert steps == [[1, 2], [3]] and first.name == second.name


def test_mlflow(resumed):
    losses = resumed("mlflow")
    import mlflow

    (run,) = mlflow.search_runs(experiment_names=["blockzoo"], output_format="list")
    history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")
    assert {point.step: point.value for point in history} == losses and run.data.params["max_steps"] == "3"


def test_trackio(resumed):
    losses = resumed("trackio")
    from trackio.sqlite_storage import SQLiteStorage

    (name,) = SQLiteStorage.get_runs("blockzoo")
    assert {line["step"]: line["loss"] for line in SQLiteStorage.get_logs("blockzoo", name)} == losses


@pytest.mark.parametrize("moment", ["start", "step", "end"])
def test_a_tracker_that_fails_ends_no_run(llama, moment, tmp_path, monkeypatch, caplog):
    def fail_at(now):
        if now == moment:
            raise ConnectionError

    @contextmanager
    def failing(run):
        fail_at("start")
        yield lambda *_: fail_at("step")
        fail_at("end")

    monkeypatch.setitem(trackers.TRACKERS, "wandb", failing)
    monkeypatch.setattr(trackers, "require_client", lambda name: None)
    assert blockzoo.train(llama, tiny.CHATS, tmp_path / "out", report_to="wandb", **OPTIONS).exported_step == 3
    assert caplog.text.count("wandb failed") == 1


def test_a_missing_client_is_named(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    with pytest.raises(blockzoo.BlockzooError, match=r"\[mlflow\]"):
        trackers.require_client("mlflow")
