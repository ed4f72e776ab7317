from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tiny

import blockzoo
from blockzoo import BlockzooError
from blockzoo.generation.arguments import list_prompts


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
        ("x", {"repetition_penalty": 0}, "--repetition-penalty"),
        ("x", {"repetition_penalty": float("inf")}, "--repetition-penalty"),
        ("x", {"block_size": 8}, "This model is causal"),
    ],
)
def test_bad_requests_are_refused(llama, prompt, options, message):
    with pytest.raises(BlockzooError, match=message):
        blockzoo.generate(llama, [prompt], **options)


MESSAGE = {"role": "user", "content": "hi"}


@pytest.mark.parametrize(
    ("function", "prompts", "message"),
    [
        ("generate", MESSAGE, "type dict. One conversation is"),
        ("generate", pd.DataFrame({"prompt": ["hi"]}), "one of its columns"),
        ("generate", datasets.Dataset.from_dict({"prompt": ["hi"]}), "one of its columns"),
        ("generate", pd.DataFrame([MESSAGE]).iloc[0], "type Series. One conversation is"),
        ("generate", pd.Series({"from": "human", "value": "hi"}), "One conversation is"),
        ("generate", pa.table({"prompt": ["hi"]}), "one of its columns"),
        ("generate", pa.array(["a", None]), r"prompts\[1\] is None"),
        ("generate", None, "not None. A prompt is a string"),
        ("generate", 3, "type int. A prompt is a string"),
        ("generate", np.array("hi"), "A prompt is a string"),
        ("generate", b"hi", "Decode it"),
        ("generate", {"a", "b"}, "have an order"),
        ("generate", Path("prompts.txt"), "--data"),
        ("generate", ["a", None], r"prompts\[1\] is None"),
        ("generate", [5, 6], "in a list of its own"),
        ("generate", [["a", "b"]], r"prompts\[0\] is a list of str"),
        ("stream", None, "one prompt, not None"),
        ("stream", MESSAGE, "A conversation is"),
        ("stream", b"hi", "Decode it"),
        ("stream", ["a", "b"], "For several prompts, call generate"),
        ("stream", [[MESSAGE]], "For several prompts, call generate"),
    ],
)
def test_what_is_no_prompt_is_refused_before_the_model_is_read(function, prompts, message):
    with pytest.raises(BlockzooError, match=message):
        getattr(blockzoo, function)("/no/such/folder", prompts)


@pytest.mark.parametrize("prompts", [["a", "b"], [[MESSAGE], [MESSAGE]], [[5, 6], [7]]])
def test_a_column_of_a_table_gives_its_prompts(prompts):
    for table in (pa.table({"prompt": prompts}), pd.DataFrame({"prompt": prompts}, index=["x", "y"])):
        assert list_prompts(table["prompt"]) == prompts


def test_evaluate_says_what_data_is(llama):
    with pytest.raises(BlockzooError, match="iterable of rows"):
        blockzoo.evaluate(llama, None)


def test_prompts_come_in_any_ordered_container(llama):
    model, texts = blockzoo.load(llama), ["Hi", "Yo"]

    def read(prompts):
        return [answer.prompt_token_ids for answer in blockzoo.generate(model, prompts, max_new_tokens=1, batch_size=1)]

    ids = [tiny.byte_tokenizer().encode(f"<turn>u:{text}<end>\n<turn>a:").ids for text in texts]
    for prompts in (
        tuple(texts),
        iter(texts),
        dict.fromkeys(texts).keys(),
        np.array(texts),
        np.array(ids),
        pd.Series(texts, index=["columns", "rows"]),
        datasets.Dataset.from_dict({"prompt": texts})["prompt"],
        [np.array(tiny.chat(text)["messages"]) for text in texts],
    ):
        assert read(prompts) == ids
    assert read([]) == []
