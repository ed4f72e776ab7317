"""Tokenizers around a chat template, and what a row becomes under one. The trl package holds real templates."""

import json
import logging
import re
from importlib import metadata
from itertools import pairwise
from unittest import mock

import pytest
import tiny

from blockzoo.data.chat.rendering import render_chat
from blockzoo.data.chat.spans import encode_chat
from blockzoo.data.encoding import ExampleEncoder
from blockzoo.data.rows.formats import recognise
from blockzoo.data.tokenizer.tokenizer import Tokenizer

_SPECIAL = r"<[|｜][^<>\s]+>|<\w+\|>|</?think>"


def with_template(template, eos="<end>", files=None, stops=(), **settings):
    special = list(dict.fromkeys(["<s>", eos, *stops, *re.findall(_SPECIAL, str(template))]))
    settings = {"bos_token": "<s>", "eos_token": {"content": eos}, "chat_template": template} | settings
    content = {
        "tokenizer.json": tiny.byte_tokenizer(special).to_str(),
        "tokenizer_config.json": json.dumps(settings),
        "generation_config.json": json.dumps({"eos_token_id": [special.index(stop) for stop in stops]}),
    }
    return Tokenizer(
        {name: text.encode() for name, text in (content | (files or {})).items()}, {"vocab_size": 999}, "test"
    )


def real(name):
    pytest.importorskip("torch")  # trl is installed beside it
    return metadata.distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text(encoding="utf-8")


def encoded(tokenizer, row):
    """The ids and the answer spans of a chat row."""
    chat = recognise(row, {})
    rendering = render_chat(tokenizer.require_template(), chat.messages, chat.variables)
    return encode_chat(tokenizer, rendering, chat.messages, chat.first_scored)[:2]


def shown(tokenizer, row):
    """The text of a chat row, with each answer in brackets."""
    ids, spans = encoded(tokenizer, row)
    edges = [0, *(edge for span in spans for edge in span)]
    texts = [tokenizer.decode(ids[start:end]) for start, end in pairwise(edges)]
    return "".join(f"⟦{text}⟧" if at % 2 else text for at, text in enumerate(texts))


def notes(tokenizer, row, caplog):
    """All that is logged while a chat row is encoded."""
    caplog.clear()
    with caplog.at_level(logging.INFO, "blockzoo"):
        list(ExampleEncoder(tokenizer, mock.Mock(slots=lambda _: 1), 10**6).examples([("row 1", row)], {}))
    return caplog.messages
