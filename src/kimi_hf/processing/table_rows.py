"""Gives a row of a Parquet or Arrow table back as it was written.

A table has one type for a whole column. So each object gains the keys of all the others, as nulls, and an integer turns
into a float if another row has one there. A call of `dial(person)` would gain the arguments of every other tool.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

_BRANCHES = ("anyOf", "oneOf", "allOf")


def as_written(
    row: Mapping[str, Any], features: Mapping[str, Any], *, decoded: bool = False, keep_gaps: bool = False
) -> dict[str, Any]:
    """Removes a row's gaps, the nulls that its table added, and raises ValueError for a null that may have been meant.

    `features` are the table's. JSON in it is exact, and is still text unless the row is `decoded`.
    """
    parameters = {str(x.get("name")): x.get("parameters") for x in _functions(row.get("tools"))}

    def restore(value: Any, feature: Any, key: str, schemas: _Schemas) -> Any:
        if type(feature).__name__ == "Json":
            return value if decoded else _from_json(value, key)
        if isinstance(value, list):
            items = schemas.of_items()
            return [restore(item, getattr(feature, "feature", None), key, items) for item in value]
        if isinstance(value, Mapping):
            inner = feature if isinstance(feature, Mapping) else {}
            called = None if schemas.root else parameters.get(str(value.get("name")))
            of_call = {"arguments": _Schemas(called, [called])} if called else {}
            return {
                name: restore(item, inner.get(name), name, of_call.get(name) or schemas.of_member(name))
                for name, item in value.items()
                if item is not None or keep_gaps or (name == "default" and _names_null([value])) or schemas.keeps(name)
            }
        is_whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        return int(value) if is_whole and not keep_gaps else value  # valid under any schema that allows the float

    return {name: restore(value, features.get(name), name, _Schemas(None, [])) for name, value in row.items()}


class _Schemas:
    """The parts of a tool's `parameters` that describe one value of a call, with their references and branches."""

    def __init__(self, root: Any, given: Iterable[Any]) -> None:
        self.root, self.parts = root, list[Mapping[str, Any]]()
        waiting = list(given)
        while waiting:
            if isinstance(part := waiting.pop(), Mapping) and all(part is not other for other in self.parts):
                self.parts.append(part)
                waiting += [self._target(part.get("$ref")), *(x for key in _BRANCHES for x in _listed(part.get(key)))]

    def _target(self, reference: Any) -> Any:
        target = self.root if str(reference).startswith("#") else None
        for step in str(reference).split("/")[1:]:
            target = target.get(step) if isinstance(target, Mapping) else None
        return target

    def of_items(self) -> "_Schemas":
        return _Schemas(self.root, (part.get("items") for part in self.parts))

    def of_member(self, name: str) -> "_Schemas":
        return _Schemas(self.root, (_properties(part).get(name) for part in self.parts))

    def keeps(self, name: str) -> bool:
        """Says whether this object's null under `name` was really written. One that repeats a default is dropped."""
        member = self.of_member(name).parts
        objects = [part for part in self.parts if _properties(part) or part.get("required")]
        if objects and all(name in _listed(part.get("required")) for part in objects):
            return _names_null(member) or all(part.get(key) is None for part in member for key in ("type", "enum"))
        if _names_null(member) and not any(part.get("default", ...) is None for part in member):
            raise ValueError(
                f"A call's `{name:.60}` may be null or left out, and a table's column cannot tell which it was. Store "
                '`arguments` as JSON text, use JSONL, or if both mean the same, give its schema `"default": null`.'
            )
        return False


def shows_gaps(messages: Any, tools: Any) -> bool:
    """Says whether a record has been through a table, by nulls that nobody would write."""
    chat = [x for x in messages if isinstance(x, Mapping)] if isinstance(messages, list) else []
    calls = any(x.get("role") == "user" and x.get("tool_calls", ()) is None for x in chat)
    return calls or any(None in _properties(function.get("parameters")).values() for function in _functions(tools))


def has_gaps(feature: Any, key: str) -> bool:
    """Says whether a table's column has objects of which the prompt would show the nulls."""
    if hasattr(feature, "feature"):
        return has_gaps(feature.feature, key)
    if not isinstance(feature, Mapping):
        return False
    return key in ("arguments", "tools", "chat_template_kwargs") or any(has_gaps(feature[x], x) for x in feature)


def _from_json(text: Any, key: str) -> Any:
    """Decodes a value that may be JSON text. As `content`, only a string or a list of parts is decoded.

    The datasets library rounds floats as it reads JSON, and stores a text that is valid JSON without quotes.
    """
    if not isinstance(text, str):
        return text
    with suppress(ValueError):
        value = json.loads(text)
        are_parts = isinstance(value, list) and all(isinstance(part, dict) and "type" in part for part in value)
        if key != "content" or isinstance(value, str) or are_parts:
            return value
    return text


def _functions(tools: Any) -> list[Mapping[str, Any]]:
    tools = _from_json(tools, "tools")
    listed = (_from_json(tool, "tools") for tool in (tools if isinstance(tools, list) else ()))
    functions = (tool.get("function") or tool for tool in listed if isinstance(tool, Mapping))
    return [function for function in functions if isinstance(function, Mapping)]


def _properties(schema: Any) -> Mapping[str, Any]:
    properties = schema.get("properties") if isinstance(schema, Mapping) else None
    return properties if isinstance(properties, Mapping) else {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _names_null(schemas: Iterable[Any]) -> bool:
    """Says whether one of the schemas, or of their branches, explicitly allows null."""
    return any(
        "null" in (part.get("type"), *_listed(part.get("type"))) or None in _listed(part.get("enum"))
        for part in _Schemas(None, schemas).parts
    )
