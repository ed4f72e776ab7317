import jax
import numpy as np
import pytest
import tiny
from oracle import Oracle

import blockzoo
from blockzoo import BlockzooError
from blockzoo.generation.sampling import Policy
from blockzoo.models.language_model import LanguageModel

KINDS = [None, *tiny.CONTRACTS]
PROMPTS = [tiny.token_ids(1, length, length)[0].tolist() for length in (1, 3, 4, 5, 8, 33)]


def load(folder, contract):
    model = blockzoo.load(folder)
    if contract is None:
        return model, Oracle(folder, mask_id=None)
    return blockzoo.to_block_diffusion(model, contract=contract), Oracle(folder, *model.grid)


def written(model, prompts=PROMPTS, **options):
    return [answer.token_ids for answer in blockzoo.generate(model, prompts, **{"max_new_tokens": 10} | options)]


@pytest.mark.parametrize("contract", KINDS)
def test_a_ragged_batch_equals_each_prompt_alone_and_uncached(llama, contract):
    model, reference = load(llama, contract)
    together, alone = (
        blockzoo.generate(model, PROMPTS, max_new_tokens=10, threshold=0.07, batch_size=n) for n in (6, 1)
    )
    assert [answer.token_ids for answer in together] == [reference.generate(prompt, 10, 0.07) for prompt in PROMPTS]
    assert [(one.token_ids, one.forwards) for one in alone] == [(one.token_ids, one.forwards) for one in together]


@pytest.mark.parametrize("contract", KINDS)
def test_stop_mask_and_pad_ids_in_a_prompt_are_ordinary(llama, contract):
    model, reference = load(llama, contract)
    prompts = [[*(tiny.MASK, tiny.PAD, 9, tiny.MASK, tiny.PAD)[:length], tiny.END] for length in range(6)]
    assert written(model, prompts) == [reference.generate(prompt, 10) for prompt in prompts]


@pytest.mark.parametrize("contract", KINDS)
@pytest.mark.parametrize("count", [1, 2, 3, 5])
def test_exactly_the_count_asked_for(llama, contract, count):
    model, reference = load(llama, contract)
    assert written(model, max_new_tokens=count) == [reference.generate(prompt, count) for prompt in PROMPTS]


@pytest.mark.parametrize("contract", KINDS)
def test_a_row_ends_at_the_first_of_several_stop_ids_while_others_go_on(llama, contract, tmp_path):
    free = written(load(llama, contract)[0])
    stops = [free[0][2], free[1][5]]
    folder = tiny.edited(llama, tmp_path / "stops", eos_token_id=stops[0])
    tiny.edit_json(folder / "generation_config.json", eos_token_id=stops[1:])
    model, reference = load(folder, contract)
    answers = blockzoo.generate(model, PROMPTS, max_new_tokens=10)
    assert [one.token_ids for one in answers] == [reference.generate(p, 10, stops=[*stops, tiny.END]) for p in PROMPTS]
    assert {answer.stopped for answer in answers} == {True, False}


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
    calls = []

    class Counted(LanguageModel):
        def run(self, *arguments):
            jax.debug.callback(lambda: calls.append(1))
            return super().run(*arguments)

    model, _ = load(llama, contract)
    object.__setattr__(model, "__class__", Counted)
    # Were confidence taken after top-k, it would always be 1.
    (answer,) = blockzoo.generate(
        model, PROMPTS[2:3], max_new_tokens=12, threshold=min(threshold, 0.999), temperature=1, top_k=1
    )
    jax.effects_barrier()
    assert (len(answer.token_ids), answer.forwards, len(calls) - 1) == (12, forwards, forwards)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, np.array([1, 16, 4, 9]) / 30),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_k": 3, "top_p": 0.75}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_proposals_have_the_stated_distribution(options, expected):
    chances = np.array([0.1, 0.4, 0.2, 0.3])
    policy = Policy(**{"threshold": 0.9, "temperature": 1.0, "top_k": 0, "top_p": 1.0} | options)
    tokens, confidence = policy.propose(jax.numpy.log(np.tile(chances, (20_000, 1))), jax.random.key(0))
    np.testing.assert_allclose(np.bincount(tokens, minlength=4) / 20_000, expected, atol=0.015)
    np.testing.assert_allclose(confidence, chances[tokens], rtol=1e-5)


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


def test_the_latent_cache_holds_one_small_vector_a_token(checkpoint):
    from blockzoo.generation.decoders.block import run_window

    model = blockzoo.load(checkpoint("deepseek"))
    _, stored = jax.eval_shape(lambda: run_window(model, jax.numpy.zeros((2, 64), int), (), np.zeros(2, int), 4))
    assert [array.shape for array in jax.tree.leaves(stored)] == [(2, 1, 12 + 8, 64)] * 2
