"""The held-out bound against training time, for blockzoo and then for the PyTorch recipe.

Both have the same objective, peak rate and about the same tokens a step. The clock runs during steps only, and blockzoo
evaluates both.
"""

import argparse
import json
import random
import tempfile
import time
from itertools import cycle
from pathlib import Path

from matplotlib.figure import Figure
from measuring import BLOCK_SIZE, MASK_ID, MODEL, child, print_row

from blockzoo.cli.process import restart_with_huge_pages

RATE, WARMUP, ROW_LENGTH = 1e-4, 10, 512


def blockzoo_curve(args):
    """Points of (seconds, tokens, bound)."""
    flags = {
        "model": args.model,
        "data": args.data,
        "eval-data": args.eval_data,
        "output-dir": args.output_dir / "model",
    }
    flags |= {"objective": "block_diffusion", "block-size": BLOCK_SIZE, "batch-size": 1, "row-length": ROW_LENGTH}
    flags |= {"learning-rate": RATE, "warmup-steps": WARMUP, "compute-dtype": "float32", "keep-checkpoints": 1}
    flags |= {"max-steps": args.steps, "eval-every": -(-args.steps // args.points)}
    output, _ = child("-m", "blockzoo", "train", "--json", *(f"--{name}={value}" for name, value in flags.items()))
    metrics = [json.loads(line) for line in output.splitlines()]
    points, seconds, tokens = [(0, 0, metrics[0]["initial_eval_loss"])], 0, 0
    for line in metrics:
        seconds, tokens = seconds + (line["num_tokens"] - tokens) / line["tokens_per_second"], line["num_tokens"]
        if "eval_loss" in line:
            points.append((seconds, tokens, line["eval_loss"]))
    return points


def recipe_curve(args, ours):
    """It is evaluated at our times, and its rate follows the cosine by the clock."""
    import recipe
    import torch

    import blockzoo
    from blockzoo.checkpoints.metadata import CheckpointMetadata
    from blockzoo.training.step.optimizer import learning_rate

    def bound():
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            for name, content in CheckpointMetadata.read(args.model).files:  # the tokenizer, as it came
                Path(folder, name).write_bytes(content)
            copy = blockzoo.to_block_diffusion(blockzoo.load(folder), block_size=BLOCK_SIZE, mask_token_id=MASK_ID)
            return blockzoo.evaluate(copy, args.eval_data).loss

    torch.manual_seed(0)
    model, tokenizer = recipe.load(args.model)
    trainer, examples = recipe.Trainer(model), recipe.read_examples(args.data, tokenizer, ROW_LENGTH)
    per_step = ours[-1][1] / args.steps / (sum(len(ids) for ids, _ in examples) / len(examples))
    batches = recipe.grouped_by_length(examples, max(round(per_step), 1))
    random.Random(0).shuffle(batches)
    times = [seconds for seconds, _, _ in ours[1:]][: args.recipe_points]
    points, seconds, tokens = [ours[0]], 0, 0  # the two start from the same weights
    for step, batch in enumerate(cycle(batches), 1):
        rate = learning_rate(1 + round(1000 * seconds / ours[-1][0]), peak=RATE, warmup=0, steps=1001)
        started = time.perf_counter()
        trainer.step(batch, rate * min(step / WARMUP, 1))
        seconds, tokens = seconds + time.perf_counter() - started, tokens + sum(len(ids) for ids, _ in batch)
        if seconds >= times[len(points) - 1]:
            points.append((seconds, tokens, bound()))
        if len(points) > len(times):
            break
    return points


def plot(curves, file):
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    for name, points in curves.items():
        axes.plot(*zip(*((seconds / 60, bound) for seconds, _, bound in points[1:]), strict=True), "o-", label=name)
    axes.set(xlabel="minutes of training", ylabel="held-out bound, nats a token", xlim=0)
    axes.set_title(f"Both start at {curves['blockzoo'][0][2]:.2f}", fontsize="medium", loc="right")
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    figure.savefig(file, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    for flag in ("--data", "--eval-data", "--output-dir"):
        parser.add_argument(flag, type=Path, required=True)
    parser.add_argument("--steps", type=int, default=600, help="of blockzoo")
    parser.add_argument("--points", type=int, default=6, help="evaluations")
    parser.add_argument("--recipe-points", type=int, help="stop the recipe after this many of them")
    args = parser.parse_args()
    restart_with_huge_pages()  # for the recipe too
    curves = {"blockzoo": blockzoo_curve(args)}
    curves["PyTorch recipe"] = recipe_curve(args, curves["blockzoo"])
    print_row("Run", "Minutes", "Tokens", "Bound")
    for name, points in curves.items():
        for seconds, tokens, bound in points:
            print_row(name, f"{seconds / 60:.1f}", f"{tokens:,}", f"{bound:.3f}")
    plot(curves, args.output_dir / "learning_curve.png")


if __name__ == "__main__":
    main()
