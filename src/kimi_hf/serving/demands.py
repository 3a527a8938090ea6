"""What a chat request demands of the reply's form: its tools, `tool_choice` and `response_format`."""

from collections import Counter
from typing import Any

from ..processing.requests import name_and_arguments
from .fields import BadRequest, typed
from .grammars import Demands


def declared_functions(body: dict[str, Any], messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Gives the request's functions, including those that system messages declare."""
    tools = [tool for holder in (body, *messages) for tool in typed(holder, "tools", list) or ()]
    for tool in tools:
        match tool:
            case {"type": "function", "function": {"name": str(name)} as function} if name.strip():
                typed(function, "parameters", dict)
                typed(function, "strict", bool)
                typed(tool, "strict", bool)
            case _:
                raise BadRequest("tools", 'must each have the `type` "function", and a `function` with a `name`')
    for name, count in Counter(tool["function"]["name"] for tool in tools).items():
        if count > 1:
            raise BadRequest("tools", f"has {count} functions named {name!r:.100}")
    # Some clients put `strict` beside the function.
    return [tool["function"] | ({"strict": True} if tool.get("strict") else {}) for tool in tools]


def read_demands(body: dict[str, Any], functions: list[dict[str, Any]]) -> Demands:
    choice = body.get("tool_choice", "auto")
    if isinstance(choice, dict) and choice.get("type") == "function":
        allowed = [function for function in functions if function["name"] == name_and_arguments(choice)[0]]
    else:
        allowed = functions if choice in ("auto", "required") else []
    if (must_call := choice not in ("auto", "none")) and not allowed:
        raise BadRequest("tool_choice", 'must be "auto", "none", or with `tools` "required" or one of their functions')
    schema, strict = _schema(body)
    return Demands(schema, allowed, must_call, typed(body, "parallel_tool_calls", bool) is False, strict)


def needs_grammar(demands: Demands, functions: list[dict[str, Any]]) -> bool:
    """Says whether the reply needs a grammar. Under "auto", with no strict tool, the model writes its calls freely."""
    is_narrowed = demands.must_call or demands.one_call or not demands.tools
    return demands.schema is not None or any(is_narrowed or function.get("strict") for function in functions)


def _schema(body: dict[str, Any]) -> tuple[Any, bool]:
    """Gives the content's schema or None, and whether it is strict. As in Moonshot's API, it is strict by default."""
    match typed(body, "response_format", dict):
        case None | {"type": "text"}:
            return None, True
        case {"type": "json_object"}:
            return {"type": "object"}, True
        case {"type": "json_schema", "json_schema": {"schema": dict() as schema} as given}:
            return schema, typed(given, "strict", bool) is not False
    raise BadRequest("response_format", "must be of the type text or json_object, or json_schema with a `schema`")
