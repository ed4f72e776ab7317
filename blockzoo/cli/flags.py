"""Flags that several commands share."""

from typing import Annotated, NamedTuple

from cyclopts import Group, Parameter

from blockzoo.cli.hosts import HostFlags
from blockzoo.options.data import BatchOptions, DataOptions, SourceOptions
from blockzoo.options.generation import DraftOptions, SamplingOptions
from blockzoo.options.model import DiffusionOptions, HubOptions, MeshOptions, TemplateOptions, WeightOptions
from blockzoo.options.training import (
    AnswerOptions,
    EvalOptions,
    ExecutionOptions,
    HeadOptions,
    OptimizerOptions,
    PostTrainingOptions,
    RunOptions,
    ScoringOptions,
)


def _group(title: str) -> Parameter:
    return Parameter(name="*", group=Group.create_ordered(title))


MAIN = Group.create_ordered("Main")

Model = Annotated[str, Parameter(group=MAIN, help="A Hugging Face Hub id or a folder, of a model or a PEFT adapter.")]
Hub = Annotated[HubOptions, Parameter(name="*", group=MAIN)]
Template = Annotated[TemplateOptions, Parameter(name="*", group=MAIN)]
OutputDir = Annotated[str, Parameter(group=MAIN, help="The folder to write.")]
Data = Annotated[
    list[str], Parameter(group=MAIN, consume_multiple=True, help="Files, folders, globs, or a Hugging Face data set.")
]
Config = Annotated[str | None, Parameter(group=MAIN, help="A YAML file of these flags. Flags override it.")]
Json = Annotated[bool, Parameter(group=MAIN, help="Print JSON, one object a line.")]

Run = Annotated[RunOptions, _group("Run"), Parameter(consume_multiple=True)]
Head = Annotated[HeadOptions, _group("A head after the fine-tune"), Parameter(consume_multiple=True)]
PostTraining = Annotated[PostTrainingOptions, _group("Post-training, with distill or grpo")]
Diffusion = Annotated[DiffusionOptions, _group("Diffusion")]
Source = Annotated[SourceOptions, _group("Source")]
Reading = Annotated[DataOptions, _group("Data")]
Batching = Annotated[BatchOptions, _group("Batches")]
Optimizer = Annotated[OptimizerOptions, _group("Optimizer")]
Execution = Annotated[ExecutionOptions, _group("Execution (may change when a run resumes)")]
Devices = Annotated[MeshOptions, _group("Devices")]
Hosts = Annotated[HostFlags, _group("Several hosts")]
Bound = Annotated[EvalOptions, _group("Bound")]
Weights = Annotated[WeightOptions, _group("Weights")]
Drafting = Annotated[DraftOptions, _group("Drafting")]
Scoring = Annotated[ScoringOptions, _group("Judging by answers")]
Answers = Annotated[AnswerOptions, _group("Answers, with --generate or --draft")]
Sampling = Annotated[SamplingOptions, _group("Sampling")]


@Parameter(name="*")
class TrainingFlags(NamedTuple):
    """The options of `train`. `data` and `plan` take them too, so that a train command runs unchanged."""

    hub: Hub = HubOptions()
    template: Template = TemplateOptions()
    run: Run = RunOptions()
    head: Head = HeadOptions()
    post_training: PostTraining = PostTrainingOptions()
    diffusion: Diffusion = DiffusionOptions()
    weights: Weights = WeightOptions()
    source: Source = SourceOptions()
    reading: Reading = DataOptions()
    batching: Batching = BatchOptions()
    optimizer: Optimizer = OptimizerOptions()
    execution: Execution = ExecutionOptions()
    devices: Devices = MeshOptions()


@Parameter(name="*")
class InferenceFlags(NamedTuple):
    """The options that open a model for `eval`, `generate`, `chat` and `serve`."""

    hub: Hub = HubOptions()
    template: Template = TemplateOptions()
    drafting: Drafting = DraftOptions()
    diffusion: Diffusion = DiffusionOptions()
    weights: Weights = WeightOptions()
    devices: Devices = MeshOptions()
