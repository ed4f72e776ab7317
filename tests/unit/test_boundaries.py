"""Rules about who knows what, which import-linter cannot express."""

import re
from pathlib import Path

import pytest

import blockzoo
from blockzoo.objectives.registry import OBJECTIVES

PACKAGE = Path(blockzoo.__file__).parent


def files_with(pattern):
    found = (file for file in PACKAGE.rglob("*.py") if re.search(pattern, file.read_text(encoding="utf-8")))
    return {file.relative_to(PACKAGE).as_posix() for file in found}


@pytest.mark.parametrize("name", OBJECTIVES)
def test_training_and_data_know_no_objective_by_name(name):
    kind = OBJECTIVES[name]
    files = files_with(rf"\b({name}|{kind.__name__}|{kind.__module__})\b")
    assert files and not {file for file in files if file.startswith(("training/", "data/"))}


def test_only_the_backend_asks_which_device_this_is():
    assert files_with(r"default_backend\(|(?<!kernel)(?<!sys)\.platform\b") == {"ops/backend.py"}
