"""`add_lora`: the adapters that `train --lora-rank` adds, also for a loop of one's own."""

from collections.abc import Sequence

from flax import nnx

from blockzoo.adapters.lora import Adapter, adapt_layers, adapt_token, targeted_layers
from blockzoo.checkpoints.metadata import CheckpointMetadata, kind_of
from blockzoo.checkpoints.tensors.description import describe
from blockzoo.errors import BlockzooError
from blockzoo.layers.moe import RouterState
from blockzoo.models.language_model import LanguageModel
from blockzoo.options.data import BatchOptions
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import OptimizerOptions, RunOptions
from blockzoo.options.types import ALL_LINEAR
from blockzoo.sharding.mesh import mesh_of
from blockzoo.sharding.parameters import Placement, named_variables


def add_lora(
    model: LanguageModel,
    rank: int,
    *,
    alpha: float | None = None,
    targets: str | Sequence[str] | None = None,
    seed: int = 0,
) -> nnx.filterlib.Filter:
    """Add adapters in place, and return the NNX filter for what is then to be trained. `save` merges them.

    A model with a mask token also gets that token's row to train, so convert it first.
    """
    if not isinstance(model, LanguageModel):
        raise BlockzooError(f"add_lora takes the model that blockzoo.load returned, not {kind_of(model)}.")
    if named_variables(model, Adapter):
        raise BlockzooError("This model has adapters already. To add others, save it and load it again.")
    asked = {"lora_rank": rank or 0, "lora_alpha": alpha, "lora_targets": targets, "seed": seed}
    options = Keywords(asked, RunOptions, BatchOptions)
    mesh = mesh_of(model)
    run = options[RunOptions]
    assert run.lora_rank
    names = _targets(run)
    adapt_layers(model, rank=run.lora_rank, alpha=run.adapter_alpha, seed=options[BatchOptions].seed, targets=names)
    if masking := CheckpointMetadata.of(model).masking:
        adapt_token(model, masking.mask_token_id)
    Placement(mesh, model.config.sharding_rules).move(model)
    return Adapter


def with_checked_lora(options: Keywords, metadata: CheckpointMetadata) -> Keywords:
    """Checks a run's LoRA flags. all-linear is recorded as the default, so that a run resumes with or without it."""
    run = options[RunOptions]
    if run.lora_alpha and not run.lora_rank:
        raise BlockzooError("--lora-alpha scales adapters, and there are none. Add --lora-rank, or leave it out.")
    if (run.lora_targets or run.no_merge) and not run.lora_rank:
        name = "--lora-targets" if run.lora_targets else "--no-merge"
        raise BlockzooError(f"{name} is for adapters, and there are none. Add --lora-rank, or leave it out.")
    if run.lora_targets:
        targeted_layers(metadata.build(), [name for name in run.lora_targets if name != ALL_LINEAR])
    if run.lora_rank and options[OptimizerOptions].router_bias_rate and _has_bias_beside_experts(metadata.build()):
        raise BlockzooError(
            "A PEFT adapter can hold this family's router bias only together with all its experts. "
            "Leave --router-bias-rate out, or --lora-rank."
        )
    return options.replace(lora_targets=_targets(run))


def _has_bias_beside_experts(model: LanguageModel) -> bool:
    """Whether files have a router's bias in the module that has the experts. peft stores only whole modules."""
    tensors = describe(model)
    owners = tuple(x.name.rpartition(".")[0] + "." for x in tensors if isinstance(x.variable, RouterState))
    return any(x.name.startswith(owners) for x in tensors if x.expert is not None)


def _targets(run: RunOptions) -> Sequence[str] | None:
    """The names of the layers to adapt, or None for all linear layers."""
    return None if ALL_LINEAR in (run.lora_targets or ()) else run.lora_targets
