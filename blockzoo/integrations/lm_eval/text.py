"""From chats to text and from text to token ids, by the rules of lm-eval's `hf` backend."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from blockzoo.data.chat.template import ChatTemplate, RefusedMessages
from blockzoo.data.rows.messages import Message
from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError
from blockzoo.integrations.lm_eval.arguments import Arguments

log = logging.getLogger(__name__)

_END_MARK = "BLOCKZOO_END_OF_MESSAGE"


class Encoder:
    def __init__(self, tokenizer: Tokenizer, arguments: Arguments) -> None:
        self._tokenizer = tokenizer
        self._adds_bos = arguments.add_bos_token
        bos = tokenizer.special_tokens.get("bos_token")
        self._bos = tokenizer.encode(bos, add_special_tokens=False) if bos else []
        chosen = self._bos if arguments.prefix_token_id is None else tokenizer.checked([arguments.prefix_token_id])
        self.prefix_id = chosen[0] if chosen else tokenizer.eos_id  # stands in for an empty context
        self._prefix = tokenizer.decode([self.prefix_id])

    def encode(self, text: str, add_special_tokens: bool | None = None) -> list[int]:
        """Tokenizes a text. By default, one that starts with the prefix token, as a rendered chat does, gets no BOS."""
        if add_special_tokens is None:
            add_special_tokens = self._adds_bos is not False and not text.startswith(self._prefix)
        if add_special_tokens and self._adds_bos:
            return self._bos + self._tokenizer.encode(text, add_special_tokens=False)
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)


def render(template: ChatTemplate, chat: Sequence[Message], variables: Mapping[str, Any], *, continues: bool) -> str:
    """The chat as a prompt. If it `continues`, the last message is left open, as a task's `gen_prefix` needs."""
    try:
        if continues:
            return _left_open(template, chat, variables)
        return template.render(chat, variables, add_generation_prompt=True)
    except RefusedMessages:
        rest = [message for message in chat if message["role"] != "system"]
        if len(rest) == len(chat):
            raise
        log.warning("The chat template refused the chat, so its system message is left out.")
        return render(template, rest, variables, continues=continues)


def _left_open(template: ChatTemplate, chat: Sequence[Message], variables: Mapping[str, Any]) -> str:
    """Renders a chat up to a mark at its last message's end. A blank after the mark shows if the template trims."""
    marked = {**chat[-1], "content": f"{chat[-1]['content']}{_END_MARK} "}
    text, mark, rest = template.render([*chat[:-1], marked], variables).rpartition(_END_MARK)
    if not mark:
        raise BlockzooError(
            "The chat template leaves out the last message, so the task's gen_prefix cannot be continued. "
            "Leave out --apply_chat_template."
        )
    return text if rest.startswith(" ") else text.rstrip()
