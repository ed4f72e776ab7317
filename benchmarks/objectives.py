"""Fine-tunes side by side: their quality, tokens a pass, and speed against the first one's plain decoding.

The contenders take turns on each batch, so that a change in the machine's speed meets them all.
"""

import argparse
from functools import partial
from pathlib import Path

from measuring import print_row, read_chats

import blockzoo

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("models", nargs="+", help="FOLDER or FOLDER:SCHEDULE; the first is the baseline")
parser.add_argument("--data", type=Path, required=True, help="held-out chats; the last turn of each is answered")
parser.add_argument("--count", type=int, default=32)
parser.add_argument("--turn", type=int, default=8, help="chats that a contender answers before the next one's turn")
parser.add_argument("--batch-size", type=int, default=1)
parser.add_argument("--max-new-tokens", type=int, default=48)
args = parser.parse_args()

chats, contenders = read_chats(args.data)[: args.count], {}
loaded = {folder: blockzoo.load(folder) for folder in {name.partition(":")[0] for name in args.models}}
for name in args.models:
    folder, _, schedule = name.partition(":")
    options = {"schedule": schedule or None, "batch_size": args.batch_size, "max_new_tokens": args.max_new_tokens}
    contenders[name] = partial(blockzoo.generate, loaded[folder], **options)
    contenders[name]([chat[:-1] for chat in chats[: args.batch_size]])  # a program's first run is slow

answers = {name: [] for name in contenders}
for start in range(0, len(chats), args.turn):
    for name, answer in contenders.items():
        answers[name] += answer([chat[:-1] for chat in chats[start : start + args.turn]])

print_row("Model", "Exact match", "Tokens a pass", "Tokens/s", "Ratio")
speeds = []
for name, results in answers.items():
    tokens = sum(len(result.token_ids) for result in results)
    speeds.append(tokens / sum(result.seconds for result in results[:: args.batch_size]))
    right = sum(result.text == chat[-1]["content"] for result, chat in zip(results, chats, strict=True))
    passes = sum(1 + result.forwards for result in results)
    print_row(
        name,
        f"{right} of {len(chats)}",
        f"{tokens / passes:.2f}",
        f"{speeds[-1]:.1f}",
        f"{speeds[-1] / speeds[0]:.2f}x",
    )
