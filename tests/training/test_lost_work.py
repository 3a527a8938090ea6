"""A run keeps its work through bad gradients, signals and a full disk, and replaces nobody else's."""

import json
import os
import resource
import shutil
import signal
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from kimi_hf import TrainerMixin
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.training.samples import AtSteps, overflow, record, write_lines
from tests.training.scripts import run_script


def tune(folder, out, callback=None, **options):
    file = write_lines(folder / "train.jsonl", [record(), record(answer="No.")])
    options = {"train_file": file, "output_dir": folder / out, "max_steps": 4, "lora_dropout": 0.1} | options
    return run_script("finetune", options | {"activation_checkpointing": False}, callback)


def weights(folder):
    return torch.cat([x.flatten() for _, x in sorted(load_file(folder / "adapter_model.safetensors").items())])


def checkpoints(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


def test_a_step_with_an_infinite_gradient_is_skipped(tmp_path):
    tune(tmp_path, "out", AtSteps({2}, overflow), max_steps=3, save_steps=1, save_total_limit=3)
    first, skipped, last = (weights(tmp_path / "out" / f"checkpoint-{step}") for step in (1, 2, 3))
    assert torch.equal(first, skipped)
    assert last.isfinite().all()
    assert not torch.equal(last, skipped)
    assert torch.equal(weights(tmp_path / "out"), last)


def test_the_run_stops_if_that_recurs_and_keeps_its_checkpoints(tmp_path):
    with pytest.raises(RuntimeError, match="unfinished: it stopped after step 3 of 4"):
        tune(tmp_path, out := tmp_path / "out", AtSteps({2, 3, 4}, overflow), save_steps=1)
    assert checkpoints(out) == [1, 2, 3]
    assert torch.equal(weights(out / "checkpoint-1"), weights(out / "checkpoint-3"))
    assert not (out / "adapter_model.safetensors").exists()


@pytest.mark.parametrize("saving", [{"save_steps": 1, "save_total_limit": 1}, {"save_strategy": "no"}], ids=str)
def test_weights_that_are_not_finite_are_never_saved(tmp_path, saving):
    def ruin(model):
        next(weight for weight in model.parameters() if weight.requires_grad).data.fill_(torch.nan)

    with pytest.raises(RuntimeError, match="so they are not saved"):
        tune(tmp_path, "out", AtSteps({2}, ruin), max_steps=2, **saving)
    saved = [file.parent.name for file in (tmp_path / "out").rglob("*.safetensors")]
    assert saved == (["checkpoint-1"] if "save_steps" in saving else [])


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    tune(folder := tmp_path_factory.mktemp("unbroken"), "out")
    return weights(folder / "out")


@pytest.fixture
def clock(monkeypatch):
    """Stands still, so that a busy machine cannot turn a signal's echo into a second Ctrl-C."""
    monkeypatch.setattr(
        "kimi_hf.training.safeguards.time", clock := SimpleNamespace(monotonic=lambda: clock.now, now=0)
    )
    return clock


@contextmanager
def unheard_fails(number):
    def unheard(*_):
        pytest.fail("The run has no handler")

    before = signal.signal(number, unheard)
    try:
        yield
        assert signal.getsignal(number) is unheard
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize(
    ("number", "step", "options"),
    [
        (signal.SIGINT, 1, {}),
        (signal.SIGTERM, 2, {"save_strategy": "no"}),
        (signal.SIGHUP, 3, {"save_only_model": True}),
    ],
    ids=["SIGINT", "SIGTERM", "SIGHUP"],
)
def test_a_signal_gives_a_checkpoint_and_its_status(tmp_path, unbroken, clock, number, step, options):
    with unheard_fails(number), pytest.raises(SystemExit) as stop:
        tune(tmp_path, "out", AtSteps({step}, lambda _: [signal.raise_signal(number) for _ in range(2)]), **options)
    assert (stop.value.code, checkpoints(tmp_path / "out")) == (128 + number, [step])
    assert not (tmp_path / "out" / "adapter_model.safetensors").exists()
    tune(tmp_path, "out", **options)
    assert torch.equal(weights(tmp_path / "out"), unbroken)


def test_a_second_ctrl_c_quits_at_once(tmp_path, clock):
    def press_twice(_):
        signal.raise_signal(signal.SIGINT)
        clock.now += 60
        signal.raise_signal(signal.SIGINT)

    with unheard_fails(signal.SIGINT), pytest.raises(SystemExit) as stop:
        tune(tmp_path, "out", AtSteps({1}, press_twice))
    assert (stop.value.code, checkpoints(tmp_path / "out")) == (128 + signal.SIGINT, [])


def test_a_signal_between_the_last_step_and_the_saving_loses_nothing(tmp_path, unbroken, monkeypatch):
    def train_until_signalled(*arguments):
        train(*arguments)
        signal.raise_signal(signal.SIGTERM)

    train = TrainerMixin.train
    monkeypatch.setattr(TrainerMixin, "train", train_until_signalled)
    with unheard_fails(signal.SIGTERM):
        tune(tmp_path, "out", save_strategy="no")
    assert torch.equal(weights(tmp_path / "out"), unbroken)


def test_a_second_run_is_kept_out_of_the_folder(refused, tmp_path):
    errors = []
    tune(tmp_path, "out", AtSteps({1}, lambda _: errors.append(refused("--devices", 2))), max_steps=1)
    assert "Another run is writing to out" in errors[0]


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    tune(folder := tmp_path_factory.mktemp("finished"), "out", max_steps=2, thinking=None, lora_dropout=None)
    return folder / "out"


@pytest.fixture
def out(finished_run, tmp_path):
    """A finished run of two steps, with the settings of the `finetune` fixture."""
    return shutil.copytree(finished_run, tmp_path / "out")


@pytest.mark.parametrize("full", [[], ["--full"]], ids=["lora", "full"])
def test_the_model_is_not_replaced(refused, tmp_path, full):
    model = shutil.copytree(MODEL_FOLDER, tmp_path / "model")
    (tmp_path / "link").symlink_to(model)
    assert "holds the model" in refused(*full, model=model, out="link")
    assert "holds config.json" in refused(*full, out="model")


def test_nor_is_a_finished_run_or_another_adapter(refused, out):
    assert "is past the end of this run" in refused()
    shutil.rmtree(out / "checkpoint-2")
    assert "without its checkpoints" in refused("--max_steps", 3)
    for name in ("trainer_state.json", "run_settings.json"):
        (out / name).unlink()
    assert "which the run could replace" in refused()


def test_a_finished_run_says_that_it_takes_no_step(finetune, out):
    assert "No step was taken" in finetune("--max_steps", 2, "--max_grad_norm", 0.5)[1]


def test_a_folder_may_hold_logs_and_lie_among_the_data(finetune, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "log.txt").touch()
    assert finetune(file=".")[0] == 0
    assert "from out/checkpoint-1" in finetune("--max_steps", 2, file=".")[1]


def test_only_a_checkpoint_of_the_same_run_is_resumed(refused, out, tmp_path):
    def resuming(name, *words, **names):
        return refused("--max_steps", 3, "--resume_from_checkpoint", name, *words, out="new", **names)

    other = write_lines(tmp_path / "other.jsonl", [record(answer="New.")])
    assert "no optimiser's state" in resuming("out", file=other)
    assert "no complete checkpoint" in resuming("nowhere")
    shutil.copytree(out / "checkpoint-2", tmp_path / "copy")
    assert "another --train_file" in resuming("copy", file=other)
    assert "another --optim" in resuming("copy", "--optim", "sgd")
    assert "another --adam_beta2" in refused("--max_steps", 3, "--adam_beta2", 0.9)


def test_a_run_that_began_from_another_folder_goes_on_from_its_own(finetune, out):
    words = "--resume_from_checkpoint", "out/checkpoint-2", "--max_steps"
    assert "from out/checkpoint-2" in finetune(*words, 3, out="new")[1]
    assert "from new/checkpoint-3" in finetune(*words, 4, out="new")[1]


def test_the_model_may_move_but_not_change(finetune, refused, out, tmp_path):
    model = shutil.copytree(MODEL_FOLDER, tmp_path / "model")
    assert finetune("--max_steps", 3, model=model)[0] == 0
    tensors = {name: x.clone() for name, x in load_file(model / "model.safetensors").items()}
    tensors[next(name for name in tensors if "o_proj" in name)] *= 1.1  # as a merged adapter would
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    assert "another --model" in refused("--max_steps", 4, model=model)


def test_a_full_disk_leaves_the_record_whole(finetune, out, monkeypatch):
    from kimi_hf.cli import finetune_trainer

    def fill_the_disk(*arguments):
        trainer = make_trainer(*arguments)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        return trainer

    make_trainer, limits = finetune_trainer.make_trainer, resource.getrlimit(resource.RLIMIT_FSIZE)
    before = sorted(os.listdir(out)), json.loads((out / "run_settings.json").read_text())
    monkeypatch.setattr(finetune_trainer, "make_trainer", fill_the_disk)
    try:
        status, printed = finetune("--max_steps", 3)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, "File too large" in printed) == (1, True)
    assert (sorted(os.listdir(out)), json.loads((out / "run_settings.json").read_text())) == before
