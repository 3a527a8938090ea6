"""`--devices`, on gloo, and the launcher under it."""

import gc
import os
import random
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER, draw_picture
from kimi_hf.parallel.launcher import run_on_ranks
from kimi_hf.parallel.mirror import leader_of
from kimi_hf.parallel.mirrored_model import load_on_devices
from kimi_hf.parallel.supervisor import RanksEnded
from tests.cli.rank_programs import exchange_until_one_is_killed, fail_to_load, serve_and_run_out_of_memory
from tests.serving.servers import ENVIRONMENT, wait_until

pytestmark = pytest.mark.slow


def command(*arguments):
    program = [sys.executable, "-c", "import sys; from kimi_hf.cli.main import main; sys.exit(main())"]
    environment = os.environ | ENVIRONMENT
    return subprocess.run([*program, *arguments], env=environment, capture_output=True, text=True, timeout=200)


@contextmanager
def launched(folder):
    """The launcher, and its two ranks once they wait for a signal."""
    program = f"import rank_programs; rank_programs.launch({str(folder)!r})"
    options = {"cwd": Path(__file__).parent, "stderr": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen([sys.executable, "-c", program], env=os.environ | ENVIRONMENT, **options) as launcher:
        ranks = []
        try:
            wait_until(lambda: len(list(folder.glob("pid-*"))) == 2 or launcher.poll() is not None)
            ranks += [psutil.Process(int(file.name.split("-")[2])) for file in sorted(folder.glob("pid-*"))]
            yield launcher, ranks
        finally:
            launcher.kill()
            for rank in filter(is_alive, ranks):
                rank.kill()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def new_children():
    """Those of earlier tests may end meanwhile."""
    before = set(psutil.Process().children())
    return lambda: list(set(psutil.Process().children()) - before)


def signals_in(folder):
    return [file.read_text() for file in sorted(folder.glob("signals-*"))]


def test_ctrl_c_reaches_each_rank_once_and_their_status_is_passed_on(tmp_path):
    with launched(tmp_path) as (launcher, _):
        os.killpg(launcher.pid, signal.SIGINT)  # as a terminal does
        wait_until(lambda: len(signals_in(tmp_path)) == 2)
        (tmp_path / "saved").touch()
        assert (launcher.wait(60), launcher.stderr.read(), signals_in(tmp_path)) == (75, "", ["SIGINT "] * 2)


def test_a_second_signal_ends_the_ranks(tmp_path):
    with launched(tmp_path) as (launcher, ranks):
        launcher.terminate()
        wait_until(lambda: signals_in(tmp_path) == ["SIGTERM "] * 2)
        launcher.send_signal(signal.SIGINT)
        assert (launcher.wait(20), any(map(is_alive, ranks))) == (130, False)


def test_no_rank_outlives_a_launcher_that_is_killed(tmp_path):
    with launched(tmp_path) as (launcher, ranks):
        launcher.kill()
        wait_until(lambda: not any(map(is_alive, ranks)))


def test_a_rank_that_is_killed_is_the_one_error(capfd, new_children):
    with pytest.raises(RuntimeError, match=r"^Rank 1 ended with signal 9 .*out of memory$"):
        run_on_ranks(2, exchange_until_one_is_killed)
    assert (new_children(), capfd.readouterr().err) == ([], "")


def test_a_serving_rank_that_alone_runs_out_of_memory_is_the_error():
    with pytest.raises(RuntimeError, match=r"^Rank 1 ran out of memory alone.* Tried to allocate 2 GiB"):
        serve_and_run_out_of_memory()
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize("delays", [(0.07, 0.185), (3, 0)])
def test_a_failed_load_gives_a_ranks_own_error_whichever_fails_first(delays, tmp_path, new_children):
    """In the first case the watching thread ends the ranks while the loading one is finding out whom to blame."""
    with pytest.raises((ValueError, RanksEnded), match="No room on rank"):
        load_on_devices(2, partial(fail_to_load, delays, tmp_path / "started"))
    assert (new_children(), "RANK" in os.environ) == ([], False)


@pytest.mark.parametrize("ending", ["a kill", "another thread"])
def test_a_call_gives_no_result_once_the_ranks_have_ended(ending, new_children):
    """An aborted collective leaves wrong values, and raises nothing."""
    model = AutoModelForCausalLM.from_pretrained(MODEL_FOLDER, devices=2)
    (rank,) = new_children()

    def has_ended():
        try:
            leader_of(model).check()
        except RanksEnded:
            return True

    def meanwhile():
        with ThreadPoolExecutor(1) as thread:
            thread.submit(rank.kill if ending == "a kill" else leader_of(model).close)
        wait_until(has_ended)

    with pytest.raises(RanksEnded, match="signal 9" if ending == "a kill" else "have ended"):
        leader_of(model).call(int, here=meanwhile)
    assert (new_children(), torch.distributed.is_initialized()) == ([], False)


def test_a_model_that_has_lost_its_ranks_frees_its_memory_before_the_next_load(monkeypatch):
    model = AutoModelForCausalLM.from_pretrained(MODEL_FOLDER, devices=2)
    leader_of(model).close()
    gc.collect()  # so that it is among the oldest objects, like a model that has been in use
    decoder = weakref.ref(model.get_decoder())
    del model
    monkeypatch.setattr("kimi_hf.parallel.mirrored_model.start_ranks", lambda *_: decoder())
    assert load_on_devices(2, int) is None


def test_two_ranks_give_one_reply(tmp_path):
    picture = draw_picture(random.Random(7))
    picture.image.save(file := tmp_path / "${local_rank}.png")  # the launcher would fill that in
    question = "generate", str(MODEL_FOLDER), "--image", str(file), "What shape is it?", "--temperature", "0"
    run = command(*question, "--devices", "2", "--expert-offload", "cpu")
    assert (run.returncode, run.stdout) == (0, f"It is a {picture.shape}.\n"), run.stderr
    assert run.stderr.count(f"I see a {picture.colour} {picture.shape}.") == 1


def test_a_ranks_error_is_one_line():
    run = command("generate", str(MODEL_FOLDER), "Hello", "--devices", "2", "--expert-cache", "1")
    assert (run.returncode, run.stdout) == (1, "")
    assert "must hold two experts" in run.stderr.splitlines()[-1]
    assert "Traceback" not in run.stderr


@pytest.mark.parametrize(("count", "message"), [(1, "2 or more"), (4000, "this host shows"), (5, "shared equally")])
def test_a_count_that_cannot_work_starts_nothing(count, message, capsys, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 8)
    assert main(["generate", str(MODEL_FOLDER), "Hello", "--devices", str(count)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
