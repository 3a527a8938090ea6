"""`kimi-hf generate --input`."""

import json
import os
import threading
from unittest.mock import Mock

import pytest

from kimi_hf.cli import generate
from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.parallel.supervisor import RanksEnded
from kimi_hf.serving.engine import Engine
from tests.serving.servers import PICTURES

QUESTION = "What is in the picture?"


def run(file, *options):
    return main(["generate", str(MODEL_FOLDER), "--input", str(file), "--temperature=0", "--thinking=off", *options])


def answers(file):
    return {x["line"]: x for x in map(json.loads, file.with_suffix(".answers.jsonl").read_text().splitlines())}


@pytest.fixture
def file(tmp_path):
    for number in range(3):
        PICTURES[number].image.save(tmp_path / f"{number}.png")
    lines = [json.dumps({"id": f"p{n}", "prompt": QUESTION, "images": [f"{n}.png"]}) for n in range(3)]
    lines += ["", json.dumps({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2})]
    (file := tmp_path / "prompts.jsonl").write_text("\r\n".join(lines), "utf-8-sig")
    return file


def test_each_line_gets_the_answer_that_it_gets_alone(file, capsys):
    assert run(file) == 0
    found = answers(file)
    assert (sorted(found), found[2]["id"], found[5]["finish_reason"]) == ([1, 2, 3, 5], "p1", "length")
    capsys.readouterr()
    main(
        [
            "generate",
            str(MODEL_FOLDER),
            QUESTION,
            f"--image={file.parent / '1.png'}",
            "--temperature=0",
            "--thinking=off",
        ]
    )
    assert capsys.readouterr().out == found[2]["message"]["content"] + "\n"


def test_it_resumes_after_a_kill_and_loads_nothing_when_all_is_done(file, monkeypatch):
    run(file)
    whole, output = answers(file), file.with_suffix(".answers.jsonl")
    first, second, *_ = output.read_text().splitlines(keepends=True)
    output.write_text(first.replace('"stop"', '"kept"').replace('"length"', '"kept"') + second[:30])
    assert run(file) == 0
    kept = json.loads(first)["line"]
    assert answers(file) == whole | {kept: whole[kept] | {"finish_reason": "kept"}}
    monkeypatch.setattr(generate, "load_model", None)
    assert run(file) == 0


def test_bad_lines_are_named_and_fail_alone(file, capsys):
    bad = {"{": "not JSON", "3": "either `prompt`", '{"prompt": "a", "images": ["../x.png"]}': "no file inside"}
    bad['{"prompt": "a", "\\u001b[31m": 1}'] = "\\x1b[31m"
    file.write_text("\n".join(['"Hello"', *bad]))
    assert run(file) == 1
    errors = capsys.readouterr().err.splitlines()
    assert all(any(f"line {n}: " in x and cause in x for x in errors) for n, cause in enumerate(bad.values(), 2))
    assert list(answers(file)) == [1]


def test_answers_follow_their_prompts_when_a_bad_line_is_deleted(file):
    file.write_text('{\n{"id": "a", "prompt": "Hello"}')
    assert run(file) == 1
    file.write_text('{"id": "a", "prompt": "Hello"}\n{"id": "b", "prompt": "Hello"}')
    assert run(file) == 0
    assert {line: x["id"] for line, x in answers(file).items()} == {1: "a", 2: "b"}


def test_a_pipe_is_refused_and_not_passed_as_answered(tmp_path, capsys):
    reading, writing = os.pipe()
    with open(reading):
        with open(writing, "w") as pipe:
            pipe.write('"Hello"')
        assert run(f"/dev/fd/{reading}", f"--output={tmp_path / 'answers'}") == 1
    assert "not a pipe" in capsys.readouterr().err


def test_no_other_file_is_overwritten_or_mixed_into(file, capsys):
    before = file.read_bytes()
    assert (run(file, f"--output={file}"), file.read_bytes()) == (1, before)
    assert (run(file, "--max-new-tokens=2"), run(file, "--max-new-tokens=3")) == (0, 1)
    assert "Name another --output" in capsys.readouterr().err


@pytest.mark.parametrize("comes", ["before", "after"])
def test_ranks_that_end_are_the_one_error_and_finished_answers_are_kept(comes, file, monkeypatch, capsys):
    """The second prompt comes before or after their end, which follows the first answer."""

    class Dying(Engine):
        def submit(self, job):
            if (is_second := job.work.max_new_tokens > 1) and comes == "after":
                due.set()
                ended.wait()
            super().submit(job)
            if is_second:
                due.set()

        def run(self):
            due.wait()
            try:
                super().run()
            finally:
                ended.set()
                closed.wait(0.2)  # so that the reader gets its events while this thread still runs

        def close(self):
            closed.set()
            super().close()

    due, ended, closed = (threading.Event() for _ in range(3))
    monkeypatch.setattr(generate, "Engine", Dying)
    monkeypatch.setattr("kimi_hf.serving.engine.check_ranks", Mock(side_effect=RanksEnded("A rank has died")))
    file.write_text('{"prompt": "Hello", "max_tokens": 1}\n{"prompt": "Hello", "ignore_eos": true}')
    assert run(file) == 1
    errors = [x for x in capsys.readouterr().err.splitlines() if "died" in x or x.startswith("kimi-hf")]
    assert (errors, list(answers(file))) == (["kimi-hf: A rank has died"], [1])
