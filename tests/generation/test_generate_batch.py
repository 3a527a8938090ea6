"""transformers' names for continuous batching."""

import asyncio
import threading
import time
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoProcessor, ContinuousBatchingConfig, GenerationConfig

from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.generation.scheduler import Scheduler
from kimi_hf.parallel.ranks import generate_lock
from tests.generation.scenarios import load
from tests.serving.servers import PICTURES
from tests.support import random_ids

PROMPTS = [random_ids(length, seed=length).tolist() for length in (3, 17, 8)]


@pytest.fixture(scope="module")
def model(folder):
    return load(folder, "cpu")


def generated(model, prompt, **options):
    return model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 5.0, "no_repeat_ngram_size": 1},
        {"eos_token_id": list(range(128)), "min_new_tokens": 3},
    ],
)
def test_it_gives_what_generate_gives(model, options):
    results = model.generate_batch(PROMPTS, GenerationConfig(**options), max_new_tokens=7)
    assert list(results) == ["req_0", "req_1", "req_2"]
    assert [x.prompt_ids for x in results.values()] == PROMPTS
    assert [x.generated_tokens for x in results.values()] == [
        generated(model, x, max_new_tokens=7, **options) for x in PROMPTS
    ]


def test_a_processors_output_is_a_prompt_and_a_reply_runs_to_its_end():
    model, processor = AutoModelForCausalLM.from_pretrained(MODEL_FOLDER), AutoProcessor.from_pretrained(MODEL_FOLDER)
    question = {"type": "text", "text": "What is in the picture?"}
    chats = ([{"role": "user", "content": [{"type": "image", "image": x.image}, question]}] for x in PICTURES[:2])
    inputs = [processor(messages=chat) for chat in chats]
    for given, result in zip(inputs, model.generate_batch(inputs).values(), strict=True):
        assert result.prompt_ids + result.generated_tokens == model.generate(**given, max_new_tokens=200)[0].tolist()
        assert len(result.generated_tokens) > 20
    options = {"stop_strings": ["shape"], "tokenizer": processor.tokenizer, "max_new_tokens": 200}
    (stopped,) = model.generate_batch(inputs[:1], **options).values()
    assert stopped.prompt_ids + stopped.generated_tokens == model.generate(**inputs[0], **options)[0].tolist()


def test_a_max_length_of_twenty_is_not_taken_for_the_default(model):
    for result in model.generate_batch(PROMPTS, max_length=20, eos_token_id=None).values():
        assert len(result.prompt_ids + result.generated_tokens) == 20


def test_a_seed_fixes_the_draws_and_each_sequence_has_its_own(model):
    def draws(seed):
        torch.manual_seed(seed)
        results = model.generate_batch(PROMPTS[:1], do_sample=True, num_return_sequences=3, max_new_tokens=6)
        assert list(results) == ["req_0__child#0", "req_0__child#1", "req_0"]
        return [tuple(x.generated_tokens) for x in results.values()]

    assert draws(0) == draws(0)
    assert len({*draws(0), *draws(1)}) == 6


def test_log_probabilities_are_the_models(model):
    config = ContinuousBatchingConfig(return_logprobs=True)
    (result,) = model.generate_batch(PROMPTS[1:2], None, config, record_timestamps=True, max_new_tokens=4).values()
    logprobs = model(torch.tensor([PROMPTS[1] + result.generated_tokens])).logits[0, -5:-1].log_softmax(-1)
    assert result.logprobs == pytest.approx(logprobs[range(4), result.generated_tokens].tolist(), abs=1e-4)
    assert len(result.timestamps) == 4


def test_a_bad_prompt_has_an_error_and_the_others_an_answer(model):
    results = list(model.generate_batch([[], PROMPTS[0], [10**7], "text", None], max_new_tokens=2).values())
    assert [bool(x.error) for x in results] == [True, False, True, True, True]
    assert results[1].generated_tokens == generated(model, PROMPTS[0], max_new_tokens=2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"num_beams": 2}, "num_beams"), ({"streamer": 1}, "streamer"), ({"stop_strings": "a"}, "tokenizer")],
)
def test_what_would_be_ignored_is_refused(model, options, cause):
    with pytest.raises(ValueError, match=cause):
        model.generate_batch(PROMPTS, **options)


def test_the_manager_streams_cancels_and_lets_generate_take_turns(model):
    with model.continuous_batching_context_manager() as manager:
        endless = manager.add_request(PROMPTS[0], max_new_tokens=10**5)
        streamed = manager.add_request(PROMPTS[1], "mine", max_new_tokens=5, streaming=True)
        parts = [x.generated_tokens for x in manager.request_id_iter(streamed)]
        expected = generated(model, PROMPTS[1], max_new_tokens=5)
        assert parts == [expected[:n] for n in range(1, 6)]

        async def handled():
            done = asyncio.Queue()
            manager.register_result_handler(manager.add_request(PROMPTS[1], max_new_tokens=5), done.put_nowait)
            return await done.get()

        assert asyncio.run(handled()).generated_tokens == expected
        manager.cancel_request(endless)
        assert "cancelled" in manager.get_result(endless).error
    assert (manager.is_running(), manager.get_result()) == (False, None)


def test_a_manager_finishes_its_requests_however_it_is_left(model):
    with model.continuous_batching_context_manager(block=False) as manager, manager.pause():
        for top_k in np.arange(1, 3):
            manager.add_request(PROMPTS[0], max_new_tokens=20, min_new_tokens=20, do_sample=True, top_k=top_k)
        with pytest.raises(RuntimeError, match="Leave the `pause`"):
            manager.stop(timeout=1)
    assert [(len(x.generated_tokens), x.error) for x in manager] == [(20, None)] * 2


def test_a_thread_that_waits_for_the_model_comes_before_the_next_step():
    def wait():
        with generate_lock:
            order.append("waiting")

    order, other = [], threading.Thread(target=wait, daemon=True)
    with generate_lock:
        other.start()
        while generate_lock._next.acquire(blocking=False):  # until the other one waits
            generate_lock._next.release()
            time.sleep(0.001)
        with generate_lock:
            order.append("nested")
    with generate_lock:
        order.append("next")
    assert order == ["nested", "waiting", "next"]


def test_a_manager_that_is_still_stopping_can_be_started_again(model):
    with model.continuous_batching_context_manager() as manager, manager.pause():
        manager.add_request(PROMPTS[0], max_new_tokens=2)
        manager.stop(block=False)
        manager.start()
        manager.add_request(PROMPTS[1], max_new_tokens=2)
    assert [(len(x.generated_tokens), x.error) for x in manager] == [(2, None)] * 2


def test_a_request_that_is_added_while_the_manager_fails_gets_the_error(model, monkeypatch):
    def fail(*_):
        reading.set()
        adding.wait()
        raise RuntimeError("A rank has died")

    def submit_late(*arguments):
        adding.set()
        ending.wait(0.2)  # in vain, if the manager waits for this request
        submit(*arguments)

    reading, adding, ending = (threading.Event() for _ in range(3))
    submit, retire = Scheduler.submit, Scheduler._retire
    monkeypatch.setattr(Scheduler, "_read", fail)
    with model.continuous_batching_context_manager() as manager:
        manager.add_request(PROMPTS[0])
        reading.wait()
        monkeypatch.setattr(Scheduler, "submit", submit_late)
        monkeypatch.setattr(Scheduler, "_retire", lambda scheduler: (ending.set(), retire(scheduler)))
        manager.add_request(PROMPTS[1])
    assert [x.error for x in manager] == ["A rank has died"] * 2


@pytest.mark.parametrize(("error", "cause"), [(RuntimeError("A rank has died"), "died"), (MemoryError(), "Memory")])
def test_a_failed_manager_gives_the_cause_to_earlier_and_later_requests(model, monkeypatch, error, cause):
    monkeypatch.setattr(Scheduler, "turn", Mock(side_effect=error))
    with model.continuous_batching_context_manager() as manager:
        assert cause in manager.get_result(manager.add_request(PROMPTS[0])).error
    with pytest.raises(ValueError, match=cause):
        manager.add_request(PROMPTS[0])


def test_a_handlers_loop_that_closes_fails_no_other_request(model, monkeypatch):
    async def ask_and_leave():
        manager.register_result_handler(manager.add_request(PROMPTS[0], max_new_tokens=1), print)
        return asyncio.get_running_loop()

    with model.continuous_batching_context_manager() as manager, manager.pause():
        monkeypatch.setattr(asyncio.run(ask_and_leave()), "is_closed", lambda: False)  # as it was a moment before
        manager.add_request(PROMPTS[1], max_new_tokens=3)
    assert [(len(x.generated_tokens), x.error) for x in manager] == [(3, None)]
