"""The HTTP side: the routes, how much a client may send, and how long it is waited for."""

import asyncio
import json
import math
import socket
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import Response, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from .access import Access
from .engine import Engine, Job
from .fields import BadRequest, Refusal, parse_json
from .messages_api import MESSAGES_FIELD_NAMES, MessageResponse, messages_as_chat
from .monitoring import Monitor, Record, Recording
from .requests import Requests, has_media
from .responses import ApiResponse, ChatResponse, CompletionResponse, Event
from .responses_api import RESPONSES_FIELD_NAMES, ResponsesResponse, responses_as_chat

BODY_SECONDS = 60
READING_SECONDS = 60  # for a client to take some of what waits for it
SILENT_SECONDS = 10  # after which a stream gets an empty chunk, since a prompt may take minutes
_SEND_BUFFER = 2**16  # bytes. The system's megabytes would hold an hour of tokens that nobody reads.
_PREPARING = 4  # threads that encode prompts, and as many again for those with media, which a slow site may hold up
_AFTER_LAUNCH = 0.005  # seconds by which chunks wait, so that the engine has the GIL until its next step is queued
_GONE = 499  # nginx's status for a client that has left
_EXPECTED = (HTTPException, ValueError, RuntimeError)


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
    access: Access
    max_body: int  # bytes
    max_queue: int  # requests, from their first byte to their last
    engine: Engine | None = None  # until the model has loaded
    max_stall: float = math.inf  # seconds in one forward pass, after which the model counts as stuck
    load_progress: Callable[[], dict[str, Any]] = dict
    admitted: int = 0
    stopping: bool = False

    def __post_init__(self) -> None:
        self.monitor = Monitor(lambda: self.engine and self.engine.status())
        self.text_pool, self.media_pool = ThreadPoolExecutor(_PREPARING), ThreadPoolExecutor(_PREPARING)

    @property
    def is_stuck(self) -> bool:
        return self.engine is not None and self.engine.status().stalled > self.max_stall

    def health(self) -> dict[str, Any]:
        if self.engine is None:
            return {"status": "loading", **self.load_progress()}
        name, status = "stuck" if self.is_stuck else "stopping" if self.stopping else "ok", self.engine.status()
        return {
            "status": name,
            "waiting": self.admitted,
            "running": status.running,
            "pass_seconds": round(status.stalled, 1),
        }

    def ready(self) -> Engine:
        if self.engine is None or self.stopping:
            state = "The server is stopping" if self.stopping else "The model is still loading"
            raise HTTPException(503, state, {"Retry-After": "60"})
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


@dataclass(frozen=True)
class _Api:
    response: type[ApiResponse]
    prepare: Callable[[Requests, Any, str], list[Job]] = Requests.chat
    translate: Callable[[Any], Any] = lambda body: body
    field_names: Mapping[str, str] = field(default_factory=dict)  # its own, for those of the translation

    def refusal(self, problem: Exception) -> Refusal:
        if isinstance(problem, HTTPException):
            return Refusal(problem.status_code, problem.detail)
        message = str(problem)[:2000]
        if not isinstance(problem, BadRequest):
            return Refusal(400 if isinstance(problem, ValueError) else 500, message)
        name = self.field_names.get(problem.field, problem.field)
        return Refusal(problem.status, message.replace(problem.field, name, 1), name, problem.code)

    def refuse(self, problem: Exception) -> Response:
        refusal = self.refusal(problem)
        return _json(self.response.error(refusal), refusal.status, getattr(problem, "headers", None))


_CHAT, _COMPLETIONS = _Api(ChatResponse), _Api(CompletionResponse, Requests.completion)
_RESPONSES = _Api(ResponsesResponse, Requests.chat, responses_as_chat, RESPONSES_FIELD_NAMES)
_MESSAGES = _Api(MessageResponse, Requests.chat, messages_as_chat, MESSAGES_FIELD_NAMES)


def _json(content: Any, status: int = 200, headers: Any = None) -> Response:
    return Response(json.dumps(content), status, headers, "application/json")  # in ASCII, which takes any string


@contextmanager
def _blaming_the_request() -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError, AttributeError, LookupError, ImportError) as error:  # a bad URL, or a field's shape
        raise ValueError(str(error)) from error


class _Exchange(Response):
    """One request, from its place in the queue to its last byte. With `counted`, it only counts the prompt's tokens."""

    def __init__(self, service: Service, api: _Api, counted: dict[str, Any] | None = None) -> None:
        super().__init__()
        self.service, self.api, self.counted = service, api, counted

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async def send_in_time(message: Any) -> None:
            async with asyncio.timeout(READING_SECONDS):
                await send(message)

        service, request = self.service, Request(scope, receive)
        service.admitted += 1
        try:
            response = await self._response(request)
            await response(scope, receive, send_in_time)
        except OSError:  # the client has gone, or has stopped reading
            request.state.record.status = _GONE
        finally:
            service.admitted -= 1

    async def _response(self, request: Request) -> Response:
        service, record = self.service, request.state.record
        try:
            engine = service.ready()
            if service.admitted > service.max_queue:
                raise HTTPException(429, f"{service.max_queue} requests are already waiting", {"Retry-After": "10"})
            run = asyncio.get_running_loop().run_in_executor
            body, inner, pool = await run(service.text_pool, self._read, await service.read_body(request))
            response = await run(pool, self._prepare, body, inner, request.state.caller.key)
            record.model = response.name
            if self.counted is not None:
                return _json(self.counted | {"input_tokens": response.counts().prompt})
            batches = _batches(engine, response, request, service.monitor)
            if response.body.get("stream"):
                return _Stream(self._lines(batches, response, record))
            async with aclosing(batches):
                async for _ in batches:
                    pass
            return _json(response.whole())
        except _EXPECTED as problem:
            return self.api.refuse(problem)

    def _read(self, data: bytes) -> tuple[Any, Any, ThreadPoolExecutor]:
        """Returns the body, its translation, and the threads on which to prepare it."""
        try:
            body = parse_json(data.decode("utf-8-sig"))
        except ValueError as error:
            raise ValueError(f"The body is not JSON that this server reads: {error}") from None
        with _blaming_the_request():
            inner = self.api.translate(body)
        return body, inner, self.service.media_pool if has_media(inner) else self.service.text_pool

    def _prepare(self, body: Any, inner: Any, key: str) -> ApiResponse:
        with _blaming_the_request():
            jobs = self.api.prepare(requests := self.service.requests, inner, key)
        return self.api.response(body.get("model") or requests.name, requests.tokenizer, jobs, body)

    async def _lines(
        self, batches: AsyncGenerator[list[Event], None], response: ApiResponse, record: Record
    ) -> AsyncGenerator[str, None]:
        try:
            async with aclosing(batches):
                async for events in batches:
                    yield "".join(map(_line, events))
        except _EXPECTED as problem:
            refusal = self.api.refusal(problem)
            record.status = refusal.status
            yield _line(response.failure(refusal))
        yield response.last_line


def _line(event: Event) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


class _Stream(StreamingResponse):
    def __init__(self, lines: AsyncGenerator[str, None]) -> None:
        # nginx would hold the chunks back.
        super().__init__(lines, headers={"X-Accel-Buffering": "no"}, media_type="text/event-stream")
        self._lines = lines

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        async with aclosing(self._lines):  # at once, which frees the model
            await self.stream_response(send)


async def _batches(
    engine: Engine, response: ApiResponse, request: Request, monitor: Monitor
) -> AsyncGenerator[list[Event], None]:
    """Runs the response's jobs together, and yields the events of its stream as they come."""
    loop, woken, record = asyncio.get_running_loop(), asyncio.Event(), request.state.record
    gone = asyncio.ensure_future(request.receive())  # after the body, the only news is that the client has left
    gone.add_done_callback(lambda _: woken.set())
    try:
        events, silent_until = response.opening(), loop.time() + SILENT_SECONDS
        for job in response.jobs:
            job.wake = lambda: loop.call_soon_threadsafe(loop.call_later, _AFTER_LAUNCH, woken.set)
        engine.submit(*response.jobs)
        while True:
            if events or loop.time() >= silent_until:  # tokens may come that give no text
                yield events or [response.empty()]
                silent_until = loop.time() + SILENT_SECONDS
            if len(response.ends) == len(response.jobs):
                record.finish = ",".join(sorted({end.finish_reason for end in response.ends.values()}))
                return
            with suppress(TimeoutError):
                async with asyncio.timeout_at(silent_until):
                    await woken.wait()
            woken.clear()
            if gone.done():
                raise HTTPException(_GONE, "The client has gone")
            events = []
            for index, job in enumerate(response.jobs):
                while not job.events.empty():
                    if isinstance(event := job.events.get(), Exception):
                        raise event
                    events += response.events(index, event)
            monitor.count(record, response.counts())
    finally:
        gone.cancel()
        for job in response.jobs:
            engine.cancel(job)


def _is_anthropics(request: Request) -> bool:
    return "anthropic-version" in request.headers or request.scope["path"].startswith("/v1/messages")


def _model(name: str, requests: Requests, request: Request) -> dict[str, Any]:
    if _is_anthropics(request):
        limits = {"max_input_tokens": requests.context, "max_tokens": requests.max_new_tokens}
        dates = {"created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
        return {"id": name, "type": "model", "display_name": name, **dates, **limits}
    limits = dict.fromkeys(("context_length", "max_model_len"), requests.context)  # Moonshot's name, and vLLM's
    return {"id": name, "object": "model", "created": 0, "owned_by": "kimi-hf", **limits}


def make_app(service: Service) -> FastAPI:
    async def identify(request: Request) -> None:
        request.state.caller = service.access.identify(request.headers)
        request.state.record.caller = request.state.caller.name

    app, guarded, requests = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(identify)]), service.requests
    if service.access.origins:
        origins = list(service.access.origins)
        app.add_middleware(CORSMiddleware, allow_origins=origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    app.add_middleware(Recording, monitor=service.monitor)

    @app.exception_handler(HTTPException)
    @app.exception_handler(BadRequest)
    async def refuse(request: Request, problem: Exception) -> Response:
        return (_MESSAGES if _is_anthropics(request) else _CHAT).refuse(problem)

    @app.get("/health")
    async def health(request: Request) -> Response:
        service.access.check_source(request.headers)
        return _json(state := service.health(), 200 if state["status"] == "ok" else 503)

    @guarded.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(service.monitor.registry), media_type=CONTENT_TYPE_LATEST)

    @guarded.get("/v1/models")
    async def models(request: Request) -> Response:
        listed = [_model(name, requests, request) for name in requests.names]
        page = {"has_more": False, "first_id": listed[0]["id"], "last_id": listed[-1]["id"]}
        return _json({"data": listed} | (page if _is_anthropics(request) else {"object": "list"}))

    @guarded.get("/v1/models/{name:path}")
    async def one_model(name: str, request: Request) -> Response:
        if name not in requests.names:
            raise BadRequest("model", "is not here", 404)
        return _json(_model(name, requests, request))

    def route(path: str, api: _Api, counted: dict[str, Any] | None = None) -> None:
        @guarded.post(path)
        async def exchange() -> Response:
            return _Exchange(service, api, counted)

    route("/v1/chat/completions", _CHAT)
    route("/v1/completions", _COMPLETIONS)
    route("/v1/responses", _RESPONSES)
    route("/v1/responses/input_tokens", _RESPONSES, {"object": "response.input_tokens"})
    route("/v1/messages", _MESSAGES)
    route("/v1/messages/count_tokens", _MESSAGES, {})
    app.include_router(guarded)
    return app
