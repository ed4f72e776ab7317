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
