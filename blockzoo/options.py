"""Every setting that a user can pass, in small groups. A field is both a keyword argument and a flag."""

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BeforeValidator, Field

from blockzoo.errors import BlockzooError, suggestion, validated

T = TypeVar("T")

Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, Field(gt=0, le=1)]

Context = Literal["clean", "noisy"]
Scope = Literal["completion", "all"]
Weighting = Literal["uniform", "elbo"]
Schedule = Literal["separate", "fused"]
Dtype = Literal["float32", "bfloat16", "float16"]

MESH_AXES = ("data", "fsdp", "expert", "context", "tensor")  # from the least traffic to the most
OBJECTIVES = ("causal_lm", "block_diffusion", "block_draft")
ROW_KEYS = "text prompt completion messages conversations instruction input output history system tools".split()  # noqa: SIM905
_UNSUPPORTED_MODES = {
    "preference pairs": {"dpo", "orpo", "kto", "preference", "preferences"},
    "multi-token prediction": {"mtp", "multi", "nextn"},
    "images": {"image", "images", "vision", "multimodal"},
    "audio": {"audio", "speech"},
}


@dataclass(frozen=True, kw_only=True)
class DiffusionOptions:
    contract: str | None = None
    """shifted/seed_and_mask or same_position/all_masked. Default: the checkpoint's, else the architecture's."""
    block_size: Count | None = None
    """Tokens in a block. Default: the checkpoint's, else 4."""
    mask_token_id: Natural | None = None
    """The token that stands for a hidden one. Default: the checkpoint's, else an unused one."""
    context: Context | None = None
    """What earlier blocks look like in training. Default: the checkpoint's, else clean."""


def _path_as_text(source: Any) -> Any:
    return os.fspath(source) if isinstance(source, os.PathLike) else source


def join_columns(columns: Any) -> Any:
    """Python and YAML may give the columns as a mapping."""
    return ",".join(f"{ours}={theirs}" for ours, theirs in columns.items()) if isinstance(columns, Mapping) else columns


@dataclass(frozen=True, kw_only=True)
class SourceOptions:
    columns: Annotated[str | None, BeforeValidator(join_columns)] = None
    """Map other column names, as in prompt=question,completion=answer."""
    split: str | None = None
    """The split of a data set or folder. Default: train, or for eval a held-out one."""
    subset: str | None = None
    """The configuration of a data set on the Hub."""
    streaming: bool = False
    """Download nothing ahead, and with --max-steps read only as much as the run needs."""
    encoding: str | None = None
    """Of text files without a byte order mark. Default: UTF-8."""

    def __post_init__(self) -> None:
        for ours, theirs in self.column_names.items():
            if not theirs:
                raise BlockzooError(f"--columns takes pairs, as in prompt=question,completion=answer, not {ours!r}.")
            if ours not in ROW_KEYS:
                raise BlockzooError(f"--columns maps to {ours!r}, which no format has. {suggestion(ours, ROW_KEYS)}")
        try:
            b"\0\0\0\0".decode(self.encoding or "utf-8")
        except (LookupError, UnicodeError):
            raise BlockzooError(f"Unknown --encoding {self.encoding!r}. Use a name such as cp1252.") from None

    @property
    def column_names(self) -> dict[str, str]:
        """From our key to the data's."""
        pairs = (pair.partition("=") for pair in (self.columns or "").split(",") if pair.strip())
        return {ours.strip().lower(): theirs.strip() for ours, _, theirs in pairs}


@dataclass(frozen=True, kw_only=True)
class DataOptions:
    scope: Scope = "completion"
    """What is scored: the answers, or every token."""
    max_length: Count | None = None
    """The most real tokens in an example. Default: 1024, or the model's context if that is shorter."""


@dataclass(frozen=True, kw_only=True)
class BatchOptions:
    batch_size: Count | None = None
    """Rows in one optimizer step. Default: 8; 1 for a draft head."""
    row_length: Count | None = None
    """Slots in a packed row, canvases included. Default: the longest example fits; twice for a draft head."""
    loss_weighting: Weighting | None = None
    """How masks are drawn and weighted. Default: uniform."""
    min_noise: Fraction | None = None
    """The lowest masking rate under uniform weighting. Default: 0.001."""
    seed: Seed = 0
    """Fixes the data order and the noise."""

    @property
    def rows(self) -> int:
        return self.batch_size or 8


@dataclass(frozen=True, kw_only=True)
class OptimizerOptions:
    learning_rate: Positive | None = None
    """The peak; a cosine takes it to a tenth. Default: 5e-5; LoRA 2e-4; from scratch 6e-4; a draft head 2e-3."""
    warmup_steps: Natural | None = None
    """Steps of linear warm-up. Default: a tenth of the run, and 100 at most."""
    weight_decay: NonNegative = 0.01
    """Decoupled decay, as in AdamW, on matrices only."""
    max_grad_norm: Positive = 1.0
    """Gradients are clipped to this global norm."""
    balance_loss_weight: NonNegative | None = None
    """The weight of the loss that balances experts. Default: the config's router_aux_loss_coef, for Qwen."""
    router_bias_rate: NonNegative | None = None
    """How far a step moves a DeepSeek router's bias. Default: 0.001, or 0 with LoRA."""


@dataclass(frozen=True, kw_only=True)
class ExecutionOptions:
    """These change what is learned by rounding at most, so they may change when a run resumes."""

    micro_batch_size: Count | None = None
    """Rows computed at once. Lower it to save memory. Default: about 1024 slots, or 8192 off the CPU."""
    remat: bool = False
    """Compute each layer again in the backward pass: a third more work, and far less memory."""
    compute_dtype: Literal["float32", "bfloat16"] | None = None
    """Default: float32 on the CPU, and bfloat16 elsewhere. The trained weights are float32 either way."""
    offload_optimizer: bool = False
    """Keep the optimizer's state in the host's memory between steps."""
    attention: Literal["xla", "splash", "cudnn"] = "xla"
    """xla runs anywhere. splash is for TPUs and cudnn for GPUs; neither has been run on its hardware."""
    eval_every: Count | None = None
    """Steps between held-out evaluations. Default: only before and after the run."""
    save_every: Count | None = None
    """Steps between checkpoints. Default: one every ten minutes."""
    keep_checkpoints: Count = 3
    """How many of the latest checkpoints stay on disk."""
    tensorboard: bool = False
    """Also log to the folder tensorboard in --output-dir."""


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    objective: str | None = None
    """causal_lm, block_diffusion, or block_draft for a draft head. Default: what the checkpoint is."""
    max_steps: Count | None = None
    """Optimizer steps. The data repeats as needed."""
    epochs: Positive | None = None
    """Passes over the data, if --max-steps is not given. Default: 1; 2 for a draft head."""
    eval_split: str | None = None
    """The split to evaluate on: of --eval-data, or else of --data."""
    eval_fraction: Annotated[float, Field(gt=0, lt=1)] | None = None
    """Hold out this share of --data, in place of --eval-data. Default, with --eval-every: 5%, or 200 examples."""
    lora_rank: Count | None = None
    """Train only low-rank adapters and the mask token's row, and export them merged. A draft head's default: 32."""
    lora_alpha: Positive | None = None
    """Adapters are scaled by this over the rank. Default: twice the rank."""
    draft_slots: Annotated[int, Field(ge=1, le=15)] | None = None
    """Tokens that a draft head drafts at once. Default: 3."""
    from_scratch: bool = False
    """Start from random weights. --model then needs only a config and a tokenizer."""
    tokenizer: str | None = None
    """With --from-scratch: a Hub id or folder to take the tokenizer from. Default: --model."""
    dtype: Dtype = "float32"
    """The type of the exported weights. On a CPU, bfloat16 ones decode faster."""

    def __post_init__(self) -> None:
        if self.objective not in (None, *OBJECTIVES):
            refuse_unsupported_mode(self.objective)
            raise BlockzooError(f"Unknown --objective {self.objective!r}. {suggestion(self.objective, OBJECTIVES)}")
        if self.draft_slots and self.objective != "block_draft":
            raise BlockzooError("--draft-slots is for a draft head. Add --objective block_draft, or leave it out.")
        if self.from_scratch and self.objective == "block_draft":
            raise BlockzooError("A draft head needs a trained base. Leave --from-scratch out.")
        if self.lora_alpha and not self.lora_rank and self.objective != "block_draft":
            raise BlockzooError("--lora-alpha scales adapters, and there are none. Add --lora-rank, or leave it out.")
        if self.lora_rank and self.from_scratch:
            raise BlockzooError("--lora-rank would freeze the random weights of --from-scratch. Give one of them.")
        if self.tokenizer and not self.from_scratch:
            raise BlockzooError(
                "Trained weights need their own tokenizer. Leave --tokenizer out, or add --from-scratch."
            )

    @property
    def adapters(self) -> dict[str, Any]:
        return {"rank": self.lora_rank, "alpha": self.lora_alpha or 2.0 * (self.lora_rank or 0)}


@dataclass(frozen=True, kw_only=True)
class MeshOptions:
    mesh: str | None = None
    """Sizes of the axes data, fsdp, tensor, context and expert, as in fsdp=4,tensor=2. Default: all devices."""

    def __post_init__(self) -> None:
        if self.mesh is not None:
            mesh_sizes(self.mesh)


def mesh_sizes(spec: str) -> dict[str, int]:
    """A size of -1 takes the devices that are left."""
    sizes: dict[str, int] = {}
    for part in spec.replace(" ", "").split(","):
        axis, _, size = part.partition("=")
        if axis not in MESH_AXES:
            raise BlockzooError(f"--mesh has no axis {axis!r}. {suggestion(axis, MESH_AXES)}")
        is_size = int(size) > 0 if size.isdecimal() else size == "-1" and -1 not in sizes.values()
        if axis in sizes or not is_size:
            raise BlockzooError(f"--mesh cannot take {part!r}. Give each axis one size, as in fsdp=4,tensor=2.")
        sizes[axis] = int(size)
    return sizes


@dataclass(frozen=True, kw_only=True)
class EvalOptions:
    exact: bool = False
    """Sum over every mask pattern instead of sampling."""
    samples: Annotated[int, Field(ge=2)] = 2
    """Mask patterns drawn for each block. More give a smaller standard error."""
    seed: Seed = 0
    """Fixes the drawn masks, and with --draft the sampled answers."""


@dataclass(frozen=True, kw_only=True)
class SamplingOptions:
    raw: bool = False
    """Continue the prompt as it is, without the chat template."""
    max_new_tokens: Count | None = None
    """The most tokens to write. Default: 256, or what is left of the model's context."""
    threshold: NonNegative = 0.9
    """A pass commits every token this confident, and always the most confident one."""
    temperature: NonNegative = 0.0
    """0 is greedy."""
    top_k: Natural = 0
    """Sample among this many likeliest tokens. 0 keeps all."""
    top_p: Fraction = 1.0
    """Sample among the likeliest tokens that hold this much probability."""
    seed: Seed = 0
    """Fixes the samples."""
    batch_size: Count = 8
    """Prompts decoded together."""


@dataclass(frozen=True, kw_only=True)
class DraftOptions:
    draft: Annotated[str | None, BeforeValidator(_path_as_text)] = None
    """The folder or Hub id of a draft head that was trained for this model."""
    schedule: Schedule | None = None
    """Draft and verify in separate narrow passes, or fused in a wide one. Default: separate on the CPU, else fused."""

    def __post_init__(self) -> None:
        if self.schedule and self.draft is None:
            raise BlockzooError("--schedule is for decoding with a draft head. Add --draft, or leave it out.")


@dataclass(frozen=True, kw_only=True)
class TrialOptions:
    """How `eval --draft` answers the questions in its data."""

    raw: bool | None = None
    """With --draft: continue prompts as they are, without the chat template."""
    max_new_tokens: Count | None = None
    """With --draft: the most tokens in an answer. Default: 256."""
    temperature: NonNegative | None = None
    """With --draft: sample the answers. Default: 0, which is greedy."""
    batch_size: Count | None = None
    """With --draft: prompts decoded together. Default: 8."""


BATCH_GROUPS = (SourceOptions, DataOptions, BatchOptions)
TRAINING_GROUPS = (RunOptions, DiffusionOptions, *BATCH_GROUPS, OptimizerOptions, ExecutionOptions, MeshOptions)
EVALUATION_GROUPS = (SourceOptions, DataOptions, EvalOptions, DiffusionOptions, DraftOptions, TrialOptions, MeshOptions)
GENERATION_GROUPS = (SamplingOptions, DiffusionOptions, DraftOptions, MeshOptions)


class Keywords:
    """Flat keyword arguments, checked against the groups that a function takes."""

    def __init__(self, values: Mapping[str, Any], *groups: type) -> None:
        known = {name for group in groups for name in _names(group)}
        for name in values.keys() - known:
            refuse_unsupported_mode(name)
            raise BlockzooError(f"Unknown option {name!r}. {suggestion(name, known)}")
        self._groups: dict[type, Any] = {
            group: validated(group, {name: values[name] for name in _names(group) if name in values}, flag)
            for group in groups
        }

    def __getitem__(self, group: type[T]) -> T:
        return self._groups[group]

    @property
    def trains_a_head(self) -> bool:
        return RunOptions in self._groups and self[RunOptions].objective == "block_draft"

    def replace(self, **changes: Any) -> "Keywords":
        return Keywords(flatten(*self._groups.values()) | changes, *self._groups)


def training_keywords(values: Mapping[str, Any]) -> Keywords:
    """The options of `train`. A draft head has defaults of its own."""
    if values.get("objective") != "block_draft":
        return Keywords(values, *TRAINING_GROUPS)
    frozen_base = {"balance_loss_weight": 0.0, "router_bias_rate": 0.0}
    if asked := [name for name in frozen_base if values.get(name)]:
        raise BlockzooError(f"{flag(asked[0])} trains experts, and a draft head's base is frozen. Leave it out.")
    defaults = {"draft_slots": 3, "lora_rank": 32, "learning_rate": 2e-3, "batch_size": 1, **frozen_base}
    defaults |= {} if values.get("max_steps") else {"epochs": 2}
    return Keywords({**values, **{k: v for k, v in defaults.items() if values.get(k) is None}}, *TRAINING_GROUPS)


def flatten(*groups: Any) -> dict[str, Any]:
    """The inverse of `Keywords`."""
    return {name: value for group in groups for name, value in dataclasses.asdict(group).items()}


def given(group: Any) -> dict[str, Any]:
    """The fields that are not None."""
    return {name: value for name, value in flatten(group).items() if value is not None}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def refuse_unsupported_mode(name: str) -> None:
    """Raise if an objective or an option asks for a kind of training that blockzoo does not do."""
    words = set(name.lower().replace("-", "_").split("_"))
    for mode, spellings in _UNSUPPORTED_MODES.items():
        if words & spellings:
            raise BlockzooError(
                f"{name!r} asks for {mode}, which blockzoo does not support. "
                f"It trains on text and chats, with --objective {', '.join(OBJECTIVES)}."
            )


def _names(group: type) -> list[str]:
    return [field.name for field in dataclasses.fields(group)]
