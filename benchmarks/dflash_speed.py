"""DFlash and DSpark heads beside plain decoding, in blockzoo and in llama.cpp. Greedy, at batch 1, prefill included.

A named schedule runs a head alone, and the default adds prompt lookup.
The contenders take turns on every few chats. llama.cpp's plain speed is that of llama-bench, at their mean lengths.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from pathlib import Path
from statistics import mean

import loky
from llama_cpp_speed import convert, folder_of, theirs
from measuring import MODEL, print_row, read_chats

import blockzoo

CHATS_A_TURN = 4


def in_llama_cpp(llama_cpp, base, head, config, prompt, count):
    kind, drafts = (
        ("dspark", config["block_size"]) if config.get("markov_rank") else ("dflash", config["block_size"] - 1)
    )
    command = [
        llama_cpp / "build/bin/llama-speculative-simple",
        "-m",
        base,
        "-md",
        head,
        "--spec-type",
        f"draft-{kind}",
    ]
    command += ["--spec-draft-n-max", drafts, "-p", prompt, "--no-escape", "-n", count, "--temp", 0]
    command += ["-t", loky.cpu_count(only_physical_cores=True)]
    log = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stderr
    tokens, accepted, drafted = (int(re.search(rf"n_{x} += (\d+)", log)[1]) for x in ("predict", "accept", "drafted"))
    seconds = sum(map(float, re.findall(r"coded +\d+ tokens in +([\d.]+) seconds", log)))
    # Its prefill writes no token, and is counted as a pass, as ours is.
    return {"tokens": tokens, "passes": 1 + tokens - accepted, "seconds": seconds, "kept": accepted, "drafts": drafted}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heads", nargs="+", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--chats", type=Path, required=True, help="held-out chats; the last turn of each is answered")
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=200)
    parser.add_argument("--llama-cpp", type=Path, help="a checkout with llama-bench and llama-speculative-simple built")
    args = parser.parse_args()

    model, prompts = blockzoo.load(args.model), [chat[:-1] for chat in read_chats(args.chats)[: args.count]]
    ours, totals = {"plain": {}}, defaultdict(Counter)
    for head in args.heads:
        ours |= {head.name: {"draft": head, "schedule": "separate"}, f"{head.name}, default": {"draft": head}}
    with tempfile.TemporaryDirectory() as name:
        if args.llama_cpp:
            base, flags = (
                convert(args.llama_cpp, args.model, "f16", Path(name)),
                ("--target-model-dir", folder_of(args.model)),
            )
            files = {head: convert(args.llama_cpp, head, "f16", Path(name), *flags) for head in args.heads}
        for start in range(0, len(prompts), CHATS_A_TURN):
            turn, plain = prompts[start : start + CHATS_A_TURN], None
            for label, options in ours.items():
                answers = blockzoo.generate(model, turn, max_new_tokens=args.new_tokens, batch_size=1, **options)
                plain = plain or answers
                for answer, expected in zip(answers, plain, strict=True):
                    counts = {"tokens": len(answer.token_ids), "passes": 1 + answer.forwards, "seconds": answer.seconds}
                    totals["blockzoo", label].update(counts, differ=answer.token_ids != expected.token_ids)
            if not args.llama_cpp:
                continue
            lengths = (round(mean(len(getattr(x, ids)) for x in plain)) for ids in ("prompt_token_ids", "token_ids"))
            tokens = sum(len(answer.token_ids) for answer in plain)
            seconds = tokens / theirs(args.llama_cpp, base, *lengths)
            totals["llama.cpp", "plain"].update(tokens=tokens, passes=tokens, seconds=seconds)
            for head, file in files.items():
                config = json.loads((head / "config.json").read_text())
                for answer in plain:
                    prompt = model.origin.tokenizer.core.decode(answer.prompt_token_ids, skip_special_tokens=False)
                    counts = in_llama_cpp(args.llama_cpp, base, file, config, prompt, args.new_tokens)
                    totals["llama.cpp", head.name].update(counts)

    print_row("Engine", "Head", "Tokens a pass", "Tokens/s", "To its plain decoding", "Remark")
    speeds = {key: total["tokens"] / total["seconds"] for key, total in totals.items()}
    for (engine, label), total in totals.items():
        speed, remark = speeds[engine, label], f"{total['differ']} answers differ" * (engine == "blockzoo")
        if total["drafts"]:
            remark = f"{total['kept'] / total['drafts']:.0%} of drafts accepted"
        ratio = f"{speed / speeds[engine, 'plain']:.2f}x"
        print_row(engine, label, f"{total['tokens'] / total['passes']:.2f}", f"{speed:.1f}", ratio, remark)


main()
