"""Several adapters on one engine, and the folder that they come from."""

import queue
import shutil
import threading
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from kimi_hf.checkpoint.adapter_base import BASE_RECORD
from kimi_hf.cli.loading import open_requests
from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.parallel.supervisor import RanksEnded
from kimi_hf.processing.text_replies import TextReader
from kimi_hf.serving import adapter_folder, served_adapters
from kimi_hf.serving.adapter_folder import AdapterFolder
from kimi_hf.serving.engine import End, Engine, Job, Work
from kimi_hf.serving.replies import Reply
from kimi_hf.serving.sampling import Sampling
from kimi_hf.serving.served_adapters import AdapterFiles
from tests.serving.servers import running, wait_until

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
    requests = open_requests(str(MODEL_FOLDER), "demo", 8, 0)
    engine = Engine(model := load(), None, requests.grammars, None)

    def ask(name, tokens=8):
        work = Work({"input_ids": IDS}, tokens, 0, Sampling(0), top_logprobs=0, ignores_end=True, adapter=name)
        engine.submit(job := Job(work, Reply(TextReader(requests.tokenizer)), 10))
        return job

    (thread := threading.Thread(target=engine.run)).start()
    try:
        (tmp_path / "c").mkdir()
        saved(tmp_path / "d", 0, init_lora_weights="olora")  # whose load would change the base weights
        assert list(engine.set_adapters({x: AdapterFiles.of(tmp_path / x) for x in "abcd"}).result()) == [*"cd"]
        assert [tokens_of(job) for job in [*map(ask, expected)]] == list(expected.values())
        changed = saved(tmp_path / "a", 2)
        assert engine.set_adapters({"a": AdapterFiles.of(tmp_path / "a")}).result() == {}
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


@pytest.mark.parametrize("ending", ["closed", "has died"])
def test_a_change_of_adapters_is_answered_when_the_engine_ends(ending, models, requests_of, monkeypatch):
    monkeypatch.setattr(served_adapters.ServedAdapters, "update", Mock(side_effect=RanksEnded("A rank has died")))
    engine = Engine(models["k3"], None, requests_of["k3"].grammars, 0)
    changes = [engine.set_adapters({}) for _ in range(2)]
    if ending == "closed":
        engine.close()
    with suppress(RanksEnded):
        engine.run()
    assert all(ending in str(change.exception(0)) for change in changes)
    with pytest.raises(RuntimeError, match=ending):
        engine.set_adapters({})


@pytest.fixture
def followed(tmp_path, requests_of, monkeypatch):
    """A folder with the adapters a and b, and the engine that has loaded them."""
    monkeypatch.setattr(adapter_folder, "_POLL_SECONDS", 0.01)
    saved(tmp_path / "a", 0)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    with running(load(), requests_of["k3"], 0) as engine:
        before = set(threading.enumerate())
        (folder := AdapterFolder(tmp_path, "toy", Mock())).follow(engine)
        (watcher,) = (x for x in set(threading.enumerate()) - before if x.name.endswith("(_watch)"))
        assert engine.set_adapters({x: AdapterFiles.of(tmp_path / x) for x in "ab"}).result() == {}
        yield folder, engine
    shutil.copytree(tmp_path / "b", tmp_path / "z")  # at which the watcher finds that the engine has ended
    wait_until(lambda: not watcher.is_alive())


def test_an_adapter_that_is_being_written_is_not_read_because_another_has_changed(followed, tmp_path, monkeypatch):
    def late(wanted):
        (tmp_path / "b" / "adapter_model.safetensors").write_bytes(b"half")
        changes.put(change := set_adapters(wanted))
        return change

    (_, engine), changes = followed, queue.SimpleQueue()
    set_adapters = engine.set_adapters
    monkeypatch.setattr(engine, "set_adapters", late)
    (tmp_path / "a").rename(tmp_path / ".a")
    assert changes.get(timeout=180).result() == {}


def test_an_adapter_is_tried_again_when_its_record_of_the_base_is_whole(followed, tmp_path, caplog):
    folder, _ = followed
    shutil.copytree(tmp_path / "a", tmp_path / ".c")
    (tmp_path / ".c" / BASE_RECORD).write_text("{")
    (tmp_path / ".c").rename(tmp_path / "c")
    wait_until(lambda: "'c' is not served" in caplog.text)
    shutil.copy(tmp_path / "a" / BASE_RECORD, tmp_path / "c")
    wait_until(lambda: "c" in folder)


def test_a_file_that_is_deleted_during_a_look_is_no_fault_of_the_folder(tmp_path, monkeypatch):
    def stat_and_delete(path, **options):
        found = stat(path, **options)
        if path == weights:
            path.unlink()
        return found

    (tmp_path / "a").mkdir()
    (tmp_path / "a" / "adapter_config.json").touch()
    (weights := tmp_path / "a" / "adapter_model.safetensors").touch()
    stat = Path.stat
    monkeypatch.setattr(Path, "stat", stat_and_delete)
    assert list(AdapterFolder(tmp_path, "toy", Mock())) == ["a"]
