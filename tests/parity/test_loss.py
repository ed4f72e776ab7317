import numpy as np
import pytest
import tiny
from losses import first_batch, loss
from oracle import Oracle

import blockzoo


@pytest.mark.parametrize("contract", tiny.CONTRACTS)
@pytest.mark.parametrize("context", ["clean", "noisy"])
@pytest.mark.parametrize("scope", ["completion", "all"])
def test_the_training_loss_equals_a_forward_pass_for_each_scored_token(llama, contract, context, scope):
    model = blockzoo.to_block_diffusion(blockzoo.load(llama), contract=contract, context=context)
    batch = first_batch(model, tiny.CHATS[:2], batch_size=1, row_length=128, scope=scope, loss_weighting="elbo")
    row, reference, expected = {name: field[0] for name, field in batch.items()}, Oracle(llama, *model.grid), 0
    for slot in np.flatnonzero(row["targets_loss_mask"]):
        own = row["example"] == row["example"][slot]
        history = own & (row["canvas"] == 0) & (row["block"] < row["block"][slot])
        canvas = own & (row["canvas"] == row["canvas"][slot]) & (row["block"] == row["block"][slot])
        seen = [*row["token_ids"][history], *row["token_ids"][canvas]]
        expected -= (
            row["targets_loss_mask"][slot] * reference.predict(seen, row["position"][slot])[row["target_ids"][slot]]
        )
    total, weight = loss(model, batch)
    assert float(weight) == pytest.approx(row["targets_loss_mask"].sum())
    assert float(total / weight) == pytest.approx(expected / float(weight), abs=1e-4)
