"""Checks of a request's fields, whose errors name the field."""

import json
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple, NoReturn


class BadRequest(ValueError):
    code: str | None = None

    def __init__(self, field: str, problem: str, status: int = 400) -> None:
        super().__init__(f"`{field}` {problem}")
        self.field, self.status = field, status


class Refusal(NamedTuple):
    """What a client is told of an error, in the form of its API."""

    status: int
    message: str
    field: str | None = None
    code: str | None = None


def parse_json(text: str) -> Any:
    """Parses JSON, and raises ValueError for all that is not JSON, even where Python would read it."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(f"{constant} is no number")

    try:
        return json.loads(text, parse_constant=refuse)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def refuse_others(given: Mapping[str, Any], known: Collection[str], prefix: str = "") -> None:
    for key, value in given.items():
        if key not in known and value is not None:
            raise BadRequest(f"{prefix}{key:.100}", "is not implemented")


def typed(body: Mapping[str, Any], name: str, kind: type) -> Any:
    if (value := body.get(name)) is not None and type(value) is not kind:
        raise BadRequest(name, f"must be of type {kind.__name__}")
    return value


def number(body: Mapping[str, Any], name: str, low: float, high: float, kind: type = float) -> Any:
    if (value := body.get(name)) is not None and (type(value) not in (int, kind) or not low <= value <= high):
        raise BadRequest(name, f"must be {'an integer' if kind is int else 'a number'} from {low} to {high}")
    return value
