"""Train drafters for equal time on the base's own answers, and run each beside plain decoding, greedily.

A drafter is a head's type or `joint`, with any flags of `train`, as in dspark,draft-vocab=8192,slot-weights=reach.
It may also be the folder of a head. The answers are written once, and do not count as training time. Repeat the command
to resume it, or to measure again.

A named schedule takes all slots, and no prompt lookup for a head, as in other engines. Prefills count. The
contenders take turns on every few chats. llama.cpp's plain speed is that of llama-bench, at their mean lengths.
"""

import argparse
import json
import re
import subprocess
import tempfile
from collections import Counter, defaultdict
from functools import partial
from itertools import islice, pairwise
from pathlib import Path
from statistics import mean, median
from typing import get_args

import loky
import yaml
from llama_cpp_speed import convert, folder_of, theirs
from measuring import MODEL, child, print_row

from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.data.readers import read_rows
from blockzoo.generation.generator import GenerationSetup
from blockzoo.generation.prompt_file import PromptFile
from blockzoo.options.data import SourceOptions
from blockzoo.options.generation import GENERATION_GROUPS
from blockzoo.options.keywords import Keywords
from blockzoo.options.types import Quantization

CHATS_A_TURN = 4
TRIAL_STEPS = 4


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("drafters", nargs="+")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--data", type=Path, help="chats to train on")
    parser.add_argument("--as-is", action="store_true", help="train on the data's own answers")
    parser.add_argument("--chats", type=Path, required=True, help="held-out chats; the last turn of each is answered")
    parser.add_argument("--folder", type=Path, default=Path("drafters"), help="for the answers and the runs")
    length = parser.add_mutually_exclusive_group()
    length.add_argument("--minutes", type=float, default=36, help="of each drafter's steps")
    length.add_argument("--steps", type=int, help="equal steps, in place of equal time")
    parser.add_argument("--count", type=int, default=16, help="of held-out chats")
    parser.add_argument("--new-tokens", type=int, default=200)
    parser.add_argument("--batch-size", type=int, default=1, help="in decoding")
    parser.add_argument("--schedules", nargs="+", default=["separate"], help="names, tree:SIZE, or default")
    parser.add_argument("--quantize", choices=get_args(Quantization))
    parser.add_argument("--llama-cpp", type=Path, help="a checkout with llama-bench and llama-speculative-simple built")
    args = parser.parse_args()
    if not args.data and not all(map(is_finished, map(Path, args.drafters))):
        parser.error("--data is needed to train a drafter")
    return args


def is_finished(folder):
    return (folder / "config.json").is_file()


def train(args, data, folder, steps, flags):
    """As the command does it, in a process of its own."""
    places = f"--model={args.model}", f"--data={data}", f"--output-dir={folder}"
    child("-m", "blockzoo", "train", *places, *(f"--{flag}" for flag in (f"max-steps={steps}", *flags)))


def answers_for(args):
    if args.as_is:
        return args.data
    if not is_finished(folder := args.folder / "answers"):
        train(args, args.data, folder, 1, ["objective=block_draft", "regenerate", f"max-new-tokens={args.new_tokens}"])
    return folder / "answers.jsonl"


def seconds_by_step(folder):
    """Without the first step, which may wait for the compiler."""
    metrics = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [(line["num_tokens"] - last["num_tokens"]) / line["tokens_per_second"] for last, line in pairwise(metrics)]


def trained(args, drafter):
    """The drafter's folder. A trial finds its count of steps, which the schedule of the learning rate must know."""
    if is_finished(folder := Path(drafter)) or is_finished(folder := args.folder / drafter):
        return folder
    kind, *own = drafter.split(",")
    objective = ["objective=joint"] if kind == "joint" else ["objective=block_draft", f"head-type={kind}"]
    flags = [*objective, f"dtype={CheckpointMetadata.read(args.model).dtype}", *own]
    steps = args.steps
    if (config := folder / "train_config.yaml").is_file():
        steps = yaml.safe_load(config.read_text())["max_steps"]
    if not steps:
        with tempfile.TemporaryDirectory() as trial:
            train(args, answers_for(args), trial, TRIAL_STEPS, flags)
            steps = max(round(60 * args.minutes / median(seconds_by_step(Path(trial)))), 1)
    train(args, answers_for(args), folder, steps, flags)
    return folder


def training_of(folder):
    if not (folder / "metrics.jsonl").is_file():
        return ""
    seconds = seconds_by_step(folder)
    return f"{len(seconds) + 1:,} steps, {(len(seconds) + 1) * median(seconds) / 60:.1f} min"


def is_joint(folder):
    return "self_draft" in json.loads((folder / "config.json").read_text())


def schedule_options(schedule):
    name, _, size = schedule.partition(":")
    return {"schedule": None if name == "default" else name, "tree_size": int(size) if size else None}


def contenders(args, folders):
    """The requests, and generators by (drafter, schedule). A joint model is its own base, with its own plain row."""
    shared = {"max_new_tokens": args.new_tokens, "batch_size": args.batch_size, "quantize": args.quantize}

    def setup(model, **options):
        return GenerationSetup(model, Keywords(shared | options | {"generation_config": False}, *GENERATION_GROUPS))

    plain = setup(args.model, schedule="plain")
    base = plain.load_model()
    generators = {("none", "plain"): plain.generator(base)}
    for name, folder in folders.items():
        source, options, model = args.model, {"draft": folder}, base
        if is_joint(folder):
            source, options, model = folder, {}, setup(folder).load_model()
            generators[name, "plain"] = setup(source, schedule="plain").generator(model)
        for schedule in args.schedules:
            generators[name, schedule] = setup(source, **options, **schedule_options(schedule)).generator(model)
    source = SourceOptions()
    chats = PromptFile(plain.requests, partial(read_rows, args.chats, source), source.column_names)
    return [question.request for question in islice(chats.questions(), args.count)], generators


def in_blockzoo(generators, requests, totals):
    """Returns the base's plain answers."""
    plain = {}
    for (name, schedule), generator in generators.items():
        started = generator.seconds
        answers = list(generator.answer(requests))
        if schedule == "plain":
            plain[name] = answers
        total = totals["blockzoo", name, schedule]
        total["seconds"] += generator.seconds - started
        for answer, expected in zip(answers, plain.get(name, plain["none"]), strict=True):
            differs = answer.token_ids != expected.token_ids
            total.update(tokens=len(answer.token_ids), passes=answer.passes, differ=int(differs))
    return plain["none"]


def in_llama_cpp(llama_cpp, base, head, config, prompt, count):
    kind = "dspark" if config.get("markov_rank") else "dflash"
    drafts = config["block_size"] - (not config.get("sample_from_anchor"))
    command = [llama_cpp / "build/bin/llama-speculative-simple", "-m", base, "-md", head]
    command += ["--spec-type", f"draft-{kind}", "--spec-draft-n-max", drafts, "-p", prompt, "--no-escape"]
    command += ["-n", count, "--temp", 0, "-t", loky.cpu_count(only_physical_cores=True)]
    log = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True).stderr
    tokens, accepted = (int(re.search(rf"n_{x} += (\d+)", log)[1]) for x in ("predict", "accept"))
    seconds = sum(map(float, re.findall(r"coded +\d+ tokens in +([\d.]+) seconds", log)))
    # Its prefill writes no token, and is counted as a pass, as ours is.
    return {"tokens": tokens, "passes": 1 + tokens - accepted, "seconds": seconds}


def llama_cpp_turn(args, folders, scratch):
    """Converts the heads that llama.cpp runs, and returns a function that adds a turn's answers to the totals."""
    base = convert(args.llama_cpp, args.model, "f16", scratch)
    tokenizer = CheckpointMetadata.read(args.model).tokenizer.core
    heads = {}
    for name, folder in folders.items():
        config = json.loads((folder / "config.json").read_text())
        if config.get("markov_rank") or ("dflash_config" in config and "draft_vocab_size" not in config):
            flags = "--target-model-dir", folder_of(args.model)
            heads[name] = convert(args.llama_cpp, folder, "f16", scratch, *flags), config

    def take_turn(plain, totals):
        lengths = (round(mean(len(getattr(x, ids)) for x in plain)) for ids in ("prompt_token_ids", "token_ids"))
        tokens = sum(len(answer.token_ids) for answer in plain)
        seconds = tokens / theirs(args.llama_cpp, base, *lengths)
        totals["llama.cpp", "none", "plain"].update(tokens=tokens, passes=tokens, seconds=seconds)
        for name, head in heads.items():
            for answer in plain:
                prompt = tokenizer.decode(answer.prompt_token_ids, skip_special_tokens=False)
                counts = in_llama_cpp(args.llama_cpp, base, *head, prompt, args.new_tokens)
                totals["llama.cpp", name, "separate"].update(counts)

    return take_turn


def report(totals, folders):
    print_row("Engine", "Drafter", "Training", "Schedule", "Tokens a pass", "Tokens/s", "Speed", "Answers that differ")
    speeds = {key: total["tokens"] / total["seconds"] for key, total in totals.items()}
    for (engine, name, schedule), total in totals.items():
        speed = speeds[engine, name, schedule]
        plain = speeds.get((engine, name, "plain"), speeds[engine, "none", "plain"])
        training = training_of(folders[name]) if name in folders else ""
        figures = f"{total['tokens'] / total['passes']:.2f}", f"{speed:.1f}", f"{speed / plain:.2f}x"
        print_row(engine, name, training, schedule, *figures, total.get("differ", ""))


def main():
    args = parse_arguments()
    folders = {drafter: trained(args, drafter) for drafter in args.drafters}
    requests, generators = contenders(args, folders)
    # A program's first run is slow. With another first token, it leaves nothing of use in the prefix cache.
    longest = max(requests, key=lambda request: request.end)
    for generator in generators.values():
        list(generator.answer([longest._replace(prompt=[longest.prompt[-1], *longest.prompt[1:]])] * args.batch_size))

    totals = defaultdict(Counter)
    turn = max(CHATS_A_TURN, 2 * args.batch_size)
    with tempfile.TemporaryDirectory() as scratch:
        take_turn = args.llama_cpp and llama_cpp_turn(args, folders, Path(scratch))
        for start in range(0, len(requests), turn):
            plain = in_blockzoo(generators, requests[start : start + turn], totals)
            if take_turn:
                take_turn(plain, totals)
    report(totals, folders)


if __name__ == "__main__":
    main()
