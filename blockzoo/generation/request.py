"""From a prompt to a request: its token ids, checked against the model's context. No weights are needed."""

import logging
from typing import NamedTuple

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.settings import grid_of
from blockzoo.data.formats import Chat
from blockzoo.data.prompts import Prompt, encode_prompt
from blockzoo.errors import BlockzooError
from blockzoo.options.generation import SamplingOptions

log = logging.getLogger(__name__)

DEFAULT_NEW_TOKENS = 256


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int
    number: int  # its place among all prompts, which fixes its random numbers whatever the batch
    options: SamplingOptions


class RequestBuilder:
    def __init__(self, metadata: CheckpointMetadata, options: SamplingOptions) -> None:
        self._metadata, self._options = metadata, options
        self.raw = options.raw or metadata.tokenizer.template is None
        if self.raw and not options.raw:
            log.info("The model has no chat template, so a prompt is continued as it is.")

    def build(self, prompt: Prompt | Chat, number: int) -> Request:
        ids = encode_prompt(self._metadata.tokenizer, prompt, raw=self.raw)
        if len(ids) < (shortest := max(grid_of(self._metadata.diffusion).offset, 1)):
            raise BlockzooError(f"The prompt has {len(ids)} tokens, and this model needs {shortest}. Give more text.")
        context = self._metadata.config.max_position_embeddings
        room = context - len(ids)
        new_tokens = self._options.max_new_tokens or min(DEFAULT_NEW_TOKENS, room)
        if not 0 < new_tokens <= room:
            fix = f"Use --max-new-tokens {room} or less." if room > 0 else "Shorten the prompt."
            raise BlockzooError(f"The prompt takes {len(ids)} of the {context} tokens in the model's context. {fix}")
        return Request(ids, new_tokens, number, self._options)
