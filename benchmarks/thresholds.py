"""What `--threshold` trades: tokens a pass and speed at batch 1, against how near the answers come to the data's."""

import argparse
from difflib import SequenceMatcher
from pathlib import Path
from statistics import mean

from measuring import print_row, read_chats

import blockzoo

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", required=True, help="a block-diffusion model")
parser.add_argument("--data", type=Path, required=True, help="held-out chats; the last turn of each is answered")
parser.add_argument("--count", type=int, default=32)
args = parser.parse_args()

model, chats = blockzoo.load(args.model, "float32"), read_chats(args.data)[: args.count]
print_row("Threshold", "Tokens a pass", "Tokens/s", "Exact match", "Word overlap")
for threshold in (2, 0.99, 0.9, 0.5, 0):
    answers = blockzoo.generate(
        model, [chat[:-1] for chat in chats], threshold=threshold, max_new_tokens=48, batch_size=1
    )
    tokens = sum(len(answer.token_ids) for answer in answers)
    pairs = [(answer.text, chat[-1]["content"]) for answer, chat in zip(answers, chats, strict=True)]
    print_row(
        threshold,
        f"{tokens / sum(1 + answer.forwards for answer in answers):.2f}",
        f"{tokens / sum(answer.seconds for answer in answers):.1f}",
        f"{mean(ours == theirs for ours, theirs in pairs):.0%}",
        f"{mean(SequenceMatcher(a=ours.split(), b=theirs.split()).ratio() for ours, theirs in pairs):.0%}",
    )
