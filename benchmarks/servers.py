"""Servers on loopback, and a client that takes little of the cores which it shares with them."""

import http.client
import json
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress

from prometheus_client.parser import text_string_to_metric_families


@contextmanager
def started(*command):
    """Gives its port, once it can answer."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(ConnectionError), exchange(port, "/health") as response:
                    if response.status == 200:
                        break
                time.sleep(0.2)
            else:
                sys.exit(f"This failed: {' '.join(command)}")
            yield port
        finally:
            process.terminate()


def blockzoo_server(model, *flags):
    return started(sys.executable, "-m", "blockzoo", "serve", "--model", model, *flags)


@contextmanager
def exchange(port, path, body=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        content = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, {"content-type": "application/json"})
        with connection.getresponse() as response:
            yield response


def chunks(response):
    return (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


def chat(port, body):
    """The answer's text, its number of tokens, and the seconds until the first of it came."""
    began, first, text = time.perf_counter(), None, ""
    usage = {"stream_options": {"include_usage": True}} if body.get("stream") else {}
    with exchange(port, "/v1/chat/completions", body | usage) as response:
        if response.status != 200:
            raise RuntimeError(response.read().decode())
        for reply in chunks(response) if usage else [json.load(response)]:
            text += "".join(choice["delta" if usage else "message"].get("content") or "" for choice in reply["choices"])
            if text and not first:
                first = time.perf_counter() - began
    return text, reply["usage"]["completion_tokens"], first


def metrics(port):
    with exchange(port, "/metrics") as response:
        families = text_string_to_metric_families(response.read().decode())
    return {sample.name.removeprefix("blockzoo_"): sample.value for family in families for sample in family.samples}
