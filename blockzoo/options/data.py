"""Options for reading data and packing it into batches."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator

from blockzoo.errors import BlockzooError, suggestion
from blockzoo.options.functions import Function
from blockzoo.options.types import Count, Fraction, Scope, Seed, Weighting

ROW_KEYS = "text prompt completion messages conversations instruction input output history system tools".split()  # noqa: SIM905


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
    """The encoding of text files without a byte order mark. Default: UTF-8."""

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
        """From the key that blockzoo reads to the name of the column in the data."""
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
    """Rows in one optimizer step, or for distill and grpo prompts. Default: 8; 1 for a draft head."""
    row_length: Count | None = None
    """Slots in a packed row, canvases included. Default: the longest example fits; twice for a draft head."""
    loss_weighting: Weighting | None = None
    """How masks are drawn and weighted. Default: uniform."""
    min_noise: Fraction | None = None
    """The lowest masking rate under uniform weighting. Default: 0.001."""
    noise: Function = None
    """Another noise schedule: complementary, which masks each token in one of two canvases, or module:function."""
    seed: Seed = 0
    """The random seed for the data order and the masks."""

    @property
    def rows(self) -> int:
        return self.batch_size or 8


BATCH_GROUPS = (SourceOptions, DataOptions, BatchOptions)
