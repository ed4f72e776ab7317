"""From a prompt to a request: its token ids, checked against the model's context. No weights are needed."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.contracts.settings import grid_of
from blockzoo.data.prompts import Prompt, as_chat, encode_prompt, lead_of
from blockzoo.data.rows.formats import Chat
from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError, some
from blockzoo.generation.generation_config import resolve_sampling
from blockzoo.generation.parsing.formats import answer_format, tools_of
from blockzoo.generation.parsing.parser import ExpectedAnswer
from blockzoo.generation.sampling.grammar import Grammar
from blockzoo.options.generation import DEFAULT_NEW_TOKENS, SamplingOptions

log = logging.getLogger(__name__)

_TAIL = 48  # tokens at a prompt's end, which show whether it opens a block of reasoning


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int
    number: int  # its place among all prompts, which fixes its random numbers whatever the batch
    options: SamplingOptions
    grammar: Grammar | None = None
    lead: str = ""  # if the answer starts with this, that belongs to the prompt's template and not to the text
    expected: ExpectedAnswer | None = None  # of a chat, whose answer is parsed
    scores_prompt: bool = False  # its job gets the log-probabilities of the prompt's tokens; for a causal model

    @property
    def end(self) -> int:
        return len(self.prompt) + self.new_tokens


class EncodedPrompt(NamedTuple):
    ids: list[int]
    lead: str = ""
    expected: ExpectedAnswer | None = None

    @classmethod
    def of(
        cls, tokenizer: Tokenizer, prompt: Prompt | Chat, *, raw: bool, variables: Mapping[str, Any] = {}
    ) -> "EncodedPrompt":
        """The chat template gets the `variables`, and those of the chat itself over them."""
        if (chat := as_chat(prompt, raw=raw)) is None:
            return cls(encode_prompt(tokenizer, prompt, raw=True))
        others = dict(variables)
        if "tools" in others:
            chat = replace(chat, variables={"tools": others.pop("tools")} | chat.variables)
        form = answer_format(tokenizer)
        ids = encode_prompt(tokenizer, form.as_rendered(chat), raw=False, variables=others)
        tools = tools_of(chat)
        block = ExpectedAnswer.block_after(tokenizer.decode_after(ids[-_TAIL:]), form.reasoning)
        expected = ExpectedAnswer(form.reasoning, block, form.calls if tools else (), tools)
        return cls(ids, lead_of(tokenizer, chat, raw=False), expected)


class RequestBuilder:
    def __init__(self, metadata: CheckpointMetadata, options: SamplingOptions) -> None:
        self._metadata = metadata
        self._options = resolve_sampling(metadata, options)
        self._asked_tokens = options.max_new_tokens  # this count must fit, while a default shrinks to the room left
        self.variables: dict[str, Any] = options.chat_template_kwargs or {}
        if self.variables:
            self._check_variables()
        if options.tools:
            metadata.tokenizer.require_template()
            answer_format(metadata.tokenizer).require_calls()
            self.variables = self.variables | {"tools": options.tools}
        self.raw = options.raw or metadata.tokenizer.template is None
        if metadata.tokenizer.template and not self.raw:
            metadata.tokenizer.template.prepare()
        schema = options.json_schema
        vocab_size = metadata.config.vocab_size
        self.grammar = None if schema is None else Grammar.of_schema(schema, metadata.tokenizer, vocab_size)
        if self.raw and not options.raw:
            log.info("The model has no chat template, so a prompt is continued as it is.")

    def encode(self, prompt: Prompt | Chat) -> EncodedPrompt:
        return EncodedPrompt.of(self._metadata.tokenizer, prompt, raw=self.raw, variables=self.variables)

    def build(self, prompt: Prompt | Chat | EncodedPrompt, number: int) -> Request:
        ids, lead, expected = prompt if isinstance(prompt, EncodedPrompt) else self.encode(prompt)
        if expected and self.grammar:  # the whole answer is JSON
            expected = expected._replace(block="closed")
        if len(ids) < (shortest := max(grid_of(self._metadata.diffusion).offset, 1)):
            raise BlockzooError(f"The prompt has {len(ids)} tokens, and this model needs {shortest}. Give more text.")
        context = self._metadata.config.longest_input
        room = context - len(ids)
        new_tokens = self._asked_tokens or min(self._options.max_new_tokens or DEFAULT_NEW_TOKENS, room)
        if not 0 < new_tokens <= room:
            self._metadata.config.require_rope_for(len(ids) + max(new_tokens, 1), "The prompt with its answer")
            fix = f"Use --max-new-tokens {room} or less." if room > 0 else "Shorten the prompt."
            raise BlockzooError(f"The prompt takes {len(ids)} of the {context} tokens in the model's context. {fix}")
        return Request(ids, new_tokens, number, self._options, self.grammar, lead, expected)

    def _check_variables(self) -> None:
        source = self._metadata.source
        tokenizer = self._metadata.tokenizer
        if tokenizer.template is None:
            raise BlockzooError(f"{source} has no chat template to take --chat-template-kwargs. Leave it out.")
        if unread := tokenizer.unread_variables(self.variables):
            log.warning("The chat template never reads %s of --chat-template-kwargs. Check the spelling.", some(unread))
