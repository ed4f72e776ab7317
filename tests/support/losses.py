"""One jitted loss, so that the tests share its programs."""

import tiny
from flax import nnx

import blockzoo

loss = nnx.jit(blockzoo.loss)


def first_batch(model, rows=tiny.CHATS * 2, **options):
    return next(blockzoo.batches(model, rows, **{"batch_size": 4, "row_length": 80} | options))
