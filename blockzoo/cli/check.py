import sys
from dataclasses import asdict

from rich.table import Table
from rich.text import Text

import blockzoo
from blockzoo.cli import flags, terminal
from blockzoo.options.keywords import flatten
from blockzoo.options.model import DiffusionOptions, HubOptions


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
        table = Table("", *dict.fromkeys(finding.contract for finding in report.findings), box=None)
        for name in dict.fromkeys(finding.name for finding in report.findings):
            row = [finding for finding in report.findings if finding.name == name]
            table.add_row(name, *(Text("ok", "green") if item.passed else Text("FAILED", "bold red") for item in row))
        terminal.out.print(table)
        terminal.say(repr(report))
    if not report.passed:
        sys.exit(1)
