"""Match the tensors in a checkpoint with those that its config describes."""

import hashlib
import json
import logging
from pathlib import Path

import numpy as np

from blockzoo.checkpoints import hub, shards
from blockzoo.checkpoints.blueprint import Blueprint
from blockzoo.checkpoints.diffusion import grown
from blockzoo.checkpoints.tensors import EMBEDDING, HEAD, Tensor, describe
from blockzoo.errors import BlockzooError, some

log = logging.getLogger(__name__)


class WeightReader:
    """Opening checks every name and shape. `blueprint` is then the one that the weights really fit."""

    def __init__(self, blueprint: Blueprint) -> None:
        folder = blueprint.folder
        if not Path(blueprint.source).expanduser().is_dir():
            folder = hub.fetch(blueprint.source, shards.PATTERNS, revision=folder.name)
        stored = shards.list_tensors(folder, blueprint.source)
        # Old Llama files hold RoPE's frequencies, which follow from the config.
        self._stored = {name: tensor for name, tensor in stored.items() if not name.endswith("rotary_emb.inv_freq")}
        self.blueprint = self._settle_head(blueprint)
        self._check()

    def read(self, tensor: Tensor) -> np.ndarray:
        values = self._stored[tensor.name].read()
        return np.asarray(grown(values, tensor.shape[0])) if tensor.name in (EMBEDDING, HEAD) else values

    def digest(self) -> str:
        """Tells one checkpoint from another quickly: by its config, and the first values of each tensor."""
        digest = hashlib.sha256(json.dumps(self.blueprint.json, sort_keys=True).encode())
        for name in sorted(self._stored):
            digest.update(self._stored[name].first_bytes())
        return digest.hexdigest()

    def _settle_head(self, blueprint: Blueprint) -> Blueprint:
        """A tied checkpoint may store its head too. If the two differ, transformers uses the stored one."""
        if not (blueprint.config.tie_word_embeddings and self._stored.keys() >= {EMBEDDING, HEAD}):
            return blueprint
        if np.array_equal(self._stored[HEAD].read(), self._stored[EMBEDDING].read()):
            del self._stored[HEAD]
            return blueprint
        log.info("The config ties the head to the embedding, but the stored head differs. It is kept, untied.")
        return blueprint.with_config(tie_word_embeddings=False)

    def _check(self) -> None:
        as_stored = self.blueprint.with_config(vocab_size=self.blueprint.config.vocab_size - self.blueprint.new_rows)
        expected = {tensor.name: tensor.shape for tensor in describe(as_stored.build())}
        found = {name: tensor.shape for name, tensor in self._stored.items()}
        problems = {
            "Missing": [name for name in expected if name not in found],
            "Extra": [name for name in found if name not in expected],
            "Misshapen": [
                f"{name} is {list(found[name])}, not {list(shape)}"
                for name, shape in expected.items()
                if found.get(name, shape) != shape
            ],
        }
        if lines := [f"\n  {kind} ({len(names)}): {some(names, 20)}" for kind, names in problems.items() if names]:
            raise BlockzooError(
                f"The weights of {self.blueprint.source} do not fit its config.json.{''.join(lines)}\n"
                "Check that the config and the weights belong to the same model."
            )
