"""Find special tokens that a model with a frozen output matrix cannot learn to write.

Pretraining never scores a base model's chat tokens. Their rows of the output matrix stay at zero or at the mean, or
all drift the same way, so no hidden state gives one of them a higher logit than the others.
"""

import logging
from collections.abc import Collection, Iterator

import numpy as np

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.data.batches.store import ExampleStore
from blockzoo.errors import some
from blockzoo.models.language_model import LanguageModel

log = logging.getLogger(__name__)

# A share of the rows' typical distance from their mean. SmolLM2-135M's <|im_end|> has 0.02, and 0.2 once it is tuned.
_ALIKE = 0.05
_CHUNK = 4096  # rows that are held in float32 at once


def warn_of_untrained_tokens(model: LanguageModel, store: ExampleStore) -> None:
    """Warns of special tokens that the data scores and the model cannot learn. Every process must call it."""
    tokenizer = CheckpointMetadata.of(model).tokenizer
    scored, closing = _scored_among({*tokenizer.added_tokens, *tokenizer.stop_ids}, store)
    if not scored:
        return
    matrix = model.backend.to_host((model.lm_head or model.model.embed_tokens).weight[...])
    untrained = untrained_rows(matrix, sorted(scored), tokenizer.stop_ids)
    stops = closing | set(tokenizer.stop_ids)
    for kind, tokens, harm in (
        ("stop token", [token for token in untrained if token in stops], "end its answers"),
        ("special token", [token for token in untrained if token not in stops], "write it"),
    ):
        if tokens:
            log.warning(
                "The %s %s is untrained in this model: its row of the output matrix is blank, or like another "
                "token's. LoRA leaves that matrix frozen, so the model will not learn to %s. Leave --lora-rank out, "
                "start from an instruct model, or use a chat template without that token.",
                *(kind, some([repr(tokenizer.decode([token])) for token in tokens]), harm),
            )


def untrained_rows(matrix: np.ndarray, tokens: list[int], stop_ids: Collection[int]) -> list[int]:
    """The tokens whose row is next to zero, the mean or another row. Stop tokens may stand in for each other."""
    mean = sum(rows.sum(0) for _, rows in _chunks(matrix)) / len(matrix)
    own = matrix[tokens].astype(np.float32) - mean
    is_stop = np.isin(tokens, list(stop_ids))
    nearest = np.minimum(_squares(own), _squares(own + mean))  # [tokens]; all distances here are squared
    spread = 0.0
    for ids, rows in _chunks(matrix):
        rows -= mean
        distances = _squares(own)[:, None] + _squares(rows) - 2 * own @ rows.T  # [tokens, chunk]
        is_same = np.equal.outer(tokens, ids) | np.outer(is_stop, np.isin(ids, list(stop_ids)))
        nearest = np.minimum(nearest, np.where(is_same, np.inf, distances).min(1))
        spread += _squares(rows).sum() / len(matrix)
    return [token for token, distance in zip(tokens, nearest, strict=True) if distance <= _ALIKE**2 * spread]


def _scored_among(special: set[int], store: ExampleStore) -> tuple[set[int], set[int]]:
    """The special tokens that the data scores, and the tokens that end its answers."""
    scored, closing = set(), set()
    for example in store:
        scored |= special.intersection(example.token_ids[store.builder.completion_mask(example)].tolist())
        closing |= {int(example.token_ids[end - 1]) for _, end in example.answers}
    return scored, closing


def _chunks(matrix: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Token ids, and a float32 copy of their rows."""
    for start in range(0, len(matrix), _CHUNK):
        rows = matrix[start : start + _CHUNK].astype(np.float32)
        yield start + np.arange(len(rows)), rows


def _squares(rows: np.ndarray) -> np.ndarray:
    return np.square(rows).sum(-1)
