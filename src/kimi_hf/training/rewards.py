"""GRPO's reward functions: the exact answer, and those in a user's file."""

import importlib.util
import inspect
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from fractions import Fraction
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from .layouts import as_text

Reward = Callable[..., Any]

# TRL passes these to every function, beside the columns of the data.
FROM_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_MARKED = re.compile(
    r"<answer>((?s:.*?))</answer>|^####(.*)|(?i:\banswer(?: is\b:?|\**:)|答案(?:[是为][:：]?|[:：]))(.*)", re.M
)
_NUMBER = re.compile(r"[+-]?(?:\d{1,3}(?:,\d{3}){1,20}|\d{0,100})(?:\.\d{1,100}|/\d{1,100})?")
_LONGEST_ANSWER = 100_000  # characters, at the end of a text, in which its final answer is looked for


def exact_answer(completions: list[list[dict[str, Any]]], answer: list[Any], **_: Any) -> list[float]:
    """Gives 1 for a completion whose final answer is the record's, or one of its list, and otherwise 0."""
    rewards = []
    for turns, right in zip(completions, answer, strict=True):
        accepted = {final_answer(str(as_text(x))) for x in (right if isinstance(right, list) else [right])}
        rewards.append(float(final_answer(turns[-1].get("content") or "") in accepted - {""}))
    return rewards


def final_answer(text: str) -> str | Fraction:
    r"""Takes the last `\boxed{}`, or else the last marked answer, or else the whole text. Numbers count by value."""
    if r"\boxed{" in (text := text[-_LONGEST_ANSWER:]):
        text, depth = text.rpartition(r"\boxed{")[2], 1
        for at, character in enumerate(text):
            if not (depth := depth + (character == "{") - (character == "}")):
                text = text[:at]
                break
    elif marked := [found for groups in _MARKED.findall(text) if (found := "".join(groups).strip(" *"))]:
        text = marked[-1]
    text = " ".join(text.casefold().split()).rstrip(".。").strip("*$ ").rstrip(".。")
    text = re.sub(r"\\[dt]?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
    if _NUMBER.fullmatch(text):
        with suppress(ValueError, ZeroDivisionError):
            return Fraction(text.replace(",", ""))
    return text


def load_rewards(names: Sequence[str]) -> list[Reward]:
    """Each name is `exact_answer`, FILE.py:FUNCTION, or FILE.py for all of its functions that take `completions`."""
    rewards: list[Reward] = []
    for name in names:
        if name == exact_answer.__name__:
            rewards.append(exact_answer)
            continue
        if not (match := re.fullmatch(r"(.+\.py)(?::(\w+))?", name)):
            raise ValueError(f"--reward_funcs has {name}, and takes exact_answer, FILE.py or FILE.py:FUNCTION")
        module = _module(Path(match[1]).resolve(), Path(match[1]).read_bytes())
        functions = {key: x for key, x in inspect.getmembers(module, inspect.isfunction) if _scores_completions(x)}
        own = [x for key, x in functions.items() if x.__module__ == module.__name__ and not key.startswith("_")]
        own.sort(key=lambda function: inspect.unwrap(function).__code__.co_firstlineno)
        if not (found := [functions[match[2]]] if match[2] in functions else [] if match[2] else own):
            raise ValueError(f"{match[1]} has no function {match[2] + ' ' if match[2] else ''}that takes `completions`")
        rewards += found
    for reward in rewards:
        if not any(x.kind is x.VAR_KEYWORD for x in inspect.signature(reward).parameters.values()):
            raise ValueError(f"The reward function {reward.__name__} must take `**kwargs`, for the other columns")
    return rewards


def columns_for(reward: Reward) -> dict[str, bool]:
    """The columns that a function names, and whether it has no default for each."""
    named = (
        x for x in inspect.signature(reward).parameters.values() if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)
    )
    return {x.name: x.default is x.empty for x in named if x.name not in FROM_TRL}


def _scores_completions(function: Reward) -> bool:
    return bool(inspect.signature(function).parameters.keys() & {"completions", "completion_ids"})


@cache
def _module(file: Path, source: bytes) -> ModuleType:
    """Runs a file once for each `source` that it has had. It may import the modules beside it, as a script may."""
    spec: Any = importlib.util.spec_from_file_location(f"kimi_hf_rewards_{file.stem}", file)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))
    exec(compile(source, file, "exec"), vars(module))
    return module
