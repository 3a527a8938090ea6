"""Talk to a model, or to a running server, in the terminal."""

import argparse
import http.client
import json
import os
import select
import sys
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from ..models.kimi_k3.chat_kimi_k3 import K31_EFFORTS
from ..parallel.supervisor import RanksEnded
from ..serving.engine import End, Engine
from ..serving.requests import Requests
from ..serving.responses import ChatResponse
from ..serving.sampling import MAX_NEW_TOKENS
from ..serving.translations import image_part
from ..terminal import plain
from .loading import add_model_options, checked_placement, effort_of, image_url, load_engine, open_requests
from .reply_printing import PromptBar

Chunks = Generator[dict[str, Any], None, None]

_HELP = "/image FILE adds a picture to the next message, /clear starts again, and /exit leaves. Ctrl-C stops a reply."
_PASTE_GAP = 0.05  # seconds. Nobody starts to type a line so soon after the last.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a Hub name, or the URL of `kimi-hf serve`")
    add("--system", metavar="TEXT", help="the system message")
    add("--thinking", choices=("off", *K31_EFFORTS), help="default: the model's own")
    add("--temperature", type=float, metavar="T", help="0 is greedy; default: the model's own, or 1")
    add("--max-new-tokens", type=int, default=MAX_NEW_TOKENS, metavar="N", help="default: %(default)s")
    add_model_options(parser)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.model.startswith(("http://", "https://")):
        requests = open_requests(arguments.model, arguments.model, arguments.max_new_tokens, sys.maxsize)
        requests.chat(_request(arguments, [{"role": "user", "content": ""}]))  # a bad option shows before the load
        return _with_own_model(arguments, checked_placement(arguments), requests)
    for name in ("adapter", "draft", "devices", "device_map", "expert_offload", "expert_cache"):
        if getattr(arguments, name) is not None:
            raise ValueError(f"--{name.replace('_', '-')} is for `kimi-hf serve`, which has the model")
    _talk(arguments, partial(_from_server, arguments.model))


def _with_own_model(arguments: argparse.Namespace, placement: dict[str, Any], requests: Requests) -> None:
    def work() -> None:
        with suppress(RanksEnded):  # which each turn reports
            engine.run()

    engine = load_engine(arguments, placement, requests, None)
    # On a thread of its own, so that Ctrl-C never lands inside a step.
    (thread := threading.Thread(target=work, daemon=True)).start()
    try:
        _talk(arguments, partial(_from_engine, engine, requests))
    finally:
        engine.close()
        thread.join()


def _from_engine(engine: Engine, requests: Requests, body: dict[str, Any]) -> Chunks:
    (job,) = requests.chat(body)
    response, job.progress, event = ChatResponse(requests.name, requests.tokenizer, [job], body), PromptBar().show, None
    response.start(job)
    try:
        engine.submit(job)
        while not isinstance(event, End):
            if isinstance(event := job.events.get(), Exception):
                raise event
            yield from (response.chunk([choice]) for choice in response.add(event))
        yield response.chunk([], usage=response.usage())
    finally:
        engine.cancel(job)


def _from_server(url: str, body: dict[str, Any]) -> Chunks:
    parts, key = urlsplit(url), os.environ.get("KIMI_HF_API_KEY")
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    with closing(connect(parts.netloc)) as connection:
        connection.request("POST", f"{parts.path.rstrip('/') or '/v1'}/chat/completions", json.dumps(body), headers)
        with connection.getresponse() as response:
            if response.status != 200:
                with suppress(LookupError, TypeError, ValueError):
                    raise RuntimeError(json.loads(response.read())["error"]["message"])
                raise RuntimeError(f"{url} answers {response.status} {response.reason}")
            finished = False
            with suppress(ConnectionError, http.client.IncompleteRead):
                for line in response:
                    if line.startswith(b"data: {") and line.endswith(b"\n"):
                        if "error" in (chunk := json.loads(line[6:])):
                            raise RuntimeError(chunk["error"]["message"])
                        finished = finished or any(choice["finish_reason"] for choice in chunk["choices"])
                        yield chunk
    if not finished:
        raise ConnectionError(f"The connection to {url} broke before the reply's end. This turn is not kept")


def _request(arguments: argparse.Namespace, messages: list[dict[str, Any]]) -> dict[str, Any]:
    system = [{"role": "system", "content": arguments.system}] if arguments.system else []
    return {
        "messages": [*system, *messages],
        "reasoning_effort": effort_of(arguments),
        "temperature": arguments.temperature,
        "max_tokens": arguments.max_new_tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }


def _talk(arguments: argparse.Namespace, ask: Callable[[dict[str, Any]], Chunks]) -> None:
    if sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # gives `input` a history and editing

            readline.parse_and_bind("set enable-bracketed-paste on")
    print(_HELP, file=sys.stderr)
    messages: list[dict[str, Any]] = []
    images: list[dict[str, Any]] = []
    while True:
        try:
            line = (text := _read_turn()).strip()
            if line == "/exit":
                return
            if line == "/clear":
                messages, images = [], []
            elif line.partition(" ")[0] == "/image" and "\n" not in line:
                source = line.removeprefix("/image").strip().strip("'\"")
                is_url = source.startswith(("http://", "https://"))
                images.append(image_part(source if is_url else image_url(Path(source).expanduser())))
            elif line:
                question, images = {"role": "user", "content": [*images, {"type": "text", "text": text}]}, []
                messages += [question, _show_reply(ask(_request(arguments, [*messages, question])))]
        except EOFError:
            return print()
        except KeyboardInterrupt:
            print(f"\n{_HELP}", file=sys.stderr)
        except (OSError, ValueError, RuntimeError, http.client.HTTPException) as error:  # the conversation goes on
            print(f"kimi-hf: {plain(str(error))}", file=sys.stderr)


def _read_turn() -> str:
    """Reads a line, or all the lines of a paste. A terminal that does not mark a paste sends them at once."""
    lines = [input("> ")]
    while sys.stdin.isatty() and select.select([sys.stdin], [], [], _PASTE_GAP)[0]:
        try:
            lines.append(input())
        except EOFError:
            break
    return "\n".join(lines).rstrip("\n")


def _show_reply(chunks: Chunks) -> dict[str, Any]:
    """Prints a reply as it streams, and returns its message, which is partial after a Ctrl-C."""
    texts, shown = {"reasoning_content": "", "content": ""}, None
    times: list[float] = []
    dimmed = "\x1b[2m{}\x1b[0m" if sys.stdout.isatty() and not os.environ.get("NO_COLOR") else "{}"
    notes: list[str] = []
    try:
        with closing(chunks):
            for chunk in chunks:
                for choice in chunk["choices"]:
                    for key, text in ((key, text) for key in texts if (text := choice["delta"].get(key))):
                        texts[key] += text
                        safe = "\n" * (shown not in (None, key)) + plain(text)
                        print(safe if (shown := key) == "content" else dimmed.format(safe), end="", flush=True)
                    times += [time.perf_counter()] if any(choice["delta"].get(key) for key in texts) or times else []
                    notes += ["cut at --max-new-tokens"] if choice["finish_reason"] == "length" else []
                if (usage := chunk.get("usage")) and len(times) > 1:
                    tokens = usage["completion_tokens"]
                    notes.insert(0, f"{tokens} tokens, {(tokens - 1) / max(times[-1] - times[0], 1e-9):.1f} a second")
    except KeyboardInterrupt:
        notes.append("stopped")
    except Exception:
        print(end="\n" * (shown is not None))  # the error starts a line
        raise
    print("\n" + dimmed.format(f"[{'; '.join(notes)}]"))
    return {"role": "assistant", "content": texts["content"]} | {key: text for key, text in texts.items() if text}
