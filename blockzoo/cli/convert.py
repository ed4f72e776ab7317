from typing import Annotated

from cyclopts import Parameter

from blockzoo.cli import flags, terminal
from blockzoo.files import output_path
from blockzoo.options.keywords import Keywords, flatten
from blockzoo.options.model import DiffusionOptions, HubOptions
from blockzoo.options.types import Dtype, ExportFormat

_FORMATS = (
    "For a block-diffusion model: hf has a model_type of its own, stock has the family's, which other engines decode "
    "wrongly, and sdar is what SGLang and LMDeploy serve."
)
_LONG_CONTEXT = "For LongRoPE: use the long factors at every length, so that the copy takes its whole context."


def convert(
    *,
    model: flags.Model,
    output_dir: flags.OutputDir,
    dtype: Annotated[Dtype | None, Parameter(group=flags.MAIN, help="Default: as stored.")] = None,
    format: Annotated[ExportFormat, Parameter(group=flags.MAIN, help=_FORMATS)] = "hf",
    overwrite: Annotated[
        bool, Parameter(group=flags.MAIN, help="Replace the folder's export, even if it is edited or another model's.")
    ] = False,
    long_context: Annotated[bool, Parameter(group=flags.MAIN, help=_LONG_CONTEXT)] = False,
    hub: flags.Hub = HubOptions(),
    json: flags.Json = False,
    diffusion: flags.Diffusion = DiffusionOptions(),
) -> None:
    """Check a checkpoint and write it as a Hugging Face folder.

    Any diffusion flag records diffusion settings in it. No weight changes.
    """
    asked = Keywords(flatten(diffusion), DiffusionOptions)[DiffusionOptions]
    from blockzoo.checkpoints.export import save

    folder = output_path(output_dir, "--output-dir")
    metadata = save.convert(
        model, folder, dtype, asked, hub.revision, format, overwrite=overwrite, long_context=long_context
    )
    settings = metadata.diffusion
    if json:
        terminal.emit({"output_dir": output_dir, "block_diffusion": settings and settings.to_record()})
    else:
        kind = f"{settings.contract}, blocks of {settings.block_size}" if settings else "causal"
        terminal.say(f"Wrote {output_dir} ({kind}).")
