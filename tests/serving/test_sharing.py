"""Requests that share the model, and the prompts that they need not read again."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from kimi_hf.serving.engine import End
from tests.serving.scripted import k3_reply
from tests.serving.servers import ENDLESS, HELLO, PICTURES, about, described, running, serving_here, wait_until

pytestmark = pytest.mark.slow
TEXT = "".join(f"{index} is a number. " for index in range(25))


@pytest.fixture(scope="module")
def server(models, requests_of):
    with serving_here(models["k3"], replace(requests_of["k3"], max_new_tokens=10**5)) as served:
        yield served


def unread(server, messages, **fields):
    """The share of the prompt that came from the cache."""
    usage = server.chat(messages, max_tokens=1, extra_body=fields).usage
    return usage.prompt_tokens_details.cached_tokens / usage.prompt_tokens


def test_a_short_request_is_answered_during_a_long_one(server):
    with server.chat(**ENDLESS) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        assert server.chat(about(PICTURES[0])).choices[0].message.content == described(PICTURES[0])
        assert server.send(path="/health")[1]["running"] == 1


def test_nor_does_it_wait_for_one_whose_choices_would_fill_the_batch(server):
    with server.chat(**ENDLESS, n=32) as stream:
        next(chunk for chunk in stream if chunk.choices[0].delta.content)
        assert server.chat(about(PICTURES[0])).choices[0].message.content == described(PICTURES[0])
    wait_until(lambda: not server.send(path="/health")[1]["running"])
    choices = server.send(ENDLESS | {"stream": False, "n": 32, "max_tokens": 3})[1]["choices"]
    assert [choice["finish_reason"] for choice in choices] == ["length"] * 32


def test_nor_for_images_that_are_slow_to_come(stage, monkeypatch):
    def read_slowly(*arguments, **options):
        reading.release()
        arrived.wait(120)
        return read(*arguments, **options)

    reading, arrived, reader = threading.Semaphore(0), threading.Event(), stage.service.requests.encoder.image_processor
    read, stage.engine.script, stage.service.max_queue = reader._read, k3_reply(content="Hello"), 32
    monkeypatch.setattr(reader, "_read", read_slowly)
    with ThreadPoolExecutor(4) as pool:
        slow = [pool.submit(stage.chat, about(picture)) for picture in PICTURES[:4]]
        assert all(reading.acquire(timeout=120) for _ in slow)
        try:
            assert stage.chat(HELLO).choices[0].message.content == "Hello"
            assert not any(x.done() for x in slow)
        finally:
            arrived.set()
    assert [x.result().choices[0].message.content for x in slow] == ["Hello"] * 4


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


def end_of(job):
    while not isinstance(event := job.events.get(timeout=120), End):
        assert not isinstance(event, Exception), event
    return event


def test_the_last_request_of_a_full_queue_waits_for_none_of_the_others_choices(models, requests_of):
    requests = replace(requests_of["k3"], max_new_tokens=10**5)
    with running(models["k3"], requests, 0) as engine:
        for _ in range(31):
            engine.submit(*requests.completion({"prompt": "A", "n": 4, "max_tokens": 10**5, "ignore_eos": True}))
        engine.submit(*(short := requests.completion({"prompt": "B", "n": 2, "max_tokens": 1})))
        assert [end_of(job).tokens for job in short] == [1, 1]


def test_what_a_cancelled_request_has_read_is_kept(models, requests_of, monkeypatch):
    def leave(read, _):
        if read:
            engine.cancel(first)
            engine.submit(again)

    monkeypatch.setattr("kimi_hf.generation.scheduler.PREFILL_CHUNK", 128)
    monkeypatch.setattr("kimi_hf.generation.scheduler._LONGEST_CHUNK", 128)
    first, again = (requests_of["k3"].completion({"prompt": TEXT, "max_tokens": 1})[0] for _ in range(2))
    first.progress = leave
    with running(models["k3"], requests_of["k3"], 10**7) as engine:
        engine.submit(first)
        assert 0 < end_of(again).cached_tokens <= 128


def test_eight_agents_stay_in_a_cache_that_their_old_snapshots_would_fill(models, requests_of):
    """The toy's snapshot takes 50 KB. The cache has room for each agent's tokens and five snapshots."""
    talks, earlier = [[{"role": "user", "content": f"{agent}: {TEXT[:100]}"}] for agent in range(8)], [0] * 8
    with running(models["k3"], requests_of["k3"], 2_700_000) as engine:
        for turn, (agent, messages) in itertools.product(range(4), enumerate(talks)):
            (job,) = requests_of["k3"].chat({"messages": messages, "max_tokens": 1})
            engine.submit(job)
            assert end_of(job).cached_tokens >= earlier[agent], (turn, agent)
            earlier[agent] = job.prompt_tokens - 10  # without the reply's header
            messages += [{"role": "assistant", "content": "Done."}, {"role": "user", "content": "More"}]
