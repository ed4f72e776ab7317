import subprocess
import sys

import pytest

import blockzoo


def test_help_and_version_load_no_heavy_library():
    script = (
        "import sys; from blockzoo.cli import run\n"
        "for words in (['--version'], ['--help'], ['train', '--help']): run(words)\n"
        "assert not {'jax', 'numpy', 'datasets', 'huggingface_hub'} & sys.modules.keys()"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).startswith(blockzoo.__version__)


def test_every_public_name_loads():
    assert all(callable(getattr(blockzoo, name)) for name in blockzoo.__all__)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "train"),
        (["eval"], "--model"),
        (["eval", "--model=/no/such/folder", "--data=x.jsonl"], "no folder"),
        (["eval", "--model={model}", "--data=x.jsonl"], "no data file"),
        (["eval", "--model={model}", "--data=x.jsonl", "--scope=some"], "completion"),
        (["generate", "--model={model}"], "--prompt or --data"),
        (["generate", "--model={model}", "--prompt=a", "--temperature=-1"], "--temperature cannot be -1"),
        (["train", "--model={model}", "--data=x", "--output-dir=y", "--use-dpo"], "preference pairs"),
        (["train", "--config=/no/such.yaml"], "cannot be read"),
    ],
)
def test_a_mistake_exits_2_with_one_message(llama, cli, words, message):
    result = cli(*(word.format(model=llama) for word in words))
    assert (result.status, result.out, result.err.count("Error")) == (2, "", 1)
    assert message in result.err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nlerning_rate: 1", "line 2: unknown key 'lerning_rate'. Did you mean 'learning_rate'?"),
        ("seed: 1\nseed: 2", "set twice"),
        ("- a", "key: value"),
        ("a: [", "not valid YAML"),
        ("model: !!python/name:os.getcwd", "not valid YAML"),
    ],
)
def test_a_bad_config_is_explained(tmp_path, cli, text, message):
    (tmp_path / "run.yaml").write_text(text)
    assert message in cli("train", config=tmp_path / "run.yaml").err
