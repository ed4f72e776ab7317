"""What a decoding pass over several slots costs, with logits for each, in passes over one. The widths take turns."""

import argparse
import time
from statistics import median
from typing import get_args

import jax
import jax.numpy as jnp
from flax import nnx
from measuring import MODEL, print_row

import blockzoo
from blockzoo.generation.decoders.block import run_next
from blockzoo.generation.engine.programs import ModelGraph
from blockzoo.generation.sampling.sampler import argmax
from blockzoo.models.decoding_weights import for_decoding, quantized
from blockzoo.options.types import Quantization

WIDTHS, CACHED, CAPACITY = (1, 4, 8, 16), 160, 256

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default=MODEL)
parser.add_argument("--quantize", choices=get_args(Quantization))
parser.add_argument("--runs", type=int, default=30)
args = parser.parse_args()

model = blockzoo.load(args.model)
model = for_decoding(quantized(model, args.quantize) if args.quantize else model)
graph, state = nnx.split(model)
weights, structure = jax.tree.flatten(state)  # as the engine passes them; a nested state adds time to every call
cache = model.allocate_cache(1, CAPACITY).commit(jnp.ones((1, CACHED), bool))


def one_pass(width, weights, cache):
    model = ModelGraph(graph, structure).filled(weights)
    output = run_next(model, jnp.arange(width)[None], cache)
    return argmax(model.logits(output.hidden)), output.cache


lower = jax.jit(one_pass, static_argnums=0, donate_argnums=2).lower
programs = {width: model.backend.compile_decoding(lower(width, weights, cache)) for width in WIDTHS}
seconds = {width: [] for width in WIDTHS}
for _ in range(args.runs):
    for width, program in programs.items():
        started = time.perf_counter()
        _, cache = jax.block_until_ready(program(weights, cache))
        seconds[width].append(time.perf_counter() - started)

print_row("Slots", "Milliseconds", "Plain passes")
for width in WIDTHS:
    print_row(width, f"{1000 * median(seconds[width]):.1f}", f"{median(seconds[width]) / median(seconds[1]):.2f}")
