import gc
import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import environment

environment.prepare()

import heads
import hypothesis
import jax
import pytest
import tiny

import blockzoo.cli
from blockzoo.contracts.registry import _CONTRACTS
from blockzoo.models.registry import ARCHITECTURES
from blockzoo.objectives.registry import OBJECTIVES

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # what has been imported stays, so the collector need not look at it again


def pytest_runtest_logfinish():
    """Each compiled program maps memory, and JAX crashes at Linux's limit of 65,530 mappings a process."""
    if (mappings := Path("/proc/self/maps")).exists() and mappings.read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


def pytest_sessionfinish():
    gc.freeze()  # pytest collects several times at exit, which takes seconds over all the traced programs


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a tiny random checkpoint, by the name of its case. Tests must not change it."""
    root = tmp_path_factory.mktemp("checkpoints")
    return lambda case: root / case if (root / case).exists() else tiny.write(root / case, case)


@pytest.fixture(scope="session")
def llama(checkpoint):
    return checkpoint("llama")


@pytest.fixture(scope="session")
def random_head(llama, tmp_path_factory):
    return tiny.saved_head(heads.with_random_head(llama), tmp_path_factory.mktemp("heads") / "random")


@pytest.fixture
def own_registries():
    """What a test registers is forgotten after it."""
    with mock.patch.dict(ARCHITECTURES), mock.patch.dict(_CONTRACTS), mock.patch.dict(OBJECTIVES):
        yield


@pytest.fixture
def chats(tmp_path):
    return tiny.write_rows(tmp_path / "chats.jsonl", tiny.CHATS)


@pytest.fixture
def cli(capsys):
    """Run a command in this process. Keywords become flags."""

    def run(*words, **flags):
        capsys.readouterr()
        try:
            blockzoo.cli.run([*map(str, words), *tiny.as_flags(flags)])
            status = 0
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        records = [json.loads(line) for line in out.splitlines()] if flags.get("json") else None
        return SimpleNamespace(status=status, out=out, err=err, records=records)

    return run
