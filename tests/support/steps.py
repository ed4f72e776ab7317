"""The parts of a training run, for tests that do not go through `train`."""

from dataclasses import replace

from blockzoo.objectives.causal import CausalLM
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import TRAINING_GROUPS
from blockzoo.training.step import StepProgram, Trainer

TOKEN_LOSS = CausalLM()  # its loss is that of block diffusion too


def step_program(model, shape, objective=TOKEN_LOSS, **options):
    return StepProgram(model, objective, Keywords(options, *TRAINING_GROUPS), None, shape)


def trainer_for(model, shape, **options):
    return Trainer(model, TOKEN_LOSS, Keywords(options, *TRAINING_GROUPS), shape)


def emulated(backend):
    """An accelerator's backend that runs here, in float32."""
    return replace(backend, interprets_kernels=True, training_dtype="float32")
