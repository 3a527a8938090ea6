"""What the server, and a draft that always guesses wrongly, add to a step of the deep model."""

import http.client
import json
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial

import torch
import uvicorn

import kimi_hf
from kimi_hf.serving.access import Access
from kimi_hf.serving.app import Service, make_app
from kimi_hf.serving.engine import Engine
from kimi_hf.serving.grammars import Grammars
from kimi_hf.serving.requests import Requests

from .deep_model import HostCopy, build_deep, deep_config
from .measuring import Ceilings, Row, device

_PROMPT = 16  # tokens
_FEW = 12  # tokens, which is enough to start captured decoding


def _prompt(model) -> torch.Tensor:
    """Gives a new prompt each time. A repeated one would make its experts popular, and their swaps be timed too."""
    return torch.randint(model.config.vocab_size, (1, _PROMPT))


def _step(model, reply: Callable[[int], int], timed: int) -> float:
    """Gives the mean time from one forward pass to the next, after the prompt and the capture."""
    marks = []
    with model.register_forward_pre_hook(lambda *_: marks.append(time.perf_counter())):
        if (count := reply(_FEW + timed)) != _FEW + timed:
            raise RuntimeError(f"The reply ended after {count} tokens")
    return 1e3 * (marks[-1] - marks[_FEW - 1]) / timed


@contextmanager
def served(model, tokenizer) -> Iterator[Callable[[str, dict], list[dict]]]:
    """Gives a function that posts a request for a stream to a path, and returns the chunks."""
    size = model.config.get_text_config().vocab_size
    grammars = Grammars(tokenizer, size, [size - 2])
    engine, listener = Engine(model, None, grammars, 0), socket.create_server(("127.0.0.1", 0))
    service = Service(Requests("deep", model.config, tokenizer, grammars, 4096, 0), Access(), 10**6, 64, engine)
    server = uvicorn.Server(uvicorn.Config(make_app(service), log_level="warning", lifespan="off"))
    threads = [threading.Thread(target=engine.run), threading.Thread(target=server.run, args=([listener],))]

    def post(path: str, body: dict) -> list[dict]:
        body = body | {"stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
        with closing(http.client.HTTPConnection(*listener.getsockname())) as connection:
            connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
            lines = (response := connection.getresponse()).read().splitlines()
        if response.status != 200:
            raise RuntimeError(lines)
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]

    for thread in threads:
        thread.start()
    try:
        yield post
    finally:
        server.should_exit = True
        engine.close()
        for thread in threads:
            thread.join()


def measure(_: Ceilings, config=None, draft_sizes: dict | None = None, timed: int = 64) -> Iterator[Row]:
    model, accepted = build_deep(config or deep_config()), []
    vocabulary, depth = model.config.vocab_size, model.config.num_hidden_layers

    def reply(count: int, **options) -> int:
        out = model.generate(_prompt(model).to(device()), max_new_tokens=count, return_dict_in_generate=True, **options)
        accepted.append(getattr(out, "mean_accepted_tokens", None))
        return out.sequences.shape[1] - _PROMPT

    def through_server(count: int) -> int:
        body = {"prompt": _prompt(model)[0].tolist(), "max_tokens": count, "temperature": 0}
        return post("/v1/completions", body)[-1]["usage"]["completion_tokens"]

    plain = _step(model, reply, timed)
    with served(model, kimi_hf.KimiK3Tokenizer.from_pretrained(kimi_hf.toy.MODEL_FOLDER)) as post:
        step = _step(model, through_server, timed)
    yield Row("Decode through the server", step, limit=1.05 * plain, target="5%", peer="generate", peer_value=plain)

    def at_random(_, scores):  # a random model would repeat itself, and so its experts
        return torch.rand_like(scores)

    settings = {"target_layer_ids": [depth * n // 5 for n in range(5)], "mask_token_id": vocabulary - 1}
    with device():
        draft = kimi_hf.K3DSparkModel(kimi_hf.K3DSparkConfig(**settings, **draft_sizes or {})).bfloat16().eval()
    with HostCopy(model).offloading(0.5):
        guessing = partial(reply, logits_processor=[at_random], assistant_model=draft)
        guessing(_FEW)  # for Triton's compilation
        plain, step = (_step(model, x, timed) for x in (partial(reply, logits_processor=[at_random]), guessing))
    row = Row("Decode with a bad draft, half on the host", step, limit=plain / 0.85, target="85% of the speed")
    row.peer, row.peer_value, row.details = "no draft", plain, {"tokens a step": accepted[-1]}
    yield row
