"""Replay a generation's trace: lay out, in one training example, what the model saw in each of its passes.

The clean tokens are the prompt and the answer. Each pass over a block that held masks gets a canvas, which shows the
tokens that earlier passes had committed. Seeds, and so all tokens of a causal model, are scored at their clean slots.
"""

from collections.abc import Sequence

import numpy as np

from blockzoo.contracts.settings import DiffusionSettings, Grid, grid_of
from blockzoo.contracts.slots import CLEAN
from blockzoo.data.batches.batch import LOGPROBS, TEMPERATURE, Batch, Segment, collate
from blockzoo.errors import BlockzooError
from blockzoo.generation.results import Generation
from blockzoo.models.base import Model

REPLAY_FIELDS = (LOGPROBS, TEMPERATURE)
_GIVEN = -1  # the pass of a prompt's token
_NEVER = np.iinfo(np.int32).max  # the pass of a slot that stayed masked
_ROW_MULTIPLE = 64  # so that a jitted function meets few shapes


def replay(model: Model, answers: Generation | Sequence[Generation]) -> Batch:
    """A batch with a row for each answer, which scores each token in the state in which it was committed.

    Its field `logprobs` holds those of the traces. Under the same weights, `token_logprobs` gives them again.
    """
    listed = [answers] if isinstance(answers, Generation) else answers
    is_traced = isinstance(listed, Sequence) and all(isinstance(x, Generation) and x.trace for x in listed)
    if not (isinstance(model, Model) and is_traced and listed):
        raise BlockzooError("replay takes a loaded model, and then answers of blockzoo.generate(..., trace=True).")
    segments = [replayed(answer, model.diffusion) for answer in listed]
    longest = max(len(segment["token_ids"]) for segment in segments)
    return collate([[segment] for segment in segments], len(listed), longest + -longest % _ROW_MULTIPLE, REPLAY_FIELDS)


def replayed(answer: Generation, diffusion: DiffusionSettings | None) -> Segment:
    trace = answer.trace
    size, offset = grid_of(diffusion)
    assert trace
    start, end = len(answer.prompt_token_ids), len(answer.prompt_token_ids) + len(answer.token_ids)
    # These three go by position, up to the end of the last block.
    tokens, passes, logprobs = np.zeros(end + size, int), np.full(end + size, _NEVER), np.zeros(end + size)
    tokens[:end], logprobs[start:end] = answer.prompt_token_ids + answer.token_ids, trace.logprobs
    passes[:start], passes[start:end] = _GIVEN, trace.passes
    for index, token, when in trace.overrun if diffusion else ():
        tokens[start + index], passes[start + index] = token, when

    # Each canvas is a block and a pass that committed some of it, seeds aside.
    written = np.flatnonzero((passes != _GIVEN) & (passes != _NEVER))
    states = sorted({(at // size, passes[at]) for at in written if at % size >= offset})
    block, when = np.repeat(np.array(states, int).reshape(-1, 2), size, axis=0).T
    of_canvases = block * size + np.arange(len(block)) % size
    position = np.append(np.arange(end), of_canvases)
    is_masked = np.append(np.zeros(end, bool), (passes[of_canvases] >= when) & (of_canvases % size >= offset))
    in_answer = (position >= start) & (position < end)
    is_scored = in_answer & np.append(np.arange(end) % size < offset, passes[of_canvases] == when)
    return {
        "token_ids": np.where(is_masked, diffusion.mask_token_id if diffusion else 0, tokens[position]),
        "target_ids": tokens[position],
        "position": position,
        "block": position // size,
        "canvas": np.append(np.full(end, CLEAN), np.arange(len(block)) // size + 1),
        "completion_mask": in_answer,
        "corruption_mask": is_masked,
        "targets_loss_mask": is_scored.astype(float),
        LOGPROBS: np.where(is_scored, logprobs[position], 0),
        TEMPERATURE: np.full(len(position), trace.temperature),
    }


def max_replayed_slots(grid: Grid, prompt_length: int, new_tokens: int) -> int:
    """The slots of the longest replay: each pass commits one token, and the last block is filled past the answer."""
    end = prompt_length + new_tokens
    written = np.arange(prompt_length, end + -end % grid.block_size)
    return end + grid.block_size * int(np.sum(written % grid.block_size >= grid.offset))
