"""One stage of the check. It prints a line of JSON for each row of the table."""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import measuring

from gpu_check.checkpoints import CONFIGS, write_checkpoint, write_text

del os.environ["JAX_DEFAULT_MATMUL_PRECISION"]  # the other benchmarks force it, and here blockzoo must decide
os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", "0.95")

PEAKS = {"H100 PCIe": 756e12, "H100 NVL": 835e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}  # dense bfloat16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("stage")
parser.add_argument("folder", type=Path)
parser.add_argument("case")
parser.add_argument("--tiny", action="store_true")
args = parser.parse_args()

MODEL, TEXT = args.folder / args.case, args.folder / "generated.txt"
LENGTH, ROWS, STEPS, NEW_TOKENS = (16, 2, 2, 4) if args.tiny else (1024, 2, 8, 128)
PROMPT = list(range(40, 40 + LENGTH // 8))


def report(work, result, **more):
    print(json.dumps({"work": work, "result": result, **more}), flush=True)


def backend_under_test():
    from blockzoo.ops.backend import GPU, choose_backend

    if args.tiny:
        return replace(GPU, interprets_kernels=True, prefill_chunk=16)
    if (backend := choose_backend()).platform == "cpu":
        sys.exit("JAX sees no accelerator. Install its build for one, or pass --tiny.")
    return backend


def write():
    for case, config in CONFIGS.items():
        write_checkpoint(args.folder / case, config, args.tiny)
    write_text(TEXT)


def kernels():
    import jax

    from blockzoo.ops.attention.trial import TOLERANCES
    from gpu_check.kernels import checks

    report("Device", f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {backend_under_test().attention_kernel}")
    for name, dtype, error_of in checks(backend_under_test(), args.tiny):
        try:
            error = error_of()
            report(f"{name}, {dtype}", f"error {error:.1e}", failed=not error <= TOLERANCES[dtype])
        except Exception as failure:
            report(f"{name}, {dtype}", repr(failure)[:200], failed=True)


def train():
    import jax
    from flax import nnx

    import blockzoo
    from blockzoo.objectives.block_diffusion import BlockDiffusion
    from blockzoo.options.keywords import Keywords
    from blockzoo.options.training import TRAINING_GROUPS, ExecutionOptions
    from blockzoo.training.step import Trainer

    blocks = {"block_size": measuring.BLOCK_SIZE, "mask_token_id": measuring.MASK_ID}
    sizes = {"batch_size": ROWS, "max_length": LENGTH, "row_length": 2 * LENGTH}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (blocks | sizes).items()]
    command = [sys.executable, "-m", "blockzoo", "plan", "--model", MODEL, "--objective=block_diffusion", "--json"]
    with subprocess.Popen(
        [*command, "--accelerator", *flags], stdout=subprocess.PIPE
    ) as planning:  # on the CPU, while this compiles
        model = blockzoo.to_block_diffusion(blockzoo.load(MODEL, "float32"), **blocks)
        model = model.with_backend(backend_under_test().for_training(ExecutionOptions(), None))
        batch = next(blockzoo.batches(model, TEXT, **sizes))
        # Useful work is six operations for each active weight: in the layers by slot, and in the head by scored slot.
        share = CONFIGS[args.case].get("num_experts_per_tok", 1) / CONFIGS[args.case].get("num_experts", 1)
        weights = jax.tree.leaves(nnx.state(model.model.layers))
        operations = 6.0 * sum(x.size * (share if x.ndim == 3 else 1) for x in weights) * batch["validity_mask"].sum()
        operations += 6.0 * model.unembedding.size * (batch["targets_loss_mask"] > 0).sum()
        trainer = Trainer(model, BlockDiffusion(), Keywords({}, *TRAINING_GROUPS), batch["token_ids"].shape)
        del model, weights
        first = trainer.step(batch, 1e-4).loss
        planned = json.loads(planning.stdout.read() or "{}").get("bytes_per_device", float("nan"))
    seconds, last = timed(lambda: trainer.step(batch, 1e-4).loss)
    device = jax.local_devices()[0]
    used = (device.memory_stats() or {}).get("peak_bytes_in_use")
    peak = next((peak for name, peak in PEAKS.items() if name in device.device_kind), None)
    notes = [f"loss {first:.2f} to {last:.2f}", f"{operations / seconds / 1e12:.1f} useful TFLOP/s"]
    notes += [f"{operations / seconds / peak:.0%} of the card's peak"] if peak else []
    notes += [f"{planned / 1e9:.1f} GB planned", *([f"{used / 1e9:.1f} GB used"] if used else [])]
    report(f"Training, {args.case}", ", ".join(notes), speed=ROWS * LENGTH / seconds, failed=not last < first)


def recipe():
    import recipe
    import torch

    model, tokenizer = recipe.load(MODEL)
    trainer, examples = recipe.Trainer(model), recipe.read_examples(TEXT, tokenizer, LENGTH)[:ROWS]
    trainer.step(examples, 1e-4, autocasts=True)
    seconds, _ = timed(lambda: trainer.step(examples, 1e-4, autocasts=True))
    used = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB used" if recipe.DEVICE == "cuda" else ""
    report(f"Training, {args.case}, the PyTorch recipe", f"bfloat16 autocast{used}", speed=ROWS * LENGTH / seconds)


def decode():
    """Untrained drafts and blocks pass by chance, so it is the time of a pass that carries over to a real model."""
    import blockzoo

    config = json.loads((MODEL / "config.json").read_text())
    drafting = {"format": 1, "slots": 3, "mask_token_id": measuring.MASK_ID}
    (MODEL / "config.json").write_text(json.dumps(config | {"self_draft": drafting}))
    model = blockzoo.load(MODEL).with_backend(backend_under_test().for_weights_in("bfloat16"))
    (MODEL / "config.json").write_text(json.dumps(config))
    for way in ("plain", "fused", "separate", "tail", "blocks"):
        options = {"threshold": 2} if way == "blocks" else {"schedule": way}
        if way == "blocks":
            blockzoo.to_block_diffusion(model, block_size=measuring.BLOCK_SIZE, mask_token_id=measuring.MASK_ID)
        model.origin.tokenizer.stop_ids = (model.config.vocab_size,)  # never written, so the answer has its full length
        answers = blockzoo.generate(model, [PROMPT] * 2, max_new_tokens=NEW_TOKENS, batch_size=1, **options)
        tokens, passes, seconds = len(answers[1].token_ids), 1 + answers[1].forwards, answers[1].seconds
        result = f"{1e3 * seconds / passes:.1f} ms a pass, {tokens / passes:.2f} tokens a pass"
        report(f"Decoding, {way}", result, speed=tokens / seconds)


def transformers():
    import recipe
    import torch

    model = recipe.load(MODEL)[0].to(torch.bfloat16)
    recipe.generate(model, [PROMPT], 2)
    started = time.perf_counter()
    (answer,) = recipe.generate(model, [PROMPT], NEW_TOKENS)
    report("Decoding, transformers", "bfloat16", speed=len(answer) / (time.perf_counter() - started))


def timed(step):
    """The mean seconds of a step, and the last one's result."""
    started = time.perf_counter()
    *_, last = (step() for _ in range(STEPS))
    return (time.perf_counter() - started) / STEPS, last


globals()[args.stage]()
