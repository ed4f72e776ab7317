from dataclasses import asdict
from typing import Annotated

import pydantic
from cyclopts import Parameter

from blockzoo.cli import flags, terminal
from blockzoo.errors import BlockzooError
from blockzoo.options.keywords import Keywords, flatten
from blockzoo.options.training import TRAINING_GROUPS

# These flags are accepted and ignored, so that a train command or config file can be planned unchanged.
_UNUSED = Parameter(show=False, consume_multiple=True)


def plan(
    *,
    model: flags.Model,
    device_memory: Annotated[
        str | None, Parameter(group=flags.MAIN, help="Such as 80GB or 32GiB; a bare number is in GB.")
    ] = None,
    accelerator: Annotated[
        bool, Parameter(group=flags.MAIN, help="Plan for a GPU or a TPU, which computes more at once than a CPU.")
    ] = False,
    config: flags.Config = None,
    training: flags.TrainingFlags = flags.TrainingFlags(),
    json: flags.Json = False,
    data: Annotated[list[str] | None, _UNUSED] = None,
    eval_data: Annotated[list[str] | None, _UNUSED] = None,
    output_dir: Annotated[list[str] | None, _UNUSED] = None,
) -> None:
    """Estimate a run's memory for each device, from the model's config alone."""
    keywords = Keywords(flatten(*training), *TRAINING_GROUPS)
    limit = None if device_memory is None else _bytes(device_memory)
    from blockzoo.training.plan import plan_memory

    terminal.note("Compiling the training step.")
    result = plan_memory(model, keywords, for_accelerator=accelerator)
    fits = None if limit is None else result.bytes_per_device <= limit
    if json:
        terminal.emit(asdict(result) | {"fits": fits})
        return
    terminal.say(
        f"{result.parameters:,} parameters on {result.devices} devices; a step is {result.batch_size} rows of "
        f"{result.row_length:,} slots, {result.micro_batch_size} at a time."
    )
    parts = {"Weights": result.weight_bytes, "Optimizer": result.optimizer_bytes, "Working": result.working_bytes}
    parts |= {"Per device": result.bytes_per_device} | ({"On the host": result.host_bytes} if result.host_bytes else {})
    for label, size in parts.items():
        terminal.say(f"{label:<12}{size / 1e9:10,.2f} GB")
    verdict = "" if fits is None else f"It {'fits' if fits else 'does not fit'} in {device_memory}. "
    terminal.say(f"{verdict}This is an estimate, compiled for the CPU.")
    if not accelerator:
        terminal.note("For a GPU or a TPU, add --accelerator.")


def _bytes(text: str) -> int:
    try:
        size = pydantic.TypeAdapter(pydantic.ByteSize).validate_python(text + "GB" * text[-1:].isdigit())
    except pydantic.ValidationError:
        raise BlockzooError(f"--device-memory cannot be {text!r}. Give a size such as 80GB or 32GiB.") from None
    return int(size)
