"""Start a server: take the port, load and compile the model, and only then listen."""

import logging
import math
import os
import socket
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Self

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from blockzoo.errors import BlockzooError
from blockzoo.generation.engine.engine import Engine, EngineSettings
from blockzoo.generation.generator import GenerationSetup
from blockzoo.generation.sampling.grammar import Grammar
from blockzoo.options.generation import GENERATION_GROUPS
from blockzoo.options.keywords import Keywords, flatten
from blockzoo.options.serving import DEFAULT_MAX_LENGTH, SERVING_GROUPS, ServerOptions
from blockzoo.serving.access import Access, is_loopback
from blockzoo.serving.app import Endpoints
from blockzoo.serving.metrics import Metrics
from blockzoo.serving.requests import RequestParser
from blockzoo.serving.worker import Worker

log = logging.getLogger(__name__)

SEND_SECONDS = 20  # in which a client must read some of the answer that waits for it


class _Connection(H11Protocol):
    """Cuts off a client that has stopped reading, which would otherwise keep its place in the queue for ever."""

    def pause_writing(self) -> None:
        super().pause_writing()
        self._check(unsent_before=math.inf)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._next_check.cancel()

    def _check(self, unsent_before: float) -> None:
        if 0 < (unsent := self.transport.get_write_buffer_size()) < unsent_before:
            self._next_check = self.loop.call_later(SEND_SECONDS, self._check, unsent)
        else:
            self.transport.abort()


class Server:
    def __init__(self, model: str, keywords: Keywords) -> None:
        options = keywords[ServerOptions]
        self.name = options.served_model_name or model
        self._options = replace(
            options, served_model_name=self.name, api_key=options.api_key or os.environ.get("BLOCKZOO_API_KEY")
        )
        shared = flatten(*(keywords[group] for group in SERVING_GROUPS if group in GENERATION_GROUPS))
        self._setup = GenerationSetup(model, Keywords(shared | {"generation_config": False}, *GENERATION_GROUPS))
        context = self._setup.metadata.config.longest_input
        self._longest = options.max_length or min(DEFAULT_MAX_LENGTH, context)
        if self._longest > context:
            raise BlockzooError(f"--max-length {self._longest} is past the model's context. Use {context} or less.")

    def __enter__(self) -> Self:
        setup = self._setup
        metadata = setup.metadata
        with ExitStack() as held:
            self._socket = held.enter_context(self._bound_socket())
            engine = serving_engine(setup, self._options, self._longest)
            with suppress(BlockzooError):  # a request with a schema gets this message
                Grammar.of_schema({}, metadata.tokenizer, metadata.config.vocab_size)  # the first reads the vocabulary
            worker = Worker(engine, metrics := Metrics(engine))
            endpoints = Endpoints(
                worker, RequestParser(metadata, self._longest), metadata.tokenizer, metrics, self._options
            )
            app = endpoints.app(Access(self._options, self._socket.getsockname()[0]))
            config = uvicorn.Config(
                app,
                http=_Connection,
                log_level="error",
                lifespan="off",
                ws="none",
                timeout_graceful_shutdown=self._options.shutdown_timeout,
            )
            self.http = uvicorn.Server(config)
            try:
                self._socket.listen()
            except OSError as error:
                raise self._taken(error) from None
            worker.thread.start()
            held.callback(worker.stop)
            self._held = held.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._held.close()

    def run(self) -> None:
        """Serve until a signal comes, and then until the accepted answers are sent or their time is up."""
        self.http.run([self._socket])

    @property
    def url(self) -> str:
        host, port = self._socket.getsockname()[:2]
        return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"

    def _bound_socket(self) -> socket.socket:
        host = self._options.host
        # Only with the protocol named does asyncio send each small chunk at once.
        bound = socket.socket(
            socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP
        )
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            bound.bind((host, self._options.port))
        except (OSError, TypeError) as error:
            bound.close()
            raise self._taken(error) from None
        warn_if_open(bound.getsockname()[0], self._options.api_key)
        return bound

    def _taken(self, error: Exception) -> BlockzooError:
        place = f"{self._options.host}, port {self._options.port}"
        return BlockzooError(f"Cannot listen on {place} ({error}). Choose another --port or --host.")


def serving_engine(setup: GenerationSetup, options: ServerOptions, max_length: int) -> Engine:
    """An engine that is set for latency, with all its programs compiled."""
    runner = setup.runner(setup.load_model(), guides=True)
    settings = EngineSettings(
        batch_size=options.batch_size,
        prefix_cache=options.prefix_cache,
        kv_cache=options.kv_cache,
        step_tokens=options.step_tokens or runner.model.backend.step_tokens,
        max_steps=8,
        stream_seconds=0.1,
    )
    engine = Engine(runner, setup.metadata.tokenizer, settings)
    engine.warm_up(max_length)
    return engine


def warn_if_open(address: str, api_key: str | None) -> None:
    if not (api_key or is_loopback(address)):
        log.warning("Anyone who can reach %s can use this server, since it has no key. Add --api-key.", address)
