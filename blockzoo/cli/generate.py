from dataclasses import asdict
from typing import Annotated

from cyclopts import Parameter

import blockzoo
from blockzoo import options
from blockzoo.cli import flags, terminal


def generate(
    *,
    model: flags.Model,
    prompt: Annotated[
        list[str], Parameter(group=flags.MAIN, allow_leading_hyphen=True, help="A message to answer. May be repeated.")
    ],
    json: flags.Json = False,
    sampling: flags.Sampling = options.SamplingOptions(),
    diffusion: flags.Diffusion = options.DiffusionOptions(),
) -> None:
    """Answer a prompt."""
    for result in blockzoo.generate(model, prompt, **options.flatten(sampling, diffusion)):
        if json:
            terminal.emit(asdict(result))
        else:
            terminal.say(result.text)
            terminal.note(f"{len(result.token_ids)} tokens in {result.forwards} passes, {result.seconds:.2f} s")
