"""The shell commands of the README and docs/ run in this process, in the order of their page, on the toy.

`NOT_RUN` names each kind that cannot, with the reason and what is checked instead. Any other command fails the test.
"""

import argparse
import io
import os
import re
import runpy
import shlex
import shutil
import socket
import subprocess
import sys
import threading
import tomllib
from contextlib import ExitStack, contextmanager
from functools import partialmethod
from pathlib import Path
from unittest import mock

import pytest
import yaml
from packaging.requirements import Requirement
from peft import LoraConfig, get_peft_model
from torch.distributed.run import get_args_parser as torchrun_parser

from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.integration.test_manual import PAGES
from tests.serving.servers import HELLO, Server, wait_until
from tests.support import ROOT
from tests.training.samples import demo_model, record, write_lines

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
SOURCE = "".join(path.read_text() for path in (ROOT / "src" / "kimi_hf").glob("*/*.py"))
NOT_SHELL = ("python", "json", "toml", "text")

# The toy and its files stand in for the manual's.
STAND_INS = {
    r"\bMODEL\b|(?<=[ =])(moonshotai/|/models/|\./)Kimi-K3(?![\w-])": str(MODEL_FOLDER),
    r"/models/": "models/",
    r"\bDRAFT\b": str(ROOT / "tests" / "generation" / "speculative" / "trained" / "mla"),
    r"doctor --report": f"doctor {MODEL_FOLDER} --layers 0 --report",  # at K3's widths a CPU takes minutes
    r"--keep-experts 448": "--keep-experts 4",
    r"--host 0\.0\.0\.0": "--host 127.0.0.1",
    # Each start of ranks takes 20 CPU seconds. These commands run on two in tests/cli, diagnosis, serving and training.
    r"(kimi.hf (?:doctor|finetune|serve) .*) --(?:devices|ep_size) 16": r"\1",
}
# Options that keep a run short, by a pattern for its command.
SHORTER = {
    "kimi-hf finetune": "--max_steps 1",
    "--method grpo": "--max_completion_length 4 --num_generations 2",
    "kimi-hf generate": "--max-new-tokens 4",
    "kimi-hf publish-kernels": "--dry-run",  # tests/cli/test_publish_kernels.py uploads to a mock
    "train_draft.py": "--steps 1 --batch-size 1",
}


def blocks(page):
    """Each as a list of commands. A command's further lines are indented."""
    for kind, text in re.findall(r"^ *```(\w*)\n(.*?)^ *```", page.read_text(), re.DOTALL | re.MULTILINE):
        if kind not in NOT_SHELL:
            assert kind in ("sh", "bash", "console"), f"{page.name} has a block of an unknown kind: {text}"
            lines = re.sub(r"(?:\\)?\n +", " ", text).splitlines()
            lines = [line[2:] for line in lines if line.startswith("$ ")] if kind == "console" else lines
            yield [x.strip() for line in lines for x in re.sub(r"(^|\s)#.*", "", line).split("&&") if x.strip()]


def commands(page):
    """Those in the text too. There `kimi-hf` only names a command or an option, which test_manual.py looks up."""
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    inline = re.findall(r"`((?:\w+=\S+ )?(?:python|pip|pytest|torchrun) [^`]+)`", prose)
    return [command for block in blocks(page) for command in block] + [" ".join(x.split()) for x in inline]


def check_install(words):
    for word in (word for word in words[2:] if word != "-e"):
        wanted = Requirement(re.sub(r"^\.", "kimi-hf", word))
        assert wanted.extras <= PROJECT["project"]["optional-dependencies"].keys()


def check_pytest(words):
    options, markers = argparse.ArgumentParser(), PROJECT["tool"]["pytest"]["ini_options"]["markers"]
    for name in ("-n", "-m"):
        options.add_argument(name)
    given, paths = options.parse_known_args(words[words.index("pytest") + 1 :])
    assert all((ROOT / path).exists() for path in paths)
    assert given.m in (None, *(marker.partition(":")[0] for marker in markers))


def check_module(words):
    """It is run as far as its parser, if it has one."""
    name, *arguments = words[words.index("-m") + 1 :]
    file = ROOT.joinpath(*name.split("."))
    source = (file / "__main__.py" if file.is_dir() else file.with_suffix(".py")).read_text()
    if "argparse" not in source:
        assert all(f'"{word}"' in source or word in source.partition('"""\n')[0] for word in arguments[:1])
        return

    def parse(parser, *_):
        assert parser.parse_known_args(arguments)[1] == []
        raise SystemExit(0)

    with mock.patch.object(argparse.ArgumentParser, "parse_args", parse), pytest.raises(SystemExit, match="0"):
        runpy.run_module(name, run_name="__main__")


def check_variables(words):
    """Those that are ours must be read, and an address must be the server's."""
    text = " ".join(words)
    assert all(f'"{name}"' in SOURCE for name in re.findall(r"KIMI_HF_\w+", text))
    assert set(re.findall(r"http://\S+", text)) <= {"http://127.0.0.1:8000", "http://127.0.0.1:8000/v1"}


def check_synopsis(words):
    with mock.patch("sys.stdout", io.StringIO()) as shown, pytest.raises(SystemExit, match="0"):
        main([words[1], "--help"])
    assert set(re.findall(r"--[\w-]+", " ".join(words))) <= set(re.findall(r"--[\w-]+", shown.getvalue()))


def check_torchrun(words):
    assert torchrun_parser().parse_args([word.replace("$HOST", "0") for word in words[1:]]).training_script == "run.py"


def check_handing_over(words):
    with mock.patch("os.execve") as replace_process:
        assert main(words[1:]) == 0
    _, command, environment = replace_process.call_args.args
    assert command[-1] == words[-1]
    assert Path(environment["PYTHONPATH"].split(os.pathsep)[0], "sitecustomize.py").is_file()


# By a pattern for the command: why it does not run, and what checks it besides the shell's parser.
NOT_RUN = {
    r"pip install ": ("It changes the environment. .ci/run installs the extras", check_install),
    r"python -m venv |source \.venv/": ("It makes an environment, as .ci/run does", None),
    r"docker run ": ("It needs Docker and an NPU", None),
    r"(hf|modelscope) download ": ("It fetches 1.5 TB", None),
    r"(\w+=\S+ )?pytest ": ("It is this suite", check_pytest),
    r"python -m benchmarks": ("It needs a GPU, or takes minutes", check_module),
    r"\$KIMI_HF_ASCEND_3_6_PYTHON -m ": ("It needs Huawei's compiler: see tests/ascend/test_counts.py", check_module),
    r"export ": ("It sets a variable for a later program", check_variables),
    r"(kimi|claude)$": ("It is another maker's agent: tests/serving/test_agents.py has its requests", None),
    r"kimi-hf \w+ \[": ("It is a synopsis", check_synopsis),
    r"torchrun .* run\.py ": ("tests/distributed/test_manual.py runs that script on two ranks", check_torchrun),
    r"kimi-hf run ": ("It replaces its process: tests/cli/test_finetune.py runs both forms", check_handing_over),
}


def reason_for(command):
    return next((pattern for pattern in NOT_RUN if re.match(pattern, command)), None)


def test_each_exception_is_still_needed_and_the_shell_parses_every_command():
    found = [command for page in PAGES for command in commands(page)]
    assert set(map(reason_for, found)) == {*NOT_RUN, None}
    subprocess.run(["bash", "-n"], input="\n".join(found), text=True, check=True)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The files that the manual's reader has."""
    folder, question = tmp_path_factory.mktemp("commands"), [{"role": "user", "content": "What shape is it?"}]
    for name in ("train", "chats", "data"):
        write_lines(folder / f"{name}.jsonl", [record(answer=f"Shape {index}.") for index in range(4)])
    write_lines(folder / "pairs.jsonl", [{"prompt": "Which?", "chosen": "A circle.", "rejected": "A cross."}] * 2)
    write_lines(folder / "sums.jsonl", [{"prompt": "One and two?", "answer": 3}] * 2)
    write_lines(folder / "prompts.jsonl", [{"messages": question}])
    (folder / "their_script.py").touch()
    adapted = get_peft_model(demo_model(), LoraConfig(target_modules=["o_proj"]))
    for name in ("runs/adapter", "models/adapters/tuned"):
        adapted.save_pretrained(folder / name)

    rows = write_lines(folder / "rows.jsonl", [{"question": "Hello", "answer": "Hello.", "choices": ["Red", "Hello."]}])
    shared = {"dataset_path": "json", "dataset_kwargs": {"data_files": str(rows)}, "test_split": "train"}
    for name, settings in {
        "gsm8k": {"output_type": "generate_until", "doc_to_target": "answer"},
        "mmlu": {"output_type": "multiple_choice", "doc_to_target": 1, "doc_to_choice": "choices"},
        "wikitext": {"output_type": "loglikelihood_rolling", "doc_to_target": "answer"},
    }.items():
        task = shared | settings | {"task": f"like_{name}", "doc_to_text": "question"}
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
    return folder


@contextmanager
def serving(words, port):
    """On a thread, which cannot take signals. It must answer with the name and the key that it was given."""
    closers, name = [], words[words.index("--name") + 1] if "--name" in words else str(MODEL_FOLDER)
    key = Path("keys.txt").read_text().split()[1] if "--api-keys" in words else "none"

    def serve():
        with pytest.raises(SystemExit):
            main([*words[1:], "--port", str(port)])

    with (
        mock.patch("kimi_hf.serving.lifetime.finish_replies_on_sigterm", lambda _, close: closers.append(close)),
        mock.patch("kimi_hf.cli.serve._start_log"),  # it would stay for other tests
    ):
        (thread := threading.Thread(target=serve, daemon=True)).start()
        wait_until(lambda: closers or not thread.is_alive())
    try:
        wait_until(lambda: Server(None, port, None).send(path="/health")[0] == 200)
        reply = Server(None, port, None).client(key).chat.completions.create(model=name, messages=HELLO, max_tokens=2)
        assert reply.usage.completion_tokens == 2
        with mock.patch.dict(os.environ, OPENAI_API_KEY=key):
            yield
    finally:
        closers[0]()
        thread.join()


def evaluate(words):
    """The tasks must be lm-eval's. Their data sets are on the Hub, so each is replaced by a row of its kind."""
    from lm_eval import tasks

    names = words[at := words.index("--tasks") + 1].split(",")
    assert all(Path(tasks.__file__).with_name(name).is_dir() for name in names)
    words[at] = ",".join(os.path.abspath(f"{name}.yaml") for name in names)
    without_index = partialmethod(tasks.TaskManager.__init__, include_defaults=False)  # which takes seconds
    with mock.patch.object(tasks.TaskManager, "__init__", without_index):
        assert main(words[1:]) == 0, words


class Reader:
    """Types a page's commands. A server stays up for those that follow it."""

    def __init__(self):
        self.server, self.port = ExitStack(), None

    def run(self, command):
        for pattern, replacement in STAND_INS.items():
            command = re.sub(pattern, replacement, command)
        if command.startswith("echo "):
            return subprocess.run(["bash", "-ec", command], check=True)
        if command.startswith("torchrun "):
            given = torchrun_parser().parse_args(shlex.split(command)[1:])
            assert (given.module, given.training_script) == (True, "kimi_hf")
            command = shlex.join(["kimi-hf", *given.training_script_args])
        command += "".join(f" {options}" for pattern, options in SHORTER.items() if pattern in command)
        words = shlex.split(command.replace(":8000", f":{self.port}"))
        if words[0] == "python":
            return self.run_script(ROOT / words[1], [word.replace("[OUT]", "OUT") for word in words[2:]])
        assert words[0] == "kimi-hf", f"Run `{command}` here, or give the reason in NOT_RUN"
        if words[1] == "serve":
            self.server.close()
            with socket.create_server(("127.0.0.1", 0)) as free:
                self.port = free.getsockname()[1]
            return self.server.enter_context(serving(words, self.port))
        if words[1] == "eval":
            return evaluate(words)
        with mock.patch("sys.stdin", io.StringIO("Hello\n")):
            assert main(words[1:]) == 0, command
        return None

    def run_script(self, file, arguments):
        """Each writes the folder OUT, which the kernels' builder takes in place of the package's."""
        shutil.rmtree("OUT", ignore_errors=True)
        with (
            mock.patch("sys.argv", [str(file), *(arguments or ["OUT"])]),
            mock.patch("sys.path", [str(file.parent), *sys.path]),
        ):
            runpy.run_path(str(file), run_name="__main__")
        assert any(Path("OUT").iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)], ids=lambda page: page.name)
def test_the_commands_run(page, inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(inputs, tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("KIMI_HF_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with (reader := Reader()).server:
        for command in commands(page):
            if (pattern := reason_for(command)) is None:
                reader.run(command)
            elif (check := NOT_RUN[pattern][1]) is not None:
                check(shlex.split(command.partition(" > ")[0]))
