"""The HTTP side: who may call, how much they may send, and how long they are waited for."""

import asyncio
import ipaddress
import json
import secrets
import socket
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any, NoReturn

from fastapi import Depends, FastAPI, Request
from fastapi.responses import Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .engine import End, Engine, Job
from .fields import BadRequest
from .requests import Requests
from .responses import ChatResponse, Choice, CompletionResponse

BODY_SECONDS = 60
READING_SECONDS = 60  # for a client to take some of what waits for it
_SEND_BUFFER = 2**16  # bytes. The system's megabytes would hold an hour of tokens that nobody reads.
_KEEP_ALIVE = 10  # seconds between comments in a silent stream, since a prompt may take minutes
_PREPARING = 4  # threads that fetch images and encode prompts


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def listen(host: str, port: int) -> socket.socket:
    """Connections inherit its options."""
    listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
    if hasattr(socket, "TCP_USER_TIMEOUT"):  # or the last bytes of a response would wait for ever
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(2000 * READING_SECONDS))
    return listener


@dataclass
class Service:
    requests: Requests
    api_key: str | None
    max_body: int  # bytes
    max_queue: int  # requests, from their first byte to their last
    engine: Engine | None = None  # until the model has loaded
    admitted: int = 0

    def check_caller(self, request: Request) -> None:
        """Browsers say where a request comes from. A name that was rebound to loopback shows in `Host`."""
        headers = request.headers
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            raise HTTPException(403, "This server does not answer web pages")
        if self.api_key is None:
            host = headers.get("host", "")
            if not is_loopback(host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]):
                raise HTTPException(403, "Without an API key, this server answers only to a loopback address")
        elif not secrets.compare_digest(headers.get("authorization", "").encode(), f"Bearer {self.api_key}".encode()):
            raise HTTPException(401, "The API key is missing or wrong")

    def ready(self) -> Engine:
        if self.engine is None:
            raise HTTPException(503, "The model is still loading", {"Retry-After": "60"})
        return self.engine

    async def read_body(self, request: Request) -> bytes:
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "The body must be of the type application/json")
        too_large, body = HTTPException(413, f"The body exceeds {self.max_body:,} bytes"), bytearray()
        if int(request.headers.get("content-length", 0)) > self.max_body:
            raise too_large
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > self.max_body:
                        raise too_large
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"The body did not arrive within {BODY_SECONDS} seconds") from None
        return bytes(body)


def _parsed(body: bytes) -> Any:
    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is no number")

    try:
        return json.loads(body.decode("utf-8-sig"), parse_constant=refuse)
    except RecursionError:
        raise ValueError("The body's JSON is nested too deeply") from None
    except ValueError as error:
        raise ValueError(f"The body is not JSON that this server reads: {error}") from None


def _error(problem: Exception) -> tuple[int, dict[str, Any]]:
    if isinstance(problem, HTTPException):
        status, message = problem.status_code, problem.detail
    else:
        status = getattr(problem, "status", 400 if isinstance(problem, ValueError) else 500)
        message = str(problem)[:2000]
    kind = "invalid_request_error" if status < 500 else "server_error"
    field, code = (problem.field, problem.code) if isinstance(problem, BadRequest) else (None, None)
    return status, {"error": {"message": message, "type": kind, "param": field, "code": code}}


def _json(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")  # in ASCII, which takes any string


class _Exchange(Response):
    """One request, from its place in the queue to its last byte."""

    def __init__(
        self, service: Service, prepare: Callable[[Any], list[Job]], kind: Any, pool: ThreadPoolExecutor
    ) -> None:
        super().__init__()
        self.service, self.prepare, self.kind, self.pool = service, prepare, kind, pool

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async def send_in_time(message: Any) -> None:
            async with asyncio.timeout(READING_SECONDS):
                await send(message)

        service = self.service
        service.admitted += 1
        try:
            response = await self._response(Request(scope, receive))
            with suppress(OSError):  # the client has gone, or has stopped reading
                await response(scope, receive, send_in_time)
        finally:
            service.admitted -= 1

    async def _response(self, request: Request) -> Response:
        service = self.service
        try:
            engine = service.ready()
            if service.admitted > service.max_queue:
                raise HTTPException(429, f"{service.max_queue} requests are already waiting", {"Retry-After": "10"})
            body, jobs = await asyncio.get_running_loop().run_in_executor(
                self.pool, self._jobs, await service.read_body(request)
            )
            response = self.kind(service.requests.name, service.requests.tokenizer, jobs, body)
            chunks = _chunks(engine, response, request)
            if body.get("stream"):
                return _Stream(chunks, response)
            async with aclosing(chunks):
                async for _ in chunks:
                    pass
            return _json(response.whole())
        except (HTTPException, ValueError, RuntimeError) as problem:
            status, content = _error(problem)
            return _json(content, status, getattr(problem, "headers", None))

    def _jobs(self, data: bytes) -> tuple[dict[str, Any], list[Job]]:
        try:
            return (body := _parsed(data)), self.prepare(body)
        except (OSError, TypeError, AttributeError, LookupError, ImportError) as error:  # a bad URL, or a field's shape
            raise ValueError(str(error)) from error


class _Stream(StreamingResponse):
    def __init__(self, chunks: Any, response: Any) -> None:
        super().__init__(self._lines(chunks, response), media_type="text/event-stream")
        self._chunks = chunks

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async with aclosing(self._chunks):  # at once, which frees the model
            await self.stream_response(send)

    @staticmethod
    async def _lines(chunks: AsyncIterator[list[Choice] | None], response: Any) -> AsyncIterator[str]:
        try:
            async for choices in chunks:
                lines = [f"data: {json.dumps(response.chunk([choice]))}\n\n" for choice in choices or ()]
                yield ": working\n\n" if choices is None else "".join(lines)
            if response.usage_comes_apart:
                yield f"data: {json.dumps(response.chunk([], usage=response.usage()))}\n\n"
        except (HTTPException, ValueError, RuntimeError) as problem:
            yield f"data: {json.dumps(_error(problem)[1])}\n\n"
        yield "data: [DONE]\n\n"


async def _chunks(engine: Engine, response: Any, request: Request) -> Any:
    """Runs the response's jobs in turn, and yields the choices of its chunks, or None after a silence."""
    loop, woken = asyncio.get_running_loop(), asyncio.Event()
    gone = asyncio.ensure_future(request.receive())  # after the body, the only news is that the client has left
    gone.add_done_callback(lambda _: woken.set())
    try:
        for job in response.jobs:
            job.wake, event = lambda: loop.call_soon_threadsafe(woken.set), None
            engine.submit(job)
            yield response.start(job)
            while not isinstance(event, End):
                woken.clear()
                if gone.done():
                    raise HTTPException(499, "The client has gone")
                if job.events.empty():
                    try:
                        await asyncio.wait_for(woken.wait(), _KEEP_ALIVE)
                    except TimeoutError:
                        yield None
                elif isinstance(event := job.events.get(), Exception):
                    raise event
                elif choices := response.add(event):
                    yield choices
    finally:
        gone.cancel()
        for job in response.jobs:
            engine.cancel(job)


def make_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None, dependencies=[Depends(service.check_caller)])
    pool, requests = ThreadPoolExecutor(_PREPARING), service.requests
    model = {"id": requests.name, "object": "model", "created": 0, "owned_by": "kimi-hf"}

    @app.exception_handler(HTTPException)
    async def refuse(_: Request, problem: HTTPException) -> Response:
        return _json(_error(problem)[1], problem.status_code, problem.headers)

    @app.get("/health")
    async def health() -> Response:
        service.ready()
        return _json({"waiting": service.admitted})

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return _json(model) if name == requests.name else _json(_error(BadRequest("model", "is not here", 404))[1], 404)

    @app.post("/v1/chat/completions")
    async def chat() -> Response:
        return _Exchange(service, requests.chat, ChatResponse, pool)

    @app.post("/v1/completions")
    async def complete() -> Response:
        return _Exchange(service, requests.completion, CompletionResponse, pool)

    return app
