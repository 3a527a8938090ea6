"""The HTTP side in front of an engine that writes what the test says, when the test says so."""

import json
import queue
import socket
import threading
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import uvicorn

from kimi_hf.serving.access import Access
from kimi_hf.serving.app import Service, make_app
from kimi_hf.serving.engine import Delta, End
from kimi_hf.serving.reasoning_memory import ReasoningMemory
from tests.serving.servers import JSON, Server

THOUGHT = "<|close|>think<|sep|><|open|>response<|sep|>"
END = "<|close|>message<|sep|><|end_of_msg|>"


def k3_reply(reasoning="Hm.", content="", calls=()):
    """Each call is a name and its arguments."""

    def element(name, attributes, body):
        return f"<|open|>{name}{attributes}<|sep|>{body}<|close|>{name}<|sep|>"

    def argument(key, value):
        kind = {str: "string", int: "number", list: "array", dict: "object"}[type(value)]
        return element("argument", f' key="{key}" type="{kind}"', value if kind == "string" else json.dumps(value))

    written = "".join(
        element("call", f' tool="{name}" index="{index}"', "".join(argument(*x) for x in arguments.items()))
        for index, (name, arguments) in enumerate(calls, 1)
    )
    return f"{reasoning}{THOUGHT}{content}<|close|>response<|sep|>{written and element('tools', '', written)}{END}"


class ScriptedEngine:
    """Answers each job with `script` at once. Without one, jobs wait in `jobs` for `write` and `end`."""

    def __init__(self, tokenizer):
        self.tokenizer, self.script, self.jobs, self.stalled, self.last = tokenizer, None, queue.Queue(), 0, None

    def submit(self, *jobs):
        for job in jobs:
            self.last = job
            if self.script is None:
                self.jobs.put(job)
            else:
                self.end(job, self.script)

    def cancel(self, job):
        job.cancelled = True

    def status(self):
        return SimpleNamespace(running=0, waiting=0, stalled=self.stalled, cold_share=0.25)

    @property
    def prompt(self):
        return self.tokenizer.decode(self.last.work.inputs["input_ids"][0])

    def write(self, job, text):
        for token in self.tokenizer.encode(text, add_special_tokens=False):
            if not job.reply.stopped:
                job.emit(Delta(job.reply.add(token), []))

    def end(self, job, text=""):
        self.write(job, text)
        pieces, message = job.reply.end()
        job.emit(Delta(pieces, []))
        ended = job.reply.stopped or text.endswith(("<|end_of_msg|>", "[EOS]"))
        job.emit(End(message, "length" if not ended else "tool_calls" if "tool_calls" in message else "stop", 0, 2))


class ScriptedServer(Server):
    @contextmanager
    def events(self, body, path="/v1/chat/completions"):
        """Gives an iterator over the JSON of a stream's events."""
        with self.connect() as connection:
            connection.request("POST", path, json.dumps(body | {"stream": True}), JSON)
            response = connection.getresponse()
            assert response.status == 200, response.read()
            yield (json.loads(line[6:]) for line in response if line.startswith(b"data: {"))


@contextmanager
def scripted(requests, access=None):
    listener, requests = socket.create_server(("127.0.0.1", 0)), replace(requests, memory=ReasoningMemory())
    running = ScriptedServer(None, listener.getsockname()[1], None)
    running.engine = ScriptedEngine(requests.tokenizer)
    running.service = Service(requests, access or Access(), 10**6, 4, running.engine, max_stall=600)
    settings = {"log_config": None, "lifespan": "off", "timeout_graceful_shutdown": 1}
    server = uvicorn.Server(uvicorn.Config(make_app(running.service), **settings))
    (thread := threading.Thread(target=server.run, args=([listener],))).start()
    try:
        yield running
    finally:
        server.should_exit = True
        thread.join()
