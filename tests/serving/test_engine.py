"""Several adapters on one engine."""

import threading

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from kimi_hf.cli.loading import open_requests
from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.processing.text_replies import TextReader
from kimi_hf.serving import served_adapters
from kimi_hf.serving.engine import End, Engine, Job, Work
from kimi_hf.serving.replies import Reply
from kimi_hf.serving.sampling import Sampling

IDS = torch.arange(20, 30)[None]


def load():
    return AutoModelForCausalLM.from_pretrained(MODEL_FOLDER, dtype=torch.float32)


def saved(folder, seed, **options):
    """Writes an adapter, and gives its reply."""
    torch.manual_seed(seed)
    config = LoraConfig(target_modules=["o_proj"], lora_alpha=64, **options or {"init_lora_weights": False})
    model = get_peft_model(load(), config)
    model.save_pretrained(folder)
    return reply_of(model.eval())


def reply_of(model):
    return model.generate(IDS, max_new_tokens=8, eos_token_id=None)[0, IDS.shape[1] :].tolist()


def tokens_of(job):
    tokens = []
    while not isinstance(event := job.events.get(timeout=60), End):
        if isinstance(event, Exception):
            raise event
        tokens += [x.token for x in event.logprobs]
    return tokens


def test_each_job_has_its_adapter_and_a_changed_one_is_read_again(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(served_adapters, "_TURN", 0)  # they change at every step
    expected = {None: reply_of(load()), "a": saved(tmp_path / "a", 0), "b": saved(tmp_path / "b", 1)}
    assert len({*map(tuple, expected.values())}) == 3
    requests, folders = open_requests(str(MODEL_FOLDER), "demo", 8, 0), {x: str(tmp_path / x) for x in "ab"}
    engine = Engine(model := load(), None, requests.grammars, None)

    def ask(name, tokens=8):
        work = Work({"input_ids": IDS}, tokens, 0, Sampling(0), top_logprobs=0, ignores_end=True, adapter=name)
        engine.submit(job := Job(work, Reply(TextReader(requests.tokenizer)), 10))
        return job

    (thread := threading.Thread(target=engine.run)).start()
    try:
        saved(tmp_path / "d", 0, init_lora_weights="olora")  # whose load would change the base weights
        assert list(engine.set_adapters(folders | {"c": str(tmp_path), "d": str(tmp_path / "d")}).result()) == [*"cd"]
        assert [tokens_of(job) for job in [*map(ask, expected)]] == list(expected.values())
        changed = saved(tmp_path / "a", 2)
        assert engine.set_adapters({"a": folders["a"]}).result() == {}
        assert [tokens_of(ask("a")), tokens_of(ask(None))] == [changed, expected[None]]
        with pytest.raises(ValueError, match="not loaded"):
            tokens_of(ask("b"))
        assert len(model.peft_config) == 1
        unfinished = ask(None, 10**5)
    finally:
        engine.close()
        thread.join()
    with pytest.raises(RuntimeError, match="closed"):
        tokens_of(unfinished)
    assert "A request failed" not in caplog.text
    with pytest.raises(RuntimeError, match="closed"):  # or `chat` would wait for ever, once its ranks have ended
        ask(None)
