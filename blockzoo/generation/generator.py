"""From requests to text: open a model with its decoder, batch the requests, and detokenize the answers."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

from blockzoo.checkpoints.diffusion import open_checkpoint
from blockzoo.checkpoints.heads import open_head
from blockzoo.checkpoints.load import for_inference
from blockzoo.checkpoints.metadata import CheckpointMetadata, Source
from blockzoo.checkpoints.tensors import count_parameters
from blockzoo.contracts.settings import grid_of
from blockzoo.data.tokenizer import TextStream
from blockzoo.errors import BlockzooError
from blockzoo.generation import planner
from blockzoo.generation.decoders.block import BlockDecoder
from blockzoo.generation.decoders.speculative import SpeculativeDecoder
from blockzoo.generation.drafters.choice import choose_drafter
from blockzoo.generation.pass_costs import PassCosts
from blockzoo.generation.request import Request, RequestBuilder
from blockzoo.generation.runner import Runner, Snapshot
from blockzoo.models.base import Model
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.generation import DraftOptions, SamplingOptions
from blockzoo.options.keywords import Keywords
from blockzoo.options.model import DiffusionOptions, HubOptions, MeshOptions, WeightOptions


@dataclass(frozen=True, kw_only=True)
class Generation:
    text: str  # without the stop token
    token_ids: list[int]  # ends with the stop id, if one was written
    prompt_token_ids: list[int]
    forwards: int  # passes after the prefill, while this row was unfinished
    seconds: float  # of its whole batch, prefill included and compiling left out
    stopped: bool  # by a stop id, and not by the length limit


@dataclass(frozen=True, kw_only=True)
class Update:
    text: str  # what is new since the last update; all updates together give the whole text
    canvas: list[str | None]  # the rest of the current block: each slot's token, or None while it is masked
    result: Generation | None  # in the last update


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
        self.requests = RequestBuilder(self.metadata, keywords[SamplingOptions])

    def load_model(self) -> LanguageModel:
        mesh, quantize = self._keywords[MeshOptions].mesh, self._keywords[WeightOptions].quantize
        model = for_inference(self._model, self.metadata, mesh, "tensor", only_decodes=True, quantize=quantize)
        if not isinstance(model, LanguageModel):
            raise BlockzooError("This model has no KV cache, so it cannot generate. Load it with blockzoo.load.")
        return model

    def generator(self, model: LanguageModel, *, plans: bool = True) -> "Generator":
        """`model` is what `load_model` returned. This is where a decoder is picked for it.

        Without a --schedule, it `plans` the drafting by the clock, or else takes the backend's schedule.
        """
        drafter, stop_ids = self._drafter, self.metadata.tokenizer.stop_ids
        drafting_model = self._head.attached(model) if self._head else model  # this refuses a wrong base
        if drafter is None or self._schedule == "plain":
            runner = Runner(model, BlockDecoder(), stop_ids)
        else:
            plans = plans and not self._schedule and count_parameters(model) >= planner.FEWEST_PARAMETERS
            schedule = self._schedule or model.backend.draft_schedule
            decoder = SpeculativeDecoder(drafter.fastest() if plans else drafter, schedule)
            runner = Runner(drafting_model, decoder, stop_ids)
            if plans:
                costs_for = partial(PassCosts, runner.model, most_logits=1 + 2 * drafter.draft_count)
                runner.planner = planner.Planner(decoder, costs_for)
        return Generator(runner, self.metadata, self._keywords[SamplingOptions].batch_size)


class Generator:
    def __init__(self, runner: Runner, metadata: CheckpointMetadata, batch_size: int) -> None:
        self.runner, self._batch_size = runner, batch_size
        self.seconds = 0.0  # of all the batches that `answer` has decoded
        self._tokenizer, self._block_size = metadata.tokenizer, grid_of(metadata.diffusion).block_size

    def answer(self, requests: Iterable[Request]) -> Iterator[Generation]:
        """The answers, in the order of the requests."""
        waiting, batch_size = iter(requests), 0
        while batch := list(islice(waiting, self._batch_size)):
            batch_size = max(batch_size, len(batch))  # a short last batch keeps the shape that is compiled
            rows = sorted(batch, key=lambda request: len(request.prompt))  # neighbours are prefilled together
            last = deque(self.runner.decode(rows, batch_size), maxlen=1)[0]
            self.seconds += last.seconds
            yield from (self._result(request, last, rows.index(request)) for request in batch)

    def stream(self, request: Request) -> Iterator[Update]:
        """An update after the prefill, and one after each step."""
        text_stream, shown, position = TextStream(self._tokenizer, request.prompt), 0, len(request.prompt)
        for snapshot in self.runner.decode([request], 1, streams=True):
            sequences = snapshot.sequences
            if not sequences.unfinished[0]:
                result = self._result(request, snapshot, 0)
                yield Update(text=result.text[shown:], canvas=[], result=result)
                return
            tokens, is_open = sequences.tokens[0], sequences.is_open[0]
            first_open = int(is_open.argmax())
            text = text_stream.add(tokens[position:first_open].tolist())
            shown, position = shown + len(text), first_open
            slots = range(first_open, min(sequences.start[0] + self._block_size, sequences.end[0]))
            canvas = [None if is_open[slot] else self._tokenizer.decode([int(tokens[slot])]) for slot in slots]
            yield Update(text=text, canvas=canvas, result=None)

    def _result(self, request: Request, snapshot: Snapshot, row: int) -> Generation:
        sequences = snapshot.sequences
        ids = sequences.tokens[row, len(request.prompt) : sequences.end[row]].tolist()
        stopped = ids[-1] in self._tokenizer.stop_ids
        return Generation(
            text=self._tokenizer.decode_after(request.prompt, ids[:-1] if stopped else ids),
            token_ids=ids,
            prompt_token_ids=request.prompt,
            forwards=int(sequences.forwards[row]),
            seconds=snapshot.seconds,
            stopped=stopped,
        )
