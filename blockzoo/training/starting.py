"""The model that a run starts from."""

import hashlib

from blockzoo.checkpoints.blueprint import Blueprint
from blockzoo.checkpoints.diffusion import initialise_mask_token
from blockzoo.checkpoints.loading import load_weights, on_cpu
from blockzoo.checkpoints.reading import WeightReader
from blockzoo.models.decoder import LanguageModel
from blockzoo.models.initialisation import initialise
from blockzoo.models.lora import add_adapters
from blockzoo.options import BatchOptions, ExecutionOptions, Keywords, RunOptions


class StartingPoint:
    """Opening it checks the weights. `model` is the slow part."""

    def __init__(self, blueprint: Blueprint, options: Keywords) -> None:
        self._blueprint, self._options = blueprint, options
        self._reader = None if options[RunOptions].from_scratch else WeightReader(blueprint)
        self.digest = (
            self._reader.digest() if self._reader else hashlib.sha256(blueprint.config_text.encode()).hexdigest()
        )

    def model(self) -> LanguageModel:
        run, seed = self._options[RunOptions], self._options[BatchOptions].seed
        if self._reader is None:
            model = initialise(self._blueprint.build(), seed)
        else:
            # Trained weights are float32 masters. Frozen ones may stay narrow, where the device computes in that type.
            model = load_weights(self._reader, None if run.lora_rank and not on_cpu() else "float32")
        initialise_mask_token(model)
        if run.lora_rank:
            add_adapters(model, rank=run.lora_rank, alpha=run.lora_alpha or 2 * run.lora_rank, seed=seed)
        execution = self._options[ExecutionOptions]
        model.compute_dtype = execution.compute_dtype or ("float32" if on_cpu() else "bfloat16")
        model.rematerialise = execution.remat
        return model
