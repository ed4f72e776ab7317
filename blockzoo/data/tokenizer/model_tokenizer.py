"""`model.tokenizer`: the small, public face of a checkpoint's tokenizer."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from blockzoo.data.prompts import encode_prompt
from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError


class ModelTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self.stop_ids = tokenizer.stop_ids

    def encode(self, text: str | Sequence[Mapping[str, Any]], *, add_special_tokens: bool = True) -> list[int]:
        """The ids of a string, or of messages as a prompt: through the chat template, with an answer opened."""
        if isinstance(text, str):
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return encode_prompt(self._tokenizer, text, raw=False)

    def decode(self, token_ids: ArrayLike) -> str:
        """The text of one id or one row of them, with its special tokens."""
        ids = np.atleast_1d(np.asarray(token_ids))
        if ids.ndim > 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise BlockzooError(f"decode takes one row of integers, not {ids.dtype} {ids.shape}.")
        return self._tokenizer.decode(self._tokenizer.checked(ids.tolist()))
