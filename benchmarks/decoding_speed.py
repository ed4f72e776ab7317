"""Greedy decoding beside `transformers`, prefill included, and the time from a command's start to its first token.

The contenders take turns on each batch, so that a change in the machine's speed meets them all.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import recipe
from inputs import parser_with_data
from measuring import BLOCK_SIZE, MASK_ID, print_row, read_chats

import blockzoo


def compare(reference, contenders, prompts, batch_size, count):
    """`contenders` maps a name to a model and its options."""
    batches = [prompts[at : at + batch_size] for at in range(0, len(prompts), batch_size)]
    recipe.generate(reference, [prompts[0]], 2)
    runs = {name: [] for name in ("transformers", *contenders)}  # of (answers, seconds, passes)
    for batch in batches:
        started = time.perf_counter()
        answers = recipe.generate(reference, batch, count)
        runs["transformers"].append((answers, time.perf_counter() - started, sum(map(len, answers))))
        for name, (model, options) in contenders.items():
            results = blockzoo.generate(model, batch, max_new_tokens=count, batch_size=batch_size, **options)
            passes = sum(1 + result.forwards for result in results)
            runs[name].append(([result.token_ids for result in results], results[0].seconds, passes))

    answers = {name: [ids for batch, _, _ in runs[name] for ids in batch] for name in runs}
    tokens = {name: sum(map(len, answers[name])) for name in runs}
    speed = {name: tokens[name] / sum(seconds for _, seconds, _ in runs[name]) for name in runs}
    for name in runs:
        same = sum(ours == theirs for ours, theirs in zip(answers[name], answers["transformers"], strict=True))
        print_row(
            *(f"Batch {batch_size}, {name}", f"{speed[name]:.1f}", f"{speed[name] / speed['transformers']:.2f}x"),
            *(f"{tokens[name] / sum(run[2] for run in runs[name]):.2f}", tokens[name], f"{same} of {len(prompts)}"),
        )


def seconds_to_first_token(model, cache):
    command = [sys.executable, "-m", "blockzoo", "chat", "--model", model, "--max-new-tokens", "4"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    started = time.perf_counter()
    with subprocess.Popen(command, env=os.environ | {"JAX_COMPILATION_CACHE_DIR": str(cache)}, **pipes) as process:
        process.stdin.write(b"One latte, please.\n")
        process.stdin.close()
        if not process.stdout.read(1):
            sys.exit(f"This failed: {' '.join(command)}")
        seconds = time.perf_counter() - started
        process.stdout.read()
    return seconds


def main():
    with tempfile.TemporaryDirectory() as name:
        parser = parser_with_data(__doc__, Path(name))
        parser.add_argument("--draft", help="time this head instead, on answers of up to 256 tokens")
        args = parser.parse_args()
        if args.draft and args.chats == parser.get_default("chats"):
            parser.error("A head's speed depends on the text. Give held-out prompts with --chats.")
        (reference, tokenizer), model = recipe.load(args.model), blockzoo.load(args.model)
        render = {"add_generation_prompt": True, "return_dict": True}
        prompts = [tokenizer.apply_chat_template(chat[:-1], **render)["input_ids"] for chat in read_chats(args.chats)]
        causal = {"causal": (model, {})}
        print_row("Run", "Tokens/s", "Ratio", "Tokens a pass", "Tokens", "Same answers")
        if args.draft:
            drafts = {f"draft, {way}": (model, {"draft": args.draft, "schedule": way}) for way in ("separate", "fused")}
            compare(reference, causal | drafts, prompts[:5], batch_size=1, count=256)
            return
        # Untrained, and no token is confident enough, so this is the slowest that block decoding gets.
        blocks = blockzoo.to_block_diffusion(blockzoo.load(args.model), block_size=BLOCK_SIZE)
        blocks.origin.tokenizer.stop_ids = (MASK_ID,)  # never written, or it would stop within a few tokens
        compare(reference, causal | {"blocks": (blocks, {"threshold": 2})}, prompts[:3], batch_size=1, count=128)
        compare(reference, causal, prompts[:32], batch_size=32, count=128)
        cold, *warm = (seconds_to_first_token(args.model, Path(name, "started")) for _ in range(4))
        print(f"\nTo the first token: {cold:.1f} s cold, and {sorted(warm)[1]:.1f} s warm (the median of three)")


main()
