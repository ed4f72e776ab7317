"""The HTTP endpoints, and their limits."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any, NamedTuple

import prometheus_client
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from blockzoo.data.tokenizer.tokenizer import Tokenizer
from blockzoo.errors import BlockzooError
from blockzoo.generation.sampling.grammar import SchemaError
from blockzoo.options.serving import ServerOptions
from blockzoo.serving.access import Access
from blockzoo.serving.metrics import Metrics
from blockzoo.serving.protocol import MAX_CHOICES, ApiError, Body, ChatBody, CompletionBody
from blockzoo.serving.replies import ChatReply, CompletionReply, Json, Reply
from blockzoo.serving.requests import RequestParser
from blockzoo.serving.responses import ResponsesReply
from blockzoo.serving.responses_body import ResponsesBody
from blockzoo.serving.worker import Event, Worker

log = logging.getLogger(__name__)

LARGEST_BODY = 2**20  # bytes
_BODY_SECONDS = 30  # a client that stalls would hold up a shutdown
_CLIENT_LEFT = 499  # as nginx counts it; nobody gets this status

_Endpoint = Callable[[Request], Awaitable[Response]]


class _Api(NamedTuple):
    body: type[Body]
    reply: type[Reply]


_APIS = {
    "/v1/chat/completions": _Api(ChatBody, ChatReply),
    "/v1/completions": _Api(CompletionBody, CompletionReply),
    "/v1/responses": _Api(ResponsesBody, ResponsesReply),
}


class Endpoints:
    """`options` has the served name and the API key filled in."""

    def __init__(
        self, worker: Worker, parse: RequestParser, tokenizer: Tokenizer, metrics: Metrics, options: ServerOptions
    ) -> None:
        self._worker = worker
        self._parse = parse
        self._tokenizer = tokenizer
        self._metrics = metrics
        self._options = options
        self._name = str(options.served_model_name)
        self._started = int(time.time())
        self._answers = 0  # that are being read, waiting or running

    def app(self, access: Access) -> FastAPI:
        def guarded(endpoint: _Endpoint) -> _Endpoint:
            async def checked(request: Request) -> Response:
                access.check(request)
                return await endpoint(request)

            return checked

        app = FastAPI(
            openapi_url=None, exception_handlers={HTTPException: _on_error, Exception: _on_error, ApiError: _on_error}
        )
        for path, api in _APIS.items():
            app.add_route(path, guarded(partial(self._counted, api)), ["POST"])
        app.add_route("/v1/models", guarded(self._models))
        app.add_route("/v1/models/{name:path}", guarded(self._models))
        app.add_route("/health", guarded(self._health))
        app.add_route("/metrics", guarded(self._show_metrics))
        if access.origins:
            app.add_middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["*"], allow_headers=["*"])
        return app

    async def _health(self, request: Request) -> Response:
        if not self._worker.thread.is_alive():
            raise ApiError("The engine has stopped. Restart the server.", 503)
        return _json({"status": "ok"})

    async def _show_metrics(self, request: Request) -> Response:
        content = prometheus_client.generate_latest(self._metrics.registry)
        return Response(content, media_type=prometheus_client.CONTENT_TYPE_LATEST)

    async def _models(self, request: Request) -> Response:
        self._authorise(request)
        self._require_served(name := request.path_params.get("name"))
        model = {"id": self._name, "object": "model", "created": self._started, "owned_by": "blockzoo"}
        return _json(model if name else {"object": "list", "data": [model]})

    async def _counted(self, api: _Api, request: Request) -> Response:
        try:
            response = await self._answer(api, request)
        except Exception as error:
            response = await _on_error(request, error)
        self._metrics.requests.labels(response.status_code).inc()
        return response

    async def _answer(self, api: _Api, request: Request) -> Response:
        self._authorise(request)
        body = api.body.read(await _body_of(request))
        self._require_served(body.model)
        async with AsyncExitStack() as held:
            self._reserve(count := body.answers)
            held.callback(self._reserve, -count)
            requests = await run_in_threadpool(self._parse, body)
            events = asyncio.Queue[Event | None]()
            self._worker.submit(requests, events, streams=body.stream)
            held.callback(self._worker.cancel, events)
            held.callback(asyncio.create_task(_watch(request, events)).cancel)
            reply = api.reply(body, requests, self._name, self._tokenizer)
            if body.stream:
                return _Stream(_as_server_events(reply, events), held.pop_all())
            async for _ in _chunks(reply, events):
                pass
        return _json(reply.whole())

    def _authorise(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        key = self._options.api_key
        if key and not (scheme.lower() == "bearer" and secrets.compare_digest(given.encode("latin-1"), key.encode())):
            raise ApiError("The API key is wrong or missing. Send it as a bearer token.", 401, code="invalid_api_key")

    def _require_served(self, name: str | None) -> None:
        if name not in (None, self._name):
            raise ApiError(
                f"This server has only the model {self._name}. Ask for that.",
                404,
                param="model",
                code="model_not_found",
            )

    def _reserve(self, count: int) -> None:
        most = self._options.batch_size + self._options.max_queue
        if count > MAX_CHOICES:
            raise ApiError(
                f"The request asks for {count:,} answers, and the limit is {MAX_CHOICES}. Split it.", param="n"
            )
        if count > most:
            raise ApiError(f"The request asks for {count} answers, and this server holds {most}. Split it.", param="n")
        if self._answers + count > most:
            raise ApiError("The server's queue is full. Try again shortly.", 429, code="queue_full")
        self._answers += count


class _Stream(StreamingResponse):
    def __init__(self, content: AsyncIterator[str], held: AsyncExitStack) -> None:
        super().__init__(content, media_type="text/event-stream", headers={"cache-control": "no-cache"})
        self._held = held

    async def __call__(self, *arguments: Any) -> None:
        async with self._held:  # however it ends, and even if it never starts
            await super().__call__(*arguments)


async def _body_of(request: Request) -> bytes:
    too_large = ApiError(f"The request's body is over the limit of {LARGEST_BODY:,} bytes. Shorten it.", 413)
    if int(request.headers.get("content-length", 0)) > LARGEST_BODY:
        raise too_large
    content = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                content += part
                if len(content) > LARGEST_BODY:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"The request's body did not arrive within {_BODY_SECONDS} seconds.", 408) from None
    return bytes(content)


async def _watch(request: Request, events: asyncio.Queue) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    events.put_nowait(None)


async def _chunks(reply: Reply, events: asyncio.Queue) -> AsyncIterator[Json]:
    for chunk in reply.openings():
        yield chunk
    while reply.unfinished:
        if (event := await events.get()) is None:
            raise ClientDisconnect
        if isinstance(event.error, SchemaError):
            raise ApiError(str(event.error))
        if event.error:
            raise ApiError(str(event.error) if isinstance(event.error, BlockzooError) else "The engine failed.", 500)
        for chunk in reply.chunks(event):
            yield chunk


async def _as_server_events(reply: Reply, events: asyncio.Queue) -> AsyncIterator[str]:
    try:
        async for chunk in _chunks(reply, events):
            yield reply.framed(chunk)
    except ApiError as error:  # the status has been sent
        yield reply.framed(reply.failure(error))
    except ClientDisconnect:
        return
    yield reply.last_frame


async def _on_error(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            known = error
        case BlockzooError():
            known = ApiError(str(error))
        case HTTPException():
            known = ApiError(f"{error.detail}.", error.status_code)
        case ClientDisconnect():
            known = ApiError("The client has left.", _CLIENT_LEFT)
        case RecursionError():
            known = ApiError("The request is nested too deeply. Flatten it.")
        case _:
            log.error("A request failed: %r", error)
            known = ApiError("The server failed on this request.", 500)
    return _json(known.as_json(), known.status, {"retry-after": "1"} if known.status == 429 else None)


def _json(content: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """Escaped to ASCII, since a message may quote half a character from the request."""
    return Response(json.dumps(content), status, headers, media_type="application/json")
