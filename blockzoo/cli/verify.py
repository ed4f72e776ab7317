"""The commands that verify a model: `check` and `parity`."""

import re
import sys
from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter, validators
from rich.table import Table
from rich.text import Text

import blockzoo
from blockzoo.cli import flags, terminal
from blockzoo.options.keywords import flatten
from blockzoo.options.model import DiffusionOptions, HubOptions

_WHOLE_LAYER = re.compile(r"model\.(embed_tokens|layers\.\d+|norm)|logits")


def check(
    *,
    model: flags.Model,
    hub: flags.Hub = HubOptions(),
    json: flags.Json = False,
    diffusion: flags.Diffusion = DiffusionOptions(),
) -> None:
    """Test by behaviour that a model keeps its contract. Exits 1 if it does not."""
    report = blockzoo.check(model, **flatten(hub, diffusion))
    if json:
        terminal.emit({"passed": report.passed, "findings": [asdict(finding) for finding in report.findings]})
    else:
        cells = {
            (finding.name, finding.contract): Text("ok", "green") if finding.passed else Text("FAILED", "bold red")
            for finding in report.findings
        }
        names, contracts = (dict.fromkeys(keys) for keys in zip(*cells, strict=True))
        table = Table("", *contracts, box=None)
        for name in names:
            table.add_row(name, *(cells.get((name, contract), "") for contract in contracts))
        terminal.out.print(table)
        terminal.say(repr(report))
    if not report.passed:
        sys.exit(1)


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
