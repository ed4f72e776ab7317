"""Teach SmolLM2-135M-Instruct to turn booking requests into JSON, and give it a draft head.

The data is generated here, from a seed. Run it with `make demo`.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--folder", type=Path, default=Path("demo-output"))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=24)
    args, further = parser.parse_known_args()  # any other flag goes to `blockzoo train`

    folder = args.folder / f"seed-{args.seed}"
    shutil.rmtree(folder, ignore_errors=True)  # an earlier demo's
    folder.mkdir(parents=True)
    chats = generate_chats(args.seed, 1000)
    for name, rows in (("eval", chats[:HELD_OUT]), ("train", chats[HELD_OUT:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    command = [
        *("blockzoo", "train", "--model", args.model, "--output-dir", folder / "model"),
        *("--data", folder / "train.jsonl", "--eval-data", folder / "eval.jsonl"),
        *("--max-steps", args.steps, "--batch-size", 1, "--row-length", 512, "--learning-rate", "1e-4"),
        *("--with-head", "dspark", "--draft-slots", 7, "--seed", args.seed, *further),
    ]
    print("$", *command, flush=True)
    sys.exit(subprocess.call([sys.executable, "-m", *map(str, command)]))


if __name__ == "__main__":
    main()
