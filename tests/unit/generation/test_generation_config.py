import dataclasses
import json
import logging

import pytest
import tiny

from blockzoo import BlockzooError
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.generation.request import RequestBuilder
from blockzoo.options.generation import SamplingOptions

TUNED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}
SAMPLED = {"do_sample": True} | TUNED
IDS_ONLY = {"_from_model_config": True, "bos_token_id": 1, "eos_token_id": 2, "transformers_version": "4.42.3"}
BROKEN = [
    {"temperature": "0.7"},
    {"temperature": float("nan")},
    {"do_sample": "false"},
    {"top_k": -1},
    {"top_k": True},
    {"top_p": 1.5},
    {"repetition_penalty": 0},
    {"max_new_tokens": [9]},
]


@pytest.fixture
def request_under(llama, caplog):
    """The request for a prompt of ten tokens, if generation_config.json holds `stored`, or is missing for None."""
    caplog.set_level(logging.INFO, "blockzoo")

    def build(stored, in_config=None, **options):
        metadata = CheckpointMetadata.read(llama).with_config(**in_config or {})
        files = dict(metadata.files) | {"generation_config.json": json.dumps(stored).encode()}
        if stored is None:
            del files["generation_config.json"]
        metadata = dataclasses.replace(metadata, files=tuple(files.items()))
        return RequestBuilder(metadata, SamplingOptions(**options)).build([5] * 10, 0)

    return build


def settings_of(request):
    return {key: value for key in TUNED if (value := getattr(request.options, key)) is not None}


@pytest.mark.parametrize(
    ("stored", "given", "expected"),
    [
        (SAMPLED, {}, TUNED),
        (TUNED, {}, {"repetition_penalty": 1.05}),
        (TUNED, {"temperature": 2}, TUNED | {"temperature": 2}),
        ({"do_sample": False, "temperature": 0}, {}, {}),
        ({"do_sample": True, "top_k": 0, "top_p": None}, {}, {"temperature": 1}),
        (SAMPLED, {"temperature": 0}, {"temperature": 0, "repetition_penalty": 1.05}),
        (SAMPLED, {"top_k": 0, "repetition_penalty": 1}, TUNED | {"top_k": 0, "repetition_penalty": 1}),
        (SAMPLED | {"top_k": -1}, {"top_k": 5}, TUNED | {"top_k": 5}),
        (IDS_ONLY, {"temperature": 2}, {"temperature": 2}),
        (TUNED | {"do_sample": False, "temperature": -1, "top_p": 0, "top_k": -1}, {}, {"repetition_penalty": 1.05}),
        ({"do_sample": True, "temperature": 0, "top_p": 0}, {}, {}),
        ({"do_sample": True, "top_k": -1}, {"temperature": 0}, {"temperature": 0}),
    ],
)
def test_the_file_fills_in_what_the_user_did_not_give(request_under, caplog, stored, given, expected):
    assert settings_of(request_under(stored, generation_config=True, **given)) == expected
    assert caplog.messages == []


def test_config_json_serves_only_if_there_is_no_generation_config(request_under, caplog):
    assert settings_of(request_under(None, SAMPLED, generation_config=True)) == TUNED
    assert settings_of(request_under(IDS_ONLY, SAMPLED, generation_config=True)) == {}
    assert caplog.messages == []
    assert settings_of(request_under(None, {"repetition_penalty": 1.5})) == {}
    assert "model's config.json asks for --repetition-penalty 1.5" in caplog.text


def test_sampling_alone_takes_the_defaults_of_transformers(request_under):
    pytest.importorskip("torch")
    defaults = pytest.importorskip("transformers").GenerationConfig._get_default_generation_params()
    found = settings_of(request_under({"do_sample": True}, generation_config=True))
    assert {"top_p": 1, "repetition_penalty": 1} | found == {key: defaults[key] for key in TUNED}


@pytest.mark.parametrize(("stored", "given", "expected"), [(7, None, 7), (7, 9, 9), (2048, None, 246)])
def test_the_files_count_shrinks_to_the_context(request_under, stored, given, expected):
    request = request_under({"max_new_tokens": stored}, generation_config=True, max_new_tokens=given)
    assert request.new_tokens == expected


@pytest.mark.parametrize(
    ("stored", "given", "named"),
    [
        (SAMPLED, {}, "--temperature 0.7 --top-k 20 --top-p 0.8 --repetition-penalty 1.05"),
        (SAMPLED, {"temperature": 0}, "--repetition-penalty 1.05"),
        (SAMPLED, {"temperature": 1, "repetition_penalty": 1}, "--top-k 20 --top-p 0.8"),
        ({"max_new_tokens": 7, "num_beams": 4}, {}, "--max-new-tokens 7"),
    ],
)
def test_without_the_switch_one_note_names_what_differs(request_under, caplog, stored, given, named):
    request = request_under(stored, **given)
    assert (settings_of(request), request.new_tokens) == (given, 246)
    (note,) = caplog.records
    assert note.levelno == logging.INFO and f"asks for {named}. Add --generation-config" in note.message
    assert ("num_beams" in note.message) == ("num_beams" in stored)


@pytest.mark.parametrize(
    ("stored", "given"),
    [
        (None, {}),
        (IDS_ONLY, {}),
        (IDS_ONLY, {"temperature": 0.8}),
        ({"temperature": 0.6, "top_p": 0.9, "repetition_penalty": 1.0, "max_new_tokens": 256}, {}),
        (SAMPLED, {"temperature": 0, "repetition_penalty": 1}),
        (SAMPLED, {"generation_config": False}),
    ],
)
def test_no_note_where_nothing_differs_or_the_user_chose(request_under, caplog, stored, given):
    request_under(stored, **given)
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("stored", "named"),
    [
        ({"do_sample": True, "min_p": 0.1, "typical_p": 0.9}, "sets min_p, typical_p, which"),
        (
            {"min_p": 0.1, "num_beams": 1, "suppress_tokens": [], "no_repeat_ngram_size": 3},
            "sets no_repeat_ngram_size,",
        ),
        ({"max_length": 100, "forced_bos_token_id": 0}, "sets max_length, forced_bos_token_id, which"),
        ({"max_length": 100, "max_new_tokens": 9, "num_beams": 2}, "sets num_beams, which"),
        ({"max_length": 20}, "sets max_length, which"),
        (None, "holds no generation_config.json"),
    ],
)
def test_what_cannot_be_adopted_is_named_in_a_warning(request_under, caplog, stored, named):
    request_under(stored, generation_config=True)
    (warning,) = caplog.records
    assert warning.levelno == logging.WARNING and named in warning.message


@pytest.mark.parametrize("stored", BROKEN)
def test_a_bad_value_is_refused_only_with_the_switch(request_under, stored):
    with pytest.raises(BlockzooError, match=rf"^{next(iter(stored))} in .*generation_config\.json cannot be"):
        request_under(SAMPLED | stored, generation_config=True)
    assert request_under(SAMPLED | stored) == request_under({})


def test_the_commands_offer_the_switch_only_if_they_have_it(llama, random_head, chats, cli, tmp_path):
    folder = tiny.edited(llama, tmp_path / "tuned")
    tiny.edit_json(folder / "generation_config.json", **SAMPLED)
    flags = {"prompt": "Hi", "max_new_tokens": 9}
    plain = cli("generate", model=folder, **flags)
    assert plain.err.count("--generation-config") == 1
    greedy = cli("generate", model=folder, generation_config=True, temperature=0, repetition_penalty=1, **flags)
    adopted = cli("generate", model=folder, generation_config=True, **flags)
    assert greedy.out == plain.out != adopted.out == cli("generate", model=llama, **TUNED, **flags).out
    evaluated = cli(
        "eval", model=folder, draft=random_head, data=tiny.write_rows(chats, [tiny.chat("?")]), max_new_tokens=9
    )
    assert evaluated.status == 0 and "generation" not in evaluated.err.replace(str(folder), "")
