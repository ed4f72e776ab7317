import jax
import numpy as np
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from released import FIXTURES

import blockzoo
from blockzoo import BlockzooError
from blockzoo.generation.sampling.unmasking import RULES, committed, softly_committed

EXPORT = FIXTURES / "export"
jitted = jax.jit(committed, static_argnums=0)


def slow(name, probabilities, tokens, slots, number):
    """The slots to commit, of the open `slots`."""
    own = {slot: probabilities[slot, tokens[slot]] for slot in slots}
    if name == "threshold":
        return {slot for slot in slots if own[slot] >= min(number, max(own.values()))}
    if name == "fixed_count":
        return set(sorted(slots, key=own.get, reverse=True)[: int(number)])
    if name == "left_to_right":
        return set(slots[: next((count for count, slot in enumerate(slots) if count and own[slot] < number), None)])
    if name == "margin":
        lead = {slot: own[slot] - np.delete(probabilities[slot], tokens[slot]).max() for slot in slots}
        return {slot for slot in slots if lead[slot] >= min(number, max(lead.values()))}
    entropy = {slot: -sum(p * np.log(p) for p in probabilities[slot] if p) for slot in slots}
    chosen = sorted(slots, key=entropy.get)
    while chosen and sum(map(entropy.get, chosen)) - max(map(entropy.get, chosen)) > number + 1e-9:
        chosen.pop()
    return set(chosen)


@pytest.mark.parametrize("name", RULES)
@given(st.integers(0, 2**16), st.lists(st.booleans(), min_size=6, max_size=6), st.sampled_from([0, 0.3, 0.6, 1, 2, 9]))
def test_a_rule_commits_what_its_slow_spelling_does(name, seed, is_open, number):
    rng, number = np.random.default_rng(seed), max(int(number), 1) if name == "fixed_count" else number
    probabilities = np.pad(rng.dirichlet([0.7] * 4, 6), [(0, 0), (0, 1)])  # as the mask token, the last is ruled out
    tokens = np.array([rng.choice(5, p=row) for row in probabilities])
    with np.errstate(divide="ignore"):
        logits = np.log(probabilities) + 3
    (found,) = jitted(RULES[name], logits[None], tokens[None], np.array([is_open]), np.float32([number]))
    assert set(np.flatnonzero(found)) == slow(name, probabilities, tokens, np.flatnonzero(is_open).tolist(), number)


def test_a_soft_threshold_commits_the_best_token_and_others_by_their_odds():
    rows, confidence = 4000, np.array([0.7, 0.8, 0.5, 0.3, 0.9])
    logits = np.tile(np.log([confidence, 1 - confidence]).T, (rows, 1, 1))
    is_open, keys = np.tile(np.arange(5) < 4, (rows, 1)), np.tile(np.uint32([1, 2]), (rows, 1))
    found = softly_committed(logits, np.zeros((rows, 5), int), is_open, np.full(rows, 0.5), keys, np.arange(rows))
    np.testing.assert_allclose(found.mean(0), [49 / 58, 1, 0.5, 9 / 58, 0], atol=0.025)


def last_open(logits, tokens, is_open, threshold):
    return is_open[::-1].cumsum()[::-1] == 1


def passes_in_first_block(**options):
    answer = blockzoo.generate(EXPORT, [[9] * 4], max_new_tokens=4, trace=True, **options)[0]
    return answer.trace.passes


def test_rules_reach_the_decoder_by_name_as_a_function_and_from_the_command_line(cli):
    assert passes_in_first_block(unmask="left_to_right", threshold=2) == [0, 1, 2, 3]
    assert sorted(passes_in_first_block(unmask="fixed_count", unmask_count=2)) == [0, 1, 1, 2]
    assert passes_in_first_block(unmask=last_open) == [0, 3, 2, 1]
    flags = {"model": EXPORT, "max_new_tokens": 4, "json": True}
    (record,) = cli("generate", prompt="abcd", raw=True, unmask=f"{__name__}:last_open", trace=True, **flags).records
    assert record["trace"]["passes"] == [0, 3, 2, 1]


def test_eval_takes_a_rule():
    def speed(**options):
        return blockzoo.evaluate(EXPORT, tiny.CHATS, generate=True, max_new_tokens=12, **options).tokens_per_pass

    assert speed(unmask="entropy_bound", entropy_bound=99) == speed(threshold=0) > speed(threshold=2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"unmask": "margins"}, "Did you mean 'margin'"),
        ({"unmask": "no_such_module:rule"}, "cannot be imported.*ModuleNotFoundError"),
        ({"unmask": "math:pi"}, "is no function"),
        ({"unmask": 3}, "--unmask cannot be 3"),
        ({"unmask": lambda logits: logits}, "raised TypeError"),
        ({"unmask": lambda logits, tokens, *_: tokens}, "a boolean for each slot"),
        ({"unmask_count": 2}, "is for --unmask fixed_count"),
        ({"unmask": "entropy_bound", "threshold": 0.5}, "takes --entropy-bound"),
        ({"unmask": "margin", "json_schema": {}}, "left to right"),
        ({"unmask": "margin", "model": FIXTURES / "base"}, "is causal"),
    ],
)
def test_a_wrong_rule_is_refused(options, message):
    with pytest.raises(BlockzooError, match=message):
        blockzoo.generate(**{"model": EXPORT, "prompts": "Hi"} | options)
