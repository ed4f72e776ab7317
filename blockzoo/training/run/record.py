"""`state/run.json`: what a run was started with."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, Field

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.errors import BlockzooError
from blockzoo.files import check_format_version
from blockzoo.options.types import Count, Natural, Positive

FORMAT = 1
# Raise this when some data becomes other examples than before. A run that stops resuming can then be told why.
ENCODING_VERSION = 2
MEND_RECORD = "Restore or mend it, or choose another --output-dir."


class _Part(pydantic.BaseModel, strict=True, extra="allow", populate_by_name=True):
    """A JSON object of the record. Unknown keys are kept, since a later release may have written them."""


class Settings(_Part):
    """All options of `train`. Those that are named here are used again, and the others are only compared."""

    warmup_steps: Natural
    epochs: Positive | None


class Digests(_Part):
    model: str
    data: str
    held_out: str | None = Field(validation_alias="held-out data", serialization_alias="held-out data")


class MaskToken(_Part):
    id: Natural
    fresh: bool  # its row is initialised when the base model loads


class Stage(_Part):
    """The steps up to `until` belong to a run of this length, which sets their learning rates and the last batch."""

    until: Count
    steps: Count
    epochs: Positive | None


class RunRecord(_Part):
    """The content of `run.json`. A key has a default if some release left it out, and `migrations` does the rest."""

    format: int
    config: Settings
    digests: Digests
    examples: Count
    row_length: Count
    steps: Count
    started: Annotated[datetime, BeforeValidator(lambda value: datetime.fromisoformat(str(value)))]
    finished: bool
    initial_eval_loss: float | None = None
    encoding_version: Count = 1
    held_out_examples: Natural | None = None
    mask_token: MaskToken | None = None
    reference_digest: str | None = None  # of an objective's frozen model, such as a teacher
    earlier_stages: list[Stage] = Field(default_factory=list)  # one for each time that the run was extended
    stopped_at: Count | None = None  # the last step, if --patience ended the run
    exported_step: Count | None = None  # of the weights that were last exported into the run's folder

    @classmethod
    def read(cls, file: Path) -> "RunRecord":
        with explaining_damage(str(file), MEND_RECORD):
            content = json.loads(file.read_bytes())
            if isinstance(content, dict) and isinstance(content.get("format"), int):  # a later one may have other keys
                check_format_version(content, FORMAT, f"The run in {file.parents[1]}")
            return cls.model_validate(content)

    def to_json(self) -> bytes:
        return json.dumps(self.model_dump(by_alias=True), indent=2, default=datetime.isoformat).encode()

    @property
    def settings(self) -> dict[str, Any]:
        return self.config.model_dump()

    @property
    def last_step(self) -> int:
        """The step at which the run ends."""
        return self.stopped_at or self.steps

    @property
    def stages(self) -> list[Stage]:
        return [*self.earlier_stages, Stage(until=self.steps, steps=self.steps, epochs=self.config.epochs)]


def mask_token_of(metadata: CheckpointMetadata) -> MaskToken | None:
    settings = metadata.masking
    return MaskToken(id=settings.mask_token_id, fresh=settings.fresh_mask_token) if settings else None


@contextmanager
def explaining_damage(place: str, fix: str) -> Iterator[None]:
    """Turns a failure to parse or validate a stored JSON object into one message."""
    try:
        yield
    except BlockzooError:
        raise
    except (ValueError, RecursionError) as error:
        fault = "it is not a whole JSON object"
        if isinstance(error, pydantic.ValidationError) and (problem := error.errors()[0])["loc"]:
            key = ".".join(map(str, problem["loc"]))
            fault = f"{key!r} " + (
                "is missing" if problem["type"] == "missing" else f"cannot be {problem['input']!r:.80}"
            )
        raise BlockzooError(f"{place} is damaged: {fault}. {fix}") from None
