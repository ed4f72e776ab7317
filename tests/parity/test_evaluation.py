import math

import numpy as np
import pytest
import tiny
from oracle import Oracle

import blockzoo
from blockzoo import BlockzooError


def test_the_causal_loss_equals_the_slow_one(llama):
    reference = Oracle(llama)
    answers = [(ids[:end], start) for ids, spans in map(tiny.encoded_chat, tiny.CHATS) for start, end in spans]
    result = blockzoo.evaluate(llama, tiny.CHATS)
    assert result.loss == pytest.approx(sum(reference.bound(*answer) for answer in answers) / result.tokens, abs=1e-4)
    assert (result.perplexity, result.standard_error, result.is_bound) == (math.exp(result.loss), 0, False)


@pytest.mark.parametrize("contract", tiny.CONTRACTS)
def test_scope_all_and_long_text_equal_the_slow_bound(llama, contract):
    model = blockzoo.to_block_diffusion(blockzoo.load(llama), contract=contract, context="noisy")
    reference, offset = Oracle(llama, *model.grid), model.grid.offset

    ids = tiny.encoded_chat(tiny.CHATS[1])[0]
    result = blockzoo.evaluate(model, tiny.CHATS[1:2], scope="all", exact=True)
    assert result.loss == pytest.approx(reference.bound(ids, 0) / (len(ids) - offset), abs=1e-4)

    text = "The canvases of this text overflow a row, so history is repeated. " * 2
    ids = [*tiny.byte_tokenizer().encode(text).ids, tiny.END]
    chunks = [ids[:100], ids[100:]]
    result = blockzoo.evaluate(model, [{"text": text}], max_length=103, exact=True)
    assert result.tokens == len(ids) - 2 * offset
    assert result.loss == pytest.approx(sum(reference.bound(chunk, 0) for chunk in chunks) / result.tokens, abs=1e-4)


def test_the_sampled_bound_is_unbiased_and_its_standard_error_is_right(llama):
    model = blockzoo.to_block_diffusion(blockzoo.load(llama))
    exact = blockzoo.evaluate(model, tiny.CHATS, exact=True).loss
    results = [blockzoo.evaluate(model, tiny.CHATS, seed=seed) for seed in range(100)]
    losses = np.array([result.loss for result in results])
    assert losses.mean() == pytest.approx(exact, abs=4 * losses.std() / 10)
    assert math.sqrt(np.mean([result.standard_error**2 for result in results])) == pytest.approx(losses.std(), rel=0.25)
    assert blockzoo.evaluate(model, tiny.CHATS) == results[0]


def test_exact_refuses_a_large_block(llama):
    with pytest.raises(BlockzooError, match="too many"):
        blockzoo.evaluate(blockzoo.to_block_diffusion(blockzoo.load(llama), block_size=16), tiny.CHATS, exact=True)
