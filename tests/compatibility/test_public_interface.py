"""The released names, parameters, keywords, flags and JSON keys are all still there. More may be added."""

import json
from importlib import import_module

import pytest
import released
import yaml
from released import CHATS, FIXTURES

import blockzoo

SURFACE = json.loads((FIXTURES / "surface.json").read_text())
NAMES = [(module, name) for module, names in SURFACE["parameters"].items() for name in names]
BASE = FIXTURES / "base"

# Flags that are no keyword options: they are parameters of the function, or belong to the command line alone.
NOT_OPTIONS = {"model", "data", "output_dir", "eval_data", "export_only", "config", "json", "prompt", "output"}
NOT_OPTIONS |= {"system", "show", "objective", "distributed", "coordinator", "num_processes", "process_id"}
DIFFUSION = {"contract", "block_size", "mask_token_id", "context"}


def keywords_of(command):
    return {flag[2:].replace("-", "_") for flag in SURFACE["flags"][command]} - NOT_OPTIONS


# Each function, its leading arguments, and the keyword options that it takes.
KEYWORDS = {
    "load": ([BASE], DIFFUSION | {"mesh"}),
    "to_block_diffusion": ([BASE], DIFFUSION),
    "check": ([BASE], DIFFUSION),
    "train": ([BASE, CHATS, "never-written"], keywords_of("train") | {"objective"}),
    "evaluate": ([BASE, CHATS], keywords_of("eval")),
    "generate": ([BASE, "Hi"], keywords_of("chat")),
    "stream": ([BASE, "Hi"], keywords_of("chat")),
    "batches": ([BASE, CHATS], keywords_of("data") - DIFFUSION),
}


@pytest.mark.parametrize(("module", "name"), NAMES)
def test_a_public_name_takes_the_parameters_that_it_took(module, name):
    assert name in import_module(module).__all__
    before, now = SURFACE["parameters"][module][name], released.parameters_of(module, name)
    if name == "View":  # the model makes views, and a user's layer only reads them
        before = before[:3]
    positional = [parameter for parameter in before if parameter[1] in ("POSITIONAL_OR_KEYWORD", "VAR_POSITIONAL")]
    assert now[: len(positional)] == positional
    assert all(parameter in now for parameter in before)
    added = [parameter for parameter in now if parameter not in before]
    assert all(default is not None for _, _, default in added)


@pytest.mark.parametrize("function", KEYWORDS)
def test_a_function_knows_its_keywords(function):
    arguments, keywords = KEYWORDS[function]
    for keyword in keywords:  # a keyword that is not known would be refused in other words
        with pytest.raises(blockzoo.BlockzooError, match=f"--{keyword.replace('_', '-')} cannot be"):
            getattr(blockzoo, function)(*arguments, **{keyword: object()})


@pytest.mark.parametrize("command", SURFACE["flags"])
def test_a_command_has_its_flags(command):
    assert set(released.flags_of(command)) >= set(SURFACE["flags"][command])


@pytest.mark.parametrize("name", SURFACE["json keys"])
def test_a_command_prints_its_json_keys(name, tmp_path):
    if name == "parity":
        pytest.importorskip("torch")
    assert set(released.json_keys(released.json_commands(FIXTURES, tmp_path)[name])) >= set(SURFACE["json keys"][name])
    if name == "train":  # the defaults too, as a run resolves them
        assert yaml.safe_load((tmp_path / "run/train_config.yaml").read_text()).items() >= SURFACE["config"].items()


def test_results_and_models_have_their_attributes():
    model = blockzoo.load(FIXTURES / "export")
    assert (model.config.hidden_size, model.diffusion.contract) == (16, "shifted/seed_and_mask")
    assert vars(model.diffusion).keys() >= DIFFUSION
    assert vars(blockzoo.evaluate(model, CHATS)).keys() >= set(SURFACE["json keys"]["eval"])
    *_, update = blockzoo.stream(model, "Tea?", max_new_tokens=20)
    assert vars(update).keys() >= {"text", "canvas", "result"}
    assert vars(update.result).keys() >= set(SURFACE["json keys"]["generate"])
    masks = {"validity_mask", "completion_mask", "corruption_mask", "targets_loss_mask"}
    fields = {"token_ids", "target_ids", "example", "position", "block", "canvas"}
    assert next(blockzoo.batches(model, CHATS)).keys() >= fields | masks
    assert issubclass(blockzoo.BlockzooError, ValueError)
