"""Options of `train` and `eval`."""

import os
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from blockzoo.errors import BlockzooError
from blockzoo.options.data import BATCH_GROUPS, DataOptions, SourceOptions
from blockzoo.options.functions import Function
from blockzoo.options.generation import DraftOptions, UnmaskOptions
from blockzoo.options.keywords import flag, given
from blockzoo.options.model import DiffusionOptions, HubOptions, MeshOptions, TemplateOptions, WeightOptions
from blockzoo.options.types import (
    MAX_DRAFT_SLOTS,
    Count,
    Dtype,
    HeadType,
    Names,
    Natural,
    NonNegative,
    PathText,
    Positive,
    Seed,
    SlotWeights,
    Tracker,
)


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    learning_rate: Positive | None = None
    """The peak; it decays to a tenth. Default: 5e-5; LoRA 2e-4; from scratch 6e-4; heads 2e-3; post-training less."""
    warmup_steps: Natural | None = None
    """Steps of linear warm-up. Default: a tenth of the run, and 100 at most."""
    weight_decay: NonNegative = 0.01
    """Decoupled decay, as in AdamW, on matrices only."""
    max_grad_norm: Positive = 1.0
    """Gradients are clipped to this global norm."""
    balance_loss_weight: NonNegative | None = None
    """The weight of the loss that balances experts. Default: the config's router_aux_loss_coef, where it applies."""
    router_bias_rate: NonNegative | None = None
    """How far a step moves a DeepSeek router's bias. Default: 0.001, or 0 with LoRA."""


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions:
    """Options that change what is learned by rounding at most, and so may change when a run resumes."""

    micro_batch_size: Count | None = None
    """Rows computed at once. Lower it to save memory. Default: about 1024 slots, or 8192 off the CPU."""
    remat: bool = False
    """Gradient checkpointing: a third more work, and far less memory."""
    compute_dtype: Literal["float32", "bfloat16"] | None = None
    """Default: float32 on the CPU, and bfloat16 elsewhere. The trained weights are float32 either way."""
    offload_optimizer: bool = False
    """Keep the optimizer's state in the host's memory between steps."""
    attention: Literal["xla", "splash", "tokamax", "cudnn"] | None = None
    """Default: the first of splash (TPU), tokamax and cudnn (GPU) that works here, or else xla."""
    eval_every: Count | None = None
    """Steps between held-out evaluations. Default: only before and after the run; ten with the next two flags."""
    keep_best: bool = False
    """Export the step with the lowest held-out loss, and not the last."""
    patience: Count | None = None
    """Stop once this many evaluations in a row have not lowered the held-out loss."""
    save_every: Count | None = None
    """Steps between checkpoints. Default: one every ten minutes."""
    keep_checkpoints: Count = 3
    """How many of the latest checkpoints stay on disk."""
    tensorboard: bool = False
    """Also log to the folder tensorboard in --output-dir."""
    report_to: Tracker | None = None
    """Also send the metrics to this tracker. It needs the extra of that name."""

    @property
    def watches_held_out(self) -> bool:
        return bool(self.eval_every or self.keep_best or self.patience)


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    objective: str | None = None
    """causal_lm, joint, block_diffusion, block_draft for a draft head, distill or grpo. Default: the model's kind."""
    max_steps: Count | None = None
    """Optimizer steps. The data repeats as needed."""
    epochs: Positive | None = None
    """Passes over the data, if --max-steps is not given. Default: 1; 2 for a draft head."""
    eval_split: str | None = None
    """The split to evaluate on: of --eval-data, or else of --data."""
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Hold out this share of --data, in place of --eval-data. Default, with --eval-every: 5%, or 200 examples."""
    lora_rank: Count | None = None
    """Train only low-rank adapters and the mask token's row, and write adapter/ too. An adapter head's default: 32."""
    lora_alpha: Positive | None = None
    """Adapters are scaled by this over the rank. Default: twice the rank."""
    lora_targets: Names = None
    """The linear layers that get adapters, by the ends of their names, as in q_proj,v_proj. Default: all-linear."""
    no_merge: bool = False
    """With --lora-rank: export only adapter/, and no merged model."""
    draft_slots: Annotated[int, Field(ge=1, le=MAX_DRAFT_SLOTS)] | None = None
    """Tokens drafted at once. Default: 3, or what is stored; for a head with layers 3 to 15, by the base's size."""
    draft_weight: NonNegative | None = None
    """The weight of a joint model's draft loss, beside its next-token loss. Default: 0.3."""
    head_type: HeadType | None = None
    """The kind of draft head. Other engines run all but adapter. Default: dspark, or adapter with --lora-rank."""
    head_layers: Annotated[int, Field(ge=1, le=64)] | None = None
    """The layers of a dflash, dflash2 or dspark head. Default: 2 to 5, by the base's size."""
    draft_vocab: Natural | None = None
    """Draft only this many of the answers' commonest tokens. Default: 0 for all; a sixth for a small base's dspark."""
    slot_weights: SlotWeights | None = None
    """Weigh a head's slots by a fixed decay, or by the chance that decoding reaches them. Default: decay."""
    head_format: Annotated[int, Field(ge=1, le=2)] | None = None
    """The version of such a head's files. 1 is that of earlier releases, without a confidence layer. Default: 2."""
    draft: PathText = None
    """The folder or Hub id of a draft head to go on training. Default: a new one."""
    regenerate: bool = False
    """For a draft head: first let the base write the data's answers itself, turn by turn."""
    max_new_tokens: Count | None = None
    """With --regenerate, --with-head, distill or grpo: the most tokens in an answer. Default: 256."""
    from_scratch: bool = False
    """Start from random weights. --model then needs only a config and a tokenizer."""
    tokenizer: str | None = None
    """With --from-scratch: a Hub id or folder to take the tokenizer from. Default: --model."""
    dtype: Dtype | None = None
    """The type of the exported weights. Default: float32; the base's for a draft head, and with --with-head."""

    def __post_init__(self) -> None:
        if self.lora_rank and self.from_scratch:
            raise BlockzooError("--lora-rank would freeze the random weights of --from-scratch. Give one of them.")
        if self.tokenizer and not self.from_scratch:
            raise BlockzooError(
                "Trained weights need their own tokenizer. Leave --tokenizer out, or add --from-scratch."
            )

    @property
    def adapter_alpha(self) -> float:
        return self.lora_alpha or 2.0 * (self.lora_rank or 0)


def _listed(names: Any) -> Any:
    if isinstance(names, str | os.PathLike):
        names = [names]
    return [os.fspath(x) if isinstance(x, os.PathLike) else x for x in names] if isinstance(names, list) else names


@dataclass(frozen=True, kw_only=True)
class HeadOptions:
    """Options of the head that follows a fine-tune. It also takes `HEAD_FLAGS`."""

    with_head: Literal["dspark", "dflash", "dflash2"] | None = None
    """After the fine-tune, train a draft head for it into draft/. It takes the flags of a head, as --draft-slots."""
    head_data: Annotated[list[str] | None, Field(min_length=1), BeforeValidator(_listed)] = None
    """Prompts like those that the model will get. The tuned model answers them. Default: those of --data."""
    head_rows: Count | None = None
    """How many of them to take. Default: as many as the fine-tune has read, from 256 to 20,000."""
    head_epochs: Positive | None = None
    """The head's passes over those answers. Default: 2."""
    head_steps: Count | None = None
    """The head's optimizer steps, in place of --head-epochs."""
    head_learning_rate: Positive | None = None
    """Default: 2e-3, or less for a wide model."""

    def __post_init__(self) -> None:
        if not self.with_head and (names := list(given(self))):
            raise BlockzooError(f"{flag(names[0])} is for the head of --with-head. Add that, or leave it out.")
        if self.head_epochs and self.head_steps:
            raise BlockzooError("--head-epochs and --head-steps both set the head's length. Give one.")


# Of `RunOptions`, which --with-head passes to its head.
HEAD_FLAGS = ("draft_slots", "head_layers", "draft_vocab", "slot_weights", "head_format", "max_new_tokens")


@dataclass(frozen=True, kw_only=True)
class PostTrainingOptions(UnmaskOptions):
    """Options of the objectives in which the model answers prompts, and learns from its own answers."""

    teacher: PathText = None
    """For distill: the Hub id or folder of a causal model with the same tokenizer."""
    certainty_weight: NonNegative | None = None
    """For distill: the weight of the entropy of the predictions that are right already. Default: 0."""
    reward: Function = None
    """exact_match, json, or module:function with TRL's signature. grpo learns from it, and distill logs it."""
    answer_pattern: str | None = None
    """For exact_match: compare only the last match of this regular expression, or its first group."""
    group_size: Annotated[int, Field(ge=2)] | None = None
    """For grpo: the answers to each prompt. Default: 8."""
    updates_per_step: Count | None = None
    """For grpo: how often the optimizer runs on the answers of a step. Default: 1."""
    clip_range: Positive | None = None
    """For grpo: a token's probability ratio is clipped to 1 plus or minus this. Default: 0.2."""
    kl_weight: NonNegative | None = None
    """For grpo: the weight of the KL divergence from the starting model, which is then loaded twice. Default: 0."""
    temperature: NonNegative | None = None
    """At which answers are sampled. Default: 1 for grpo; 0, which is greedy, for distill and --regenerate."""
    threshold: NonNegative | None = None
    """Block decoding keeps each token with at least this probability. Default: 0.9."""
    raw: bool | None = None
    """Continue prompts that are strings as they are, without the chat template. --regenerate takes it too."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _check_pattern(self.answer_pattern)


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    exact: bool = False
    """Sum over every mask pattern instead of sampling."""
    samples: Annotated[int, Field(ge=2)] = 2
    """Mask patterns drawn for each block. More give a smaller standard error."""
    seed: Seed = 0
    """The random seed for the masks, and for sampled answers."""


@dataclass(frozen=True, kw_only=True)
class AnswerOptions(UnmaskOptions):
    """How `eval` answers the questions in its data, with --generate or --draft."""

    raw: bool | None = None
    """Continue prompts as they are, without the chat template."""
    max_new_tokens: Count | None = None
    """The most tokens in an answer. Default: 256."""
    temperature: NonNegative | None = None
    """Sample the answers. Default: 0, which is greedy."""
    threshold: NonNegative | None = None
    """Block decoding keeps each token with at least this probability. Default: 0.99."""
    batch_size: Count | None = None
    """Prompts decoded together. Default: 8."""


@dataclass(frozen=True, kw_only=True)
class ScoringOptions:
    generate: bool = False
    """Also write each answer of each row, after the row's own history, and compare it with the row's own."""
    answer_pattern: str | None = None
    """Compare only the last match of this regular expression, or its first group, as in '#### (-?[0-9,]+)'."""
    output: PathText = None
    """Write each answer beside its reference here, as JSON Lines."""
    report: PathText = None
    """Draft with all slots, and write an .html page here: what was drafted, and how many drafts pay."""

    def __post_init__(self) -> None:
        _check_pattern(self.answer_pattern)


def _check_pattern(pattern: str | None) -> None:
    try:
        re.compile(pattern or "")
    except (re.error, RecursionError, OverflowError) as error:
        raise BlockzooError(f"--answer-pattern is no regular expression ({error}). Mend it.") from None


TRAINING_GROUPS = (
    HubOptions,
    TemplateOptions,
    RunOptions,
    HeadOptions,
    PostTrainingOptions,
    DiffusionOptions,
    WeightOptions,
    *BATCH_GROUPS,
    OptimizerOptions,
    ExecutionOptions,
    MeshOptions,
)
EVALUATION_GROUPS = (
    HubOptions,
    TemplateOptions,
    SourceOptions,
    DataOptions,
    EvalOptions,
    DiffusionOptions,
    DraftOptions,
    WeightOptions,
    ScoringOptions,
    AnswerOptions,
    MeshOptions,
)
