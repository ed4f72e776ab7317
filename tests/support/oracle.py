"""The maths spelled out slowly on transformers: a whole forward pass for every prediction, and no cache."""

import itertools
from functools import cache

import numpy as np
import pytest
from tiny import END, MASK, loaded_by_transformers

try:
    import torch
    import transformers
except ImportError:  # then each test that reaches for them is skipped
    torch = transformers = None

needs_torch = pytest.mark.skipif(torch is None, reason="needs torch")


class Oracle:
    def __init__(self, folder, block_size=1, offset=1, mask_id=MASK):
        pytest.importorskip("torch")
        self.model, report = loaded_by_transformers(
            folder, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
        )
        assert not any(report.values()), report
        self.size, self.offset, self.mask_id = block_size, offset, mask_id
        self._log_probs = cache(lambda ids: self.logits(ids).log_softmax(-1).detach().double().numpy())

    def logits(self, ids):
        block = np.arange(len(ids)) // self.size
        config, distance = self.model.config, np.subtract.outer(*[np.arange(len(ids))] * 2)

        def bias(window):
            is_hidden = np.less.outer(block, block) | (distance >= (window or len(ids)))
            return torch.tensor(np.where(is_hidden, -1e30, 0), dtype=torch.float32)[None, None]

        mask = bias(None if config.model_type == "llama" else getattr(config, "sliding_window", None))
        if hasattr(config, "layer_types"):
            mask = {"full_attention": bias(None), "sliding_attention": mask, "linear_attention": None, "conv": None}
        return self.model(torch.tensor(np.array([ids])), attention_mask=mask).logits[0]

    def predict(self, ids, position):
        """Log-probabilities of the token at a position. A seed is predicted before its block exists."""
        if position % self.size < self.offset:
            ids = ids[: position - position % self.size]
        return self._log_probs(tuple(ids))[position - self.offset]

    def bound(self, ids, start):
        """The mean, over every order of revealing each block, of the exact loss of writing it in that order."""
        ids = [*ids, *ids[-1:] * (-len(ids) % self.size)]
        total = 0.0
        for _, block in itertools.groupby(range(max(start, self.offset), len(ids)), lambda at: at // self.size):
            positions = list(block)
            hidden = [at for at in positions if at % self.size >= self.offset]
            total -= sum(self.predict(ids, at)[ids[at]] for at in positions if at not in hidden)
            orders = list(itertools.permutations(hidden))
            for order, step in itertools.product(orders, range(len(hidden))):
                canvas = [self.mask_id if at in order[step:] else ids[at] for at in range(positions[-1] + 1)]
                total -= self.predict(canvas, order[step])[ids[order[step]]] / len(orders)
        return total

    def generate(self, prompt, count, threshold=0.99, stops=(END,), penalty=1):
        known = dict(enumerate(prompt))
        while (first := next(at for at in itertools.count() if at not in known)) < len(prompt) + count:
            end = first - first % self.size + self.size
            canvas = [known.get(at, self.mask_id) for at in range(end)]
            wanted = [first] if first % self.size < self.offset else [at for at in range(end) if at not in known]
            seen = set(known.values())
            scores = {
                at: self.predict(canvas, at) if penalty == 1 else self._penalised(canvas, at, seen, penalty)
                for at in wanted
            }
            chances = {at: self._without_mask(scores[at]) for at in wanted}
            bar = min(threshold, max(chance.max() for chance in chances.values()))
            known |= {at: int(chance.argmax()) for at, chance in chances.items() if chance.max() >= bar}
        written = [known[at] for at in range(len(prompt), len(prompt) + count)]
        ends = [index + 1 for index, token in enumerate(written) if token in stops]
        return written[: min(ends, default=count)]

    def _penalised(self, ids, position, seen, penalty):
        """From logits, since the penalty depends on their signs."""
        if position % self.size < self.offset:
            ids = ids[: position - position % self.size]
        logits = self.logits(ids)[position - self.offset].detach().double().numpy()
        for token in seen:
            logits[token] *= penalty if logits[token] < 0 else 1 / penalty
        return logits

    def own_generate(self, prompt, **options):
        """What transformers' `generate` writes, under the folder's generation_config.json."""
        ids = torch.tensor([prompt])
        return self.model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()

    def _without_mask(self, log_probs):
        chances = np.exp(log_probs)
        if self.mask_id is not None:
            chances[self.mask_id] = 0
        return chances / chances.sum()


def assert_same_logits(model, folder, ids, tolerance=1e-4):
    reference = Oracle(folder, model.grid.block_size)
    for row, ours in zip(ids, np.asarray(model(ids)), strict=True):
        np.testing.assert_allclose(ours, reference.logits(row).detach(), atol=tolerance, rtol=0)
