"""From requests to text: open a model with its decoder, and run the requests through an engine."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from blockzoo.checkpoints.diffusion import open_checkpoint
from blockzoo.checkpoints.heads.stored import StoredHead, open_head, own_head
from blockzoo.checkpoints.load import for_inference
from blockzoo.checkpoints.metadata import Source
from blockzoo.errors import BlockzooError
from blockzoo.generation.decoders.block import BlockDecoder
from blockzoo.generation.decoders.policy import FORCED_DRAFTS, DefaultSchedule, NamedSchedule, Policy
from blockzoo.generation.decoders.speculative import SpeculativeDecoder
from blockzoo.generation.decoders.tree import TreeDecoder
from blockzoo.generation.drafters.base import Drafter
from blockzoo.generation.drafters.choice import choose_drafter
from blockzoo.generation.engine.engine import Engine, EngineSettings
from blockzoo.generation.engine.job import Job
from blockzoo.generation.engine.runner import Runner
from blockzoo.generation.request import Request, RequestBuilder
from blockzoo.generation.results import Generation, Update
from blockzoo.generation.sampling.unmasking import choose_rule
from blockzoo.models.base import Model
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.generation import DEFAULT_TREE_SIZE, DraftOptions, SamplingOptions
from blockzoo.options.keywords import Keywords
from blockzoo.options.model import DiffusionOptions, HubOptions, MeshOptions, TemplateOptions, WeightOptions

_BATCHES_AHEAD = 16  # are read before the oldest answer is given, so that a long one leaves no row empty


class GenerationSetup:
    """The quick half of generating. It checks the options and builds requests, so mistakes show before weights load."""

    def __init__(self, model: Model | Source, keywords: Keywords) -> None:
        self._model = model
        self._keywords = keywords
        metadata = open_checkpoint(model, keywords[DiffusionOptions], keywords[HubOptions].revision)
        self.metadata = metadata.with_chat_template(keywords[TemplateOptions].chat_template)
        draft = keywords[DraftOptions].draft
        self._schedule = keywords[DraftOptions].schedule
        if draft is not None:
            self._head: StoredHead | None = open_head(draft, self.metadata)
        else:
            self._head = None if self._schedule == "plain" else own_head(self.metadata)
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
        mesh = self._keywords[MeshOptions].mesh
        quantize = self._keywords[WeightOptions].quantize
        model = for_inference(self._model, self.metadata, mesh, "tensor", only_decodes=True, quantize=quantize)
        if not isinstance(model, LanguageModel):
            raise BlockzooError("This model has no KV cache, so it cannot generate. Load it with blockzoo.load.")
        return model

    def generator(self, model: LanguageModel, *, uses_all_drafts: bool = False) -> "Generator":
        """`model` is what `load_model` returned."""
        options = self._keywords[SamplingOptions]
        runner = self.runner(model, guides=bool(self.requests.grammar), uses_all_drafts=uses_all_drafts)
        settings = EngineSettings(
            batch_size=options.batch_size, prefix_cache=options.prefix_cache, kv_cache=options.kv_cache
        )
        return Generator(Engine(runner, self.metadata.tokenizer, settings))

    def runner(self, model: LanguageModel, *, guides: bool, uses_all_drafts: bool = False) -> Runner:
        """Pick the decoder and its policy. If it `guides`, requests may bring a grammar."""
        drafter = self._drafter
        drafting_model = self._head.attached(model) if self._head else model  # this refuses a wrong base
        if self._schedule == "plain" or model.diffusion or not (drafter or guides):
            return Runner(model, Policy(BlockDecoder(self._rule)))
        if drafter is None:
            return Runner(model, DefaultSchedule(SpeculativeDecoder(Drafter(FORCED_DRAFTS), "plain"), model.backend))
        schedule = self._schedule or model.backend.draft_schedule
        if schedule == "tree":
            size = self._keywords[DraftOptions].tree_size or DEFAULT_TREE_SIZE
            return Runner(drafting_model, NamedSchedule(TreeDecoder(drafter, size=size)))
        if self._schedule or uses_all_drafts:
            return Runner(drafting_model, NamedSchedule(SpeculativeDecoder(drafter, schedule)))
        return Runner(drafting_model, DefaultSchedule(SpeculativeDecoder(drafter.fastest(), schedule), model.backend))


class Generator:
    """Drives an engine in the caller's thread."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.runner = engine.runner

    @property
    def seconds(self) -> float:
        return self.engine.seconds

    def answer(self, requests: Iterable[Request]) -> Iterator[Generation]:
        """The answers, in the order of the requests."""
        engine = self.engine
        batch_size = engine.settings.batch_size
        waiting = iter(requests)
        jobs = deque[Job]()
        try:
            while True:
                jobs += map(engine.submit, islice(waiting, _BATCHES_AHEAD * batch_size - len(jobs)))
                if not (batch := list(islice(jobs, batch_size))):
                    return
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

    def stream(self, request: Request) -> Iterator[Update]:
        """An update after the prefill, and one after each step."""
        job = self.engine.submit(request, streams=True)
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
