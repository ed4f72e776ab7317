import re
import sys
from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter, validators
from rich.table import Table

import blockzoo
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
    report = blockzoo.parity(model, revision=hub.revision, tolerance=tolerance)
    comparisons = report.comparisons
    if json:
        terminal.emit({"max_abs_error": report.max_abs_error, "passed": report.passed, **asdict(report)})
    else:
        departures = {comparison.first_departure for comparison in comparisons}
        table = Table("relative error", *(comparison.attention for comparison in comparisons), box=None)
        for name in comparisons[0].errors:
            if name in departures or _WHOLE_LAYER.fullmatch(name):
                errors = (f"{comparison.errors[name]:.1e}" for comparison in comparisons)
                table.add_row(name, *errors, style="bold red" if name in departures else None)
        terminal.out.print(table)
        terminal.say(repr(report))
    if not report.passed:
        sys.exit(1)
