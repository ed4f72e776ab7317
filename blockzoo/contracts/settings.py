"""The diffusion and self-draft settings that a checkpoint records, and the grid that they imply."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from blockzoo.contracts.registry import get_contract
from blockzoo.errors import BlockzooError, validated
from blockzoo.files import check_format_version
from blockzoo.options.types import MAX_DRAFT_SLOTS, Context

CONFIG_KEY = "block_diffusion"
BASE_TYPE_KEY = "base_model_type"  # in the record, if the config has a model_type of its own
SELF_DRAFT_KEY = "self_draft"
FORMAT = 1  # of the diffusion settings
SELF_DRAFT_FORMAT = 1


class Grid(NamedTuple):
    """How positions fall into blocks, and which output predicts a token."""

    block_size: int
    offset: int  # the token at p is predicted at p - offset; this is also the count of seeds in a block


# Next-token prediction is the limiting case: blocks of one token, and every token a seed.
CAUSAL = Grid(block_size=1, offset=1)


@dataclass(frozen=True, kw_only=True)
class DiffusionSettings:
    contract: str
    block_size: Annotated[int, Field(ge=1, strict=True)]
    mask_token_id: Annotated[int, Field(ge=0, strict=True)]
    context: Context = "clean"
    fresh_mask_token: bool = False  # its embedding row is still to be initialised

    def __post_init__(self) -> None:
        seeds = get_contract(self.contract).seeds
        if self.block_size <= seeds:
            raise BlockzooError(
                f"A block of {self.block_size} leaves nothing to mask under {self.contract}. "
                f"Use a --block-size of at least {seeds + 1}."
            )

    @classmethod
    def from_record(cls, record: object) -> "DiffusionSettings":
        where = f"{CONFIG_KEY!r} in config.json"
        if not isinstance(record, dict) or "format" not in record:
            raise BlockzooError(f"{where} must be an object with a 'format'. Restore it, or remove it and convert.")
        check_format_version(record, FORMAT, where)
        if unknown := record.keys() - {"format", BASE_TYPE_KEY, *(field.name for field in dataclasses.fields(cls))}:
            raise BlockzooError(f"{where} has the unknown key {min(unknown)!r}. Remove it, or upgrade blockzoo.")
        return validated(cls, record, lambda key: f"{key!r} of {where}")

    def to_record(self) -> dict[str, Any]:
        record = {"format": FORMAT, **dataclasses.asdict(self)}
        if not self.fresh_mask_token:
            del record["fresh_mask_token"]
        return record


@dataclass(frozen=True, kw_only=True)
class SelfDraftSettings:
    """How a causal model drafts for itself, as a checkpoint of the joint objective records it."""

    slots: Annotated[int, Field(ge=1, le=MAX_DRAFT_SLOTS, strict=True)]  # the masks in a canvas
    mask_token_id: Annotated[int, Field(ge=0, strict=True)]
    fresh_mask_token: bool = False  # training initialises its row first, so this is never recorded

    @classmethod
    def from_record(cls, record: object) -> "SelfDraftSettings":
        where = f"{SELF_DRAFT_KEY!r} in config.json"
        if not isinstance(record, dict) or "format" not in record:
            raise BlockzooError(
                f"{where} must be an object with a 'format'. Restore it, or remove it to decode plainly."
            )
        check_format_version(record, SELF_DRAFT_FORMAT, where)
        values = {key: record[key] for key in ("slots", "mask_token_id") if key in record}
        return validated(cls, values, lambda key: f"{key!r} of {where}")

    def to_record(self) -> dict[str, Any]:
        return {"format": SELF_DRAFT_FORMAT, "slots": self.slots, "mask_token_id": self.mask_token_id}


def grid_of(diffusion: DiffusionSettings | None) -> Grid:
    if diffusion is None:
        return CAUSAL
    return Grid(diffusion.block_size, get_contract(diffusion.contract).offset)
