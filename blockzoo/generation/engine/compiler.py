"""Compile each of the engine's programs once, several side by side, and count the time that this takes."""

import time
from collections.abc import Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import jax
import loky
from jax.sharding import Mesh

from blockzoo.ops.backend import Backend
from blockzoo.sharding.mesh import use_mesh


class Program(NamedTuple):
    compiled: Future[jax.stages.Compiled]
    results: Any  # their shapes, which are known before it is compiled


class Compiler:
    def __init__(self, backend: Backend, mesh: Mesh | None) -> None:
        self._backend = backend
        self._mesh = mesh
        self.programs: dict[Hashable, Program] = {}
        self.seconds = 0.0

    def start(self, function: Any, variant: Hashable, *arguments: Any) -> Program:
        """Start compiling a jitted function, unless that was done. `variant` tells its programs apart."""
        if (function, variant) not in self.programs:
            with self.tracing():
                lowered = function.lower(*arguments)
            compiled = _threads().submit(self._backend.compile_decoding, lowered)
            self.programs[function, variant] = Program(compiled, lowered.out_info)
        return self.programs[function, variant]

    def finished(self, program: Program) -> jax.stages.Compiled:
        started = time.perf_counter()
        compiled = program.compiled.result()
        self.seconds += time.perf_counter() - started
        return compiled

    @contextmanager
    def tracing(self) -> Iterator[None]:
        started = time.perf_counter()
        with use_mesh(self._mesh):
            yield
        self.seconds += time.perf_counter() - started


@cache
def _threads() -> ThreadPoolExecutor:
    """No more than the cores, since each thread keeps the memory that its compiling took."""
    return ThreadPoolExecutor(loky.cpu_count(), "compile")
