import jax
import pytest
import tiny
from counting import count_calls
from decoding import KINDS, PROMPTS, load, written

import blockzoo
from blockzoo import BlockzooError


@pytest.mark.parametrize("contract", tiny.CONTRACTS)
def test_the_mask_is_never_written(llama, contract):
    model, _ = load(llama, contract)
    model.model.embed_tokens.weight[...] = model.model.embed_tokens.weight[...].at[:, 0].set(50)
    model.lm_head.weight[...] = model.lm_head.weight[...].at[tiny.MASK, 0].set(100)
    assert (model([PROMPTS[-1]]).argmax(-1) == tiny.MASK).all()
    assert tiny.MASK not in {token for ids in written(model) for token in ids}


@pytest.mark.parametrize(
    ("contract", "threshold", "forwards"),
    [
        (None, 0.9, 11),
        (tiny.SHIFTED, 0, 5),
        (tiny.SHIFTED, 2, 11),
        (tiny.SAME_POSITION, 0, 3),
        (tiny.SAME_POSITION, 2, 12),
    ],
)
def test_forwards_is_the_count_of_model_calls(llama, contract, threshold, forwards):
    model, _ = load(llama, contract)
    calls = count_calls(model)
    # Were confidence taken after top-k, it would always be 1.
    (answer,) = blockzoo.generate(
        model, PROMPTS[2:3], max_new_tokens=12, threshold=min(threshold, 0.999), temperature=1, top_k=1
    )
    jax.effects_barrier()
    assert (len(answer.token_ids), answer.forwards, len(calls) - 1) == (12, forwards, forwards)


def test_samples_follow_the_seed_and_not_the_batch(llama):
    model, _ = load(llama, tiny.SHIFTED)
    prompts = PROMPTS[:1] * 4
    first = written(model, prompts, temperature=1)
    assert len(set(map(tuple, first))) == 4
    assert (
        written(model, prompts, temperature=1, batch_size=3) == first != written(model, prompts, temperature=1, seed=1)
    )


@pytest.mark.parametrize("contract", KINDS)
def test_a_stream_adds_up_to_the_whole_answer(llama, contract):
    model, _ = load(llama, contract)
    updates, whole = (
        list(blockzoo.stream(model, "Hi", max_new_tokens=30)),
        blockzoo.generate(model, "Hi", max_new_tokens=30),
    )
    assert "".join(update.text for update in updates) == whole.text
    assert (updates[-1].result.token_ids, len(updates)) == (whole.token_ids, whole.forwards + 1)
    assert contract is None or any(None in update.canvas for update in updates)


@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite_give_an_error_and_no_text(llama, temperature):
    model = blockzoo.load(llama)
    model.model.norm.weight[...] *= float("nan")
    with pytest.raises(BlockzooError, match="logits are not finite"):
        written(model, temperature=temperature)
