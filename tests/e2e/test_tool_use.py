"""Tool calls and reasoning in `train`, `eval`, `generate` and `chat`. A grammar stands in for a model that calls."""

import io
import json
import sys
from contextlib import contextmanager
from unittest import mock

import pytest
import tiny

import blockzoo
from blockzoo.generation.request import RequestBuilder
from blockzoo.generation.sampling.grammar import Grammar

TOOLS = [{"type": "function", "function": {"name": name}} for name in ("brew", "pay")]
TEMPLATE = {"chat_template": "chatml-tools"}


def call(name, **arguments):
    return {"id": f"{name}-1", "type": "function", "function": {"name": name, "arguments": arguments}}


def tagged(*calls):
    return "\n".join(f"<tool_call>\n{json.dumps(call['function'])}\n</tool_call>" for call in calls)


def chat(question, *calls):
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "ok"} for call in calls]
    asked = [{"role": "user", "content": question}, {"role": "assistant", "content": None, "tool_calls": list(calls)}]
    return {"tools": TOOLS, "messages": [*asked, *results, {"role": "assistant", "content": "Done."}]}


@pytest.fixture(scope="module")
def model(llama, tmp_path_factory):
    return tiny.edited(llama, tmp_path_factory.mktemp("tools") / "model", max_position_embeddings=1500)


@contextmanager
def answering(answers):
    """The answer to a prompt is that of the last key in it. Yields the prompts."""
    build, prompts = RequestBuilder.build, []

    def scripted(builder, *arguments):
        request, tokenizer = build(builder, *arguments), builder._metadata.tokenizer
        prompts.append(prompt := tokenizer.decode(request.prompt))
        source = f"start: {json.dumps(answers[max(answers, key=prompt.rfind)])}"
        return request._replace(grammar=Grammar(source, tokenizer, tiny.VOCAB))

    with mock.patch.object(RequestBuilder, "build", scripted):
        yield prompts


def test_eval_judges_every_turn_after_its_true_history(model, tmp_path):
    brew, pay = call("brew", cups=2), call("pay", sum=5)
    rows = [
        chat("Both", brew, pay),
        chat("Wrong", brew),
        chat("Quiet", brew),
        {"messages": chat("Bare", pay)["messages"]},
    ]
    rows[0]["messages"][1] = {"role": "assistant", "content": tagged(brew, pay)}  # as Hermes' own data has them
    answers = {
        "Both": f"<think>Hmm.</think>{tagged(call('pay', sum=5.0), brew)}",
        "Wrong": tagged(call("brew", cups=3)),
        "Quiet": "Done.",
        "Bare": tagged(pay),
        "ok\n": "Done.",
    }
    with answering(answers) as prompts:
        scores = blockzoo.evaluate(model, rows, generate=True, output=tmp_path / "out", **TEMPLATE)
    assert (scores.tool_call_accuracy, scores.exact_match, scores.answers) == (0.5, 1, 8)
    assert not any('"cups": 3' in prompt for prompt in prompts)
    written = tiny.read_rows(tmp_path / "out")
    assert [row.get("tool_calls_match") for row in written] == [True, None, False, None, False, None, True, None]
    with answering({"user": f"Done.{tagged(pay)}"}):
        assert blockzoo.evaluate(model, rows, generate=True, **TEMPLATE).exact_match == 0  # no call was wanted


def test_chat_takes_the_results_of_calls_and_generate_writes_rows_to_train_on(model, cli, monkeypatch, tmp_path):
    brew, pay = call("brew", cups=2), call("pay")
    flags = {"model": model, "tools": json.dumps(TOOLS), **TEMPLATE}
    monkeypatch.setattr(sys, "stdin", io.StringIO("Tea\nhot\npaid\n"))
    with answering({"Tea": f"<think>Hmm.</think>{tagged(brew, pay)}", "paid": "Enjoy."}) as prompts:
        talk = cli("chat", **flags)
        assert cli("generate", prompt="Tea", output=tmp_path / "out", **flags).status == 0
    assert talk.out == f"{json.dumps(brew['function'])}\n{json.dumps(pay['function'])}\nEnjoy.\n"
    assert "Hmm." in talk.err and "Type the result of pay." in talk.err
    assert tagged(brew, pay) in prompts[1] and "hot\n</tool_response>\n<tool_response>\npaid" in prompts[1]
    row = json.loads((tmp_path / "out").read_text())
    assert [x["function"] for x in row["messages"][1]["tool_calls"]] == [brew["function"], pay["function"]]
    assert (row["tools"], row["messages"][1]["reasoning_content"]) == (TOOLS, "Hmm.")
    assert "--chat-template chatml-tools" in cli("chat", model=model, tools=json.dumps(TOOLS)).err


def test_regenerating_rewrites_calls_and_ends_a_chat_that_leaves_its_results(model, tmp_path, caplog):
    rows = [chat("Same", call("brew", cups=2)), chat("Other", call("brew", cups=2))]
    answers = {"Same": tagged(call("brew", cups=3)), "Other": tagged(call("pay")), "ok\n": "Here."}
    untrained = mock.patch("blockzoo.training.launch.Run", side_effect=StopIteration)
    with answering(answers), untrained, pytest.raises(StopIteration):
        blockzoo.train(model, rows, tmp_path, objective="block_draft", regenerate=True, **TEMPLATE)
    same, other = (row["messages"] for row in tiny.read_rows(tmp_path / "answers.jsonl"))
    assert same[1]["tool_calls"] == [call("brew", cups=3)] and same[3]["content"] == "Here."
    assert len(other) == 2 and other[1]["tool_calls"][0]["function"]["name"] == "pay"
    assert "1 chats end early" in caplog.text


def test_the_export_carries_the_template_to_transformers(llama, tmp_path, cli, chats):
    transformers = pytest.importorskip("transformers")
    assert cli("train", model=llama, data=chats, output_dir=tmp_path / "out", max_steps=1, **TEMPLATE).status == 0
    row = chat("Tea", call("brew", cups=2))
    text = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(
        row["messages"], tools=TOOLS, tokenize=False
    )
    assert f"assistant\n{tagged(call('brew', cups=2))}<end>\n" in text and '{"name": "pay"}' in text


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (None, "cannot be read"),
        ('{"chat_template": "{{ messages }}"}', "no chat template"),
        (tiny.TEMPLATE.replace("<end>", "<pad>"), "would never stop"),
    ],
)
def test_a_template_that_cannot_serve_is_refused_before_the_weights_load(llama, tmp_path, cli, chats, content, named):
    empty = tiny.edited(llama, tmp_path / "no-weights", tensors={})
    if content:
        (tmp_path / "t.jinja").write_text(content)
    assert (
        named
        in cli("train", model=empty, data=chats, output_dir=tmp_path / "out", chat_template=tmp_path / "t.jinja").err
    )
