"""Answer spans under real templates, which the trl package holds."""

import re
import sys
from unittest import mock

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from templates import encoded, real, shown, with_template

from blockzoo import BlockzooError
from blockzoo.data.chat import template as chat_template

EMPTY_THINK = "<think>\n\n</think>\n\n"
CLOSERS = {
    "llama3": "<|eot_id|>",
    "llama3_1": "<|eot_id|>",
    "llama3_2": "<|eot_id|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "smollm2": "<|im_end|>",
    "deepseekv3": "<｜end▁of▁sentence｜>",
    "deepseek_r1_distill": "<｜end▁of▁sentence｜>",
}


def answers(name, messages, **variables):
    """The text of each span, once the ids are known to be those of transformers' rendering of the whole."""
    transformers = pytest.importorskip("transformers")
    tokenizer = with_template(real(name), CLOSERS[name])
    ids, spans = encoded(tokenizer, {"messages": messages, "chat_template_kwargs": variables})
    theirs = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.core, bos_token="<s>", eos_token=CLOSERS[name]
    )
    whole = theirs.apply_chat_template(messages, chat_template=real(name), **variables)["input_ids"]
    assert ids == whole[: len(ids)] and not tokenizer.decode(whole[len(ids) :]).strip()
    return [tokenizer.decode(ids[start:end]) for start, end in spans]


@pytest.mark.parametrize("name", CLOSERS)
@pytest.mark.parametrize(
    "turns", [("Hi", "Hi", "Hi", "Hi"), ("assistant", "user", "é", "<b>咖啡</b>"), ("a", "<|im_end|>b", "c", "d")]
)
def test_answers_that_repeat_the_user_or_the_template(name, turns):
    messages = [{"role": "system", "content": "Hi"}, *tiny.chat(*turns)["messages"]]
    inserted = EMPTY_THINK if name == "qwen3" else ""
    assert answers(name, messages) == [turns[1] + CLOSERS[name], inserted + turns[3] + CLOSERS[name]]


def test_reasoning_is_kept_where_the_template_keeps_it():
    messages = tiny.chat("a", "<think>\nfirst\n</think>\n\nb", "c", "<think>\nlast\n</think>\n\nd")["messages"]
    assert answers("qwen3", messages) == ["b<|im_end|>", "<think>\nlast\n</think>\n\nd<|im_end|>"]
    assert answers("deepseekv3", messages) == [f"\n\n{text}<｜end▁of▁sentence｜>" for text in "bd"]


def test_a_think_block_in_the_generation_prompt_is_not_scored():
    assert answers("qwen3", tiny.chat("a", "b")["messages"], enable_thinking=False) == ["b<|im_end|>"]


@pytest.mark.parametrize("name", ["llama3_1", "qwen2_5", "qwen3", "deepseekv3"])
@pytest.mark.parametrize("goes_on", [False, True])
def test_tool_calls_are_answers_and_tool_results_are_not(name, goes_on):
    arguments = '{"size": "LARGE"}' if name == "deepseekv3" else {"size": "LARGE"}
    call = {"type": "function", "function": {"name": "order", "arguments": arguments}}
    messages = [
        {"role": "user", "content": "Tea"},
        {"role": "assistant", "content": "", "reasoning_content": "hm", "tool_calls": [call]},
        {"role": "tool", "content": "RESULT"},
        {"role": "assistant", "content": "Done"},
        *(tiny.chat("More", "No")["messages"] if goes_on else []),
    ]
    called, done, *rest = answers(name, messages, tools=[{"type": "function", "function": {"name": "order"}}])
    assert "LARGE" in called and called.endswith(CLOSERS[name]) and not re.search("RESULT|[aA]ssistant", called)
    assert done == (EMPTY_THINK if name == "qwen3" and not goes_on else "") + "Done" + CLOSERS[name]
    assert len(rest) == goes_on


def test_the_template_file_beats_the_key_and_an_open_answer_gets_eos():
    tokenizer = with_template(
        "unused", files={"chat_template.jinja": "{% for m in messages %}{{ m.content }}{% endfor %}"}
    )
    ids, spans = encoded(tokenizer, tiny.chat("ab", "c"))
    assert (tokenizer.decode(ids), spans) == ("abc<end>", [(2, 4)])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "broken at line 1"),
        ("{{ messages[0].content }}", "does not write it"),
        ("{% for m in messages %}{{ m.content[:2] }}<end>{% endfor %}", "does not write it whole"),
        ("", "no chat template"),
        ([{"name": "rag", "template": "x"}], "No chat template is the default: there are rag"),
    ],
)
def test_templates_are_sandboxed_and_their_faults_explained(template, message):
    with pytest.raises(BlockzooError, match=message):
        encoded(with_template(template), tiny.chat("a", "bcd"))


@pytest.mark.skipif(sys.platform != "linux", reason="the limits are those of Linux")
@pytest.mark.parametrize(
    ("template", "limit"),
    [
        ("{% for a in range(90000) %}{% for b in range(90000) %}{% endfor %}{% endfor %}", "limit of 0.3 seconds"),
        ("{{ 7 ** (7 ** 77) }}", "limit of 0.3 seconds"),
        ("{{ 'ab' * 10 ** 11 }}", "limit of 512 MiB"),
        ("{{ 'ab' | center(10 ** 11) }}", "limit of 512 MiB"),
        ("{{ " + "[" * 2000 + "]" * 2000 + " }}", "nests deeper than the limit"),
    ],
    ids=["loops", "power", "product", "filter", "brackets"],
)
def test_a_template_past_a_limit_is_refused_and_the_next_one_runs(monkeypatch, template, limit):
    monkeypatch.setattr(chat_template, "SECONDS", 0.28)
    with pytest.raises(BlockzooError, match=limit):
        encoded(with_template(template), tiny.chat("a", "b"))
    monkeypatch.undo()
    assert shown(with_template(tiny.TEMPLATE), tiny.chat("a", "b")).endswith("⟦b<end>⟧")


@pytest.mark.parametrize("stored_as", ["key", "files"])
def test_a_row_with_tools_takes_the_template_named_tool_use(stored_as):
    named = {"default": "plain " + tiny.TEMPLATE, "tool_use": "{{ tools[0].name }} " + tiny.TEMPLATE}
    if stored_as == "key":
        tokenizer = with_template([{"name": name, "template": text} for name, text in named.items()])
    else:
        names = ("chat_template.jinja", "additional_chat_templates/tool_use.jinja")
        tokenizer = with_template("unused", files=dict(zip(names, named.values(), strict=True)))
    assert shown(tokenizer, tiny.chat("a", "b")).startswith("plain ")
    assert shown(tokenizer, tiny.chat("a", "b") | {"tools": [{"name": "kettle"}]}).startswith("kettle ")


def test_templates_get_every_named_token():
    tokenizer = with_template("{{ pad_token }}{{ boi_token }}" + tiny.TEMPLATE, pad_token="<s>", boi_token="<end>")
    assert shown(tokenizer, tiny.chat("a", "b")).startswith("<s><end><turn>")


_PIECES = ["a", "9", "90000001", " ", "\n", "é", "<turn>a:", "<think>", "</think>", "\ue000blockzoo\ue001", "{{"]


@given(st.lists(st.lists(st.sampled_from(_PIECES), max_size=5).map("".join), min_size=1, max_size=3))
def test_only_answers_are_scored_whatever_the_texts_hold(texts):
    turns = [turn for text in texts for turn in (text, text + ".")]
    expected = "\n".join(f"<turn>u:{text}<end>\n<turn>a:⟦{text}.<end>⟧" for text in texts)
    assert shown(with_template(tiny.TEMPLATE), tiny.chat(*turns)) == expected


def test_the_count_of_renderings_does_not_grow_with_the_chat(monkeypatch):
    render = mock.create_autospec(chat_template.ChatTemplate.render, side_effect=chat_template.ChatTemplate.render)
    monkeypatch.setattr(chat_template.ChatTemplate, "render", render)
    counts = []
    for exchanges in (3, 300):
        render.reset_mock()
        _, spans = encoded(with_template(tiny.TEMPLATE), tiny.chat(*map(str, range(2 * exchanges))))
        counts.append(render.call_count)
        assert len(spans) == exchanges
    assert counts[0] == counts[1]
