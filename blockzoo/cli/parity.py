import re
import sys
from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter, validators
from rich.table import Table

from blockzoo.cli import flags, terminal
from blockzoo.options.model import HubOptions

_WHOLE_LAYER = re.compile(r"model\.(embed_tokens|layers\.\d+|norm)|logits")


def parity(
    *,
    model: flags.Model,
    tolerance: Annotated[
        float, Parameter(group=flags.MAIN, validator=validators.Number(gt=0), help="The largest error in a logit.")
    ] = 1e-3,
    hub: flags.Hub = HubOptions(),
    json: flags.Json = False,
) -> None:
    """Compare logits with those of transformers, layer by layer. Exits 1 if they differ."""
    from blockzoo.checkpoints.metadata import CheckpointMetadata
    from blockzoo.verification import parity

    comparisons = parity.parity(CheckpointMetadata.read(model, hub.revision), tolerance)
    passed = all(comparison.passed for comparison in comparisons)
    if json:
        error = max(comparison.max_abs_error for comparison in comparisons)
        terminal.emit({"max_abs_error": error, "passed": passed, "comparisons": list(map(asdict, comparisons))})
    else:
        departures = {comparison.first_departure for comparison in comparisons}
        table = Table("relative error", *(comparison.attention for comparison in comparisons), box=None)
        for name in comparisons[0].errors:
            if name in departures or _WHOLE_LAYER.fullmatch(name):
                errors = (f"{comparison.errors[name]:.1e}" for comparison in comparisons)
                table.add_row(name, *errors, style="bold red" if name in departures else None)
        terminal.out.print(table)
        for comparison in comparisons:
            verdict = "passed" if comparison.passed else f"FAILED, first departing at {comparison.first_departure}"
            terminal.say(f"{comparison.attention}: logits differ by at most {comparison.max_abs_error:.1e}: {verdict}")
    if not passed:
        sys.exit(1)
