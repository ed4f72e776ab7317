"""Answer spans under real templates, which the trl package holds."""

import json
import re
from importlib import metadata

import pytest
import tiny

from blockzoo import BlockzooError
from blockzoo.data.answer_spans import encode_chat
from blockzoo.data.messages import read_messages
from blockzoo.data.tokenizer import Tokenizer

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


def with_template(template, eos="<end>", files=None):
    special = list(dict.fromkeys(["<s>", eos, *re.findall(r"<[|｜][^<>]+[|｜]>|</?think>", template)]))
    settings = {"bos_token": "<s>", "eos_token": {"content": eos}, "chat_template": template}
    content = {"tokenizer.json": tiny.byte_tokenizer(special).to_str(), "tokenizer_config.json": json.dumps(settings)}
    return Tokenizer(
        {name: text.encode() for name, text in (content | (files or {})).items()}, {"vocab_size": 999}, "test"
    )


def real(name):
    pytest.importorskip("torch")  # trl is installed beside it
    return metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text(encoding="utf-8")


def answers(name, messages, **variables):
    """The text of each span, once the ids are known to be those of transformers' rendering of the whole."""
    transformers = pytest.importorskip("transformers")
    tokenizer = with_template(real(name), CLOSERS[name])
    ids, spans = encode_chat(tokenizer, read_messages(messages), variables=variables)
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
    ids, spans = encode_chat(tokenizer, tiny.chat("ab", "c")["messages"])
    assert (tokenizer.decode(ids), spans) == ("abc<end>", [(2, 4)])


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% if %}", "broken at line 1"),
        ("{{ messages[0].content }}", "does not write it"),
        ("", "no chat template"),
    ],
)
def test_templates_are_sandboxed_and_their_faults_explained(template, message):
    with pytest.raises(BlockzooError, match=message):
        encode_chat(with_template(template), tiny.chat("a", "b")["messages"])
