"""Keep a model loaded, and serve it through OpenAI's and Anthropic's APIs."""

import argparse
import importlib.util
import logging
import os
import re
import socket
import sys
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..models.kimi_k3.chat_kimi_k3 import K31_EFFORTS
from ..parallel.device_maps import parse_size
from ..serving.adapter_folder import AdapterFolder
from ..serving.fields import BadRequest
from ..serving.requests import Requests
from ..serving.sampling import MAX_NEW_TOKENS
from ..serving.served_adapters import check_switchable
from ..terminal import plain
from ..training.adapters import check_adapter
from .layout import EmptyModel
from .loading import add_model_options, checked_placement, load_engine, open_requests

if TYPE_CHECKING:  # it needs the extra `serve`, which the other commands do without
    from ..serving.access import Access

_KEY = "KIMI_HF_API_KEY"
_NEEDS = ("fastapi", "uvicorn", "llguidance", "prometheus_client")
_SAMPLING = {"temperature": float, "top_p": float, "top_k": int, "min_p": float}
# Requests come from other people, so these are tighter than the processor's own.
_MEDIA_LIMITS = {"allow_paths": False, "max_download_bytes": 25_000_000, "download_timeout": 20.0}
_MEDIA_LIMITS |= {"max_image_pixels": 50_000_000, "max_video_patches": 2**19, "max_audio_seconds": 1800.0}
_MEDIA_LIMITS |= {"max_total_video_pixels": 10**11, "max_total_audio_seconds": 7200.0}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder or a Hub name")
    add("--host", default="127.0.0.1", help="any but loopback needs an API key; default: %(default)s")
    add("--port", type=int, default=8000, help="default: %(default)s")
    add("--api-key", default=os.environ.get(_KEY), help=f"default: {_KEY}, which other users of the host cannot see")
    add("--api-keys", type=Path, metavar="FILE", help="a name and a key on each line; a change holds at once")
    add("--allow-origin", action="append", default=[], metavar="ORIGIN", help="of web pages that may call; repeatable")
    add("--name", help="that clients ask for; default: MODEL")
    add("--adapters", type=Path, metavar="FOLDER", help="serve each adapter in it by its name, and follow changes")
    where = "where a request does not say; default:"
    add("--thinking", choices=("off", *K31_EFFORTS), help=f"{where} the model's own")
    add("--reasoning-budget", type=int, metavar="N", help=f"in tokens, {where} none")
    for name, kind in _SAMPLING.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar="X", help=f"{where} the model's own, or Moonshot's")
    add("--max-context", type=int, metavar="N", help="tokens of a prompt and its reply; default: the model's")
    add("--max-new-tokens", type=int, default=MAX_NEW_TOKENS, metavar="N", help="of a reply; default: %(default)s")
    add("--max-queue", type=int, default=32, metavar="N", help="requests at once; default: %(default)s")
    add("--max-body", default="32MB", metavar="SIZE", help="of a request; default: %(default)s")
    add("--max-media", type=int, default=64, metavar="N", help="images in a request; default: %(default)s")
    add("--max-pixels", type=int, default=200_000_000, metavar="N", help="in a request; default: %(default)s")
    add("--max-stall", type=float, default=600, metavar="S", help="seconds of one pass, for /health; default: 600")
    add("--prefix-cache", metavar="SIZE", help="of host memory, over all ranks; default: a quarter of what is free")
    add("--no-urls", action="store_true", help="take media only as data URLs, and fetch nothing")
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    if missing := [name for name in _NEEDS if importlib.util.find_spec(name) is None]:
        raise RuntimeError(f"Serving needs {missing[0]}: pip install 'kimi-hf[serve]'")
    access = _access(arguments)
    if min(arguments.max_new_tokens, arguments.max_queue, arguments.max_pixels) < 1 or arguments.max_media < 0:
        raise ValueError("--max-new-tokens, --max-queue and --max-pixels must be positive, and --max-media 0 or more")
    if not arguments.max_stall > 0 or (arguments.reasoning_budget or 0) < 0:
        raise ValueError("--max-stall must be positive, and --reasoning-budget 0 or more")
    max_body, size = parse_size(arguments.max_body, "--max-body"), arguments.prefix_cache
    cache_size = None if size is None else parse_size(size, "--prefix-cache")
    placement = checked_placement(arguments, empty := EmptyModel(arguments.model))
    check = None if arguments.adapters is None else partial(check_adapter, empty.model)
    del empty  # with its checkpoint's headers, which the server would hold for good
    _serve(arguments, placement, check, access, max_body, cache_size)


def _access(arguments: argparse.Namespace) -> "Access":
    from ..serving.access import Access, is_loopback

    access = Access(arguments.api_key or None, arguments.api_keys, arguments.allow_origin)
    if not access.needs_key and not is_loopback(arguments.host):
        raise ValueError(f"Others can reach {arguments.host or 'every address'}, so it needs an API key: set {_KEY}")
    if access.needs_key and not access.callers():
        raise ValueError(f"{arguments.api_keys} holds no key")
    for origin in access.origins:
        if origin == "*" and not access.needs_key:
            raise ValueError(f"--allow-origin '*' lets every web page call, so it needs an API key: set {_KEY}")
        if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/*A-Z\s]+", origin):
            raise ValueError(f"--allow-origin must be a scheme and a host, as in http://localhost:3000, not {origin!r}")
    return access


def _requests(arguments: argparse.Namespace) -> Requests:
    """Applies the options that are about requests, and refuses those that this model cannot follow."""
    name = arguments.name or arguments.model
    requests = open_requests(arguments.model, name, arguments.max_new_tokens, arguments.max_media)
    if arguments.max_context is not None and not 1 < arguments.max_context <= requests.context:
        raise ValueError(f"--max-context must be from 2 to the model's {requests.context}")
    try:
        sampling = requests.sampling.changed_by({key: getattr(arguments, key) for key in _SAMPLING})
    except BadRequest as problem:
        raise ValueError(str(problem).replace(f"`{problem.field}`", f"--{problem.field.replace('_', '-')}")) from None
    effort = "none" if arguments.thinking == "off" else arguments.thinking
    requests = replace(
        requests, sampling=sampling, reasoning_effort=effort, reasoning_budget=arguments.reasoning_budget
    )
    if effort is not None:
        requests.chat({"messages": [{"role": "user", "content": ""}]})  # a model may have no such switch
    if requests.encoder is not requests.tokenizer:
        chosen = {"allow_urls": not arguments.no_urls, "max_total_pixels": arguments.max_pixels}
        for limit, value in (_MEDIA_LIMITS | chosen).items():
            setattr(requests.encoder, limit, value)
    return replace(requests, max_context=arguments.max_context)


class _PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return plain(super().format(record))


def _start_log() -> None:
    (handler := logging.StreamHandler()).setFormatter(_PlainFormatter("%(asctime)s %(message)s", "%Y-%m-%dT%H:%M:%S%z"))
    logger = logging.getLogger("kimi_hf.serving")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def _listen(arguments: argparse.Namespace) -> socket.socket:
    from ..serving.app import listen

    try:
        return listen(arguments.host, arguments.port)
    except (OSError, OverflowError) as error:
        raise ValueError(f"Cannot listen on {arguments.host}, port {arguments.port}: {error}") from None


def _serve(
    arguments: argparse.Namespace,
    placement: dict[str, Any],
    check: Any,
    access: "Access",
    max_body: int,
    cache_size: int | None,
) -> None:
    import uvicorn

    from ..serving.app import Service, make_app
    from ..serving.lifetime import TERMINATED, finish_replies_on_sigterm, reporting_load

    requests, adapters = _requests(arguments), None
    if arguments.adapters is not None:
        if arguments.adapter is not None:
            check_switchable(arguments.adapter)
        requests = replace(requests, adapters=(adapters := AdapterFolder(arguments.adapters, requests.name, check)))

    # It listens from the start, and says that the model is loading. The model stays on the thread that loaded it.
    service = Service(requests, access, max_body, arguments.max_queue, max_stall=arguments.max_stall)
    settings = {"log_level": "warning", "proxy_headers": False, "lifespan": "off", "timeout_graceful_shutdown": 1}
    server = uvicorn.Server(uvicorn.Config(make_app(service), **settings))  # type: ignore[arg-type]
    (thread := threading.Thread(target=server.run, args=([listener := _listen(arguments)],), daemon=True)).start()
    try:
        with reporting_load(service):
            engine = load_engine(arguments, placement, requests, cache_size)
        _start_log()
        if adapters is not None:
            adapters.follow(engine)
        finish_replies_on_sigterm(service, engine.close)
        service.engine, host = engine, f"[{arguments.host}]" if ":" in arguments.host else arguments.host
        print(f"Serving {requests.name} at http://{host}:{listener.getsockname()[1]}/v1", file=sys.stderr, flush=True)
        engine.run()
    finally:
        server.should_exit = True
        thread.join(5)
    raise SystemExit(TERMINATED)  # nothing else closes the engine
