"""Families with recurrent layers, through the engine."""

from functools import cache

import heads
import pytest
import tiny
from engines import SCHEMA, finished, online
from oracle import Oracle, torch, transformers

import blockzoo

TEXT = tiny.token_ids(1, 150)[0].tolist()
JOINT = {"format": 1, "slots": 2, "mask_token_id": tiny.MASK}


@pytest.fixture(scope="module")
def served(checkpoint, tmp_path_factory):
    """An engine that has a prefix cache, a function that builds its requests, and transformers' model."""

    @cache
    def make(case, kind):
        folder = checkpoint(case)
        work = tmp_path_factory.mktemp("recurrent")
        if kind == "blocks":
            model = blockzoo.to_block_diffusion(blockzoo.load(folder))
            return *online(model, batch_size=2), Oracle(folder, *model.grid)
        if kind == "joint":
            engine = online(tiny.edited(folder, work / "joint", self_draft=JOINT), batch_size=2, schedule="fused")
        else:
            head = tiny.saved_head(heads.with_random_head(folder), work / "head")
            engine = online(folder, batch_size=2, draft=head, schedule="tail")
        return *engine, Oracle(folder, mask_id=None)

    return make


over_engines = pytest.mark.parametrize(
    ("case", "kind"), [("qwen3.5", "joint"), ("nemotron-h", "blocks"), ("lfm2", "head")]
)


@over_engines
def test_answers_are_transformers_own_in_a_batch_and_through_the_prefix_cache(served, case, kind):
    engine, build, reference = served(case, kind)
    options = {"max_new_tokens": 20, "threshold": 0.07}
    # The second forks from the first, and the third waits for a row that holds another's state.
    prompts = [TEXT[:53], TEXT[:37] + TEXT[:9], [7], TEXT[:53]]
    jobs = finished(engine, *(build(prompt, **options) for prompt in prompts))
    prompts.append(prompts[0] + jobs[0].result.token_ids + TEXT[:3])
    jobs += finished(engine, build(prompts[-1], **options))
    assert [job.reused for job in jobs] == [0, 32, 0, 48, 64]
    assert [job.result.token_ids for job in jobs] == [reference.generate(prompt, 20, 0.07) for prompt in prompts]


@over_engines
def test_what_a_grammar_forces_or_takes_back_leaves_the_state_right(served, case, kind):
    """Forced tokens are accepted drafts. A diffusion model reopens a block that it has committed."""
    engine, build, reference = served(case, kind)
    prompt = TEXT[100:113]
    (first,) = finished(engine, build(prompt, max_new_tokens=60, json_schema=SCHEMA, threshold=0.0))
    history = prompt + first.result.token_ids + TEXT[:4]
    (second,) = finished(engine, build(history, max_new_tokens=6, threshold=0.07))
    assert second.reused >= 32 and second.result.token_ids == reference.generate(history, 6, 0.07)


def test_the_sampler_of_an_export_gives_our_tokens(served, tmp_path):
    engine, build, reference = served("nemotron-h", "blocks")
    blockzoo.save(blockzoo.to_block_diffusion(blockzoo.load(reference.model.name_or_path)), tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    options = {"max_new_tokens": 14, "threshold": 0.07}
    (job,) = finished(engine, build(TEXT[:9], **options))
    assert model.generate(input_ids=torch.tensor([TEXT[:9]]), **options)[0, 9:].tolist() == job.result.token_ids


def test_an_answer_that_ran_on_past_its_stop_string_leaves_no_wrong_state(served):
    engine, build, reference = served("qwen3.5", "joint")
    prompt = TEXT[60:82]
    (whole,) = finished(engine, build(prompt, max_new_tokens=30))
    for stop in {letter for letter in whole.result.text if letter.isascii()}:
        engine.scheduler.resize(engine.scheduler.sizes, keeps_pages=False)
        (cut,) = finished(engine, build(prompt, max_new_tokens=30, stop=[stop]))
        history = prompt + cut.result.token_ids + TEXT[:2]
        (second,) = finished(engine, build(history, max_new_tokens=3))
        assert second.reused and second.result.token_ids == reference.generate(history, 3)
