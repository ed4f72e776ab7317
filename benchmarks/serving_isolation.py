"""What a server's first start costs, and what one client can cost another.

The model is a tiny joint one with random weights, so that the figures show the engine's own work.
"""

import argparse
import json
import os
import tempfile
import threading
import time
from functools import partial
from pathlib import Path
from statistics import median

import psutil
from gpu_check.models import config_of, with_random_weights, write_folder
from measuring import MASK_ID, print_row
from servers import blockzoo_server, exchange

import blockzoo
from blockzoo.checkpoints.metadata import CheckpointMetadata
from blockzoo.ops.backend import CPU

HELLO = {"prompt": "Once upon a time", "temperature": 0}
LONG_ARRAY = {"type": "array", "items": {"const": 1}, "minItems": 10_000}  # nearly all of its tokens are forced
STOPS = [f"{number:04}" * 250 for number in range(64)]


def write_model(folder):
    config = config_of("Qwen3-1.7B", is_tiny=True) | {"self_draft": {"format": 1, "slots": 3, "mask_token_id": MASK_ID}}
    shapes = CheckpointMetadata.read(write_folder(folder / "config", config)).build(CPU)
    blockzoo.save(with_random_weights(shapes, "float32"), folder / "model")
    return folder / "model"


def seconds(port, runs, **fields):
    """The median time of a completion."""
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        with exchange(port, "/v1/completions", HELLO | fields) as response:
            content = response.read()
        if response.status != 200:
            raise RuntimeError(json.loads(content))
        times.append(time.perf_counter() - began)
    return median(times)


def beside(measure, port, **fields):
    """`measure()`, while another client keeps asking with these fields."""
    done = threading.Event()

    def keep_asking():
        while not done.is_set():
            with exchange(port, "/v1/completions", HELLO | fields | {"stream": True}) as response:
                any(done.is_set() for _ in response)  # leaving cancels the answers

    other = threading.Thread(target=keep_asking)
    other.start()
    time.sleep(1)
    result = measure()
    done.set()
    other.join()
    time.sleep(1)
    return result


def main(folder):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="another model")
    parser.add_argument("--runs", type=int, default=9)
    args = parser.parse_args()

    model = args.model or write_model(folder)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(folder / "programs")  # an empty one
    with blockzoo_server(model) as port:
        (server,) = psutil.Process().children()
        print_row("First start", f"{sum(server.cpu_times()[:2]):.0f} CPU s", f"{server.memory_info().rss / 1e9:.2f} GB")

        bystander = partial(seconds, port, args.runs, max_tokens=10)
        stream = partial(seconds, port, args.runs, max_tokens=200, stream=True)
        schema = {"type": "json_schema", "json_schema": {"name": "ones", "schema": LONG_ARRAY}}
        pairs = {
            "10 tokens, beside four answers without a schema": (
                beside(bystander, port, n=4, max_tokens=2000),
                bystander(),
            ),
            "10 tokens, beside four arrays of 10,000 forced items": (
                beside(bystander, port, n=4, max_tokens=2000, response_format=schema),
                bystander(),
            ),
            "A stream, with 64 stop strings of 1,000 characters": (stream(stop=STOPS), stream()),
        }
    print_row("Milliseconds", "With", "Without", "Ratio")
    for title, (loaded, alone) in pairs.items():
        print_row(title, f"{1e3 * loaded:.1f}", f"{1e3 * alone:.1f}", f"{loaded / alone:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
