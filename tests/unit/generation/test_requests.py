import pytest
import tiny

import blockzoo
from blockzoo import BlockzooError


def test_prompts_are_templated_unless_raw(llama):
    core = tiny.byte_tokenizer()
    for options, text in (({}, "<turn>u:Hi<end>\n<turn>a:"), ({"raw": True}, "Hi")):
        assert blockzoo.generate(llama, "Hi", max_new_tokens=1, **options).prompt_token_ids == core.encode(text).ids


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {"raw": True}, "has 0 tokens"),
        ([5] * 250, {"max_new_tokens": 7}, "--max-new-tokens 6 or less"),
        ([5] * 256, {}, "Shorten"),
        ([tiny.VOCAB], {}, "outside"),
        ({"role": "user", "content": "x"}, {}, "list of its own"),
        ("x", {"top_p": 0}, "--top-p"),
        ("x", {"block_size": 8}, "This model is causal"),
    ],
)
def test_bad_requests_are_refused(llama, prompt, options, message):
    with pytest.raises(BlockzooError, match=message):
        blockzoo.generate(llama, [prompt], **options)
