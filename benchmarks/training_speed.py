"""Training speed and memory beside the PyTorch recipe, and how both grow with the length."""

import json
import tempfile
from pathlib import Path

from inputs import parser_with_data
from measuring import HUGE_PAGES, child, print_row

CHAT_STEPS, CHATS_A_STEP = 5, 4


def measured(trainer, *arguments, environment=HUGE_PAGES, **options):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    output, resident = child(Path(__file__).with_name("timed_run.py"), trainer, *arguments, *flags, **environment)
    result = json.loads(output)
    return result | {"gigabytes": (result["device_bytes"] or resident) / 1e9}


def show(work, result, baselines=()):
    ratios = ", ".join(f"{result['tokens_per_second'] / other['tokens_per_second']:.2f}x" for other in baselines)
    cells = [
        f"{result['tokens_per_second']:.1f}",
        ratios,
        f"{result['gigabytes']:.1f}",
        round(result["tokens_per_step"]),
    ]
    if peak := result.get("peak_flops"):  # blockzoo's runs only
        cells += [round(result["start_seconds"]), f"{result['useful_flops'] / peak:.0%} of {peak / 1e9:.0f}"]
    print_row(work, *cells)
    return result


def compare(work, *arguments, recipe, ours):
    """The recipe runs as it comes, and with the huge pages that `blockzoo train` switches on for itself."""
    baselines = [
        show(f"{work}, recipe", measured("recipe", *arguments, environment={}, **recipe)),
        show(f"{work}, recipe with huge pages", measured("recipe", *arguments, **recipe)),
    ]
    show(f"{work}, blockzoo", measured("blockzoo", *arguments, **ours), baselines)


def main():
    with tempfile.TemporaryDirectory() as name:
        args = parser_with_data(__doc__, Path(name)).parse_args()
        print_row("Run", "Tokens/s", "Ratios", "GB", "Tokens a step", "Seconds to start", "Useful share of GFLOP/s")
        chats = Path(name, "same.jsonl")  # both get the same examples
        chats.write_bytes(b"\n".join(args.chats.read_bytes().splitlines()[: CHAT_STEPS * CHATS_A_STEP]))
        run = {"steps": CHAT_STEPS, "max_length": 512}
        ours = run | {"batch_size": 1, "row_length": 1280}
        compare("Chats", args.model, chats, recipe=run | {"batch_size": CHATS_A_STEP}, ours=ours)
        run = {"steps": 3, "max_length": 512, "batch_size": 2}
        compare("Text", args.model, args.text, recipe=run, ours=run | {"row_length": 1024})
        for length, steps in ((160, 4), (1600, 3)):
            run = {"steps": steps, "max_length": length, "batch_size": 1, "row_length": 2 * length}
            show(f"Text of {length} tokens, blockzoo", measured("blockzoo", args.model, args.text, **run))


main()
