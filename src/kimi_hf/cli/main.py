"""The `kimi-hf` command. Each sub-command is a module with `run` and, as a rule, `add_arguments`."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from ..parallel.mirror import closing_new_ranks
from ..terminal import plain
from . import (
    chat,
    convert,
    demo,
    doctor,
    eval,
    finetune,
    generate,
    overlay,
    plan,
    profile,
    publish_kernels,
    run,
    serve,
    verify,
)

_COMMANDS = (
    *(chat, convert, demo, doctor, eval, finetune, generate),
    *(overlay, plan, profile, publish_kernels, run, serve, verify),
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {plain(message)}. See `{self.prog} --help`\n")


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    parser = _Parser(prog="kimi-hf", description="Kimi K3 in transformers.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        name = module.__name__.rpartition(".")[2].replace("_", "-")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        command.set_defaults(run=module.run)
        if hasattr(module, "add_arguments"):
            module.add_arguments(command)
        elif argv[:1] == [name]:  # it reads its own arguments
            command.set_defaults(words=argv[1:])
            argv = argv[:1]
    arguments = parser.parse_args(argv)
    try:
        with closing_new_ranks():
            return arguments.run(arguments) or 0
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if sys.flags.dev_mode:  # PYTHONDEVMODE=1 shows the traceback
            raise
        foreseen = isinstance(error, OSError | ValueError | RuntimeError)
        message = str(error) if foreseen else f"{type(error).__name__}: {error}"
        lines = message.strip().split("\n") if hasattr(arguments, "words") else [message]  # a line for each bad record
        print(*(plain(f"kimi-hf: {' '.join(line.split())}") for line in lines), sep="\n", file=sys.stderr)
        return 1
