"""GRPO's reward functions: the exact answer, and those in a user's file."""

import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from fractions import Fraction
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from .layouts import as_text, is_answer

Reward = Callable[..., Any]

# TRL passes these to every function, beside the columns of the data.
FROM_TRL = ("prompts", "completions", "completion_ids", "trainer_state", "log_extra", "log_metric")
_MARKED = re.compile(
    r"<answer>((?s:.*?))</answer>|^####(.*)|"
    r"(?i:\banswer(?: is\b:?|\**:)|答案(?:[是为][:：]?|[:：]))[\s*]*+(?!<answer>|####)(.*)",
    re.M,
)
_TYPESETTING = re.compile(r"\\(?:text|textbf|mathrm|mathbf)\{([^{}]*)\}|\{(,)\}|\\[()\[\]$!,]|\\(?:left|right)\b")
_MODULE_PREFIX = "kimi_hf_rewards_"
_NUMBER = re.compile(r"[+-]?(?:\d{1,3}(?:,\d{3}){1,20}|\d{0,100})(?:\.\d{1,100}|/\d{1,100})?")
_LONGEST_ANSWER = 100_000  # characters, at the end of a text, in which its final answer is looked for


def exact_answer(completions: list[list[dict[str, Any]]], answer: list[Any], **_: Any) -> list[float]:
    """Gives 1 for a completion whose final answer is the record's, or one of its list, and otherwise 0."""
    said = (final_answer(turns[-1].get("content") or "") for turns in completions)
    return [float(x in accepted_answers(right)) for x, right in zip(said, answer, strict=True)]


def accepted_answers(right: Any) -> set[str | Fraction]:
    """Gives the final answers in a text, a number, an assistant's message, or a list of those, and in nothing else."""
    listed = (x.get("content") if is_answer(x) else x for x in (right if isinstance(right, list) else [right]))
    texts = (str(as_text(x)) for x in listed if x is not None and not isinstance(x, Mapping | list))
    return {final_answer(text.rpartition("</think>")[2]) for text in texts} - {""}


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
    text = re.sub(r"\\[dt]frac", r"\\frac", _TYPESETTING.sub(r"\1\2", text))
    text = " ".join(text.casefold().split()).rstrip(".。").strip("*$ ").rstrip(".。")
    text = re.sub(r"\\frac\{(\d+)\}\{(\d+)\}", r" \1/\2", text)  # apart from a whole number before it
    text = re.sub(r"(?<!\w) | (?!\w)", "", text)
    if _NUMBER.fullmatch(text):
        with suppress(ValueError, ZeroDivisionError):
            return Fraction(text.replace(",", ""))
    return text


def with_unanswered_last(
    rewards: torch.Tensor, weights: torch.Tensor, answered: list[bool], group: int
) -> torch.Tensor:
    """Lowers the rewards, [completions, functions], of those with no answer to the worst of their group's answers.

    A function that rewards brevity or safety would prefer an empty text, and so teach the model to reason for ever.
    """
    signs = torch.where(weights < 0, -1, 1).to(rewards.device)
    gains = (rewards * signs).view(-1, group, len(signs))
    finished = torch.tensor(answered, device=rewards.device).view(-1, group, 1)
    worst = gains.masked_fill(~finished | gains.isnan(), torch.inf).amin(1, keepdim=True)
    return torch.where(finished, gains, gains.minimum(worst)).flatten(0, 1) * signs


@contextmanager
def locating_errors() -> Iterator[None]:
    """Adds the file and line to an error in a user's reward function, since the command shows no traceback."""
    try:
        yield
    except Exception as error:
        for frame, line in reversed([*traceback.walk_tb(error.__traceback__)]):
            if frame.f_globals.get("__name__", "").startswith(_MODULE_PREFIX):
                raise RuntimeError(f"{frame.f_code.co_filename}:{line}: {type(error).__name__}: {error}") from error
        raise


def load_rewards(names: Sequence[str]) -> list[Reward]:
    """Loads each of `exact_answer`, FILE.py:FUNCTION, or FILE.py for all of its functions that take `completions`."""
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
    """Gives the columns that a reward function names, and for each whether it is required."""
    named = (
        x for x in inspect.signature(reward).parameters.values() if x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)
    )
    return {x.name: x.default is x.empty for x in named if x.name not in FROM_TRL}


def _scores_completions(function: Reward) -> bool:
    return bool(inspect.signature(function).parameters.keys() & {"completions", "completion_ids"})


@cache
def _module(file: Path, source: bytes) -> ModuleType:
    """Runs a file once for each `source` that it has had. It may import the modules beside it, as a script may."""
    spec: Any = importlib.util.spec_from_file_location(_MODULE_PREFIX + file.stem, file)
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    sys.path.append(str(file.parent))
    with locating_errors():
        exec(compile(source, file, "exec"), vars(module))
    return module
