"""`kimi-hf serve` as a process of its own, on a free port of loopback."""

import base64
import http.client
import io
import json
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

import openai
import torch
import uvicorn

from kimi_hf.demo.pictures import draw_picture
from kimi_hf.serving.access import Access
from kimi_hf.serving.app import Service, make_app
from kimi_hf.serving.engine import Engine

PICTURES = [draw_picture(random.Random(f"served {index}")) for index in range(16)]
HELLO = [{"role": "user", "content": "Hello"}]
_NO_END = {"type": "json_schema", "json_schema": {"schema": {"type": "string", "minLength": 10**6}}}
ENDLESS = {"messages": HELLO, "response_format": _NO_END, "reasoning_effort": "none", "stream": True}
JSON = {"Content-Type": "application/json"}
ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "no_proxy": "127.0.0.1"}


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    log: Path

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/v1"

    def client(self, key="none"):
        return openai.OpenAI(base_url=self.url, api_key=key, max_retries=0, timeout=120)

    def anthropic(self, key="none"):
        import anthropic  # the tests in an Ascend image use this file too, and do without it

        return anthropic.Anthropic(base_url=self.url.removesuffix("/v1"), api_key=key, max_retries=0, timeout=120)

    def chat(self, messages, **options):
        return self.client().chat.completions.create(model="toy", messages=messages, **{"temperature": 0} | options)

    def connect(self):
        return closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=120))

    def send(self, body=None, path="/v1/chat/completions", headers=JSON):
        """The status and the JSON of the response. Without a body it is a GET."""
        with self.connect() as connection:
            data = body if isinstance(body, bytes | None) else json.dumps(body)
            connection.request("GET" if body is None else "POST", path, data, headers)
            return (response := connection.getresponse()).status, json.loads(response.read())

    def wait_for_queue(self, length):
        wait_until(lambda: self.send(path="/health")[1]["waiting"] == length)


def wait_until(condition):
    deadline = time.monotonic() + 180  # only so that a failure ends
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


def starting_with(folder):
    """An environment in which each Python process first runs the sitecustomize.py of this folder."""
    paths = str(Path(__file__).with_name(folder)), os.environ.get("PYTHONPATH")
    return {"PYTHONPATH": os.pathsep.join(filter(None, paths))}


@contextmanager
def serving(model, *options, before=(), environment=None):
    command = [
        *before,
        sys.executable,
        "-m",
        "kimi_hf",
        "serve",
        str(model),
        "--port",
        "0",
        "--name",
        "toy",
        *map(str, options),
    ]
    with tempfile.NamedTemporaryFile() as file:
        process, log = (
            subprocess.Popen(command, env=os.environ | ENVIRONMENT | (environment or {}), stderr=file),
            Path(file.name),
        )

        def address():
            assert process.poll() is None, log.read_text()
            return re.search(r"Serving toy at http://127.0.0.1:(\d+)/v1", log.read_text())

        try:
            yield Server(process, int(wait_until(address)[1]), log)
        finally:
            process.terminate()
            try:
                process.wait(40)
            finally:
                process.kill()
                print(log.read_text()[-4000:])


@contextmanager
def running(model, requests, cache_size):
    """An engine on a thread of its own."""
    engine = Engine(model, None, requests.grammars, cache_size)
    (thread := threading.Thread(target=engine.run)).start()
    try:
        yield engine
    finally:
        engine.close()
        thread.join()


@contextmanager
def serving_here(model, requests, listener=None):
    """On threads of this process, where a test can change the model."""
    engine, listener = Engine(model, None, requests.grammars, 10**7), listener or socket.create_server(("127.0.0.1", 0))
    app = make_app(Service(requests, Access(), 32 * 10**6, 4, engine))
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", lifespan="off", timeout_graceful_shutdown=1))
    threads = [threading.Thread(target=engine.run), threading.Thread(target=server.run, args=([listener],))]
    for thread in threads:
        thread.start()
    try:
        yield Server(None, listener.getsockname()[1], None)
    finally:
        server.should_exit = True
        engine.close()
        for thread in threads:
            thread.join()


@contextmanager
def giving(logits_of):
    """Within it, each pass of any model ends in `logits_of(step, logits)`, for logits [batch, tokens, vocabulary]."""
    steps = iter(range(10**9))

    def replace(module, _, output):
        if hasattr(module, "generate") and hasattr(module.config, "vision_config"):  # K3's has another inside
            output.logits = logits_of(next(steps), output.logits)

    with torch.nn.modules.module.register_module_forward_hook(replace):
        yield


def saying(ids):
    return giving(lambda step, x: torch.full_like(x, -50).index_fill(-1, torch.tensor(ids[step % len(ids)]), 0))


def about(picture, question="What is in the picture?"):
    picture.image.save(data := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
    parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    return [{"role": "user", "content": parts}]


def described(picture):
    return f"A {picture.colour} {picture.shape}."
