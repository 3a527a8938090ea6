"""`kimi-hf generate --devices`, on gloo."""

import os
import random
import subprocess
import sys

import pytest

from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER, draw_picture

pytestmark = pytest.mark.slow


def command(*arguments):
    program = [sys.executable, "-c", "import sys; from kimi_hf.cli.main import main; sys.exit(main())"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    return subprocess.run([*program, *arguments], env=environment, capture_output=True, text=True, timeout=200)


def test_two_ranks_give_one_reply(tmp_path):
    picture = draw_picture(random.Random(7))
    picture.image.save(file := tmp_path / "${local_rank}.png")  # the launcher would fill that in
    question = "generate", str(MODEL_FOLDER), "--image", str(file), "What shape is it?"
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
