import io
import json
import sys
from importlib import metadata

import pytest
import tiny

import blockzoo
from blockzoo import BlockzooError

STYLED = "{{ tone }}/{{ pace }}/" + tiny.TEMPLATE


def with_template(llama, folder, template):
    tiny.edit_json(tiny.edited(llama, folder) / "tokenizer_config.json", chat_template=template)
    return folder


@pytest.mark.parametrize("thinks", [True, False])
def test_qwen3s_switch_renders_as_in_transformers(llama, tmp_path, cli, monkeypatch, thinks):
    pytest.importorskip("torch")  # trl is installed beside it
    template = metadata.distribution("trl").locate_file("trl/chat_templates/qwen3.jinja").read_text(encoding="utf-8")
    folder, messages = with_template(llama, tmp_path / "qwen3", template), tiny.chat("Hi")["messages"]
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(folder)
    expected = theirs.apply_chat_template(messages, add_generation_prompt=True, enable_thinking=thinks)["input_ids"]
    assert ("</think>" in theirs.decode(expected)) != thinks

    options = {"max_new_tokens": 1, "chat_template_kwargs": {"enable_thinking": thinks}}
    *_, last = blockzoo.stream(folder, messages, **options)
    assert blockzoo.generate(folder, "Hi", **options).prompt_token_ids == last.result.prompt_token_ids == expected
    flags = options | {"model": folder, "json": True, "chat_template_kwargs": json.dumps({"enable_thinking": thinks})}
    monkeypatch.setattr(sys, "stdin", io.StringIO("Hi\n"))
    for result in (cli("generate", prompt="Hi", **flags), cli("chat", **flags)):
        assert result.records[0]["prompt_token_ids"] == expected and "Warning" not in result.err


def test_a_rows_own_variables_win_and_the_output_trains_on_the_prompt_that_was_answered(llama, tmp_path, cli):
    folder, output = with_template(llama, tmp_path / "styled", STYLED), tmp_path / "answers.jsonl"
    data = tiny.write_rows(
        tmp_path / "q.jsonl", [{"text": "a"}, tiny.chat("b") | {"chat_template_kwargs": {"tone": 3}}]
    )
    flags = {"chat_template_kwargs": '{"tone": 1, "pace": 2}', "max_new_tokens": 2, "batch_size": 1}
    answers = cli("generate", model=folder, data=data, output=output, json=True, **flags).records
    assert [tiny.byte_tokenizer().decode(answer["prompt_token_ids"][:4]) for answer in answers] == ["1/2/", "3/2/"]
    recorded = [row["chat_template_kwargs"] for row in tiny.read_rows(output)]
    assert recorded == [{"tone": 1, "pace": 2}, {"tone": 3, "pace": 2}]
    examples = cli("data", model=folder, data=output, json=True).records
    prompts = [example["token_ids"][: example["completion_mask"].index(1)] for example in examples]
    assert prompts == [answer["prompt_token_ids"] for answer in answers]


def test_a_variable_that_the_template_never_reads_gets_one_warning(llama, tmp_path, caplog):
    folder = with_template(llama, tmp_path / "styled", STYLED)
    blockzoo.generate(folder, ["a", "b"], chat_template_kwargs={"tone": 1, "pase": 2}, max_new_tokens=1, batch_size=1)
    (warning,) = [record for record in caplog.records if record.levelname == "WARNING"]
    assert "never reads pase of" in warning.message


@pytest.mark.parametrize(
    ("variables", "options", "message"),
    [
        ("{'tone': False}", {}, "should be a JSON object"),
        ("null", {}, "should be a JSON object"),
        ("", {}, "should be a JSON object"),
        ('["tone"]', {}, "should be a JSON object"),
        ('{"messages": []}', {}, "leave out 'messages'"),
        ('{"add_generation_prompt": false}', {}, "leave out 'add_generation_prompt'"),
        ('{"tone": 1}', {"raw": True}, "--raw skips"),
    ],
)
def test_bad_variables_are_refused_before_the_model_is_read(cli, variables, options, message):
    result = cli("generate", model="/no/such/folder", prompt="Hi", chat_template_kwargs=variables, **options)
    assert result.status == 2 and message in result.err and result.err.count("--chat-template-kwargs") == 1


def test_variables_need_names_and_a_template(llama, tmp_path):
    with pytest.raises(BlockzooError, match="--chat-template-kwargs cannot be"):
        blockzoo.generate(llama, "Hi", chat_template_kwargs={1: 2})
    with pytest.raises(BlockzooError, match="no chat template to take"):
        blockzoo.stream(with_template(llama, tmp_path / "base", None), "Hi", chat_template_kwargs={"tone": 1})
