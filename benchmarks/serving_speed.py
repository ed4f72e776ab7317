"""The server beside `generate`, and beside llama-server. The contenders take turns, and figures are medians.

Throughput is measured without any prefix cache, since each run asks the same questions.
"""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median

import loky
from inputs import parser_with_data
from llama_cpp_speed import ours as generating
from measuring import print_row, read_chats
from servers import blockzoo_server, chat, started

import blockzoo

CLIENTS, TURNS = 8, 10


def serving(port, prompts, clients, **fields):
    """Tokens a second, by the clients' clock."""
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        replies = list(pool.map(lambda prompt: chat(port, {"messages": prompt, "temperature": 0} | fields), prompts))
    return sum(tokens for _, tokens, _ in replies) / (time.perf_counter() - began)


def last_turn(cached, uncached, questions, new_tokens):
    """Seconds to the first token of a conversation's last answer, from each server."""
    body = {"messages": (history := []), "temperature": 0, "max_tokens": new_tokens, "stream": True}
    for question in questions[:-1]:
        history.append(question)
        history.append({"role": "assistant", "content": chat(cached, body)[0]})
    history.append(questions[-1])
    return [chat(port, body)[2] for port in (cached, uncached)]


def print_ratio(title, pairs, digits=1):
    ratios = [ours / baseline for ours, baseline in pairs]
    figures = (f"{median(column):.{digits}f}" for column in zip(*pairs, strict=True))
    print_row(title, *figures, f"{median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})")


def main(folder, held):
    parser = parser_with_data(__doc__, folder)
    parser.add_argument("--llama-server", type=Path, help="that program; it needs --gguf")
    parser.add_argument("--gguf", type=Path, help="the model, converted for llama.cpp")
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()

    prompts, model = [turns[:-1] for turns in read_chats(args.chats)], blockzoo.load(args.model)
    uncached = held.enter_context(blockzoo_server(args.model, "--prefix-cache", 0))
    alone = partial(serving, prompts=prompts[:4], clients=1, max_tokens=args.new_tokens)
    together = partial(serving, prompts=prompts[: 3 * CLIENTS], clients=CLIENTS, max_tokens=args.new_tokens)
    contenders = {
        "generate": partial(generating, model, prompts[:4], max_new_tokens=args.new_tokens, prefix_cache=0),
        "one client": partial(alone, uncached),
        "one streaming client": partial(alone, uncached, stream=True),
        "eight clients": partial(together, uncached),
        "eight streaming clients": partial(together, uncached, stream=True),
    }
    rows = [("one client", "generate"), ("one streaming client", "generate")]
    rows += [("eight clients", "one client"), ("eight streaming clients", "one streaming client")]
    if args.llama_server:
        sizes = "--parallel", CLIENTS, "--ctx-size", 1024 * CLIENTS, "-t", loky.cpu_count(only_physical_cores=True)
        peer = held.enter_context(started(args.llama_server, "-m", args.gguf, *sizes, "--log-disable"))
        contenders["llama-server's one"] = partial(alone, peer, cache_prompt=False)
        contenders["llama-server's eight"] = partial(together, peer, cache_prompt=False)
        rows += [("one client", "llama-server's one"), ("eight clients", "llama-server's eight")]
    runs = [{name: contender() for name, contender in contenders.items()} for _ in range(args.runs)]

    print_row("Tokens a second", "blockzoo", "Baseline", "Ratio")
    for name, baseline in rows:
        print_ratio(f"{name}, to {baseline}", [(run[name], run[baseline]) for run in runs])
    cached = held.enter_context(blockzoo_server(args.model))
    conversations = ([prompt[-1] for prompt in prompts[run * TURNS :][:TURNS]] for run in range(args.runs))
    pairs = [last_turn(cached, uncached, questions, new_tokens=64) for questions in conversations]
    print_ratio("Seconds to the tenth turn's first token, to those without a prefix cache", pairs, digits=2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, ExitStack() as servers:
        main(Path(temporary), servers)
