"""Flags that several commands share."""

from typing import Annotated

from cyclopts import Group, Parameter

from blockzoo import options
from blockzoo.cli.hosts import HostFlags


def _group(title: str) -> Parameter:
    return Parameter(name="*", group=Group.create_ordered(title))


MAIN = Group.create_ordered("Main")

Model = Annotated[str, Parameter(group=MAIN, help="A Hugging Face Hub id, or a folder.")]
OutputDir = Annotated[str, Parameter(group=MAIN, help="The folder to write.")]
Data = Annotated[
    list[str], Parameter(group=MAIN, consume_multiple=True, help="Files, folders, globs, or a Hugging Face data set.")
]
Config = Annotated[str | None, Parameter(group=MAIN, help="A YAML file of these flags. Flags override it.")]
Json = Annotated[bool, Parameter(group=MAIN, help="Print JSON, one object a line.")]

Run = Annotated[options.RunOptions, _group("Run")]
Diffusion = Annotated[options.DiffusionOptions, _group("Diffusion")]
Source = Annotated[options.SourceOptions, _group("Source")]
Reading = Annotated[options.DataOptions, _group("Data")]
Batching = Annotated[options.BatchOptions, _group("Batches")]
Optimizer = Annotated[options.OptimizerOptions, _group("Optimizer")]
Execution = Annotated[options.ExecutionOptions, _group("Execution (may change when a run resumes)")]
Devices = Annotated[options.MeshOptions, _group("Devices")]
Hosts = Annotated[HostFlags, _group("Several hosts")]
Bound = Annotated[options.EvalOptions, _group("Bound")]
Drafting = Annotated[options.DraftOptions, _group("Draft head")]
Trial = Annotated[options.TrialOptions, _group("Answers, with a draft head")]
Sampling = Annotated[options.SamplingOptions, _group("Sampling")]
