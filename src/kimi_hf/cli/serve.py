"""Keep a model loaded, and serve it through OpenAI's API."""

import argparse
import importlib.util
import os
import socket
import sys
import threading
from dataclasses import replace
from typing import Any

from ..models.kimi_k3.chat_kimi_k3 import K31_EFFORTS
from ..parallel.device_maps import parse_size
from ..serving.sampling import MAX_NEW_TOKENS
from .loading import add_model_options, checked_placement, load_engine, open_requests

_KEY = "KIMI_HF_API_KEY"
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
    add("--name", help="that clients ask for; default: MODEL")
    add("--thinking", choices=("off", *K31_EFFORTS), help="where a request does not say; default: the model's own")
    add("--max-new-tokens", type=int, default=MAX_NEW_TOKENS, metavar="N", help="of a reply; default: %(default)s")
    add("--max-queue", type=int, default=32, metavar="N", help="requests at once; default: %(default)s")
    add("--max-body", default="32MB", metavar="SIZE", help="of a request; default: %(default)s")
    add("--max-media", type=int, default=64, metavar="N", help="images in a request; default: %(default)s")
    add("--max-pixels", type=int, default=200_000_000, metavar="N", help="in a request; default: %(default)s")
    add("--prefix-cache", metavar="SIZE", help="of host memory, over all ranks; default: a quarter of what is free")
    add("--no-urls", action="store_true", help="take media only as data URLs, and fetch nothing")
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    if missing := [name for name in ("fastapi", "uvicorn", "llguidance") if importlib.util.find_spec(name) is None]:
        raise RuntimeError(f"Serving needs {missing[0]}: pip install 'kimi-hf[serve]'")
    from ..serving.app import is_loopback

    if not arguments.api_key and not is_loopback(arguments.host):
        raise ValueError(f"Others can reach {arguments.host or 'every address'}, so it needs an API key: set {_KEY}")
    if min(arguments.max_new_tokens, arguments.max_queue, arguments.max_pixels) < 1 or arguments.max_media < 0:
        raise ValueError("--max-new-tokens, --max-queue and --max-pixels must be positive, and --max-media 0 or more")
    max_body, size = parse_size(arguments.max_body, "--max-body"), arguments.prefix_cache
    cache_size = None if size is None else parse_size(size, "--prefix-cache")
    _serve(arguments, checked_placement(arguments), max_body, cache_size)


def _listen(arguments: argparse.Namespace) -> socket.socket:
    from ..serving.app import listen

    try:
        return listen(arguments.host, arguments.port)
    except (OSError, OverflowError) as error:
        raise ValueError(f"Cannot listen on {arguments.host}, port {arguments.port}: {error}") from None


def _serve(arguments: argparse.Namespace, placement: dict[str, Any], max_body: int, cache_size: int | None) -> None:
    import uvicorn

    from ..serving.app import Service, make_app

    requests = open_requests(
        arguments.model, arguments.name or arguments.model, arguments.max_new_tokens, arguments.max_media
    )
    if arguments.thinking is not None:
        requests = replace(requests, reasoning_effort="none" if arguments.thinking == "off" else arguments.thinking)
        requests.chat({"messages": [{"role": "user", "content": ""}]})  # a model may have no such switch
    if requests.encoder is not requests.tokenizer:
        chosen = {"allow_urls": not arguments.no_urls, "max_total_pixels": arguments.max_pixels}
        for name, value in (_MEDIA_LIMITS | chosen).items():
            setattr(requests.encoder, name, value)

    # It listens from the start, and says that the model is loading. The model stays on the thread that loaded it.
    service, listener = Service(requests, arguments.api_key or None, max_body, arguments.max_queue), _listen(arguments)
    settings = {"log_level": "warning", "proxy_headers": False, "lifespan": "off", "timeout_graceful_shutdown": 1}
    server = uvicorn.Server(uvicorn.Config(make_app(service), **settings))  # type: ignore[arg-type]
    (thread := threading.Thread(target=server.run, args=([listener],), daemon=True)).start()
    try:
        service.engine = engine = load_engine(arguments, placement, requests, cache_size)
        host = f"[{arguments.host}]" if ":" in arguments.host else arguments.host
        print(f"Serving {requests.name} at http://{host}:{listener.getsockname()[1]}/v1", file=sys.stderr, flush=True)
        engine.run()
    finally:
        server.should_exit = True
        thread.join(5)
