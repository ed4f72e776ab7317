"""The engine: rows that come and go, a pool that fills up, the prefix cache, stop strings and log-probabilities."""

from contextlib import contextmanager
from functools import cache
from unittest import mock

import numpy as np
import pytest
import tiny
from engines import SCHEMA, SPECIAL, finished, online
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import Oracle

import blockzoo
from blockzoo.generation.answer_text import without_opening
from blockzoo.generation.engine.page_pool import PagePool
from blockzoo.generation.generator import GenerationSetup
from blockzoo.options.generation import GENERATION_GROUPS
from blockzoo.options.keywords import Keywords

TEXT = tiny.token_ids(1, 150)[0].tolist()
OPTIONS = [
    {"max_new_tokens": 3},
    {"max_new_tokens": 40, "threshold": 0.07},
    {"max_new_tokens": 21, "temperature": 1.0, "top_k": 9, "seed": 4},
    {"max_new_tokens": 12, "repetition_penalty": 1.5, "logprobs": 2},
    {"max_new_tokens": 50, "temperature": 1.0, "json_schema": SCHEMA, "threshold": 0.07},
]
KINDS = ["causal", "head", "blocks with a window"]


@pytest.fixture(scope="module")
def served(checkpoint, random_head):
    @cache
    def make(kind):
        if kind == "blocks with a window":
            model = blockzoo.to_block_diffusion(blockzoo.load(checkpoint("gemma3")), contract=tiny.SAME_POSITION)
            return online(model)
        return online(checkpoint("llama"), **({"draft": random_head} if kind == "head" else {}))

    return make


@contextmanager
def own_pool(engine, *, pages=None, shares=True):
    """An empty pool, with fewer pages or without a prefix cache. The cache's buffers and programs stay."""
    scheduler = engine.scheduler
    sizes = scheduler.sizes
    scheduler.pool = PagePool(pages or sizes.pages, sizes.max_cached_pages * shares, sizes.max_snapshots * shares)
    try:
        yield scheduler.pool
    finally:
        scheduler.resize(sizes, keeps_pages=False)


def assert_as_if_alone(engine, jobs):
    with own_pool(engine, shares=False):
        for job in jobs:
            (alone,) = finished(engine, job.request)
            assert (job.result.token_ids, alone.reused) == (alone.result.token_ids, 0)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.sampled_from([1, 16, 17, 70, 150]), st.sampled_from(OPTIONS), st.integers(0, 6), st.booleans()),
        min_size=3,
        max_size=9,
    ),
    st.sampled_from([16, None]),
)
def test_an_answer_does_not_depend_on_what_else_comes_and_goes(served, kind, arrivals, pages):
    """Each request is followed by some steps, and some are cancelled after them. All prompts share a prefix."""
    engine, build = served(kind)
    programs = len(engine.runner.compiler.programs)
    jobs = []
    with own_pool(engine, pages=pages) as pool:
        for length, options, steps, is_cancelled in arrivals:
            job = engine.submit(build(TEXT[:length], **options))
            for _ in range(steps):
                engine.step()
            engine.cancel(job) if is_cancelled and steps % 2 else jobs.append(job)
        finished(engine)
        assert pool.available == pool.size
    assert_as_if_alone(engine, jobs)
    assert len(engine.runner.compiler.programs) == programs


@pytest.mark.parametrize("shares", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_that_loses_its_pages_is_read_again_and_does_not_change(served, kind, shares):
    engine, build = served(kind)
    options = {"json_schema": {"type": "string", "pattern": "^[a-z]{120}$"}, "temperature": 1.0, "max_new_tokens": 130}
    before = engine.scheduler.preemptions
    with own_pool(engine, pages=16, shares=shares):
        jobs = finished(engine, *(build(TEXT[first : first + 9], **options) for first in range(4)))
    assert engine.scheduler.preemptions > before
    assert_as_if_alone(engine, jobs)


@pytest.mark.parametrize("kind", KINDS)
def test_requests_with_one_prefix_share_its_pages(served, kind):
    engine, build = served(kind)
    with own_pool(engine) as pool:
        jobs = [engine.submit(build(TEXT[:133] + [x] * 19, max_new_tokens=40, json_schema=SCHEMA)) for x in (5, 6, 7)]
        while not all(job.has_begun for job in jobs):
            engine.step()
        assert [job.reused for job in jobs] == [0, 128, 128] and jobs[1].pages[:8] == jobs[2].pages[:8]
        assert pool.size - pool.available <= 8 + 3 * 4
        finished(engine)
    assert_as_if_alone(engine, jobs)


def test_the_cache_does_not_grow_under_a_preempted_answer(llama):
    setup = GenerationSetup(llama, Keywords({"max_new_tokens": 60}, *GENERATION_GROUPS))
    engine = setup.generator(setup.load_model()).engine
    job = engine.submit(setup.requests.build(TEXT[:9], 0), streams=True)
    while len(job.token_ids) < 20:
        engine.step()
    # The queue as a full pool leaves it, once an older job that had not begun has lost its pages too.
    engine.scheduler.remove(job)
    engine.submit(job.request)
    engine.scheduler.waiting.append(job)
    finished(engine, job.request._replace(prompt=TEXT * 4, new_tokens=1))
    assert_as_if_alone(engine, [job])


def test_snapshots_count_towards_the_budget_and_spare_room_gives_way(checkpoint):
    options = Keywords({"max_new_tokens": 100, "kv_cache": 1}, *GENERATION_GROUPS)
    setup = GenerationSetup(checkpoint("gemma3"), options)
    engine = setup.generator(setup.load_model()).engine
    for budget in (10**6, 50_000):
        engine._budget = budget
        engine._allocate((1,), 120, multiple=512)
        assert engine.scheduler.sizes.total_bytes <= budget and engine.scheduler.sizes.max_snapshots
    assert engine.scheduler.sizes.capacity < 512


def test_a_budget_too_small_for_one_answer_is_refused(llama, tmp_path):
    model = tiny.edited(llama, tmp_path / "long", max_position_embeddings=10**5)
    with pytest.raises(blockzoo.BlockzooError, match="budget is 1 MB"):
        blockzoo.generate(model, "Hi", max_new_tokens=50_000, kv_cache=1)


def test_a_server_and_generate_give_the_same(served, llama):
    engine, build = served("causal")
    for options in OPTIONS:
        (job,) = finished(engine, build(TEXT[:20], **options))
        assert job.result.token_ids == blockzoo.generate(llama, [TEXT[:20]], **options)[0].token_ids


@pytest.mark.parametrize("kind", KINDS)
def test_the_next_turn_reads_only_what_is_new(served, kind):
    engine, build = served(kind)
    prompt = TEXT[:70][::-1]
    long_enough = {"type": "string", "pattern": "^[a-z]{35}$"}
    (first,) = finished(engine, build(prompt, max_new_tokens=50, json_schema=long_enough))
    history, size = prompt + first.result.token_ids, engine.scheduler.sizes.page_size
    (second,), (other,) = (
        finished(engine, build(text + TEXT[:9], max_new_tokens=2)) for text in (history, history[1:])
    )
    assert (first.reused, other.reused) == (0, 0) and len(prompt) < second.reused <= len(history)
    assert second.reused % size == 0


def test_a_long_prompt_stalls_neither_a_running_answer_nor_a_short_prompt(served):
    engine, build = served("causal")
    running = engine.submit(build([5], max_new_tokens=40), streams=True)
    engine.step()
    long, short = (engine.submit(build(prompt, max_new_tokens=5)) for prompt in ([7, *TEXT, *TEXT[:40]], [9]))
    while not long.token_ids:
        written = len(running.token_ids)
        engine.step()
        assert len(running.token_ids) == written + 1 and long.prefilled <= 32 * written
    assert len(short.token_ids) > len(long.token_ids) and len(running.token_ids) > 3
    finished(engine)


def test_logits_that_are_not_finite_end_only_their_own_answer(llama):
    model = blockzoo.load(llama)
    engine, build = online(model, batch_size=2)
    requests = [build([5, 6], max_new_tokens=9), build([8] * 9, max_new_tokens=9)]
    expected = [job.result.token_ids for job in finished(engine, *requests)]
    broken = requests[0]._replace(prompt=[5, tiny.VOCAB, *[6] * 12])  # an id outside the table gives NaN
    jobs = finished(engine, broken, requests[1], requests[0])
    assert "not finite" in str(jobs[0].error) and [job.result.token_ids for job in jobs[:0:-1]] == expected


@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_that_cannot_fit_its_schema_ends(served, kind):
    engine, build = served(kind)
    with pytest.raises(blockzoo.BlockzooError, match="JSON schema"):
        job = engine.submit(build("Tea?", max_new_tokens=20, json_schema=SPECIAL))
        for _ in range(30):
            engine.step()
        raise job.error


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_forced_run_is_spelled_out_once(served, kind):
    engine, build = served(kind)
    request = build("Go", max_new_tokens=150, json_schema={"type": "array", "items": {"const": 1}, "minItems": 500})
    job = engine.submit(request)
    matcher = job.constraint._matcher = mock.Mock(wraps=job.constraint._matcher)
    finished(engine)
    assert job.result.text == ("[" + "1, " * 50)[:150]
    assert matcher.compute_ff_tokens.call_count + matcher.compute_bitmask.call_count <= 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_stop_string_ends_the_text_and_is_never_streamed(served, kind):
    engine, build = served(kind)
    whole = finished(engine, build("Tea?", max_new_tokens=60, json_schema=SCHEMA))[0].result
    job, pieces = (
        engine.submit(
            build("Tea?", max_new_tokens=60, json_schema=SCHEMA, stop=["nope", '"cups', "ups"]), streams=True
        ),
        [],
    )
    while not job.result:
        pieces += [job.update().text for _ in engine.step()]
    assert "".join(pieces) == job.result.text == whole.text.partition('"cups')[0] and job.result.stopped
    assert job.result.token_ids == whole.token_ids[: len(job.result.text) + len('"cups')]


@given(st.text("ab", max_size=6), st.lists(st.text("ab", min_size=1, max_size=4), max_size=3))
def test_only_what_may_become_a_stop_is_held_back(text, stops):
    held = [size for stop in stops for size in range(len(stop)) if text.endswith(stop[:size])]
    assert without_opening(text, stops) == text[: len(text) - max(held, default=0)]


@pytest.mark.parametrize("kind", ["causal", "head"])
def test_logprobs_are_those_of_transformers_whatever_the_sampling(served, llama, kind):
    engine, build = served(kind)
    for options in ({"temperature": 2.0, "top_k": 50, "repetition_penalty": 1.3}, {"json_schema": SCHEMA}):
        result = finished(engine, build(TEXT[:5], max_new_tokens=30, logprobs=3, **options))[0].result
        expected = Oracle(llama).logits(TEXT[:5] + result.token_ids).log_softmax(-1)[4:-1].detach().numpy()
        for entry, token, row in zip(result.logprobs, result.token_ids, expected, strict=True):
            best = np.argsort(-row)[:3]
            assert [entry.token_id, *dict(entry.top)] == [token, *best]
            assert [entry.logprob, *dict(entry.top).values()] == pytest.approx(row[[token, *best]], abs=1e-4)


def test_a_block_has_the_logprobs_of_the_pass_that_committed_it(served, checkpoint):
    engine, build = served("blocks with a window")
    result = finished(engine, build(TEXT[:8], max_new_tokens=4, logprobs=0, threshold=0))[0].result
    logits = Oracle(checkpoint("gemma3"), 4).logits([*TEXT[:8], *[tiny.MASK] * 4])[8:].detach()
    logits[:, tiny.MASK] = -np.inf
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(logits.log_softmax(-1).max(-1)[0], abs=1e-4)


def test_the_command_takes_stops_and_prints_logprobs_only_when_asked(llama, cli):
    flags = {"model": llama, "prompt": "Hi", "max_new_tokens": 9, "json": True}
    (plain,) = cli("generate", **flags).records
    stop = next(character for character in plain["text"] if character.isalnum() and character.isascii())
    (cut,) = cli("generate", "--stop", "never", "--stop", stop, logprobs=1, **flags).records
    assert "logprobs" not in plain and cut["text"] == plain["text"].partition(stop)[0]
    assert [entry["top"][0][0] for entry in cut["logprobs"]] == cut["token_ids"]
