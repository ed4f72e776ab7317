"""Teach SmolLM2-135M-Instruct to turn booking requests into JSON, several tokens a pass.

The data is generated here, from a seed. Run it with `make demo`.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from typing import Any

import blockzoo

NAMES = ["Anna", "Ben", "Carla", "David", "Elena", "Frank", "Grace", "Henry", "Irene", "Jack", "Karen", "Leo"]
DAYS = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"]
REQUESTS = [
    "Book a table for {guests} on {day} at {time}. The name is {name}.",
    "This is {name}. Can {guests} of us come on {day} at {time}?",
    "{name} needs a table at {time} on {day}, for {guests} people.",
    "On {day} at {time}, please keep {guests} seats for {name}.",
]
HELD_OUT = 32


def generate_chats(seed: int, count: int) -> list[dict]:
    """No booking comes twice, so the held-out ones are new to the model."""
    rng = random.Random(seed)
    bookings = [
        {"name": name, "day": day, "time": f"{hour} pm", "guests": guests}
        for name in NAMES
        for day in DAYS
        for hour in range(5, 10)
        for guests in range(2, 10)
    ]
    return [
        {
            "messages": [
                {"role": "system", "content": "Write JSON."},
                {"role": "user", "content": rng.choice(REQUESTS).format(**booking)},
                {"role": "assistant", "content": json.dumps(booking)},
            ]
        }
        for booking in rng.sample(bookings, count)
    ]


def speed(answers: list[Any]) -> float:
    """Tokens a second, with the prefill."""
    return sum(len(answer.token_ids) for answer in answers) / sum(answer.seconds for answer in answers)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default=Path("demo-output"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()

    folder = args.folder / f"seed-{args.seed}"
    shutil.rmtree(folder, ignore_errors=True)  # an earlier demo's
    folder.mkdir(parents=True)
    chats = generate_chats(args.seed, 1000)
    held_out = chats[:HELD_OUT]
    for name, rows in (("eval", held_out), ("train", chats[HELD_OUT:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    model = folder / "model"
    command = [
        *("blockzoo", "train", "--model", args.model, "--output-dir", model),
        *("--data", folder / "train.jsonl", "--eval-data", folder / "eval.jsonl"),
        *("--objective", "joint", "--draft-slots", 7, "--max-steps", args.steps, "--seed", args.seed),
        *("--batch-size", 1, "--row-length", 512, "--learning-rate", "1e-4", "--dtype", "bfloat16"),
    ]
    print("$", *command, flush=True)
    if status := subprocess.call([sys.executable, "-m", *map(str, command)]):
        sys.exit(status)

    answer = partial(blockzoo.generate, blockzoo.load(model), max_new_tokens=48, batch_size=1)
    prompts = [chat["messages"][:-1] for chat in held_out]
    for prompt, shown in zip(prompts, answer(prompts[:4]), strict=False):
        print(f"\n> {prompt[-1]['content']}\n  {shown.text!r}")
        print(f"  {len(shown.token_ids)} tokens in {shown.forwards} passes after the prefill", flush=True)
    answer(prompts[:1], schedule="plain")  # a program's first run is slow, so it is not timed
    drafted, plain = answer(prompts), answer(prompts, schedule="plain")

    metrics = [json.loads(line) for line in (model / "metrics.jsonl").read_text().splitlines()]
    right = sum(ours.text == chat["messages"][-1]["content"] for chat, ours in zip(held_out, drafted, strict=True))
    same = sum(ours.token_ids == theirs.token_ids for ours, theirs in zip(drafted, plain, strict=True))
    tokens, passes = sum(len(ours.token_ids) for ours in drafted), sum(1 + ours.forwards for ours in drafted)
    fast, slow = speed(drafted), speed(plain)
    print(f"\nHeld-out loss    {metrics[0]['initial_eval_loss']:.3f} before, {metrics[-1]['eval_loss']:.3f} after")
    print(f"Exact match      {right} of {HELD_OUT} ({right / HELD_OUT:.0%}); {same} equal those of plain decoding")
    print(f"Tokens per pass  {tokens / passes:.2f}, counting the prefill (plain decoding writes 1)")
    print(f"Tokens a second  {fast:.1f}, against {slow:.1f} for plain decoding: {fast / slow:.2f}x")


if __name__ == "__main__":
    main()
