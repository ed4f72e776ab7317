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
