"""`generate --data` on 256 prompts, beside other checkouts of blockzoo. The whole command is timed."""

import json
import tempfile
import time
from pathlib import Path

from inputs import parser_with_data
from measuring import child, print_row


def main(folder):
    parser = parser_with_data(__doc__, folder)
    parser.add_argument("checkouts", nargs="*", type=Path, help="each is run in this environment")
    parser.add_argument("--new-tokens", type=int, default=128)
    args = parser.parse_args()

    (prompts := folder / "prompts.jsonl").write_bytes(b"\n".join(args.chats.read_bytes().splitlines()[:256]))
    command = "-P", "-m", "blockzoo", "generate", "--model", args.model, "--data", prompts, "--json"
    print_row("Checkout", "Answers", "Tokens", "Seconds", "This one's speed to it", "Answers equal to this one's")
    ours = None
    for checkout in [Path(__file__).resolve().parents[1], *args.checkouts]:
        began = time.perf_counter()
        output, _ = child(*command, "--max-new-tokens", args.new_tokens, PYTHONPATH=str(checkout))
        seconds, answers = time.perf_counter() - began, [json.loads(x)["token_ids"] for x in output.splitlines()]
        speed = (tokens := sum(map(len, answers))) / seconds
        ours = ours or (speed, answers)
        equal = sum(theirs == own for theirs, own in zip(answers, ours[1], strict=True))
        print_row(checkout.name, len(answers), tokens, round(seconds), f"{ours[0] / speed:.2f}x", equal)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
