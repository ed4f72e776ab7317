"""Reasoning and calls are read back from what published templates write, and grammars force just that."""

import json
from functools import cache

import jsonschema
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from templates import real, with_template

from blockzoo.data.chat import template_files
from blockzoo.data.chat.rendering import render_chat
from blockzoo.data.rows.formats import Chat, recognise
from blockzoo.errors import BlockzooError
from blockzoo.generation.parsing.answer_grammar import AnswerRules, answer_grammar
from blockzoo.generation.parsing.calls import FAMILIES, Call, same_calls
from blockzoo.generation.parsing.formats import answer_format, calls_of
from blockzoo.generation.parsing.literals import value_or_text
from blockzoo.generation.parsing.parser import AnswerParser
from blockzoo.generation.parsing.schemas import closed
from blockzoo.generation.request import EncodedPrompt
from blockzoo.generation.sampling.grammar import Grammar

CUP = {"type": "object", "properties": {"size": {"enum": ["s", "m"]}}, "required": ["size"]}
ORDER = {
    "type": "object",
    "properties": {
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "count": {"type": "integer", "minimum": 1, "maximum": 9},
        "cups": {"type": "array", "items": {"$ref": "#/$defs/Cup"}},
        "hot": {"type": "boolean"},
        "note": {"type": "string"},
        "table": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["count", "note"],
    "$defs": {"Cup": CUP | {"additionalProperties": False}},
}
PARAMETERS = {"order": ORDER, "order_all": {"type": "object", "properties": {}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Orders.", "parameters": parameters}}
    for name, parameters in PARAMETERS.items()
]
STRICT = {name: closed(parameters) for name, parameters in PARAMETERS.items()}
TEA = Call("order", {"count": 2, "cups": [{"size": "s"}, {"size": "m"}], "hot": True, "note": "7", "table": None})
TRICKY = Call("order", {"code": "12", "count": 1, "note": 'Bo\'s "thé" (a=1]}\n\\ </tool_call>'})
ALL = Call("order_all", {})
QUESTION = {"role": "user", "content": "Tea?"}
CHATML = template_files.replaced({}, "chatml-tools")["chat_template.jinja"].decode()

# By template: its stop tokens, whether it writes reasoning, and whether it takes text and several calls in one answer.
PUBLISHED = {
    "chatml-tools": (["<|im_end|>"], True, True),
    "qwen2_5": (["<|im_end|>"], False, True),
    "qwen3": (["<|im_end|>"], True, True),
    "qwen3_coder": (["<|im_end|>"], False, True),
    "qwen3_5_think": (["<|im_end|>"], True, True),
    "nemotron_3_nano": (["<|im_end|>"], True, True),
    "llama3_1": (["<|eot_id|>"], False, False),
    "mistral_medium_3_5": (["</s>"], True, True),
    "gptoss": (["<|return|>", "<|call|>"], True, False),
    "deepseekv3_v2": (["<｜end▁of▁sentence｜>"], False, True),
    "deepseekv3_v5": (["<｜end▁of▁sentence｜>"], False, True),
    "gemma4_v10": (["<turn|>", "<|tool_response>"], True, True),
    "olmo3_instruct": (["<|endoftext|>"], False, True),
    "lfm2_2_5_v4": (["<|im_end|>"], True, True),
}
over_templates = pytest.mark.parametrize("name", PUBLISHED)


@cache
def tokenizer_of(name):
    eos, *others = PUBLISHED[name][0]
    if name == "chatml-tools":  # as in SmolLM2's vocabulary, its tags are no tokens
        return with_template("<|im_start|>", eos, files={"chat_template.jinja": CHATML})
    tokenizer = with_template(real(name), eos, stops=others)
    if name == "qwen3":  # in its vocabulary, the tags are tokens that are not special
        tags = {"<tool_call>": tokenizer.size, "</tool_call>": tokenizer.size + 1}
        tokenizer = with_template(real(name), eos, files={"added_tokens.json": json.dumps(tags)})
    return tokenizer


def prompt_of(tokenizer, *messages, **variables):
    chat = recognise({"messages": [QUESTION, *messages], "tools": TOOLS}, {}, needs_answer=False)
    return EncodedPrompt.of(tokenizer, chat, raw=False, variables=variables)


@cache
def expected_of(name):
    return prompt_of(tokenizer_of(name)).expected


def message_of(content="", reasoning="", calls=()):
    made = [{"id": f"call1234{n}", "type": "function", "function": call._asdict()} for n, call in enumerate(calls)]
    parts = {"reasoning_content": reasoning, "tool_calls": made}
    return {"role": "assistant", "content": content} | {key: value for key, value in parts.items() if value}


def written(name, message):
    """What a model must write after the prompt for this message, up to its stop token."""
    tokenizer = tokenizer_of(name)
    variables = {"enable_thinking": True} if "reasoning_content" in message else {}
    prompt = prompt_of(tokenizer, **variables)
    chat = answer_format(tokenizer).as_rendered(Chat([QUESTION, message], variables={"tools": TOOLS} | variables))
    whole = render_chat(tokenizer.template, chat.messages, chat.variables).text
    asked = tokenizer.decode(prompt.ids).removesuffix("<|channel>thought\n<channel|>")  # which no history has
    text = whole[len(asked) :] if whole.startswith(asked) else whole[len(asked.rstrip()) :]
    stops = [text.index(stop) for stop in PUBLISHED[name][0] if stop in text]
    return prompt.expected, text[: min(stops)]


def parts_of(message):
    return message.get("reasoning_content", ""), message["content"] or "", calls_of(message)


def messages_for(name):
    _, reasons, is_parallel = PUBLISHED[name]
    thought = "Hmm, <tool_call> or {not}." * reasons
    yield message_of("Two teas.", thought)
    yield message_of("", thought, [TEA])
    yield message_of("", "", [ALL])
    yield message_of("One moment." * is_parallel, thought, [TRICKY, ALL, TEA] if is_parallel else [TRICKY])


def grammar_of(name, expected, calls="required", *, tools=STRICT, is_parallel=True, schema=None):
    tokenizer = tokenizer_of(name)
    return Grammar(answer_grammar(tokenizer, expected, AnswerRules(calls, tools, is_parallel, schema)), tokenizer, 999)


def allows(name, grammar, text):
    tokenizer, constraint = tokenizer_of(name), grammar.start()
    return all(map(constraint.take, [*tokenizer.encode(text, add_special_tokens=False), tokenizer.eos_id]))


@over_templates
def test_a_rendered_message_is_read_back_whole_and_by_character(name):
    for message in messages_for(name):
        expected, text = written(name, message)
        assert parts_of(expected.message(text, salt=0)) == parts_of(message), text
        parser = AnswerParser(expected)
        pieces = [*map(parser.add, text), parser.add("", is_last=True)]
        assert (*map("".join, zip(*pieces, strict=True)), parser.calls) == parts_of(message)


@over_templates
def test_each_choice_allows_just_its_own_answers_as_the_template_writes_them(name):
    _, reasons, is_parallel = PUBLISHED[name]
    thought = "Hmm." * (reasons and name not in ("chatml-tools", "mistral_medium_3_5"))  # see the test of `none` below

    def verdicts(message, **rules):
        expected, text = written(name, message)
        return [allows(name, grammar_of(name, expected, x, **rules), text) for x in ("auto", "required", "none")]

    assert verdicts(message_of("Two teas.", thought)) == [True, False, True]
    assert verdicts(message_of("", thought, [TEA])) == [True, True, False]
    assert verdicts(message_of("", thought, [Call("order", {"count": 10, "note": ""})])) == [False] * 3
    assert verdicts(message_of("", thought, [TEA]), tools={"order_all": STRICT["order_all"]}) == [False] * 3
    named = {"properties": {"name": {"type": "string"}}}
    assert verdicts(message_of('{"name": "Bo"}', thought), schema=named) == [True, False, True]
    assert verdicts(message_of("Two teas.", thought), schema=CUP) == [False] * 3
    assert verdicts(message_of("", thought, [ALL]), schema=CUP) == [True, True, False]
    if is_parallel:
        assert verdicts(message_of("", thought, [ALL, TEA])) == [True, True, False]
        assert verdicts(message_of("", thought, [ALL, TEA]), is_parallel=False) == [False] * 3


@over_templates
def test_any_answer_that_a_required_grammar_allows_has_valid_calls(name):
    tokenizer, expected = tokenizer_of(name), expected_of(name)
    grammar = grammar_of(name, expected)
    rng = np.random.default_rng(0)
    # No walk would spell these by chance.
    endings = ["\n</parameter>", "</think>", "[/THINK]", "<|end|>", "<channel|>", '<|"|>', '"', "'", "]", "}"]
    for _ in range(5):
        constraint, ids = grammar.start(), []
        while not ids or ids[-1] not in tokenizer.stop_ids:
            ahead, step = constraint.copy(), tokenizer.encode(str(rng.choice(endings)), add_special_tokens=False)
            if not all(map(ahead.take, step)):
                allowed = np.unpackbits(constraint.look_ahead([], 0)[1][0].view(np.uint8), bitorder="little")
                ahead, step = constraint, [int(rng.choice(allowed.nonzero()[0]))]
                assert ahead.take(*step) and len(ids) < 3000, tokenizer.decode_after(ids)
            constraint, ids = ahead, ids + step
        _, content, calls = parts_of(expected.message(text := tokenizer.decode_after(ids[:-1]), salt=0))
        assert calls and not content, text
        for call in calls:
            jsonschema.validate(call.arguments, PARAMETERS[call.name] | {"additionalProperties": False})


@pytest.mark.parametrize(
    ("schema", "right", "wrong"),
    [
        ({"anyOf": [{"type": "string", "maxLength": 8}, {"type": "null"}]}, ["12345", '{"a": 1}', None], ["x" * 9]),
        ({"anyOf": [{"type": "string", "enum": ["1", "c"]}, {"type": "null"}]}, ["1", "c", None], ["d"]),
        ({"type": "string", "minLength": 2, "x-widget": "line"}, ['"use strict"', "a\nb"], ["a"]),
        ({"type": "string", "pattern": "^a/[0-9]+$", "nullable": True}, ["a/12", None], ["ba/1", "a/"]),
        ({"type": "string", "format": "date"}, ["2024-01-02"], []),
        ({"type": ["integer", "string"]}, [5, "five"], []),
        ({"$ref": "#/properties/other"}, [False], ["no"]),
    ],
)
def test_xml_keeps_a_values_type_and_its_own_spelling(schema, right, wrong):
    tools = {"order": closed({"properties": {"it": schema, "other": {"type": "boolean"}}})}
    for value in [*right, *wrong]:
        expected, text = written("qwen3_coder", message_of(calls=[call := Call("order", {"it": value})]))
        expected = expected._replace(tools=tools)
        assert allows("qwen3_coder", grammar_of("qwen3_coder", expected, tools=tools), text) == (value in right)
        assert value in wrong or calls_of(expected.message(text, salt=0)) == [call]


def test_a_model_that_may_not_call_finds_no_other_way_to_go_on_from_the_tags_start():
    grammar = grammar_of("chatml-tools", expected_of("chatml-tools"), "none")
    texts = ["<think>a</think>b", "<tool>", "See <tool_cal", "", "a < b"]
    assert [allows("chatml-tools", grammar, text) for text in texts] == [False] * 4 + [True]


@pytest.mark.parametrize(
    ("template", "token", "text"),
    [
        ("phi4_mini", "<|tool_call|>", '<|tool_call|>[{"name": "order_all", "arguments": {}}]<|/tool_call|>'),
        ("lfm2", "<|tool_call_start|>", "<|tool_call_start|>[order_all()]<|tool_call_end|>"),
        ("olmo3_think", "<function_calls>", "<function_calls>order_all()</function_calls>"),
    ],
)
def test_tools_and_calls_reach_the_prompt_of_a_template_that_leaves_them_out(template, token, text):
    tokenizer = with_template(real(template), additional_special_tokens=[token])
    prompt = prompt_of(tokenizer, message_of(calls=[ALL]), {"role": "tool", "content": "Done"})
    assert text in (rendered := tokenizer.decode(prompt.ids)) and '"pattern"' in rendered
    assert calls_of(prompt.expected._replace(block="closed").message(text, salt=0)) == [ALL]


def test_a_template_without_calls_is_refused_for_tools():
    with pytest.raises(BlockzooError, match="--chat-template chatml-tools"):
        answer_format(with_template(tiny.TEMPLATE)).require_calls()


BARE = '{"name": "order_all", "parameters": {}}'
TAGGED = '<tool_call>\n{"name": "order_all"}\n</tool_call>'


@pytest.mark.parametrize(
    ("family", "text", "content", "calls"),
    [
        ("Hermes", f"{TAGGED}\n<tool_call>{BARE}", "", 2),
        ("Hermes", '<tool_call>{"arguments": "{}", "name": "order_all"}</tool_call> Done.', "Done.", 1),
        ("Hermes", f"<think>{TAGGED}</think> No.", "No.", 0),
        ("Hermes", f"<think>{TAGGED}", "", 0),
        ("Hermes", f"Write <think>, then\n{TAGGED}", "Write <think>, then", 1),
        ("Hermes", f"{TAGGED}\n{TAGGED.replace('order', 'wipe')}", TAGGED.replace("order", "wipe"), 1),
        ("Hermes", '<tool_call>{"name": "order", "count": 2}</tool_call>', None, 0),
        ("Hermes", '<tool_call>{"name": "order", "arguments": {"count": NaN}}</tool_call>', None, 0),
        ("Hermes", f" <tool_call>{BARE[:-1]} ", None, 0),
        ("Hermes", "<tool_call>" + "[" * 5000, None, 0),
        ("Qwen3-Coder", "<tool_call>\n<function=order>\n<parameter=note>\nTe", None, 0),
        ("Llama 3", f"<|python_tag|>{BARE}; {BARE}", "", 2),
        ("Llama 3", '{"name": "Ada"}', None, 0),
        ("Llama 3", f"{BARE} is a call", None, 0),
        ("Llama 3", f"Write {BARE}", None, 0),
        ("Mistral", "[TOOL_CALLS]order_all[CALL_ID]a1b2c3d4e[ARGS]{}", "", 1),
        ("Mistral Nemo", '[TOOL_CALLS] [{"name": "order_all", "arguments": {}, "id": "a1b2c3d4e"}]', "", 1),
        ("Phi-4", f"functools[{BARE},{BARE}]", "", 2),
        ("Nemotron Nano 2", f"<TOOLCALL>[{BARE}, {BARE}]</TOOLCALL>", "", 2),
        ("gpt-oss", "<|channel|>commentary to=functions.order_all <|constrain|>json<|message|>{}", "", 1),
        (
            "Kimi K2",
            "<|tool_calls_section_begin|><|tool_call_begin|>functions.order_all:0<|tool_call_argument_begin|>{}"
            "<|tool_call_end|><|tool_calls_section_end|>",
            "",
            1,
        ),
    ],
    ids=lambda value: str(value)[:30],
)
def test_only_whole_calls_to_offered_tools_leave_the_content(family, text, content, calls):
    message = expected_of("qwen2_5")._replace(formats=FAMILIES[family]).message(text, salt=0)
    assert parts_of(message)[1:] == (text if content is None else content, [ALL] * calls)
    assert len({call["id"] for call in message.get("tool_calls", ())}) == calls


PIECES = ["Hi", " ", "\n", "<", "{", "<think>", "</think>", "<tool_call>", "<|python_tag|>", TAGGED, BARE]
PIECES += ["<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant", "<|channel|>final<|message|>"]
PIECES += [" to=functions.order_all<|channel|>commentary json<|message|>{}"]


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3_5_think", "llama3_1", "gptoss"])
@given(st.lists(st.sampled_from(PIECES), max_size=8), st.integers(1, 12), st.booleans())
def test_a_stream_gives_the_whole_message_wherever_it_is_cut(name, pieces, size, has_tools):
    text = "".join(pieces)
    expected = expected_of(name) if has_tools else expected_of(name)._replace(tools={})
    parser = AnswerParser(expected)
    parts = [parser.add(text[at : at + size]) for at in range(0, len(text), size)] + [parser.add("", is_last=True)]
    assert (*map("".join, zip(*parts, strict=True)), parser.calls) == parts_of(expected.message(text, salt=0))


TEXTS = st.text(st.characters(categories=["L", "N", "P", "S", "Zs", "Cc"], max_codepoint=0xFFFF), max_size=8)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(TEXTS, inner, max_size=3),
    max_leaves=6,
)


@given(VALUES)
def test_a_value_is_read_as_json_and_as_python_prints_it(value):
    assert repr(value_or_text(json.dumps(value))) == repr(value_or_text(repr(value))) == repr(value)


def test_calls_are_compared_as_json_in_any_order():
    assert same_calls([Call("a", {"x": 2.0, "y": [1]}), ALL], [ALL, Call("a", {"y": [1], "x": 2})])
    assert not same_calls([Call("a", {"x": 1})], [Call("a", {"x": True})])
    assert not same_calls([ALL, ALL], [ALL])
