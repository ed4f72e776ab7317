import pytest
import tiny
from decoding import KINDS, PROMPTS, load, written

import blockzoo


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


@pytest.mark.parametrize("penalty", [0.6, 1.8])
def test_the_repetition_penalty_is_that_of_transformers(llama, penalty):
    model, reference = load(llama, None)
    expected = [reference.own_generate(prompt, max_new_tokens=20, repetition_penalty=penalty) for prompt in PROMPTS]
    assert written(model, max_new_tokens=20, repetition_penalty=penalty) == expected
    assert expected != written(model, max_new_tokens=20)


def test_padding_is_not_penalised_and_the_same_token_in_a_prompt_is(llama):
    """Token 0 pads the rows. Here it is the likeliest at every position."""
    model, _ = load(llama, None)
    model.model.embed_tokens.weight[...] = model.model.embed_tokens.weight[...].at[:, 0].set(50)
    model.lm_head.weight[...] = model.lm_head.weight[...].at[tiny.PAD, 0].set(100)
    prompts = [*PROMPTS[:5], [9, tiny.PAD, 9]]
    assert written(model, prompts) == [[tiny.PAD] * 10] * 6
    answers = written(model, prompts, repetition_penalty=1e4)
    assert [(ids[0] == tiny.PAD, ids.count(tiny.PAD)) for ids in answers] == [(True, 1)] * 5 + [(False, 0)]


@pytest.mark.parametrize("contract", tiny.CONTRACTS)
@pytest.mark.parametrize("threshold", [0, 0.07, 2])
def test_blocks_are_penalised_for_what_earlier_passes_committed(llama, contract, threshold):
    model, reference = load(llama, contract)
    expected = [reference.generate(prompt, 10, threshold, penalty=1.8) for prompt in PROMPTS]
    assert written(model, threshold=threshold, repetition_penalty=1.8) == expected
    assert expected != written(model, threshold=threshold)


def test_a_generation_config_at_temperature_0_is_transformers_without_sampling(llama, tmp_path):
    folder = tiny.edited(llama, tmp_path / "tuned")
    settings = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}
    tiny.edit_json(folder / "generation_config.json", ["_from_model_config"], max_new_tokens=20, **settings)
    model, reference = load(folder, None)
    expected = [reference.own_generate(prompt, do_sample=False) for prompt in PROMPTS]
    assert written(model, generation_config=True, temperature=0, max_new_tokens=None) == expected
    assert written(model, max_new_tokens=20) == written(llama, max_new_tokens=20) != expected
    del settings["do_sample"]
    assert written(model, generation_config=True) == written(llama, **settings)
