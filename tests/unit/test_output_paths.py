from pathlib import Path

import pytest

from blockzoo import BlockzooError
from blockzoo.cli import run
from blockzoo.files import output_path


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://bucket", "hf://buckets/a/b", Path("gs://bucket/run")])
def test_a_url_is_refused(url):
    with pytest.raises(BlockzooError, match="Mount the bucket"):
        output_path(url, "--output-dir")


@pytest.mark.parametrize("path", ["runs/a:/out", "C:/runs", "./gs:/odd", "12:30"])
def test_a_colon_alone_makes_no_url(path):
    assert output_path(path, "--output-dir") == Path(path)


@pytest.mark.parametrize(
    "command", ["train --data none.jsonl --output-dir", "convert --output-dir", "generate --prompt Hi --output"]
)
def test_commands_refuse_a_url_before_they_open_the_model(command, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit):
        run([*command.split(), "gs://bucket/run", "--model", "./none"])
    assert "is a URL" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("path", ["~nobody-has-this-name/run", "a\0b", "a" * 999, None, ""])
def test_what_can_be_no_path_is_refused(path):
    with pytest.raises(BlockzooError, match=r"--output-dir .*cannot be"):
        output_path(path, "--output-dir")
