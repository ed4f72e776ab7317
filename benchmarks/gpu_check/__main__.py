"""Check the accelerator's kernels, then time and profile decoding and training. It needs no network.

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

OBJECTIVES = ["DSpark head", "joint", "block diffusion"]
# Each stage's share of the time, and its arguments. One may use what those before it have left.
STAGES = {
    "kernels": (5, ["kernels"]),
    "agreement": (3, ["agreement"]),
    "decode-1.7B": (10, ["decode", "Qwen3-1.7B", "plain", "tree of 63", "16 slots", "64 slots"]),
    "decode-recurrent": (5, ["decode", "Qwen3.5-0.8B", "plain"]),
    "train": (13, ["train", "Qwen3-1.7B", *OBJECTIVES]),
    "train-recurrent": (5, ["train", "Qwen3.5-0.8B", "joint"]),
    "decode-8B": (9, ["decode", "Qwen3-8B", "plain", "batch", "16 slots", "64 slots"]),
    "experts": (3, ["experts", "Qwen3-30B-A3B"]),
    "peer": (9, ["peer", "Qwen3-1.7B", *OBJECTIVES]),
}
PEER = ", PyTorch"


def run_stage(name, is_tiny, seconds):
    """Its records, as far as it got."""
    command = [sys.executable, "-m", "gpu_check.stages", *STAGES[name][1], *["--tiny"] * is_tiny]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile() as output:
        try:
            status = subprocess.run(command, stdout=output, env=environment, timeout=seconds, check=False).returncode
            fault = status and f"it ended with status {status}"
        except subprocess.TimeoutExpired:
            fault = f"it took over {seconds:.0f} seconds"
        output.seek(0)
        records = [json.loads(line) for line in output if line.startswith(b"{")]
    return records + ([{"work": name, "result": fault, "failed": True}] if fault else [])


def tables(records):
    results = [record for record in records if record["result"]]
    speeds = {record["work"]: record.get("speed") for record in results}
    yield "| Work | Result | Tokens a second | To PyTorch |\n|---|---|---|---|"
    for record in results:
        speed, peer = speeds[record["work"]], speeds.get(record["work"] + PEER)
        cells = f"{speed:,.0f}" if speed else "", f"{speed / peer:.2f}x" if speed and peer else ""
        result = record["result"] + ", **FAILED**" * record.get("failed", False)
        yield f"| {record['work']} | {result} | {' | '.join(cells)} |"
    for record in (record for record in records if "profile" in record):
        yield f"\n| {record['work']} | Calls | Milliseconds |\n|---|---|---|"
        for kernel, calls, milliseconds in record["profile"]:
            yield f"| {kernel} | {calls:.0f} | {milliseconds:.3f} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="tiny models and emulated kernels, which a CPU can run")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=list(STAGES))
    parser.add_argument("--minutes", type=float, default=7.8, help="stages are cut off so that it ends by then")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.md"))
    args = parser.parse_args()

    records, end = [], time.monotonic() + 60 * args.minutes
    for index, name in enumerate(args.stages):
        started, shares = time.monotonic(), [STAGES[later][0] for later in args.stages[index:]]
        seconds = (end - started) * min(1.5 * shares[0] / sum(shares), 1)
        records += run_stage(name, args.tiny, max(seconds, 1))
        args.output.write_text(text := "\n".join(tables(records)) + "\n")
        print(f"Stage {index + 1} of {len(args.stages)}, {name}: {time.monotonic() - started:.0f} s", file=sys.stderr)
    print(text, end="")
    sys.exit("FAILED" in text)


main()
