"""The class that lm-eval calls. Its base class splits the tokens between a context and its continuation."""

import dataclasses
import logging
from collections.abc import Sequence
from functools import cached_property
from itertools import islice
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from blockzoo import __version__
from blockzoo.checkpoints.load import load_weights
from blockzoo.checkpoints.metadata import Source
from blockzoo.checkpoints.tensors.description import count_parameters
from blockzoo.checkpoints.tensors.reader import WeightReader
from blockzoo.contracts.settings import grid_of
from blockzoo.data.rows.messages import Message
from blockzoo.errors import BlockzooError
from blockzoo.generation.generator import GenerationSetup, Generator
from blockzoo.integrations.lm_eval.answers import AnswerRules
from blockzoo.integrations.lm_eval.arguments import read_arguments
from blockzoo.integrations.lm_eval.layouts import BoundLayout, CausalLayout, Layout, Pair
from blockzoo.integrations.lm_eval.scoring import score
from blockzoo.integrations.lm_eval.text import Encoder, render
from blockzoo.models.base import Model
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.model import MeshOptions, WeightOptions
from blockzoo.sharding.mesh import make_mesh

log = logging.getLogger(__name__)


@register_model("blockzoo")
class BlockzooLM(TemplateLM):
    """A blockzoo model for lm-eval. `pretrained`, or `model`, is a Hub id, a folder or a loaded model.

    docs/reference/interface.md lists the other arguments. The weights load at the first request, so a task's
    mistakes show early.
    """

    def __init__(
        self, pretrained: Model | Source | None = None, *, model: Model | Source | None = None, **arguments: Any
    ) -> None:
        super().__init__()
        sources = [source for source in (pretrained, model) if source is not None]
        if len(sources) != 1:
            raise BlockzooError("Name one model, as in --model_args pretrained=HuggingFaceTB/SmolLM2-135M-Instruct.")
        self._arguments, self._options = read_arguments(arguments)
        if isinstance(sources[0], Model) and self._arguments.dtype != "auto":
            raise BlockzooError("A loaded model has its weights already. Pass the dtype to blockzoo.load instead.")
        self._setup = GenerationSetup(sources[0], self._options)
        self._metadata = self._setup.metadata
        self._encoder = Encoder(self._metadata.tokenizer, self._arguments)

        context = self._metadata.config.longest_input
        diffusion = self._metadata.diffusion
        self.max_length = self._arguments.max_length or context
        if not 2 <= self.max_length <= context:
            raise BlockzooError(f"max_length is {self.max_length}, which this model cannot take. Use 2 to {context}.")
        # A causal model predicts one token past its input, while a canvas needs a position for each.
        self._max_tokens = self.max_length if diffusion else self.max_length + 1
        self._layout: Layout = (
            BoundLayout(diffusion, self._arguments.samples, self._arguments.seed) if diffusion else CausalLayout()
        )

    @property
    def eot_token_id(self) -> int:
        return self._metadata.tokenizer.eos_id

    @property
    def prefix_token_id(self) -> int:
        return self._encoder.prefix_id

    @property
    def tokenizer_name(self) -> str:
        return self._metadata.source.replace("/", "__")

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        return self._encoder.encode(string, add_special_tokens)

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """The template's text, which lm-eval records."""
        if not chat_template:
            return None
        if chat_template not in (True, "default"):
            raise BlockzooError(f"The template {chat_template!r} cannot be chosen. Give --apply_chat_template no name.")
        return self._metadata.tokenizer.require_template()._source(self._arguments.template_variables)

    def apply_chat_template(self, chat_history: Sequence[Message], add_generation_prompt: bool = True) -> str:
        template = self._metadata.tokenizer.require_template()
        variables = self._arguments.template_variables
        return render(template, chat_history, variables, continues=not add_generation_prompt)

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        by_kwargs = {repr(request.args[1]): request.args[1] for request in requests}
        known = {key: AnswerRules(self._metadata, self._arguments, self.max_length, x) for key, x in by_kwargs.items()}
        rules = [known[repr(request.args[1])] for request in requests]
        prompts = [self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests]
        _note_cuts(sum(len(prompt) > rule.prompt_room for prompt, rule in zip(prompts, rules, strict=True)))
        # A batch pays for its longest prompt, and a lack of memory should show at once.
        order = sorted(range(len(requests)), key=lambda index: -len(prompts[index]))
        built = [rules[index].request(prompts[index], index) for index in order]
        texts = [""] * len(requests)
        answers = tqdm(self._generator.answer(built), total=len(built), desc="Generating", disable=disable_tqdm)
        for index, generation in zip(order, answers, strict=True):
            texts[index] = rules[index].text(generation)
            self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
        return texts

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        documents = [self._windows(request.args[0]) for request in requests]
        scores = iter(self._score([pair for windows in documents for pair in windows], disable_tqdm))
        return [sum((total for total, _ in islice(scores, len(windows))), 0.0) for windows in documents]

    def get_model_info(self) -> dict[str, Any]:
        """Facts about the model, which lm-eval adds to the `config` of its results."""
        metadata = self._metadata
        return {
            "blockzoo_version": __version__,
            "model_num_parameters": count_parameters(metadata.build()),
            "model_revision": metadata.revision or "main",
            "model_sha": metadata.folder.name if metadata.hub_id else "",
            "max_length": self.max_length,
            "block_diffusion": metadata.diffusion and dataclasses.asdict(metadata.diffusion),
            "loglikelihood": self._layout.likelihood,
        }

    def _loglikelihood_tokens(
        self, requests: list[tuple[tuple[str, str], list[int], list[int]]], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        pairs = []
        cuts = 0
        for (_text, choice), context, continuation in requests:
            room = self._max_tokens - len(continuation)
            if not continuation:
                raise BlockzooError(
                    f"The continuation {choice!r} adds no token to its context. Set the task's target_delimiter."
                )
            if room < 1:
                raise BlockzooError(
                    f"A continuation of {len(continuation)} tokens does not fit a max_length of {self.max_length}. "
                    "Raise that, or shorten the task's targets."
                )
            cuts += len(context) > room
            pairs.append(Pair(context[-room:] or [self.prefix_token_id], continuation))
        _note_cuts(cuts)
        return self._score(pairs, disable_tqdm)

    def _windows(self, text: str) -> list[Pair]:
        windows = get_rolling_token_windows(self.tok_encode(text), self.prefix_token_id, self._max_tokens - 1, 1)
        return [Pair(*make_disjoint_window(window)) for window in windows]

    def _score(self, pairs: list[Pair], quiet: bool) -> list[tuple[float, bool]]:
        offset = grid_of(self._metadata.diffusion).offset
        if any(len(pair.context) < offset for pair in pairs):
            raise BlockzooError(f"This model needs a context of {offset} tokens. Use a task with longer contexts.")
        if self._metadata.diffusion:
            log.warning(
                "%s is a block-diffusion model, so each log-likelihood is only the %s. "
                "Perplexities come out too high, and cannot be compared with a causal model's.",
                self._metadata.source,
                self._layout.likelihood,
            )
        return score(self._model, self._layout, pairs, quiet=quiet)

    @cached_property
    def _model(self) -> LanguageModel:
        if (dtype := self._arguments.dtype) == "auto":
            return self._setup.load_model()
        mesh = make_mesh(self._options[MeshOptions].mesh, "tensor")
        quantize = self._options[WeightOptions].quantize
        return load_weights(WeightReader(self._metadata), dtype, mesh, quantize=quantize)

    @cached_property
    def _generator(self) -> Generator:
        return self._setup.generator(self._model)


def _note_cuts(count: int) -> None:
    if count:
        log.warning("%d contexts do not fit max_length, and lose their first tokens.", count)
