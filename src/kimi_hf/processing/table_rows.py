"""Gives a row of a Parquet or Arrow table back as it was written.

A table has one type for a whole column. So each object gains the keys of all the others, as nulls, and an integer turns
into a float if another row has one there. A call of `dial(person)` would gain the arguments of every other tool.
"""

import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any


def as_written(
    row: Mapping[str, Any], features: Mapping[str, Any], *, decoded: bool = False, keep_gaps: bool = False
) -> dict[str, Any]:
    """`features` are the table's. JSON in it is exact, and is still text unless the row is `decoded`."""
    required = _required_nulls(row.get("tools"))

    def restore(value: Any, feature: Any, key: str, nulls: Collection[str] = ()) -> Any:
        if type(feature).__name__ == "Json":
            return value if decoded else _from_json(value, key)
        if isinstance(value, list):
            return [restore(item, getattr(feature, "feature", None), key) for item in value]
        if isinstance(value, Mapping):
            inner = feature if isinstance(feature, Mapping) else {}
            nulls = ("default",) if _allows_null(value) else nulls
            of_call = required.get(str(value.get("name")), ())
            return {
                name: restore(item, inner.get(name), name, of_call if name == "arguments" else ())
                for name, item in value.items()
                if item is not None or name in nulls or keep_gaps
            }
        is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        return int(value) if is_whole and not keep_gaps else value  # valid under any schema that allows the float

    return {name: restore(value, features.get(name), name) for name, value in row.items()}


def shows_gaps(messages: Any, tools: Any) -> bool:
    """Tells whether a record has been through a table, by nulls that nobody would write."""
    chat = [x for x in messages if isinstance(x, Mapping)] if isinstance(messages, list) else []
    calls = any(x.get("role") == "user" and x.get("tool_calls", ()) is None for x in chat)
    return calls or any(None in _properties(function).values() for function in _functions(tools))


def has_gaps(feature: Any, key: str) -> bool:
    """Tells whether a table's column has objects of which the prompt would show the nulls."""
    if hasattr(feature, "feature"):
        return has_gaps(feature.feature, key)
    if not isinstance(feature, Mapping):
        return False
    return key in ("arguments", "tools", "chat_template_kwargs") or any(has_gaps(feature[x], x) for x in feature)


def _from_json(text: Any, key: str) -> Any:
    """The datasets library rounds floats as it reads JSON, and stores a text that is valid JSON without quotes."""
    if not isinstance(text, str):
        return text
    with suppress(ValueError):
        value = json.loads(text)
        are_parts = isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)
        if key != "content" or isinstance(value, str) or are_parts:
            return value
    return text


def _required_nulls(tools: Any) -> dict[str, list[str]]:
    """By each tool's name, the arguments that a call must have and that may be null. Such a null is no gap."""
    return {
        str(function.get("name")): [
            name
            for name, schema in _properties(function).items()
            if isinstance(names := function["parameters"].get("required"), list)
            and name in names
            and _allows_null(schema)
        ]
        for function in _functions(tools)
    }


def _functions(tools: Any) -> list[Mapping[str, Any]]:
    tools = _from_json(tools, "tools")
    listed = (_from_json(tool, "tools") for tool in (tools if isinstance(tools, list) else ()))
    functions = (tool.get("function") or tool for tool in listed if isinstance(tool, Mapping))
    return [function for function in functions if isinstance(function, Mapping)]


def _properties(function: Mapping[str, Any]) -> Mapping[str, Any]:
    parameters = function.get("parameters")
    properties = parameters.get("properties") if isinstance(parameters, Mapping) else None
    return properties if isinstance(properties, Mapping) else {}


def _allows_null(schema: Any) -> bool:
    if not isinstance(schema, Mapping):
        return False
    kinds, members = schema.get("type"), schema.get("anyOf")
    named = "null" in (kinds if isinstance(kinds, list) else [kinds])
    return named or (isinstance(members, list) and any(map(_allows_null, members)))
