"""The part of K2.5's prompt that Moonshot's tokenizer does in Python, and what training needs of its template."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...processing.requests import template_variables

_WORDS = {"string": "string", "number": "number", "integer": "number", "boolean": "boolean", "null": "null"}
_IN_UNIONS = _WORDS | {"object": "{}", "array": "Array<any>"}
_VALUES: dict[str, Any] = {"string": str, "number": int | float, "integer": int, "boolean": bool}
_BOUNDS = ("maximum", "minimum")
_CONSTRAINTS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": _BOUNDS,
    "integer": _BOUNDS,
    "array": ("maxItems", "minItems"),
}
_INDENT = "  "


def sorted_keys(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: sorted_keys(value[key]) for key in sorted(value)}
    return [sorted_keys(item) for item in value] if isinstance(value, list | tuple) else value


def declare_tools(tools: Sequence[Mapping[str, Any]]) -> str | None:
    """Writes tools, whose keys are sorted, as TypeScript.

    It gives None if a schema has no such form, and the template then writes them all as JSON.
    """
    try:
        functions = [_Function(tool["function"]).text() for tool in tools if tool.get("type") == "function"]
    except (AttributeError, KeyError, TypeError, ValueError):
        return None
    return "# Tools\n\n## functions\nnamespace functions {\n" + "\n".join(functions) + "\n}\n" if functions else None


class _Function:
    def __init__(self, function: Mapping[str, Any]) -> None:
        self.function, self.parameters = function, function.get("parameters") or {}
        self.definitions: dict[str, Any] = {}
        self.recursive = False

    def text(self) -> str:
        parameters, lines = self._object(self.parameters, ""), []
        if self.recursive:  # this interface lists its properties by name alone
            members = self._members(self.parameters, sorted(self.parameters.get("properties", {})), _INDENT)
            lines, parameters = [f"interface parameters {_braced(members, '')}"], "parameters"
        while waiting := sorted(name for name, schema in self.definitions.items() if not isinstance(schema, str)):
            schema = self.definitions[name := waiting[0]]
            self.definitions[name] = f"{_comments(schema, '', False)}interface {name} {self._type(schema, '')}"
        lines += [self.definitions[name] for name in sorted(self.definitions)]
        description = _commented(self.function.get("description"), "")
        lines.append(f"{description}type {self.function['name']} = (_: {parameters}) => any;")
        return "\n".join(lines)

    def _type(self, schema: Any, indent: str) -> str:
        if isinstance(schema, bool) or schema == {}:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(member, indent) for member in schema["anyOf"])
        if "enum" in schema:
            return _enumeration(schema)
        if isinstance(kind := schema["type"], list):
            return " | ".join(_IN_UNIONS[member] for member in kind)
        if kind == "object":
            return self._object(schema, indent)
        if kind != "array":
            return _WORDS[kind]
        items, inner = schema.get("items") or {}, indent + _INDENT
        if comments := _comments(items, inner):
            return f"Array<\n{comments}{inner}{self._type(items, inner)}\n{indent}>"
        return f"Array<{self._type(items, indent)}>"

    def _reference(self, target: str) -> str:
        if target == "#":
            self.recursive = True
            return "parameters"
        if (name := target.removeprefix("#/$defs/")) == target or name not in self.definitions:
            raise ValueError(target)
        return name

    def _object(self, schema: Mapping[str, Any], indent: str) -> str:
        self.definitions = {**schema.get("$defs", {}), **self.definitions}
        required, inner = schema.get("required", ()), indent + _INDENT
        members = self._members(schema, sorted(schema.get("properties", {}), key=lambda x: x not in required), inner)
        if (others := schema.get("additionalProperties")) is not None:
            members.append(f"{inner}[k: string]: {'never' if others is False else self._type(others, inner)}")
        return _braced(members, indent)

    def _members(self, schema: Mapping[str, Any], names: list[str], indent: str) -> list[str]:
        members = []
        for name in names:
            member, mark = schema["properties"][name], "" if name in schema.get("required", ()) else "?"
            lead = _comments(member, indent) + _default(member, indent)
            members.append(f"{lead}{indent}{name}{mark}: {self._type(member, indent)}")
        return members


def _braced(members: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(members) + f"\n{indent}}}" if members else "{}"


def _enumeration(schema: Mapping[str, Any]) -> str:
    kinds = kind if isinstance(kind := schema.get("type"), list) else [kind] if kind else []
    named = [kind for kind in kinds if kind != "null"]
    if len(named) > 1 or not all(x is None or isinstance(x, _VALUES[kind]) for kind in named for x in schema["enum"]):
        raise ValueError(schema["enum"])
    return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])


def _commented(text: str | None, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""


def _comments(schema: Any, indent: str, constrained: bool = True) -> str:
    if isinstance(schema, bool):
        return ""
    plain = constrained and not schema.keys() & {"$ref", "anyOf", "enum"} and isinstance(schema.get("type"), str)
    keys = _CONSTRAINTS.get(schema["type"], ()) if plain else ()
    limits = ", ".join(f"{key}: {schema[key]}" for key in keys if key in schema)
    return _commented(schema.get("description"), indent) + (f"{indent}// {limits}\n" if limits else "")


def _default(schema: Any, indent: str) -> str:
    if isinstance(schema, bool) or (value := schema.get("default")) is None:
        return ""
    return f"{indent}// Default: {value if isinstance(value, int | float) else json.dumps(value, ensure_ascii=False)}\n"


def name_calls(messages: Sequence[dict[str, Any]]) -> None:
    """Gives each call and its result an id of the form `functions.NAME:N`, which is all that the template writes."""
    count, waiting = 0, list[tuple[Any, str]]()
    for message in messages:
        if message["role"] == "assistant":
            calls, waiting = message.get("tool_calls") or [], []
            for number, call in enumerate(calls, count):
                start, given = f"functions.{call['function']['name']}:", call.get("id")
                own = re.fullmatch(re.escape(start) + r"\d+", str(given))
                waiting.append((given, given if own else f"{start}{number}"))
            if calls:
                message["tool_calls"] = [{**call, "id": new} for call, (_, new) in zip(calls, waiting, strict=True)]
            count += len(calls)
        elif message["role"] == "tool" and waiting:  # by its id, or its tool's name, or else in order
            by_id = (pair for pair in waiting if pair[0] is not None and pair[0] == message.get("tool_call_id"))
            by_name = (pair for pair in waiting if pair[1].rpartition(":")[0] == f"functions.{message.get('name')}")
            waiting.remove(pair := next(by_id, None) or next(by_name, waiting[0]))
            message["tool_call_id"] = pair[1]


_NO_REASONING, _OPENS, _CLOSES = "<think></think>", "<think>", "</think>"


def add_tools(chats: list[list[dict[str, Any]]], options: dict[str, Any], template: str) -> None:
    """Adds the tools to the chats, before the text is made safe."""
    for messages in chats:
        name_calls(messages)
    if options.get("tools"):
        options["tools"] = sorted_keys(options["tools"])
        if "tools_ts_str" in template_variables(template):
            options.setdefault("tools_ts_str", declare_tools(options["tools"]))


def keep_reasoning(chats: list[list[dict[str, Any]]], options: dict[str, Any], template: str) -> str:
    """Keeps reasoning in the prompt.

    The template blanks the reasoning of finished turns, even of the answer that is being learnt or continued.

    So that reasoning goes in at the start of the content, and the template that is returned drops its blank before it.
    With assistant masks every turn is learnt, and otherwise the last. K2.6's template has `preserve_thinking` itself.
    """
    thinks = options.get("thinking") is not False and options.get("continue_final_message") in (None, False, True)
    if not thinks or _NO_REASONING not in template or "endgeneration" in template:
        return template
    moved = False
    preserves = options.get("preserve_thinking") and "preserve_thinking" not in template_variables(template)
    for messages in chats:
        if preserves or options.get("return_assistant_tokens_mask"):
            learnt = messages
        elif messages[-1]["role"] == "assistant" and not options.get("add_generation_prompt"):
            answers = [at for at, x in enumerate(messages[:-1]) if x["role"] == "assistant" and not x.get("tool_calls")]
            learnt = messages[max(answers, default=-1) + 1 :]
        else:
            continue
        for message in learnt:
            if message["role"] == "assistant" and message.get("reasoning_content"):
                start, content = f"{_OPENS}{message['reasoning_content']}{_CLOSES}", message.get("content") or ""
                message["content"] = (
                    start + content if isinstance(content, str) else [{"type": "text", "text": start}, *content]
                )
                message["reasoning_content"], moved = "", True
    if not moved:
        return template
    body = template.removesuffix("\n")  # Jinja drops one at the very end
    return f"{{% filter replace('{_NO_REASONING}{_OPENS}', '{_OPENS}') %}}{body}{{% endfilter %}}"
