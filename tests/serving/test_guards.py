"""Who may call the server, what they may send, and what a crowd of them gets."""

import ctypes
import json
import re
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest

from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.serving.servers import ENDLESS, HELLO, JSON, PICTURES, about, described, serving, wait_until

pytestmark = pytest.mark.slow


def with_part(part):
    return {"messages": [{"role": "user", "content": [part]}]}


BAD_BODIES = [
    (b"{", 400, "not JSON"),
    (b"\xff", 400, "not JSON"),
    (b"[]", 400, "JSON object"),
    (b'{"temperature": NaN}', 400, "NaN"),
    (b'{"messages": ' + b"[" * 50_000 + b"]" * 50_000 + b"}", 400, "nest"),
    (b" " * 200_001, 413, "200,000 bytes"),
    ({"messages": HELLO, "n": 33}, 400, "`n`"),
    ({"messages": HELLO, "web_search_options": {}}, 400, "`web_search_options` is not implemented"),
    ({"messages": HELLO, "chat_template_kwargs": {"allow_paths": True}}, 400, "allow_paths"),
    ({"messages": HELLO, "model": "other"}, 404, "`model`"),
    ({"messages": HELLO, "max_tokens": "3"}, 400, "`max_tokens`"),
    ({"messages": HELLO, "tool_choice": "required"}, 400, "`tool_choice`"),
    (
        {"messages": HELLO, "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": 1}}}},
        400,
        "schema",
    ),
    ({"messages": [{"role": "wizard", "content": "Hello"}]}, 400, "wizard"),
    ({"messages": about(PICTURES[0]) * 13}, 400, "takes 12"),
    (with_part({"type": "image", "path": "picture.png"}), 400, "`type`"),
    (with_part({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}), 400, "image"),
]


@pytest.mark.parametrize(("body", "status", "message"), BAD_BODIES, ids=range(len(BAD_BODIES)))
def test_a_bad_body_is_refused_by_its_cause(server, body, status, message):
    given, reply = server.send(body)
    assert given == status
    assert message in reply["error"]["message"]


def test_a_message_names_no_file_and_no_private_address(server, tmp_path):
    PICTURES[0].image.save(file := tmp_path / "private.png")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for url in (str(file), file.as_uri(), f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"):
            assert server.send(with_part({"type": "image_url", "image_url": {"url": url}}))[0] == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Origin": "http://page.example"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "rebound.example"}, 403),
        ({"Content-Type": "text/plain"}, 415),
    ],
)
def test_a_web_page_cannot_call(server, headers, status):
    assert server.send({"messages": HELLO, "max_tokens": 1}, headers=JSON | headers)[0] == status


def test_another_address_needs_a_key(capsys, monkeypatch):
    monkeypatch.delenv("KIMI_HF_API_KEY", raising=False)
    assert main(["serve", str(MODEL_FOLDER), "--host", "0.0.0.0"]) == 1
    assert "needs an API key" in capsys.readouterr().err
    with serving(MODEL_FOLDER, "--api-key", "right") as server:
        assert server.client("right").models.list().data
        with pytest.raises(openai.AuthenticationError):
            server.client("wrong").models.list()


def test_a_full_queue_refuses_and_clients_that_leave_free_it(server):
    server.wait_for_queue(0)  # an earlier test's request would take one of the places
    with ExitStack() as clients:
        for index in range(40):
            body = json.dumps(ENDLESS | {"stream": bool(index % 2)})
            clients.enter_context(server.connect()).request("POST", "/v1/chat/completions", body, JSON)
        server.wait_for_queue(40)
        assert server.send({"messages": HELLO})[0] == 429
    server.wait_for_queue(0)
    assert server.chat(about(PICTURES[0])).choices[0].message.content == described(PICTURES[0])


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="Memory is counted by glibc 2.33 or later")
def test_thirty_two_clients_and_a_thousand_requests(server):
    def visit(index):
        picture = PICTURES[index % len(PICTURES)]
        if index % 13 == 0:
            body = {"messages": about(picture), "reasoning_effort": "none", "temperature": 0}
            assert server.send(body)[1]["choices"][0]["message"]["content"] == described(picture)
        elif index % 13 == 1:
            reply = server.send({"messages": HELLO, "max_tokens": 1}, "/v1/messages")[1]
            assert reply["usage"]["output_tokens"] == 1
        elif index % 13 == 2:
            reply = server.send({"input": "Hello", "max_output_tokens": 1}, "/v1/responses")[1]
            assert reply["usage"]["output_tokens"] == 1
        elif index % 13 == 3:
            reply = server.send({"prompt": f"A {index}", "max_tokens": 1}, "/v1/completions")[1]
            assert reply["usage"]["completion_tokens"] == 1
        elif index % 13 == 4:
            with server.connect() as connection:
                connection.request("POST", "/v1/chat/completions", json.dumps(ENDLESS), JSON)
                connection.getresponse().close()
        else:
            test_a_bad_body_is_refused_by_its_cause(server, *BAD_BODIES[index % len(BAD_BODIES)])

    def memory_after(indices):
        with ThreadPoolExecutor(32) as pool, server.connect() as stalling:
            stalling.request("POST", "/v1/messages", b"{", JSON | {"Content-Length": "9"})
            list(pool.map(visit, indices))
        server.wait_for_queue(0)
        wait_until(lambda: not server.send(path="/health")[1]["running"])
        start = len(server.log.read_text())
        server.process.send_signal(signal.SIGUSR1)
        found = wait_until(lambda: re.search(r"(\d+) bytes from malloc, (\d+) obj", server.log.read_text()[start:]))
        return map(int, found.groups())

    # First the largest batch sizes the cache's pool, and 400 requests fill the prefix cache.
    assert server.send(ENDLESS | {"stream": False, "n": 32, "max_tokens": 30})[0] == 200
    (size, objects), (later_size, later_objects) = memory_after(range(400)), memory_after(range(400, 1400))
    assert later_size - size < 1000 * 1000  # a kilobyte for each request
    assert later_objects - objects < 1000  # one for each request
    assert "Traceback" not in server.log.read_text()
