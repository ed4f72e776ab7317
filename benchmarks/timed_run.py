"""One short training run, in a process of its own so that its memory can be measured. It prints JSON."""

import argparse
import json
import tempfile
import time
from itertools import islice
from pathlib import Path

from measuring import BLOCK_SIZE, best_seconds


def run_blockzoo(args):
    import jax
    from flax import nnx

    import blockzoo

    data = {"batch_size": args.batch_size, "row_length": args.row_length, "max_length": args.max_length}
    times = [time.perf_counter()]
    with tempfile.TemporaryDirectory() as folder:
        metrics = blockzoo.train(
            *(args.model, args.data, folder),
            **{"objective": "block_diffusion", "block_size": BLOCK_SIZE, "compute_dtype": "float32", **data},
            max_steps=args.steps,
            on_step=lambda *_: times.append(time.perf_counter()),
        ).metrics
        model = blockzoo.load(folder)
    device_bytes = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")

    # Useful work is six operations a weight: in the layers for each slot but padding, in the head for each scored one.
    in_layers = sum(x.size for x in jax.tree.leaves(nnx.state(model.model.layers)))
    operations = sum(
        6.0 * in_layers * batch["validity_mask"].sum()
        + 6.0 * model.unembedding.size * (batch["targets_loss_mask"] > 0).sum()
        for batch in islice(blockzoo.batches(model, args.data, epochs=None, **data), 1, args.steps)
    )
    size = 2048 if jax.default_backend() == "cpu" else 8192
    square, product = jax.numpy.ones((size, size)), jax.jit(lambda x: x @ x)
    return summary(times, metrics[-1]["num_tokens"] - metrics[0]["num_tokens"], device_bytes) | {
        "start_seconds": times[1] - times[0] - (times[-1] - times[1]) / (args.steps - 1),  # loading and compiling
        "useful_flops": operations / (times[-1] - times[1]),
        "peak_flops": 2 * size**3 / best_seconds(lambda: product(square), repeats=20),
    }


def run_recipe(args):
    import recipe
    import torch

    times = [time.perf_counter()]
    model, tokenizer = recipe.load(args.model)
    examples = recipe.read_examples(args.data, tokenizer, args.max_length)[: args.steps * args.batch_size]
    trainer, batches = recipe.Trainer(model), recipe.grouped_by_length(examples, args.batch_size)
    for batch in batches:
        trainer.step(batch, 5e-5)
        times.append(time.perf_counter())
    tokens = sum(len(ids) for batch in batches[1:] for ids, _ in batch)
    return summary(times, tokens, torch.cuda.max_memory_allocated() if recipe.DEVICE == "cuda" else None)


def summary(times, tokens, device_bytes):
    """The first step warms up. `tokens` are those of the others."""
    seconds, steps = times[-1] - times[1], len(times) - 2
    return {
        "tokens_per_second": tokens / seconds,
        "tokens_per_step": tokens / steps,
        "device_bytes": device_bytes,
    }


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("trainer", choices=["blockzoo", "recipe"])
parser.add_argument("model")
parser.add_argument("data", type=Path)
for flag in ("--steps", "--batch-size", "--row-length", "--max-length"):
    parser.add_argument(flag, type=int)
arguments = parser.parse_args()
print(json.dumps((run_blockzoo if arguments.trainer == "blockzoo" else run_recipe)(arguments)))
