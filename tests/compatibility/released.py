"""What the stored fixtures are, and how a result is taken from each. It uses the public interface alone.

`write_fixtures.py` runs this under a release and records the results. The tests run it again and compare.
"""

import contextlib
import inspect
import io
import json
import re
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import safetensors.numpy

import blockzoo
import blockzoo.cli

FIXTURES = Path(__file__).with_name("d094029")

TURNS = [("Tea?", "One tea, one cup."), ("Milk?", "No milk, no cup."), ("Cake?", "One cake."), ("Bye", "Bye, bye.")]
CHATS = [
    {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]}
    for question, answer in TURNS
]
PROMPTS = ["Tea?", "Milk?", "Hello"]
TOKEN_IDS = np.array([[1, 88, 29, 55, 72, 68, 34, 2]])

STEPS, STOPPED_AT = 6, 3
_RUN = {"max_steps": STEPS, "warmup_steps": 2, "batch_size": 1, "row_length": 96, "learning_rate": 0.01}
# By the name of a stopped run's folder: its base, and its options.
RUNS = {
    "full-run": ("base", _RUN | {"objective": "block_diffusion", "weight_decay": 0.1}),
    "lora-run": ("base", _RUN | {"objective": "block_diffusion", "context": "noisy", "lora_rank": 2}),
    "head-run": ("base", _RUN | {"objective": "block_draft", "lora_rank": 2}),
    "experts-run": ("experts-base", _RUN | {"router_bias_rate": 0.05}),
}
SAMPLING = {
    "greedy": {},
    "temperature": {"temperature": 1.5, "seed": 3},
    "top-k and top-p": {"temperature": 2.5, "top_k": 6, "top_p": 0.8},
}


def answers(model, **options):
    """Token ids and counts of passes, for each way of sampling."""
    return {
        name: [
            {"token_ids": answer.token_ids, "forwards": answer.forwards}
            for answer in blockzoo.generate(model, PROMPTS, max_new_tokens=20, **options, **sampling)
        ]
        for name, sampling in SAMPLING.items()
    }


def weight_summary(folder):
    """Each tensor's product with a fixed pattern, which any changed value moves."""
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    return {name: float(x.ravel() @ np.cos(np.arange(x.size))) for name, x in sorted(tensors.items())}


def export_results(fixtures):
    model = blockzoo.load(fixtures / "export")
    return {
        "logits": np.asarray(model(TOKEN_IDS))[0, :, ::33].tolist(),
        "exact bound": blockzoo.evaluate(model, CHATS, exact=True).loss,
        "sampled bound": blockzoo.evaluate(model, CHATS).loss,
        "answers": answers(model, threshold=0.5),
    }


def head_results(fixtures, schedule):
    options = {"draft": fixtures / "head", "schedule": schedule}
    evaluation = blockzoo.evaluate(fixtures / "base", CHATS[:3], max_new_tokens=20, **options)
    return {
        "answers": answers(fixtures / "base", **options),
        "acceptance": evaluation.acceptance,
        "tokens_per_pass": evaluation.tokens_per_pass,
        "loss": evaluation.loss,
    }


def run_results(fixtures, name, scratch):
    """Export a copy of a stopped run as it is, and then resume it to its end."""
    base, options = RUNS[name]
    folder = shutil.copytree(fixtures / name, scratch / name)
    blockzoo.train(fixtures / base, CHATS, folder, export_only=True, **options)
    stopped = weight_summary(folder)
    metrics = blockzoo.train(fixtures / base, CHATS, folder, **options).metrics
    return {
        "stopped weights": stopped,
        "metrics": [{key: value for key, value in line.items() if key != "tokens_per_second"} for line in metrics],
        "final weights": weight_summary(folder),
    }


COMMANDS = ["train", "eval", "generate", "chat", "data", "convert", "inspect", "check", "parity", "plan"]
PUBLIC_MODULES = ["blockzoo", "blockzoo.models", "blockzoo.integrations.linen", "blockzoo.integrations.tunix"]


def printed_by(*words):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        blockzoo.cli.run(list(map(str, words)))
    return out.getvalue()


def flags_of(command):
    """Those that start a line of the help, and not those that its sentences mention."""
    return sorted(set(re.findall(r"^[│|] [* ]{0,3}(--[a-z-]+)", printed_by(command, "--help"), re.MULTILINE)))


def parameters_of(module, name):
    """[name, kind, default] of each parameter. A class gives those of its constructor."""
    value = getattr(import_module(module), name)
    if isinstance(value, type) and issubclass(value, Exception):
        return []
    parameters = inspect.signature(value.__init__ if isinstance(value, type) else value).parameters.values()
    return [[p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters]


def json_commands(fixtures, scratch):
    """The arguments of a command for each kind of JSON output, but chat's, which is that of generate."""
    data = scratch / "chats.jsonl"
    data.write_text("".join(json.dumps(row) + "\n" for row in CHATS[:3]))
    base, export = ("--model", fixtures / "base"), ("--model", fixtures / "export")
    run = ("--max-steps", 1, "--batch-size", 1, "--row-length", 96)
    return {
        "train": ("train", *base, "--data", data, "--eval-data", data, "--output-dir", scratch / "run", *run),
        "eval": ("eval", *export, "--data", data),
        "eval --draft": ("eval", *base, "--data", data, "--draft", fixtures / "head", "--max-new-tokens", 20),
        "generate": ("generate", *export, "--data", data, "--max-new-tokens", 20),
        "data": ("data", *export, "--data", data),
        "convert": ("convert", *export, "--output-dir", scratch / "converted"),
        "inspect": ("inspect", *export),
        "check": ("check", *export),
        "parity": ("parity", *base),
        "plan": ("plan", *base, *run),
    }


def json_keys(words):
    """The keys of a command's first line, with those of nested objects as "outer.inner"."""

    def keys(record):
        for key, value in record.items():
            yield key
            inner = value[0] if isinstance(value, list) and value else value
            if isinstance(inner, dict) and key != "errors":  # those are named after the model's modules
                yield from (f"{key}.{name}" for name in keys(inner))

    return sorted(keys(json.loads(printed_by(*words, "--json").splitlines()[0])))
