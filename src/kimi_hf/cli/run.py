"""Run a script, a module or a command with the classes registered, in its child processes too."""

import argparse
import os
import shutil
import sys
from pathlib import Path

_USAGE = "usage: kimi-hf run (SCRIPT | -m MODULE | COMMAND) [ARGUMENT ...]"


def run(arguments: argparse.Namespace) -> None:
    words = arguments.words
    if words[:1] in (["-h"], ["--help"]):
        return print(f"{_USAGE}\n\n{__doc__}")
    if not words or words == ["-m"]:
        raise ValueError(_USAGE)
    beside_python = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)])
    if words[0] == "-m" or (words[0].endswith(".py") and os.path.isfile(words[0])):
        command = [sys.executable, *words]
    elif (program := shutil.which(words[0], path=beside_python)) is not None:
        command = [program, *words[1:]]
    else:
        raise FileNotFoundError(f"{words[0]} is neither a Python script nor a command")
    paths = filter(None, [str(Path(__file__).parents[1] / "upstream" / "startup"), os.environ.get("PYTHONPATH")])
    os.execve(command[0], command, os.environ | {"PYTHONPATH": os.pathsep.join(paths)})
