"""Training speed and memory beside the PyTorch recipe, and how both grow with the length."""

import json
import tempfile
from pathlib import Path

from inputs import parser_with_data
from measuring import HUGE_PAGES, child, print_row

CHAT_STEPS, CHATS_A_STEP = 6, 4


def measured(trainer, *arguments, **options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    environment = HUGE_PAGES if trainer == "blockzoo" else {}
    output, resident = child(Path(__file__).with_name("timed_run.py"), trainer, *arguments, *flags, **environment)
    result = json.loads(output)
    return result | {"gigabytes": (result["device_bytes"] or resident) / 1e9}


def show(work, result, baseline=None):
    ratio = f"{result['tokens_per_second'] / baseline['tokens_per_second']:.2f}x" if baseline else ""
    useful, peak = result.get("useful_flops"), result.get("peak_flops")
    print_row(
        *(work, f"{result['tokens_per_second']:.1f}", ratio, f"{result['gigabytes']:.1f}"),
        *(f"{result['tokens_per_step']:.0f}", f"{result['start_seconds']:.0f}"),
        f"{useful / peak:.0%} of {peak / 1e9:.0f}" if useful else "",
    )


def main():
    with tempfile.TemporaryDirectory() as name:
        args = parser_with_data(__doc__, Path(name)).parse_args()
        print_row("Run", "Tokens/s", "Ratio", "GB", "Tokens a step", "Seconds to start", "Useful share of GFLOP/s")
        chats = Path(name, "same.jsonl")  # both get the same examples
        chats.write_bytes(b"\n".join(args.chats.read_bytes().splitlines()[: CHAT_STEPS * CHATS_A_STEP]))
        run = {"steps": CHAT_STEPS, "max_length": 512}
        show("Chats, recipe", baseline := measured("recipe", args.model, chats, batch_size=CHATS_A_STEP, **run))
        show("Chats, blockzoo", measured("blockzoo", args.model, chats, batch_size=1, row_length=1280, **run), baseline)

        run = {"steps": 4, "max_length": 512, "batch_size": 2}
        show("Text, recipe", baseline := measured("recipe", args.model, args.text, **run))
        show("Text, blockzoo", measured("blockzoo", args.model, args.text, row_length=1024, **run), baseline)

        for length, steps in ((256, 4), (2560, 2)):
            run = {"steps": steps, "max_length": length, "batch_size": 1, "row_length": 2 * length}
            show(f"Text of {length} tokens, blockzoo", measured("blockzoo", args.model, args.text, **run))


main()
