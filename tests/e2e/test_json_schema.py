"""Answers under a JSON schema, against jsonschema and a slow loop on transformers."""

import json

import dflash_heads
import jsonschema
import llguidance
import numpy as np
import pytest
import tiny
from engines import SCHEMA
from oracle import Oracle

import blockzoo
from blockzoo import BlockzooError
from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.generation.sampling.grammar import Grammar

PROMPTS = [[9], [*range(30, 38)], [*range(50, 61)]]
LONG_ENOUGH = {"json_schema": SCHEMA, "max_new_tokens": 70}


def assert_valid(answers):
    for answer in answers:
        assert answer.stopped
        jsonschema.validate(json.loads(answer.text), SCHEMA)


def test_an_added_token_that_is_not_special_is_text():
    core = tiny.byte_tokenizer()
    core.add_tokens(["<b>"])
    core.add_special_tokens(["<late>"])
    tokenizer = Tokenizer({"tokenizer.json": core.to_str().encode()}, {"vocab_size": 264, "eos_token_id": 2}, "test")
    constraint = Grammar.of_schema({"type": "string"}, tokenizer, 264).start()
    taken = [constraint.take(core.token_to_id(token)) for token in ('"', "<turn>", "<late>", "<b>", '"')]
    assert taken == [True, False, False, True, True]


def test_an_overlapping_one_of_is_told_what_does_work(llama):
    choices = [{"type": "integer"}, {"type": "number"}]
    with pytest.raises(BlockzooError, match="Use anyOf") as refusal:
        blockzoo.generate(llama, "Hi", json_schema={"oneOf": choices})
    assert "coerce" not in str(refusal.value)
    assert blockzoo.generate(llama, "Hi", json_schema={"anyOf": choices}, max_new_tokens=70).text


def test_greedy_tokens_are_the_likeliest_allowed_ones_and_forced_ones_are_free(llama):
    reference = Oracle(llama)
    vocabulary = llguidance.LLTokenizer(tiny.byte_tokenizer().to_str(), tiny.VOCAB, tiny.END)
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    answers = blockzoo.generate(llama, PROMPTS, batch_size=1, **LONG_ENOUGH)
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        matcher = llguidance.LLMatcher(vocabulary, llguidance.LLMatcher.grammar_from_json_schema(SCHEMA, spacing))
        logits = reference.logits(prompt + answer.token_ids).detach().numpy()[len(prompt) - 1 :]
        for token, row in zip(answer.token_ids, logits, strict=False):
            assert token == np.where(np.frombuffer(matcher.compute_logit_bias(), np.uint8), row, -np.inf).argmax()
            matcher.consume_token(token)
        assert answer.forwards < len(answer.token_ids) / 2
    assert_valid(answers)


@pytest.mark.parametrize("kind", ["adapter", "dspark"])
def test_drafts_change_no_token(llama, random_head, kind, tmp_path):
    base, head = llama, random_head
    if kind == "dspark":
        base = tiny.write(tmp_path / "base", "llama", num_hidden_layers=dflash_heads.BASE_LAYERS)
        head = dflash_heads.write(tmp_path / "head", dflash_heads.dspark_config(), dflash_heads.tensors(markov=True))
    for sampling in ({}, {"temperature": 1.5, "top_k": 3, "repetition_penalty": 1.2}):
        plain = blockzoo.generate(base, PROMPTS, schedule="plain", **LONG_ENOUGH, **sampling)
        drafted = blockzoo.generate(base, PROMPTS, draft=head, **LONG_ENOUGH, **sampling)
        assert [answer.token_ids for answer in drafted] == [answer.token_ids for answer in plain]
        assert all(2 * fast.forwards < slow.forwards for fast, slow in zip(drafted, plain, strict=True))
        assert_valid(drafted)


@pytest.mark.usefixtures("own_registries")
@pytest.mark.parametrize("contract", [*tiny.CONTRACTS, "two_back/two_seeds"])
def test_blocks_are_committed_from_left_to_right(llama, contract):
    """At threshold 0 a pass proposes its whole block, and most of that has to be taken back."""
    blockzoo.register_contract("two_back/two_seeds", offset=2, seeds=2, architectures=["llama"])
    model = blockzoo.to_block_diffusion(blockzoo.load(llama), contract=contract)
    prompts = [[9, 9], *PROMPTS[1:]]
    for options in ({"threshold": 0.0}, {"temperature": 1.0}):
        answers = blockzoo.generate(model, prompts, **LONG_ENOUGH, **options)
        assert_valid(answers)
        assert all(answer.forwards < 0.8 * len(answer.token_ids) for answer in answers)


def test_one_token_a_pass_in_blocks_is_the_likeliest_allowed_one(llama):
    model = blockzoo.to_block_diffusion(blockzoo.load(llama), contract=tiny.SAME_POSITION)
    letters, reference = {"type": "string", "pattern": "^[a-z]{9}$"}, Oracle(llama, 4, 0)
    (answer,) = blockzoo.generate(model, [[9]], json_schema=letters, threshold=2, max_new_tokens=70)
    text, allowed = [9, *answer.token_ids], tiny.byte_tokenizer().encode("abcdefghijklmnopqrstuvwxyz").ids
    for position in range(2, 11):
        canvas = text[:position] + [tiny.MASK] * (4 - position % 4)
        assert text[position] == max(allowed, key=reference.predict(canvas, position).__getitem__)


def test_the_command_takes_a_file_or_json(llama, cli, tmp_path):
    (file := tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    first, second = (
        cli("generate", model=llama, prompt="Hi", json_schema=given, max_new_tokens=70)
        for given in (file, json.dumps(SCHEMA))
    )
    assert first.out == second.out
    jsonschema.validate(json.loads(first.out), SCHEMA)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "cannot be followed"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"$ref": "other.json"}, "cannot be followed"),
        ({"description": "x" * 2**16}, "limit is 65,536"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"type": "string", "pattern": "^(a{1000}){1000}$"}, "cannot be followed"),
        ({"const": {1, 2}}, "not plain JSON"),
        ("{not JSON", "--json-schema"),
        ("missing.json", "cannot be read"),
        ([], "JSON object"),
    ],
)
def test_a_bad_schema_is_refused_before_weights_are_read(llama, schema, cause, tmp_path):
    with pytest.raises(BlockzooError, match=cause):
        blockzoo.generate(tiny.edited(llama, tmp_path / "no-weights", tensors={}), "Hi", json_schema=schema)
