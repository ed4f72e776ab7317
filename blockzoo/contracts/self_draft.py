"""How a causal model drafts for itself, as a checkpoint of the joint objective records it."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from blockzoo.errors import BlockzooError, validated
from blockzoo.files import check_format_version
from blockzoo.options.types import MAX_DRAFT_SLOTS

SELF_DRAFT_KEY = "self_draft"
FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class SelfDraftSettings:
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
        check_format_version(record, FORMAT, where)
        values = {key: record[key] for key in ("slots", "mask_token_id") if key in record}
        return validated(cls, values, lambda key: f"{key!r} of {where}")

    def to_record(self) -> dict[str, Any]:
        return {"format": FORMAT, "slots": self.slots, "mask_token_id": self.mask_token_id}
