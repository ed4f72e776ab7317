"""The data of the speed benchmarks. Training speed depends on lengths alone, so by default it is generated."""

import argparse
import json
import random
from pathlib import Path

from measuring import MODEL

WORDS = ["order", "coffee", "please", "with", "milk", "large", "table", "morning", "thanks", "sugar"]  # a token each


def words(rng, count):
    return " ".join(rng.choices(WORDS, k=count))


def parser_with_data(description, folder):
    rng, chats, text = random.Random(0), folder / "generated.jsonl", folder / "generated.txt"
    with chats.open("w") as file:
        for _ in range(64):  # about as long as the problems and solutions of GSM8K
            turns = {
                "user": f"Write a story about: {words(rng, rng.randint(25, 85))}",
                "assistant": words(rng, rng.randint(60, 190)),
            }
            file.write(json.dumps({"messages": [{"role": role, "content": turns[role]} for role in turns]}) + "\n")
    text.write_text(words(rng, 30_000))
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--chats", type=Path, default=chats, help="JSON Lines of `messages`")
    parser.add_argument("--text", type=Path, default=text, help="a plain text file")
    return parser
