"""Many mixed requests from twelve clients, some bad and some dropped. Each answer must be that of `generate`."""

import random
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from inputs import parser_with_data
from measuring import print_row, read_chats
from servers import blockzoo_server, chat, chunks, exchange, metrics

import blockzoo

CLIENTS, ROUNDS = 12, 5
SCHEMA = {"properties": {"answer": {"type": "integer"}}, "required": ["answer"], "type": "object"}
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_p": 0.9, "seed": 3},
    {"temperature": 0, "stop": [" the", "."], "repetition_penalty": 1.2},
    {"temperature": 0, "json_schema": SCHEMA},
]
FAULTS = [{"temperature": -1}, {"max_tokens": 10**6}, {"frequency_penalty": 1}, {"messages": [{"role": "user"}, 5]}]


def known_answers(model, prompts, rng):
    """Bodies of requests, each with the text that `generate` gives it alone."""
    for prompt in prompts:
        settings, count = dict(rng.choice(SETTINGS)), rng.randint(1, 24)
        (answer,) = blockzoo.generate(model, [prompt], max_new_tokens=count, **settings)
        if schema := settings.pop("json_schema", None):
            settings["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        yield settings | {"messages": prompt, "max_tokens": count}, answer.text


def outcome(port, cases, seed):
    rng = random.Random(seed)
    (body, expected), luck = rng.choice(cases), rng.random()
    if luck < 0.1:
        with exchange(port, "/v1/chat/completions", rng.choice([b"{", *(body | x for x in FAULTS)])) as response:
            return "refused" if response.status == 400 else "wrong"
    if luck < 0.2:
        with exchange(port, "/v1/chat/completions", body | {"stream": True, "max_tokens": 500}) as response:
            if rng.random() < 0.5:
                next(chunks(response))
        return "dropped"
    text, *_ = chat(port, body | {"stream": rng.random() < 0.5, "logprobs": rng.random() < 0.2})
    return "right" if text == expected else "wrong"


def main(folder):
    parser = parser_with_data(__doc__, folder)
    parser.add_argument("--requests", type=int, default=2000)
    args = parser.parse_args()

    prompts = [turns[:-1] for turns in read_chats(args.chats)[:40]]
    cases, seen = list(known_answers(blockzoo.load(args.model), prompts, random.Random(0))), Counter()
    with blockzoo_server(args.model) as port, ThreadPoolExecutor(CLIENTS) as pool:
        print_row("Requests", "Right", "Refused", "Dropped", "Wrong", "Memory, MB", "Programs", "Rows in use")
        for share in [0] + [args.requests // ROUNDS] * ROUNDS:
            seen.update(pool.map(partial(outcome, port, cases), range(seen.total(), seen.total() + share)))
            time.sleep(1)  # for the last dropped request to be noticed
            now = metrics(port)
            counts = (seen[name] for name in ("right", "refused", "dropped", "wrong"))
            gauges = now["process_resident_memory_bytes"] / 1e6, now["compiled_programs"], now["running_answers"]
            print_row(seen.total(), *counts, *map(round, gauges))
    sys.exit(seen["wrong"] > 0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
