import os
import sys

import jax
import pytest

from blockzoo.cli.hosts import HostFlags, join

SLURM = {"SLURM_NTASKS": "2", "SLURM_STEP_NUM_NODES": "2"}


@pytest.mark.parametrize(
    ("variables", "visible"),
    [
        (SLURM, "all"),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "1"}, "all"),
        (SLURM | {"SLURM_NTASKS": "16"}, "0"),
        (SLURM | {"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, "0"),
        (SLURM | {"JAX_LOCAL_DEVICE_IDS": "0"}, "0"),
    ],
)
def test_a_process_that_is_alone_on_its_host_keeps_all_gpus(variables, visible, monkeypatch):
    """A mock stands in for joining, and narrows the devices as JAX does under Slurm and MPI."""
    name = "jax_cuda_visible_devices"
    with monkeypatch.context() as patch:
        patch.setattr(jax.distributed, "initialize", lambda: jax.config.update(name, "0"))
        patch.setattr(os, "environ", variables)
        patch.setattr(os, "dup2", lambda *_: None)
        patch.setattr(sys, "stdout", sys.stdout)
        try:
            assert join(HostFlags(distributed=True)) and jax.config.values[name] == visible
        finally:
            jax.config.update(name, "all")
