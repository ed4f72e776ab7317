import numpy as np
import pytest
import tiny

import blockzoo
from blockzoo.objectives.block_diffusion import BlockDiffusion
from blockzoo.training.step.device_batch import balanced_order


def test_a_host_builds_only_its_own_rows(llama):
    from blockzoo.objectives.training_data import open_loader
    from blockzoo.options.data import BATCH_GROUPS
    from blockzoo.options.keywords import Keywords

    model = blockzoo.to_block_diffusion(blockzoo.load(llama))
    loader = open_loader(
        model.origin, tiny.CHATS, BlockDiffusion().rows_for(model.diffusion), Keywords({"batch_size": 4}, *BATCH_GROUPS)
    )
    (whole, tokens), (own, own_tokens) = next(loader.batches()), next(loader.batches(own_rows={2, 3}))
    assert tokens == own_tokens and not own["validity_mask"][:2].any()
    assert all(np.array_equal(whole[name][2:], own[name][2:]) for name in whole)


@pytest.mark.parametrize(("length", "devices"), [(64, 4), (70, 2), (4096, 4), (5000, 8)])
def test_the_context_order_balances_causal_work(length, devices):
    order = balanced_order(length, devices, tile=128)
    assert sorted(order) == list(range(len(order))) and len(order) >= length
    assert len(set(order.reshape(devices, -1).sum(axis=1))) == 1  # a slot's work is its index
