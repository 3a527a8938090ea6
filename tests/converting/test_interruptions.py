"""Memory, kills, full disks and folders that are in the way."""

import errno
import os
import shutil
import signal
import weakref

import pytest
import torch
from filelock import FileLock

from kimi_hf.checkpoint import staged_folder
from kimi_hf.checkpoint.staged_folder import STAGE
from kimi_hf.cli.main import main
from kimi_hf.converting import conversion
from kimi_hf.formats.stored_tensors import StoredTensor
from tests.converting.commands import convert, files_in, refusal, run
from tests.formats.builders import read_weights, write_weights
from tests.formats.running import load

SMALL = ("--max-shard-size", "200KB")
THIRD = "-00003-of-"


@pytest.fixture(scope="module")
def source(checkpoint):
    return checkpoint("k3", "mxfp4")[0]


@pytest.fixture(scope="module")
def whole(source, tmp_path_factory):
    """The files and the report of a run that nothing interrupts."""
    folder = tmp_path_factory.mktemp("whole")
    report = convert(source, folder, "w4a8", *SMALL)
    return files_in(folder), report.partition("shard(s).")[2]


def stop_at_the_third_shard(monkeypatch, stop):
    write = conversion.write_shard

    def write_half(path, tensors):
        write(path, tensors)
        if THIRD in path.name:
            os.truncate(path, path.stat().st_size // 2)
            stop()

    monkeypatch.setattr(conversion, "write_shard", write_half)


def fill_the_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.fixture
def unfinished(source, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        stop_at_the_third_shard(patch, fill_the_disk)
        assert "No space left" in refusal(source, tmp_path / "out", "w4a8", *SMALL)
    return tmp_path / "out"


def assert_resumes(source, folder, whole, done):
    for place in (folder, folder / STAGE):
        with pytest.raises((OSError, ValueError)):
            load(place)
    written = {path.name: path.stat().st_mtime_ns for path in (folder / STAGE).glob("*.safetensors")}
    report = convert(source, folder, "w4a8", *SMALL)
    assert f"Resuming after {done} of" in report
    assert sum((folder / name).stat().st_mtime_ns == time for name, time in written.items()) == done
    assert (files_in(folder), report.partition("shard(s).")[2]) == whole
    assert not (folder / STAGE).exists()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_run_resumes(source, whole, tmp_path, monkeypatch):
    if not (child := os.fork()):
        try:
            torch.set_num_threads(1)  # the parent's threads are gone
            stop_at_the_third_shard(monkeypatch, lambda: os.kill(os.getpid(), signal.SIGKILL))
            run(source, tmp_path, "--to", "w4a8", *SMALL)
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert_resumes(source, tmp_path, whole, 2)


def test_a_run_that_filled_the_disk_resumes_and_writes_a_damaged_shard_again(source, whole, unfinished):
    os.truncate(min((unfinished / STAGE).glob("*.safetensors")), 100)
    assert_resumes(source, unfinished, whole, 1)


def test_another_conversion_does_not_resume_it(source, unfinished, tmp_path):
    before = files_in(unfinished)
    assert "another --to" in refusal(source, unfinished, "bf16", *SMALL, "--overwrite")
    assert "another --max-shard-size" in refusal(source, unfinished, "w4a8")

    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    name = "language_model.model.norm.weight"
    conversion.write_shard(adapter / "adapter_model.safetensors", {name: read_weights(source)[name]})
    assert "another --adapter" in refusal(source, unfinished, "w4a8", *SMALL, "--adapter", adapter)

    other = shutil.copytree(source, tmp_path / "other")  # with the same names, sizes and times
    shard = max(other.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"\x7b")
    shutil.copystat(source / shard.name, shard)
    assert "another source" in refusal(other, unfinished, "w4a8", *SMALL)

    with FileLock(lock := unfinished / staged_folder._LOCK):
        assert "Another process is writing" in refusal(source, unfinished, "w4a8", *SMALL)
    lock.unlink(missing_ok=True)
    assert files_in(unfinished) == before


def test_only_a_shard_and_a_weight_are_held_at_a_time(source, tmp_path, monkeypatch):
    alive, peaks, read, run_one = {}, [], StoredTensor.read, conversion.Rewrite.run

    def counted(tensor):
        alive[id(tensor)] = tensor.nbytes
        weakref.finalize(tensor, alive.pop, id(tensor), None)
        peaks.append(sum(alive.values()))
        return tensor

    def run_counted(rewrite):
        tensors, tally = run_one(rewrite)
        return {name: counted(tensor) for name, tensor in tensors.items()}, tally

    monkeypatch.setattr(StoredTensor, "read", lambda stored: counted(read(stored)))
    monkeypatch.setattr(conversion.Rewrite, "run", run_counted)
    report = convert(source, tmp_path, "bf16", "--max-shard-size", "100KB")
    shards, largest = list(tmp_path.glob("*.safetensors")), max(x.nbytes for x in read_weights(source).values())
    assert 50_000 < max(peaks) <= 100_000 + largest < sum(shard.stat().st_size for shard in shards) / 3
    assert all(f"Wrote {shard.name}\n" in report for shard in shards)


def test_a_model_is_replaced_only_when_told_and_only_by_a_whole_one(source, whole, tmp_path, monkeypatch):
    folder = shutil.copytree(source, tmp_path / "out")
    assert "--overwrite" in refusal(source, folder, "w4a8", *SMALL)
    with monkeypatch.context() as patch:
        stop_at_the_third_shard(patch, fill_the_disk)
        refusal(source, folder, "w4a8", *SMALL, "--overwrite")
    assert {name: x for name, x in files_in(folder).items() if STAGE not in name} == files_in(source)
    convert(source, folder, "w4a8", *SMALL, "--overwrite")
    assert files_in(folder) == whole[0]


def test_nothing_is_written_through_a_link(source, tmp_path):
    source = shutil.copytree(source, tmp_path / "source")
    before, overlay = files_in(source), tmp_path / "overlay"
    assert main(["overlay", str(source), str(overlay)]) == 0
    assert "is a link into" in refusal(overlay, source, "bf16", "--overwrite")
    (tmp_path / "alias").symlink_to(source)
    for inside in (source, source / "out", tmp_path / "alias"):
        assert "must stay as it is" in refusal(source, inside, "bf16", "--overwrite")

    (overlay / STAGE).mkdir()  # as a killed `overlay` leaves it
    for path in source.iterdir():
        (overlay / STAGE / path.name).symlink_to(path)
    (overlay / "generation_config.json").unlink()
    (overlay / "generation_config.json").hardlink_to(source / "config.json")
    convert(source, overlay, "bf16", "--overwrite")
    assert files_in(source) == before
    assert not any(path.is_symlink() for path in overlay.iterdir())


def test_a_damaged_source_is_named(source, tmp_path):
    source, name = shutil.copytree(source, tmp_path / "source"), "language_model.model.layers.0.mlp.up_proj.weight"
    (tensors := read_weights(source))[name][3, 3] = torch.nan
    write_weights(source, tensors)
    assert f"{name} in model-" in refusal(source, tmp_path / "out", "w4a8")
    os.truncate(shard := min(source.glob("*.safetensors")), 1000)
    assert shard.name in refusal(source, tmp_path / "other", "w4a8")
    assert "is not a folder" in refusal(tmp_path / "absent", tmp_path / "other", "bf16")
    assert "--max-shard-size" in refusal(source, tmp_path / "other", "bf16", "--max-shard-size", "big")
    assert not (tmp_path / "other").exists()
