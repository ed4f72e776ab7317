import os
from unittest import mock

from blockzoo.cli.process import keep_compiled_programs


def test_a_program_that_a_full_disk_cut_off_is_removed(tmp_path):
    (folder := tmp_path / "blockzoo/compiled").mkdir(parents=True)
    for name in ("whole-cache", "whole-atime", "torn-cache"):
        (folder / name).touch()
    with mock.patch.dict(os.environ, {"XDG_CACHE_HOME": str(tmp_path)}, clear=True):
        keep_compiled_programs()
    assert {file.name for file in folder.iterdir()} == {"whole-cache", "whole-atime"}
