import importlib.util
from typing import Annotated

from cyclopts import Parameter

from blockzoo.cli import flags, process, terminal
from blockzoo.errors import BlockzooError
from blockzoo.options.keywords import Keywords, flatten
from blockzoo.options.serving import SERVING_GROUPS, ServerOptions


def serve(
    *,
    model: flags.Model,
    server: Annotated[ServerOptions, Parameter(name="*", group=flags.MAIN, consume_multiple=True)] = ServerOptions(),
    inference: flags.InferenceFlags = flags.InferenceFlags(),
    json: flags.Json = False,
) -> None:
    """Answer requests in OpenAI's protocol, over HTTP."""
    keywords = Keywords(flatten(server, *inference), *SERVING_GROUPS)
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn", "prometheus_client"))):
        raise BlockzooError('serve needs FastAPI and uvicorn. In the checkout, run: pip install ".[serve]"')
    from blockzoo.serving.server import Server

    with Server(model, keywords) as ready:
        process.release_freed_memory()
        if json:
            terminal.emit({"url": ready.url, "model": ready.name})
        grace = f"After Ctrl-C or SIGTERM, running answers get {server.shutdown_timeout} s to finish."
        terminal.note(f"Serving {ready.name} at {ready.url}/v1. {grace}")
        ready.run()
