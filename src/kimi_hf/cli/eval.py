"""Run lm-eval, with the models `kimi` and `kimi-completions`, which keep reasoning and markers from its scorers."""

import argparse
import importlib.util
import sys


def run(arguments: argparse.Namespace) -> None:
    if importlib.util.find_spec("lm_eval") is None:
        raise RuntimeError("Evaluating needs lm-eval: pip install 'kimi-hf[eval]'")
    from lm_eval.__main__ import cli_evaluate

    from . import lm_eval_models  # noqa: F401 - registers them

    given, sys.argv = sys.argv, ["kimi-hf eval", *arguments.words]
    try:
        cli_evaluate()
    finally:
        sys.argv = given
