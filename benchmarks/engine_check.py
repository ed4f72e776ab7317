"""Run the deploying guide's recipes for llama-server and Ollama on a model that has its head in draft/.

Each engine's answers are compared with blockzoo's. A server with the head and one without take turns on each chat.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import loky
from llama_cpp_speed import convert
from measuring import print_row, read_chats
from servers import exchange, started

import blockzoo

NEW_TOKENS = 48


def ask(port, messages):
    body = {"model": "tuned", "messages": messages, "temperature": 0, "max_tokens": NEW_TOKENS}
    began = time.perf_counter()
    with exchange(port, "/v1/chat/completions", body) as response:
        reply = json.load(response)
    if "choices" not in reply:
        sys.exit(f"The engine answered: {reply}")
    return reply | {"text": reply["choices"][0]["message"]["content"], "seconds": time.perf_counter() - began}


def equal(replies, texts):
    return sum(reply["text"] == text for reply, text in zip(replies, texts, strict=True))


def check_llama_server(program, base, head, prompts, expected):
    """Prints a row, and returns whether the head has left every answer as it was."""
    file, kind, drafts = head
    plain = program, "-m", base, "-t", loky.cpu_count(only_physical_cores=True), "--parallel", 1, "--log-disable"
    drafting = *plain, "-md", file, "--spec-type", f"draft-{kind}", "--spec-draft-n-max", drafts
    with started(*plain) as without_head, started(*drafting) as with_head:
        rounds = [[ask(port, prompt) for port in (without_head, with_head)] for prompt in [prompts[-1], *prompts]]
    alone, drafted = zip(*rounds[1:], strict=True)  # the first round warms up

    def ratio(seconds_of):
        return f"{sum(map(seconds_of, alone)) / sum(map(seconds_of, drafted)):.2f}x"

    same = equal(drafted, [reply["text"] for reply in alone])
    speeds = ratio(lambda reply: reply["timings"]["predicted_ms"]), ratio(lambda reply: reply["seconds"])
    print_row(f"llama-server, {base.stem.rpartition('-')[2]}", equal(drafted, expected), same, *speeds)
    return same == len(prompts)


def check_ollama(program, base, prompts, expected):
    """Prints a row, and returns whether every answer is blockzoo's."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    folder = base.parent
    own = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_MODELS": str(folder / "models"), "HOME": str(folder)}
    quiet = {"env": os.environ | own | {"OLLAMA_NO_CLOUD": "1"}, "stderr": subprocess.DEVNULL}
    (folder / "Modelfile").write_text(f"FROM ./{base.name}\n")
    with subprocess.Popen([program, "serve"], stdout=subprocess.DEVNULL, **quiet) as server, ExitStack() as stack:
        stack.callback(server.terminate)
        while server.poll() is None:
            with suppress(ConnectionError), exchange(port, "/api/version"):
                break
            time.sleep(0.2)
        subprocess.run([program, "create", "tuned", "-f", folder / "Modelfile"], check=True, **quiet)
        right = equal([ask(port, prompt) for prompt in prompts], expected)
    print_row(f"Ollama, {base.stem.rpartition('-')[2]}, without the head", right, "", "", "")
    return right == len(prompts)


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_cpp", type=Path, help="a checkout, with llama-server and llama-quantize in build/bin")
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--chats", type=Path, required=True, help="held-out chats; the last turn of each is answered")
    parser.add_argument("--ollama", default="ollama", help="that program")
    args = parser.parse_args()
    server, quantize = (args.llama_cpp / "build/bin" / name for name in ("llama-server", "llama-quantize"))
    for needed in (server, quantize, args.chats, args.model / "draft", shutil.which(args.ollama) or args.ollama):
        if not Path(needed).exists():
            parser.error(f"{needed} is missing. docs/guides/deploying.md says what this needs.")

    prompts = [chat[:-1] for chat in read_chats(args.chats)]
    expected = [answer.text for answer in blockzoo.generate(args.model, prompts, max_new_tokens=NEW_TOKENS)]
    bases = [convert(args.llama_cpp, args.model, kind, folder) for kind in ("f16", "q8_0")]
    bases.append(folder / "model-q4_k_m.gguf")
    subprocess.run([quantize, bases[0], bases[-1], "Q4_K_M"], check=True, capture_output=True)
    head_file = convert(args.llama_cpp, args.model / "draft", "q8_0", folder, "--target-model-dir", args.model)
    config = json.loads((args.model / "draft/config.json").read_text())
    kind = "dspark" if config.get("markov_rank") else "dflash"
    head = head_file, kind, config["block_size"] - (kind == "dflash")

    print_row(f"{len(prompts)} answers", "As in blockzoo", "As without the head", "Decoding speed", "With the prompt")
    passed = [check_llama_server(server, base, head, prompts, expected) for base in bases]
    passed.append(check_ollama(args.ollama, bases[1], prompts, expected))
    sys.exit(not all(passed))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
