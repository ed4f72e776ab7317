"""A head loses acceptance when its base is fine-tuned, and regains it in a tenth of its first training.

It starts from the folder that `make demo` leaves. The fine-tune teaches other keys, in another order.
"""

import argparse
import json
import tempfile
from pathlib import Path

from measuring import print_row, read_chats

import blockzoo

KEYS = {"guests": "party_size", "day": "weekday", "time": "hour", "name": "customer"}
TUNING = {"max_steps": 16, "batch_size": 1, "row_length": 512, "learning_rate": 1e-4, "dtype": "bfloat16"}


def with_other_keys(file):
    def reworded(*question, answer):
        values = json.loads(answer["content"])
        return [*question, answer | {"content": json.dumps({new: values[old] for old, new in KEYS.items()})}]

    return [{"messages": reworded(*chat[:-1], answer=chat[-1])} for chat in read_chats(file)]


def show(name, model, head, data):
    result = blockzoo.evaluate(model, data, draft=head, batch_size=1, max_new_tokens=48)
    by_slot = ", ".join(f"{share or 0:.0%}" for share in result.acceptance)
    print_row(name, f"{result.tokens_per_pass:.2f}", by_slot)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demo", type=Path, help="as in demo-output/seed-0")
    demo = parser.parse_args().demo
    base, head = demo / "model", demo / "model/draft"
    steps = round(len((head / "metrics.jsonl").read_text().splitlines()) / 10)
    rows, held_out = (with_other_keys(demo / name) for name in ("train.jsonl", "eval.jsonl"))

    print_row("Head", "Tokens a pass", "Drafts accepted, by slot")
    show("Before the fine-tune", base, head, demo / "eval.jsonl")
    with tempfile.TemporaryDirectory() as folder:
        tuned, refitted = Path(folder, "tuned"), Path(folder, "refitted")
        blockzoo.train(base, rows, tuned, **TUNING)
        show("After it", tuned, head, held_out)
        training = {"objective": "block_draft", "draft": head, "regenerate": True, "max_new_tokens": 48}
        blockzoo.train(tuned, rows[-4 * steps :], refitted, max_steps=steps, **training)
        show(f"Refitted for {steps} steps", tuned, refitted, held_out)


if __name__ == "__main__":
    main()
