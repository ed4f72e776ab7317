"""The time of a decoding pass, through the engine that `generate` uses.

Untrained drafts pass only by chance, so it is the time of a pass that carries over to a real model.
"""

import time

import measuring
import numpy as np

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.settings import SelfDraftSettings
from blockzoo.generation.generator import GenerationSetup
from blockzoo.options.generation import GENERATION_GROUPS
from blockzoo.options.keywords import Keywords
from gpu_check import profile
from gpu_check.models import with_random_weights


def random_model(folder, backend):
    return with_random_weights(CheckpointMetadata.read(folder).build(backend.for_weights_in("bfloat16")), "bfloat16")


class Decoding:
    """With k `drafts`, a joint model's fused pass has (k + 1) ** 2 slots. Without, it decodes plainly.

    With a `tree_size`, a narrow pass that drafts takes turns with one that verifies the tree.
    """

    def __init__(self, model, prompt_length, new_tokens, *, drafts=0, tree_size=None, rows=1):
        settings = SelfDraftSettings(slots=drafts, mask_token_id=measuring.MASK_ID) if drafts else None
        model = model.with_backend(model.backend)
        model.origin = model.origin.with_self_draft(settings)
        model.origin.tokenizer.stop_ids = (model.config.vocab_size,)  # never written, so answers have their full length
        options = {"schedule": "tree" if tree_size else "fused" if drafts else "plain", "tree_size": tree_size}
        options |= {"max_new_tokens": new_tokens}
        setup = GenerationSetup(model, Keywords(options | {"batch_size": rows, "prefix_cache": 0}, *GENERATION_GROUPS))
        prompts = [[40 + (row + at) % 200 for at in range(prompt_length)] for row in range(rows)]
        self._requests = [setup.requests.build(prompt, number) for number, prompt in enumerate(prompts)]
        self.generator = setup.generator(model)

    def answers(self):
        return list(self.generator.answer(self._requests))

    def timed(self):
        """The better of two runs: its seconds a pass, with the prompts' time spread over those, and tokens a second."""
        seconds = []
        for _ in range(2):
            started, answers = time.perf_counter(), self.answers()
            seconds.append(time.perf_counter() - started)
        passes, tokens = 1 + max(x.forwards for x in answers), sum(len(x.token_ids) for x in answers)
        return min(seconds) / passes, tokens / min(seconds), passes


def measure(folder, cases, backend, sizes, report):
    """The first case must be plain decoding."""
    model, plain_seconds = random_model(folder, backend), None
    by_case = {"plain": {}, "16 slots": {"drafts": 3}, "64 slots": {"drafts": 7}, "batch": {"rows": sizes.batch}}
    by_case["tree of 63"] = {"drafts": 7, "tree_size": 63}
    for case in cases:
        started, options = time.perf_counter(), by_case[case]
        work = f"batch {sizes.batch}" if case == "batch" else case
        decoding = Decoding(model, sizes.prompt_length, sizes.new_tokens, **options)
        decoding.answers()
        first = time.perf_counter() - started - decoding.generator.seconds
        seconds, speed, passes = decoding.timed()
        plain_seconds = plain_seconds or seconds
        result = f"{1e3 * seconds:.2f} ms a pass, {seconds / plain_seconds:.2f} plain passes, {first:.0f} s to compile"
        result += ", as the mean of a pass that drafts and one that verifies" * ("tree_size" in options)
        report(work := f"{folder.name}, {work}", result, speed=None if "drafts" in options else speed)
        profile.report_on(report, work, decoding.answers, passes)


def check(folder, backend, report):
    """In float32, each decoder's tokens must be those that a pass without a cache finds likeliest."""
    model = with_random_weights(CheckpointMetadata.read(folder).build(backend.for_weights_in("float32")), "float32")
    for work, options in {"plain": {}, "tree": {"drafts": 2, "tree_size": 7}}.items():
        answers = Decoding(model, 70, 12, rows=2, **options).answers()
        rows = np.array([answer.prompt_token_ids + answer.token_ids for answer in answers])
        logits = np.asarray(model(rows))[:, 69:-1]
        regret = logits.max(-1) - np.take_along_axis(logits, rows[:, 70:, None], -1)[..., 0]
        error = regret.max() / logits.std()
        report(f"Paged and recurrent decoding, {work}", f"error {error:.1e}", failed=not error < 1e-3)
