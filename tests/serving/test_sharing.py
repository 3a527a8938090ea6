"""Requests that share the model, and the prompts that they need not read again."""

import threading
from dataclasses import replace

import pytest

from kimi_hf.serving.engine import End, Engine
from tests.serving.servers import ENDLESS, HELLO, PICTURES, about, described, serving_here

pytestmark = pytest.mark.slow
TEXT = "".join(f"{index} is a number. " for index in range(25))


@pytest.fixture(scope="module")
def server(models, requests_of):
    with serving_here(models["k3"], replace(requests_of["k3"], max_new_tokens=10**5)) as running:
        yield running


def unread(server, messages, **fields):
    """The share of the prompt that came from the cache."""
    usage = server.chat(messages, max_tokens=1, extra_body=fields).usage
    return usage.prompt_tokens_details.cached_tokens / usage.prompt_tokens


def test_a_short_request_is_answered_during_a_long_one(server):
    with server.chat(**ENDLESS) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        assert server.chat(about(PICTURES[0])).choices[0].message.content == described(PICTURES[0])
        assert server.send(path="/health")[1]["running"] == 1


def test_choices_differ_and_repeat_with_their_seed(server):
    def texts(n):
        body = {"prompt": ["A", "The"], "n": n, "seed": 1, "temperature": 2, "max_tokens": 8}
        return [choice["text"] for choice in server.send(body, "/v1/completions")[1]["choices"]]

    three = texts(3)
    assert len(set(three[:3])) == 3
    assert (texts(3), texts(1)) == (three, three[::3])


@pytest.mark.parametrize(
    "role", ["system", "user"], ids=["an agent in three folders", "a document with three questions"]
)
def test_prompts_that_part_within_a_message_read_their_start_twice_at_most(server, role):
    shares = [unread(server, [{"role": role, "content": TEXT + end}], cache_salt=role) for end in ("a?", "b?", "c?")]
    assert shares[0] == 0
    assert shares[2] > 0.9


def test_a_guess_at_anothers_prompt_is_not_confirmed(server, requests_of):
    messages = [{"role": "system", "content": TEXT}, *HELLO]
    assert [unread(server, messages, cache_salt=salt) > 0 for salt in "aab"] == [False, True, False]
    callers = [("", None), ("a", None), ("b", None), ("", "a"), ("a", "b")]
    jobs = [requests_of["k3"].chat({"messages": HELLO, "cache_salt": salt}, key)[0] for key, salt in callers]
    assert len({job.work.salt for job in jobs}) == len(callers)


def test_what_a_cancelled_request_has_read_is_kept(models, requests_of, monkeypatch):
    def leave(read, _):
        if read:
            engine.cancel(first)
            engine.submit(again)

    monkeypatch.setattr("kimi_hf.generation.scheduler.PROMPT_PIECE", 128)
    monkeypatch.setattr("kimi_hf.generation.scheduler._LONGEST_PIECE", 128)
    engine = Engine(models["k3"], None, requests_of["k3"].grammars, 10**7)
    first, again = (requests_of["k3"].completion({"prompt": TEXT, "max_tokens": 1})[0] for _ in range(2))
    first.progress = leave
    engine.submit(first)
    (thread := threading.Thread(target=engine.run)).start()
    try:
        while not isinstance(event := again.events.get(timeout=120), End):
            pass
    finally:
        engine.close()
        thread.join()
    assert 0 < event.cached_tokens <= 128
