"""The engine for a model that is being trained: its weights change between calls, and its programs do not."""

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.generation.decoders.base import Decoder
from blockzoo.generation.decoders.block import BlockDecoder
from blockzoo.generation.decoders.policy import Policy
from blockzoo.generation.decoders.speculative import SpeculativeDecoder
from blockzoo.generation.drafters.choice import choose_drafter
from blockzoo.generation.engine.engine import Engine, EngineSettings
from blockzoo.generation.engine.runner import Runner
from blockzoo.generation.generator import Generator
from blockzoo.generation.request import Request
from blockzoo.generation.results import Generation
from blockzoo.generation.sampling.unmasking import choose_rule
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.generation import SamplingOptions


class TrainingSampler:
    """Answers prompts with a step's weights. Nothing depends on earlier calls, so a resumed run repeats exactly."""

    def __init__(
        self, metadata: CheckpointMetadata, options: SamplingOptions, longest: int, *, has_soft_threshold: bool = False
    ) -> None:
        """`longest` is the most tokens that any prompt and its answer will have."""
        self._metadata = metadata
        self._options = options
        self._longest = longest
        self._has_soft_threshold = has_soft_threshold
        self._runner: Runner | None = None

    def __call__(self, model: LanguageModel, requests: list[Request]) -> list[Generation]:
        model = model.with_backend(model.backend.without_gradients())
        if self._runner is None:
            self._runner = Runner(model, Policy(self._decoder(model)))
        else:
            self._runner.load(model)
        rows = max(model.backend.rollout_slots // self._runner.policy.decoder.room(model.grid), 1)
        # The engine is new, since its prefix cache holds for one set of weights. A group shares its prompt through it.
        settings = EngineSettings(batch_size=rows, prefix_cache=self._options.prefix_cache, min_length=self._longest)
        engine = Engine(self._runner, self._metadata.tokenizer, settings)
        try:
            return list(Generator(engine).answer(requests))
        finally:
            self._runner.unload()

    def _decoder(self, model: LanguageModel) -> Decoder:
        if drafter := choose_drafter(self._metadata, None):
            return SpeculativeDecoder(drafter, model.backend.draft_schedule)
        # A rule that sees the draws keeps mostly likely ones, and a policy gradient over those would be biased.
        rule = choose_rule(self._metadata, self._options)
        return BlockDecoder(rule, picks_before_drawing=True, has_soft_threshold=self._has_soft_threshold)
