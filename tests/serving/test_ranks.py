"""One server on two ranks, started as users start it. watched/sitecustomize.py says what its processes are held to."""

import ipaddress
import signal

import openai
import psutil
import pytest

from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.serving.servers import ENDLESS, HELLO, PICTURES, about, described, serving, starting_with, wait_until

pytestmark = pytest.mark.slow


def on_two_ranks(*more):
    options = "--devices", 2, "--expert-offload", "cpu", "--prefix-cache", "600KB", *more
    return serving(MODEL_FOLDER, *options, before=["nohup"], environment=starting_with("watched"))


@pytest.fixture(scope="module")
def server():
    with on_two_ranks() as running:
        yield running


@pytest.fixture
def impatient():
    """Not the others' server, since after a SIGTERM one slow pass would end it."""
    with on_two_ranks("--max-stall", 1) as running:
        yield running


def processes(server):
    return [launcher := psutil.Process(server.process.pid), *launcher.children(recursive=True)]


def test_ranks_that_load_far_apart_answer_without_pickles_and_outlive_a_refusal_and_a_client_that_leaves(server):
    assert "The second rank is late" in server.log.read_text()
    with server.chat(**ENDLESS) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
    server.wait_for_queue(0)
    with pytest.raises(openai.BadRequestError, match="top_p"):
        server.chat(HELLO, temperature=1, top_p=2)
    for picture in (PICTURES[0], PICTURES[1], PICTURES[0]):
        assert (reply := server.chat(about(picture))).choices[0].message.content == described(picture)
    assert reply.usage.prompt_tokens_details.cached_tokens > 0


def test_the_prefix_caches_size_is_that_of_all_ranks(server):
    """Each rank keeps 96 bytes for a token, and 45 KB for a snapshot. So one rank's share is too small for 3,200."""

    def is_kept(tokens):
        bodies = ({"prompt": [65 + tokens % 7] * (tokens + more), "max_tokens": 1} for more in (0, 1))
        *_, usage = (server.send(body, "/v1/completions")[1]["usage"] for body in bodies)
        return usage["prompt_tokens_details"]["cached_tokens"] == tokens

    assert (is_kept(500), is_kept(3200)) == (True, False)


def test_every_socket_is_on_loopback(server):
    sockets = [[ipaddress.ip_address(x.laddr.ip) for x in process.net_connections()] for process in processes(server)]
    assert sum(map(bool, sockets)) == 2
    assert all((getattr(x, "ipv4_mapped", None) or x).is_loopback for own in sockets for x in own), sockets


def test_health_notices_a_rank_that_hangs(impatient):
    def becomes(status):
        return wait_until(lambda: impatient.send(path="/health")[1]["status"] == status)

    with impatient.chat(**ENDLESS):
        (rank := processes(impatient)[1]).suspend()
        try:
            becomes("stuck")
        finally:
            rank.resume()
    becomes("ok")
    assert impatient.chat(about(PICTURES[0])).choices[0].message.content == described(PICTURES[0])


def test_under_nohup_a_hang_up_ends_nothing_and_sigterm_everything(server):
    for process in (running := processes(server)):
        process.send_signal(signal.SIGHUP)
    assert server.chat(about(PICTURES[2])).choices[0].message.content == described(PICTURES[2])
    with server.chat(**ENDLESS | {"max_tokens": 40}) as stream:
        next(chunks := iter(stream))
        for process in reversed(running):  # as systemd does. The first rank is last, since it ends the others.
            process.terminate()
        assert list(chunks)[-1].choices[0].finish_reason == "length"
    assert server.process.wait(60) == 128 + signal.SIGTERM
    assert not any(process.is_running() for process in running)
    assert "Traceback" not in server.log.read_text()
