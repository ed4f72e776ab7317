"""Prompts and models of the same shapes, so that the tests of decoding share their programs."""

import tiny
from oracle import Oracle

import blockzoo

KINDS = [None, *tiny.CONTRACTS]
PROMPTS = [tiny.token_ids(1, length, length)[0].tolist() for length in (1, 3, 4, 5, 8, 33)]


def load(folder, contract):
    model = blockzoo.load(folder)
    if contract is None:
        return model, Oracle(folder, mask_id=None)
    return blockzoo.to_block_diffusion(model, contract=contract), Oracle(folder, *model.grid)


def written(model, prompts=PROMPTS, **options):
    return [answer.token_ids for answer in blockzoo.generate(model, prompts, **{"max_new_tokens": 10} | options)]
