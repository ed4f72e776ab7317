"""From requests to text: open a model with its decoder, and run the requests through an engine."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from blockzoo.checkpoints.diffusion import open_checkpoint
from blockzoo.checkpoints.heads.stored import open_head
from blockzoo.checkpoints.load import for_inference
from blockzoo.checkpoints.metadata import Source
from blockzoo.checkpoints.tensors.description import count_parameters
from blockzoo.errors import BlockzooError
from blockzoo.generation import planner
from blockzoo.generation.decoders.block import BlockDecoder
from blockzoo.generation.decoders.speculative import SpeculativeDecoder
from blockzoo.generation.drafters.base import Drafter
from blockzoo.generation.drafters.choice import choose_drafter
from blockzoo.generation.engine.engine import Engine
from blockzoo.generation.engine.job import Generation, Job, Update
from blockzoo.generation.engine.runner import Runner
from blockzoo.generation.pass_costs import PassCosts
from blockzoo.generation.request import Request, RequestBuilder
from blockzoo.generation.sampling.unmasking import choose_rule
from blockzoo.models.base import Model
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.generation import DraftOptions, SamplingOptions
from blockzoo.options.keywords import Keywords
from blockzoo.options.model import DiffusionOptions, HubOptions, MeshOptions, WeightOptions

_FORCED_DRAFTS = 3  # with the newest token, they make a pass of four slots, which costs little more than one of one
_BATCHES_AHEAD = 16  # are read before the oldest answer is given, so that a long one leaves no row empty


class GenerationSetup:
    """The quick half of generating. It checks the options and builds requests, so mistakes show before weights load."""

    def __init__(self, model: Model | Source, keywords: Keywords) -> None:
        self._model, self._keywords = model, keywords
        self.metadata = open_checkpoint(model, keywords[DiffusionOptions], keywords[HubOptions].revision)
        draft = keywords[DraftOptions].draft
        self._head = None if draft is None else open_head(draft, self.metadata)
        self._schedule = keywords[DraftOptions].schedule
        self._drafter = choose_drafter(self.metadata, self._head)
        self.can_draft = self._drafter is not None
        if self._schedule not in (None, "plain") and not self.can_draft:
            raise BlockzooError(
                "--schedule is for a model that drafts: one trained with --objective joint, or one with a draft head. "
                "Add --draft, or leave it out."
            )
        self._rule = choose_rule(self.metadata, keywords[SamplingOptions])
        self.requests = RequestBuilder(self.metadata, keywords[SamplingOptions])

    def load_model(self) -> LanguageModel:
        mesh, quantize = self._keywords[MeshOptions].mesh, self._keywords[WeightOptions].quantize
        model = for_inference(self._model, self.metadata, mesh, "tensor", only_decodes=True, quantize=quantize)
        if not isinstance(model, LanguageModel):
            raise BlockzooError("This model has no KV cache, so it cannot generate. Load it with blockzoo.load.")
        return model

    def generator(self, model: LanguageModel, *, plans: bool = True) -> "Generator":
        """`model` is what `load_model` returned."""
        options, runner = (
            self._keywords[SamplingOptions],
            self.runner(model, plans=plans, guides=bool(self.requests.grammar)),
        )
        return Generator(Engine(runner, self.metadata.tokenizer, options.batch_size, options.prefix_cache))

    def runner(self, model: LanguageModel, *, plans: bool, guides: bool) -> Runner:
        """This is where a decoder is picked. If it `guides`, requests may bring a grammar.

        Without a --schedule, it `plans` the drafting by the clock, or else takes the backend's schedule.
        """
        drafter = self._drafter
        drafting_model = self._head.attached(model) if self._head else model  # this refuses a wrong base
        if self._schedule == "plain" or model.diffusion or not (drafter or guides):
            return Runner(model, BlockDecoder(self._rule))
        if drafter is None:
            return Runner(model, SpeculativeDecoder(Drafter(_FORCED_DRAFTS), "plain"))
        plans = plans and not self._schedule and count_parameters(model) >= planner.MIN_PARAMETERS
        decoder = SpeculativeDecoder(
            drafter.fastest() if plans else drafter, self._schedule or model.backend.draft_schedule
        )
        runner = Runner(drafting_model, decoder)
        if plans:
            costs_for = partial(PassCosts, runner.model, max_logits=1 + 2 * drafter.draft_count)
            runner.planner = planner.Planner(decoder, costs_for)
        return runner


class Generator:
    """It drives an engine in the caller's thread."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.runner = engine, engine.runner

    @property
    def seconds(self) -> float:
        return self.engine.seconds

    def answer(self, requests: Iterable[Request]) -> Iterator[Generation]:
        """The answers, in the order of the requests."""
        engine, waiting, jobs = self.engine, iter(requests), deque[Job]()
        try:
            while True:
                jobs += map(engine.submit, islice(waiting, _BATCHES_AHEAD * engine.batch_size - len(jobs)))
                if not (batch := list(islice(jobs, engine.batch_size))):
                    return
                engine.keeps_pages = engine.keeps_pages or len(jobs) > 1
                while not all(job.result for job in batch):
                    self._step()
                seconds = max(job.ended for job in batch) - min(job.started for job in batch)
                for job in batch:
                    jobs.popleft()
                    assert job.result
                    yield replace(job.result, seconds=seconds)
        finally:
            for job in jobs:
                engine.cancel(job)

    def stream(self, request: Request, *, is_last: bool = False) -> Iterator[Update]:
        """An update after the prefill, and one after each step. If no request follows, its prefix is not kept."""
        job, self.engine.keeps_pages = self.engine.submit(request, streams=True), not is_last
        try:
            while not job.result:
                if self._step():
                    yield job.update()
        finally:
            self.engine.cancel(job)

    def _step(self) -> list[Job]:
        advanced = self.engine.step()
        for job in advanced:
            if job.error:
                raise job.error
        return advanced
