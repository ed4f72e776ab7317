"""The parts of a training run, for tests that do not go through `train`."""

from contextlib import ExitStack
from dataclasses import replace
from importlib.util import find_spec
from unittest import mock

import jax

from blockzoo.objectives.causal import CausalLM
from blockzoo.options.keywords import Keywords
from blockzoo.options.training import TRAINING_GROUPS
from blockzoo.training.step.trainer import StepProgram, Trainer

TOKEN_LOSS = CausalLM()  # its loss is that of block diffusion too


def step_program(model, shape, objective=TOKEN_LOSS, **options):
    return StepProgram(model, objective, Keywords(options, *TRAINING_GROUPS), None, shape)


def trainer_for(model, shape, **options):
    return Trainer(model, TOKEN_LOSS, Keywords(options, *TRAINING_GROUPS), shape)


def lowered_for_hopper(function, *arguments):
    """The text of its program for an H100, which is only described."""
    kind = "NVIDIA H100 80GB HBM3"
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice(kind, 132, "cuda"))
    with jax.default_matmul_precision("default"), jax.sharding.use_abstract_mesh(mesh), ExitStack() as stack:
        if find_spec("tokamax"):  # it asks JAX's default device
            card = mock.Mock(platform="gpu", device_kind=kind, compute_capability="9.0", core_count=132)
            stack.enter_context(mock.patch("jax.extend.backend.get_default_device", return_value=card))
        return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def emulated(backend):
    """An accelerator's backend that runs here, in float32."""
    return replace(backend, interprets_kernels=True, training_dtype="float32")
