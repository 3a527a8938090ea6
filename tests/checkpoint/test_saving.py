"""No save leaves a folder worse than it found it."""

import itertools
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model

import kimi_hf
from kimi_hf.cli.main import main
from tests.converting.commands import convert, files_in, run
from tests.formats.running import load, text_logits
from tests.support import tiny_model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    tiny_model().save_pretrained(folder := tmp_path_factory.mktemp("saved"), max_shard_size="500KB")
    return folder


@pytest.fixture
def good(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "good")


def assert_holds(folder, model):
    loaded = load(folder)
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    for weight in loaded.parameters():  # a mapped file's are aligned to 8 bytes, and MKL may then round differently
        weight.data = weight.data.clone()
    assert torch.equal(text_logits(loaded), text_logits(model))


def with_adapter(model):
    return get_peft_model(model, LoraConfig(target_modules=["o_proj"], init_lora_weights=False))


def test_a_merged_model_is_not_saved_beside_its_adapter(saved, tmp_path):
    (model := with_adapter(load(saved))).save_pretrained(tmp_path)
    before = files_in(tmp_path)
    with pytest.raises(FileExistsError, match="holds an adapter"):
        model.merge_and_unload().save_pretrained(tmp_path)
    assert files_in(tmp_path) == before


def test_a_good_folder_is_not_replaced_by_one_that_would_not_load_or_has_less(saved, good):
    with_adapter(wrapped := load(saved))
    (pruned := load(saved)).get_decoder().layers.pop(-1)
    text_only = load(good, kimi_hf.KimiK3ForCausalLM)
    for model, cause in [(wrapped, "PEFT's layers"), (pruned, "would not load"), (text_only, "would lose")]:
        with pytest.raises(ValueError, match=cause):
            model.save_pretrained(good)
        assert files_in(good) == files_in(saved)


def test_two_saves_to_one_folder_take_turns(tmp_path, monkeypatch):
    models, replace = [tiny_model(seed) for seed in range(2)], Path.replace
    written, both, saving = [], threading.Barrier(2), threading.local()

    def wait_and_replace(path, target):
        if saving.model not in written:
            written.append(saving.model)
            with pytest.raises(threading.BrokenBarrierError):  # which two saves that overlap would pass
                both.wait(1)
        return replace(path, target)

    def save(model, size):
        saving.model = model
        model.save_pretrained(tmp_path, max_shard_size=size)

    monkeypatch.setattr(Path, "replace", wait_and_replace)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(save, models, ["300KB", "1GB"]))
    assert_holds(tmp_path, written[-1])


class Killed(BaseException):
    pass


def killed_at_move(monkeypatch, folder, number, work):
    replace, moves = Path.replace, itertools.count()

    def move_or_die(path, target):
        if target.parent == folder and (next(moves) == number or path.name == number):
            raise Killed
        return replace(path, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", move_or_die)
        with pytest.raises(Killed):
            work()


@pytest.mark.parametrize("moment", [0, 3, "config.json"])
def test_a_save_that_is_killed_during_its_last_renames_is_finished(good, monkeypatch, capsys, moment):
    model = tiny_model(seed=1)
    killed_at_move(monkeypatch, good, moment, lambda: model.save_pretrained(good))
    with pytest.raises(OSError, match="verify --finish"):
        load(good, kimi_hf.KimiK3ForConditionalGeneration)
    assert main(["verify", str(good)]) == 1
    assert f"kimi-hf verify --finish {good}" in capsys.readouterr().err
    assert main(["verify", "--finish", str(good)]) == 0
    assert_holds(good, model)


@pytest.mark.parametrize("moment", [0, 3, "config.json"])
def test_so_is_a_conversion_by_the_same_command(saved, tmp_path, monkeypatch, moment):
    report = convert(saved, tmp_path / "whole", "w4a8")
    killed_at_move(monkeypatch, tmp_path / "cut", moment, lambda: run(saved, tmp_path / "cut", "--to", "w4a8"))
    assert convert(saved, tmp_path / "cut", "w4a8").partition("shard(s).")[2] == report.partition("shard(s).")[2]
    assert files_in(tmp_path / "cut") == files_in(tmp_path / "whole")
