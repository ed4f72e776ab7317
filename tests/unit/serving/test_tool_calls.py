import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from templates import real, with_template

from blockzoo.serving.tool_calls import Call, CallFormat, TaggedCalls, call_format

TEA = '{"name": "order", "arguments": {"drink": "</tool_call>"}}'
CALL = Call("order", {"drink": "</tool_call>"})


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("qwen2_5", TaggedCalls),
        ("qwen3", TaggedCalls),
        ("llama3_1", CallFormat),
        ("llama3_2", CallFormat),
        ("llama3", None),
        ("deepseekv3", None),
    ],
)
def test_the_format_follows_from_the_template(name, kind):
    assert type(call_format(with_template(real(name)))) is (kind or type(None))
    assert call_format(with_template(tiny.TEMPLATE)) is None


@pytest.mark.parametrize(
    ("kind", "text", "content", "calls"),
    [
        (TaggedCalls, f"One moment.\n<tool_call>\n{TEA}\n</tool_call>\n<tool_call>{TEA}", "One moment.", 2),
        (TaggedCalls, f"<tool_call>{TEA[:-1]}", None, 0),
        (TaggedCalls, "<tool_call>[1]</tool_call> ", None, 0),
        (CallFormat, TEA.replace("arguments", "parameters"), "", 1),
        (CallFormat, f"<|python_tag|>{TEA}; {TEA}", "", 2),
        (CallFormat, '{"name": "Ada"}', None, 0),
        (CallFormat, f"{TEA} is a call", None, 0),
    ],
)
def test_only_whole_calls_leave_the_content(kind, text, content, calls):
    assert kind().parse(text) == (text if content is None else content, [CALL] * calls)


@pytest.mark.parametrize("kind", [TaggedCalls, CallFormat])
@given(
    st.lists(st.sampled_from(["Hi", " ", "\n", "<", "<tool_call>", "</tool_call>", "<|python_tag|>", TEA]), max_size=6)
)
def test_what_is_streamed_is_never_taken_back(kind, pieces):
    text = "".join(pieces)
    assert all(kind().parse(text)[0].startswith(kind().content_so_far(text[:end])) for end in range(len(text) + 1))
