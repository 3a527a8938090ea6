"""The `kimi-hf` command. Each sub-command is a module with `add_arguments` and `run`; its docstring is its help."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import convert, demo, doctor, generate, overlay, plan, publish_kernels, verify

_COMMANDS = (convert, demo, doctor, generate, overlay, plan, publish_kernels, verify)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See `{self.prog} --help`\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="kimi-hf", description="Kimi K3 in transformers.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in _COMMANDS:
        command = commands.add_parser(
            module.__name__.rpartition(".")[2].replace("_", "-"), help=module.__doc__, description=module.__doc__
        )
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments) or 0
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        if sys.flags.dev_mode:  # PYTHONDEVMODE=1 shows the traceback
            raise
        foreseen = isinstance(error, OSError | ValueError | RuntimeError)
        message = str(error) if foreseen else f"{type(error).__name__}: {error}"
        print(f"kimi-hf: {' '.join(message.split())}", file=sys.stderr)
        return 1
