"""Check the accelerator's kernels, then time training and decoding beside PyTorch. It needs no network.

Each stage is a process of its own, so that it has the whole card, and so that one failure costs only its own rows.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# A stage, with its model and its share of the time. One may use what those before it have left.
STAGES = [
    ("kernels", None, 8),
    ("write", None, 6),
    ("train", "dense", 8),
    ("recipe", "dense", 4),
    ("train", "moe", 6),
    ("recipe", "moe", 2),
    ("decode", "dense", 13),
    ("transformers", "dense", 3),
]
BASELINES = {"train": "recipe", "decode": "transformers"}


def run_stage(name, case, folder, is_tiny, seconds):
    """Its records, as far as it got, and what went wrong."""
    command = [sys.executable, "-m", "gpu_check.stages", name, folder, case or "", *["--tiny"] * is_tiny]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile() as output:
        try:
            status = subprocess.run(command, stdout=output, env=environment, timeout=seconds, check=False).returncode
            fault = status and f"it ended with status {status}"
        except subprocess.TimeoutExpired:
            fault = f"it took over {seconds:.0f} seconds"
        output.seek(0)
        return [json.loads(line) for line in output if line.startswith(b"{")], fault


def table(results):
    yield "| Work | Result | Tokens a second | To the baseline |\n|---|---|---|---|"
    for (name, case), (records, fault) in results.items():
        baseline, _ = results.get((BASELINES.get(name), case), ([], None))
        for record in records:
            speed, result = record.get("speed"), record["result"] + ", **FAILED**" * record.get("failed", False)
            ratio = f"{speed / baseline[0]['speed']:.2f}x" if baseline else ""
            yield f"| {record['work']} | {result} | {f'{speed:,.0f}' if speed else ''} | {ratio} |"
        if fault:
            yield f"| {name} {case or ''} | **FAILED**: {fault} | | |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="tiny models and emulated kernels, which a CPU can run")
    parser.add_argument("--minutes", type=float, default=7.8, help="stages are cut off so that it ends by then")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.md"))
    args = parser.parse_args()

    results, end = {}, time.monotonic() + 60 * args.minutes
    with tempfile.TemporaryDirectory() as folder:
        for index, (name, case, share) in enumerate(STAGES):
            print(f"Stage {index + 1} of {len(STAGES)}: {name} {case or ''}", file=sys.stderr)
            left = end - time.monotonic()
            seconds = min(left, 1.5 * left * share / sum(later[2] for later in STAGES[index:]))
            results[name, case] = run_stage(name, case, folder, args.tiny, max(seconds, 1))
            if name == "write" and results[name, case][1]:
                break
    args.output.write_text(text := "\n".join(table(results)) + "\n")
    print(text, end="")
    sys.exit("FAILED" in text)


main()
