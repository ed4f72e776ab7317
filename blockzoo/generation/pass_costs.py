"""Time a decoding pass of a given width, on this device and with this model's weights.

Compiling a whole pass takes seconds for each width. So the layers run one at a time, and like ones share a program.
"""

import time
from collections.abc import Callable
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from blockzoo.contracts.slots import Slots
from blockzoo.generation.sampling.sampler import argmax
from blockzoo.layers.cache import KVLayer, States
from blockzoo.layers.stack import apply_layer
from blockzoo.models.language_model import LanguageModel
from blockzoo.ops.backend import Backend
from blockzoo.sharding.hosts import gathered
from blockzoo.sharding.mesh import mesh_of, use_mesh

_RUNS = 3  # the fastest counts; the first one compiles
_LARGEST_CAPACITY = 1024  # of the cache that is timed, since it is allocated beside the real one


@cache
def _measured(graph: nnx.GraphDef, mesh: Any, batch_size: int, capacity: int, max_logits: int) -> dict[int, float]:
    """Seconds by width. They hold for any weights, so every `generate` of a process shares them."""
    return {}


class PassCosts:
    def __init__(self, model: LanguageModel, batch_size: int, capacity: int, max_logits: int) -> None:
        """`max_logits` is how many slots of a row get logits at most."""
        self._model, self._batch_size, self._max_logits = model, batch_size, max_logits
        self._capacity = min(1 << (capacity - 1).bit_length(), _LARGEST_CAPACITY)
        self._seconds = _measured(nnx.graphdef(model), mesh_of(model), batch_size, self._capacity, max_logits)

    def of(self, width: int) -> float:
        if width not in self._seconds:
            with use_mesh(mesh_of(self._model)):
                microseconds = min(round(1e6 * self._measure(width)), 2**31 - 1)
            # All hosts must pick the same plan, so they take the same time.
            self._seconds[width] = int(gathered(microseconds).max()) / 1e6
        return self.at_least(width)

    def at_least(self, width: int) -> float:
        """From what is measured already. A pass is taken to cost no less than a narrower one."""
        return max((seconds for known, seconds in self._seconds.items() if known <= width), default=0.0)

    def _measure(self, width: int) -> float:
        model, rows = self._model, self._batch_size
        layer_program, logits_program = _programs(model.backend)
        layers, (graph, weights) = list(map(nnx.split, model.model.layers)), nnx.split(model)
        capacity = max(self._capacity, 2 * width)
        halfway = jnp.full(rows, capacity // 2)
        cache = model.allocate_cache(rows, capacity, overhang=width).trim(halfway)
        slots = Slots.at(cache.length[:, None] + jnp.arange(width), block_size=1)
        # Tokens differ, so that they go to different experts.
        token_ids = jnp.arange(rows * width).reshape(rows, width) % model.config.vocab_size
        embedded = model.model.embed_tokens(token_ids).astype(model.backend.compute_dtype)
        keys, states, seconds = cache.keys(slots), list(cache.layers), []
        for _ in range(_RUNS):
            x, started = jax.block_until_ready(embedded), time.perf_counter()
            for index, (layer, window) in enumerate(zip(layers, model.model.windows, strict=True)):
                kind = type(cache.layer(index))
                x, states[index] = layer_program(kind, window, *layer, x, slots, keys, states[index], halfway)
            logits_program(graph, weights, x, self._max_logits).block_until_ready()
            seconds.append(time.perf_counter() - started)
        return min(seconds)


@cache
def _programs(backend: Backend) -> tuple[Callable[..., tuple[Array, States]], Callable[..., Array]]:
    def layer(
        kind: type[KVLayer],
        window: int | None,
        graph: nnx.GraphDef,
        weights: nnx.State,
        x: Array,
        slots: Slots,
        keys: Slots,
        states: States,
        length: Array,
    ) -> tuple[Array, States]:
        x, _, states = apply_layer(
            backend, window, graph, weights, x, slots, keys, kind(states, length, jnp.arange(len(x)))
        )
        return x, states

    def logits(graph: nnx.GraphDef, weights: nnx.State, x: Array, most: int) -> Array:
        return argmax(nnx.merge(graph, weights).logits(x[:, :most]))

    options = dict(backend.decoding_compiler_options)
    return (
        jax.jit(layer, static_argnums=(0, 1), donate_argnums=7, compiler_options=options),
        jax.jit(logits, static_argnums=(0, 3), compiler_options=options),
    )
