"""Tool calls, their results and reasoning: every spelling gives the same tokens, and only answers are scored."""

import json
import re

import pytest
from templates import encoded, notes, real, shown, with_template

from blockzoo import BlockzooError

TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}"
    "{{ m.content or '' }}{% for call in m.tool_calls %}"
    "{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
ARGUMENTS = {"leaf": "Sencha", "cups": 2}
FUNCTION = {"name": "brew", "arguments": ARGUMENTS}
AS_TEXT = {"name": "brew", "arguments": json.dumps(ARGUMENTS)}
CALL = {"type": "function", "id": "call00001", "function": FUNCTION}
BREW = 'brew{"leaf": "Sencha", "cups": 2}'
ASKED = {"role": "user", "content": "Tea?"}
RESULT = {"role": "tool", "name": "brew", "tool_call_id": "call00001", "content": "STEEPED"}
PARAMETERS = {"type": "object", "properties": {"leaf": {"type": "string", "description": "Which."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": "brew", "description": "Brews.", "parameters": PARAMETERS}}]


def answer(content=None, **keys):
    return {"role": "assistant", "content": content, **keys}


def chat(*messages, template=TEMPLATE):
    return shown(with_template(template), {"messages": [ASKED, *messages]}).removeprefix("user:Tea?<end>")


@pytest.mark.parametrize(
    "message",
    [
        answer(tool_calls=[CALL]),
        answer("", tool_calls=[{"function": AS_TEXT}], function_call=None, refusal=None),
        {"role": "assistant", "tool_calls": [FUNCTION]},
        answer(tool_calls=json.dumps([CALL])),
        answer(tool_calls=repr([CALL])),
        answer(tool_calls=[json.dumps(AS_TEXT)]),
        answer(tool_calls=CALL),
        answer([], tool_calls=[{"name": "brew", "parameters": ARGUMENTS}]),
        answer(float("nan"), function_call=AS_TEXT),
        {"from": "function_call", "value": json.dumps(FUNCTION)},
        {"from": "function_call", "value": json.dumps([AS_TEXT])},
    ],
)
def test_spellings_of_a_call(message):
    assert chat(message) == f"assistant:⟦{BREW}<end>⟧"


def test_a_list_of_calls_is_several_calls():
    assert chat({"from": "function_call", "value": json.dumps([FUNCTION] * 2)}) == f"assistant:⟦{BREW}{BREW}<end>⟧"


@pytest.mark.parametrize("writes", ["m.content or ''", "m.content | tojson if m.role == 'tool' else m.content or ''"])
@pytest.mark.parametrize("role", ["tool", "observation", "function"])
def test_a_result_that_is_an_object_is_written_as_json_once(role, writes):
    messages = [answer(tool_calls=[CALL]), {"role": role, "content": {"hot": True, "é": None}}, answer("Done")]
    text = chat(*messages, template=TEMPLATE.replace("m.content or ''", writes))
    assert text.endswith('⟧tool:{"hot": true, "é": null}<end>assistant:⟦Done<end>⟧')


@pytest.mark.parametrize(
    "message",
    [
        answer("Yes", reasoning_content="Cold out"),
        answer("Yes", reasoning="Cold out"),
        answer("Yes", thinking="Cold out", reasoning="Cold out"),
        answer([{"type": "thinking", "thinking": "Cold out"}, {"type": "text", "text": "Yes"}]),
    ],
)
@pytest.mark.parametrize("key", ["reasoning_content", "thinking"])
def test_spellings_of_reasoning_reach_either_kind_of_template(message, key):
    assert chat(message, template=TEMPLATE.replace("reasoning_content", key)) == "assistant:⟦(Cold out)Yes<end>⟧"


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("call in m.tool_calls", "call in m.tool_calls if m.content is none"),
        ("m.content or ''", "'' + m.content"),
        ("call.function.arguments | tojson", "'' + call.function.arguments"),
        ("call.function.", "call."),
    ],
)
@pytest.mark.parametrize("content", [None, ""])
def test_a_call_takes_the_form_that_the_template_wants(ours, theirs, content):
    message = answer(content, tool_calls=[CALL])
    assert chat(message, template=TEMPLATE.replace(ours, theirs)) == f"assistant:⟦{BREW}<end>⟧"


@pytest.mark.parametrize(
    ("ours", "theirs", "cause"),
    [
        ("m.tool_calls", "[]", "tool call to 'brew'"),
        ("m.tool_calls", "(m.tool_calls or [])[:1]", "tool call to 'pour'"),
        ("call.function.arguments | tojson", "''", "arguments of its tool calls"),
        ("call.function.arguments | tojson", "call.function.arguments.leaf", "arguments of its tool calls"),
    ],
)
def test_a_call_that_the_template_does_not_write_is_refused(ours, theirs, cause):
    with pytest.raises(BlockzooError, match=f"Message 2 .*{cause}"):
        chat(answer("On it", tool_calls=[CALL, {"name": "pour"}]), template=TEMPLATE.replace(ours, theirs))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [ASKED, answer("a")], "tools": '[{"name": '}, "'tools' holds text that is not valid JSON"),
        ({"messages": [ASKED, answer(tool_calls="[{")]}, "'tool_calls' holds text that is not valid JSON"),
        ({"messages": [ASKED, answer("a")], "tools": ["brew"]}, "'tools' holds plain text in place of an object"),
        ({"messages": [ASKED, answer("a")], "functions": '[{"name": '}, "'functions' holds text that is not valid"),
        ({"messages": [ASKED], "tools": TOOLS, "chat_template_kwargs": {"tools": [FUNCTION]}}, "tools differ"),
        ({"messages": [answer(tool_calls=[{"name": "f", "arguments": '{"a": 1, "a": 2}'}])]}, "'a' stands twice"),
        ({"messages": [answer(tool_calls=[{"name": "f", "arguments": "{'a': 1, 'a': 2}"}])]}, "'a' stands twice"),
        ({"messages": [answer(tool_calls=[{"name": "f", "arguments": "[1]"}])]}, "not a JSON object"),
        ({"messages": [answer(tool_calls=[CALL], tool_responses=[{"name": "f"}])]}, "has no 'response'"),
        ({"messages": [RESULT | {"content": [{"type": "image", "source": {"data": "AA"}}]}]}, "stands for images"),
        ({"messages": [ASKED, answer(tool_calls=[{"arguments": {}}])]}, "names no function"),
        ({"messages": [ASKED, answer(tool_calls=[{"name": "f", "arguments": "{1"}])]}, "not a JSON object"),
        ({"messages": [ASKED, answer(tool_calls=[{"name": "f", "kwargs": {"a": 1}}])]}, "which key holds"),
        ({"messages": [ASKED | {"tool_calls": [CALL]}, answer("a")]}, "Move that to an assistant"),
        ({"messages": [ASKED, answer("a", reasoning="b", thinking="c")]}, "two names, and they differ"),
        ({"messages": [ASKED, answer("a", weight=0.5)]}, "weight 0.5"),
        ({"messages": [ASKED, answer([{"type": "tool_use", "name": "f"}])]}, "type 'tool_use'"),
    ],
)
def test_what_is_not_clear_is_refused(row, cause):
    with pytest.raises(BlockzooError, match=cause):
        encoded(with_template(TEMPLATE), row)


STOPS = {
    "gptoss": ("<|return|>", "<|call|>"),
    "gemma4": ("<turn|>", "<|tool_response>"),
    "gemma4_v5": ("<turn|>", "<|tool_response>"),
    "qwen3": ("<|im_end|>",),
    "llama3_1": ("<|eot_id|>",),
}
CALLING = answer("", tool_calls=[CALL])
CHATS = {
    "ends in a call": [CALLING],
    "ends in a result": [CALLING | {"thinking": "Hm", "reasoning_content": "Hm"}, RESULT],
    "two rounds": [CALLING, RESULT, CALLING, RESULT, answer("Done"), ASKED, answer("No more")],
    "text beside a call": [answer("On it", tool_calls=[CALL]), RESULT, answer("Done", reasoning_content="Hm")],
}


@pytest.mark.parametrize("name", STOPS)
@pytest.mark.parametrize("messages", CHATS.values(), ids=CHATS)
def test_spans_are_those_that_trl_marks_in_its_training_templates(name, messages):
    transformers = pytest.importorskip("transformers")
    template, messages = real(f"{name}_training"), [ASKED, *messages]
    tokenizer = with_template(template, STOPS[name][0], stops=STOPS[name])
    ids, spans = encoded(tokenizer, {"messages": messages, "tools": TOOLS})
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer.core, bos_token="<s>").apply_chat_template(
        messages, tools=TOOLS, chat_template=template, return_assistant_tokens_mask=True
    )
    assert ids == theirs["input_ids"][: len(ids)]
    ours = {at for start, end in spans for at in range(start, end)}
    marked = {at for at, is_marked in enumerate(theirs["assistant_masks"]) if is_marked}
    # trl also marks the line break after a closing token, which a model never writes.
    assert ours <= marked and not tokenizer.decode([theirs["input_ids"][at] for at in marked - ours]).strip()


@pytest.mark.parametrize(
    ("name", "call", "final"),
    [
        (
            "gptoss",
            ' to=functions.brew<|channel|>commentary json<|message|>{"leaf": "Sencha", "cups": 2}<|call|>',
            "<|channel|>final<|message|>Done<|return|>",
        ),
        ("gemma4", '<|tool_call>call:brew{cups:2,leaf:<|"|>Sencha<|"|>}<tool_call|><|tool_response>', "Done<turn|>"),
    ],
)
def test_published_templates_score_the_call_and_never_its_result(name, call, final):
    tokenizer = with_template(real(name), STOPS[name][0], stops=STOPS[name])
    messages = [ASKED, answer(tool_calls=[CALL | {"function": AS_TEXT}]), RESULT, answer("Done")]
    text = shown(tokenizer, {"messages": messages, "tools": json.dumps(TOOLS)})
    assert re.findall("⟦(.*?)⟧", text, re.DOTALL) == [call, final] and "STEEPED" in text


def published(name):
    return with_template(real(name), STOPS[name][0], stops=STOPS[name])


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v5"])
@pytest.mark.parametrize("response", [{"wait": 3, "colour": "green"}, {"wait": 3}, "green", [3, "green"]])
@pytest.mark.parametrize("layout", ["one message", "text apart", "calls apart"])
def test_gemmas_own_results_give_the_tokens_of_transformers(caplog, name, response, layout):
    transformers = pytest.importorskip("transformers")
    held = {"tool_responses": [{"name": "brew", "response": response}] * 2}
    answers = {
        "one message": [answer("Done", tool_calls=[CALL], **held)],
        "text apart": [CALLING | held, answer("Done")],
        "calls apart": [CALLING, answer("Done", **held)],
    }
    tokenizer, row = published(name), {"messages": [ASKED, *answers[layout]]}
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer.core, bos_token="<s>")
    ids, spans = encoded(tokenizer, row)
    assert ids == theirs.apply_chat_template(row["messages"], chat_template=real(name))["input_ids"][:-1]
    call = '<|tool_call>call:brew{cups:2,leaf:<|"|>Sencha<|"|>}<tool_call|><|tool_response>'
    assert [tokenizer.decode(ids[start:end]) for start, end in spans] == [call, "Done<turn|>"]
    assert notes(tokenizer, row, caplog) == []


@pytest.mark.parametrize(
    ("messages", "key"),
    [
        ([ASKED | {"name": "Ida"}, answer("a")], "name"),
        ([ASKED, answer("a", name="Kit")], "name"),
        ([ASKED | {"thinking": True}, answer("a")], "thinking"),
        ([ASKED | {"reasoning_content": "Thirsty"}, answer("a")], "reasoning_content"),
        ([ASKED, answer([{"type": "text", "text": "a", "page": 4}])], "page"),
        ([ASKED, CALLING | {"tool_responses": [{"response": "ok", "error": "Cold"}]}, answer("a")], "error"),
        ([ASKED, answer(tool_calls=[CALL | {"thought": "Hm"}])], "thought"),
        ([ASKED, answer(tool_calls=[{"function": FUNCTION | {"thought": "Hm"}}])], "thought"),
    ],
)
def test_keys_that_do_not_reach_the_text_are_counted(caplog, messages, key):
    assert notes(published("qwen3"), {"messages": messages}, caplog) == [
        f"Keys that are not read: {key!r} (1 of 1 rows)."
    ]


def test_keys_that_reach_the_text_are_not_counted(caplog):
    template = TEMPLATE.replace("m.role }}", "m.name }}{{ m.thinking }}").replace("call.function.arguments", "call")
    row = {"messages": [ASKED | {"name": "Ida", "thinking": True}, answer(tool_calls=[CALL | {"thought": "Hm"}])]}
    assert re.match('IdaTrue:.*"thought": "Hm"', shown(with_template(template), row))
    assert notes(with_template(template), row, caplog) == []


@pytest.mark.parametrize(("name", "is_converted"), [("gptoss", True), ("gemma4", True), ("qwen3", False)])
def test_input_schema_is_renamed_for_templates_that_read_only_parameters(name, is_converted):
    row, tool = {"messages": [ASKED, answer("a")]}, {"name": "brew", "description": "Brews."}
    text = shown(published(name), row | {"tools": [tool | {"input_schema": PARAMETERS}]})
    assert "leaf" in text
    assert (text == shown(published(name), row | {"tools": [tool | {"parameters": PARAMETERS}]})) == is_converted


@pytest.mark.parametrize("keys", [{"function_call": {"name": None, "arguments": None}}, {"tool_calls": "null"}])
def test_spellings_of_no_call(keys):
    assert chat(answer("Yes", **keys)) == "assistant:⟦Yes<end>⟧"


@pytest.mark.parametrize("code", ['len("ab")', "[n for n in range(3)]"])
def test_arguments_may_be_raw_text(code):
    message = answer(tool_calls=[{"name": "run", "arguments": code}])
    assert chat(message, template=TEMPLATE.replace(" | tojson", "")) == f"assistant:⟦run{code}<end>⟧"


def test_a_result_may_list_things_that_are_called_images():
    files = [{"type": "image", "name": "cup.png"}, {"type": "folder"}]
    assert f"tool:{json.dumps(files)}<end>" in chat(CALLING, RESULT | {"content": files}, answer("Done"))


@pytest.mark.parametrize("separator", ["' '", "''"])
def test_every_number_of_a_long_list_must_be_written(separator):
    numbers = [-2.5, 1e-07, *range(10, 2000)]
    message = answer(tool_calls=[{"name": "sum", "arguments": {"all": numbers}}])
    template = TEMPLATE.replace("arguments | tojson", f"arguments.all | join({separator})")
    assert chat(message, template=template).endswith("1999<end>⟧")
    with pytest.raises(BlockzooError, match="arguments of its tool calls"):
        chat(message, template=template.replace(".all", ".all[1:]"))


def test_only_the_token_that_closes_the_last_answer_must_be_a_stop(caplog):
    row = {"messages": [ASKED, answer("Yes"), ASKED, answer("No")]}
    assert notes(published("gptoss"), row, caplog) == []
    assert "stop token" not in str(notes(published("gptoss"), {"messages": row["messages"][:3]}, caplog))
    (warning,) = notes(with_template(real("gptoss")), row, caplog)
    assert "'<|return|>', which is no stop token" in warning
