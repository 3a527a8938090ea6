"""What a reply is held to. Calls are written by the chat encoder, and judged by the `jsonschema` package."""

import itertools
import json
import os
from dataclasses import replace
from random import Random

import pytest
import torch
from jsonschema import Draft202012Validator, FormatChecker

from kimi_hf.processing.text_replies import ARGUMENTS, CALL, CALL_END, CALLS, CALLS_END, THINK_END
from tests.serving.random_schemas import FORMATTED, tool_schema, value_near
from tests.serving.servers import HELLO

EXAMPLES = int(os.environ.get("KIMI_HF_FUZZ", 60))
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def tool(parameters, name="f", **others):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **others}}


def of(required=(), **properties):
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


class Held:
    """A request, and the replies that it allows."""

    def __init__(self, requests, **body):
        self.requests, self.tokenizer, self.body = requests, requests.tokenizer, {"messages": HELLO} | body
        (self.job,) = requests.chat(self.body)
        self.is_k3 = hasattr(self.tokenizer, "reply_streamer")

    def ids(self, calls, content=""):
        if self.is_k3:
            message = {"role": "assistant", "reasoning_content": "Hm", "content": content}
            message["tool_calls"] = [{"name": name, "arguments": arguments} for name, arguments in calls]
            before = len(self.tokenizer.apply_chat_template(HELLO)["input_ids"])
            return self.tokenizer.apply_chat_template([*HELLO, message])["input_ids"][before:]
        written = "".join(
            f"{CALL}functions.{name}:0{ARGUMENTS}{json.dumps(x, ensure_ascii=False)}{CALL_END}" for name, x in calls
        )
        text = f"Hm{THINK_END}{content}{written and CALLS + written + CALLS_END}[EOS]"
        return self.tokenizer.encode(text, add_special_tokens=False)

    def start(self):
        return self.requests.grammars.start(self.job.work.grammar)

    def allowed(self, constraint):
        return constraint.mask(torch.zeros(1, len(self.tokenizer)))[0] == 0

    def takes(self, *calls, content=""):
        if self.job.work.grammar is None:
            return True
        constraint = self.start()
        for token in self.ids([x if isinstance(x, tuple) else ("f", x) for x in calls], content):
            if not self.allowed(constraint)[token]:
                return False
            constraint.add(token)
        return True

    def walk(self, seed):
        """The message of a random reply, or None if it is too long. Tokens that close something are likelier."""
        (job,), constraint = self.requests.chat(self.body), self.start()
        weights, generator = torch.ones(len(self.tokenizer)), torch.Generator().manual_seed(seed)
        weights[[self.tokenizer.encode(x, add_special_tokens=False)[0] for x in '",]}:']] = 60
        weights[list(self.tokenizer.added_tokens_decoder)] = 100
        for _ in range(600):
            token = int(torch.multinomial(weights * self.allowed(constraint), 1, generator=generator))
            constraint.add(token)
            job.reply.add(token)
            if token in self.requests.grammars.ends:
                return job.reply.end()[1]
        return None


@pytest.fixture(params=["k3", "k25"])
def requests(request, requests_of):
    return requests_of[request.param]


def calling(requests, schema, **others):
    return Held(requests, tools=[tool(schema, **others)], tool_choice="required")


def examples():
    for seed in range(EXAMPLES):
        schema = tool_schema(random := Random(seed))
        values = [x for _ in range(8) if isinstance(x := value_near(random, schema, schema), dict)]
        yield seed, schema, values, Draft202012Validator(schema, format_checker=FormatChecker(FORMATTED)).is_valid


def strictly(requests, schema):
    try:
        return calling(requests, schema, strict=True)
    except ValueError as error:
        if "The tool `f` is strict" not in str(error):
            raise
        return None


def test_any_valid_value_is_allowed_in_any_order_of_keys(requests):
    tried = 0
    for seed, schema, values, is_valid in examples():
        for held in filter(None, [calling(requests, schema), strictly(requests, schema)]):
            for value in filter(is_valid, values):
                assert held.takes(value), (seed, schema, value)
                tried += 1
    assert tried > 3 * EXAMPLES


def test_whatever_a_strict_grammar_allows_is_valid(requests):
    refused = written = 0
    for seed, schema, values, is_valid in examples():
        if (held := strictly(requests, schema)) is None:
            continue
        for value in itertools.filterfalse(is_valid, values):
            assert not held.takes(value), (seed, schema, value)
            refused += 1
        for call in (held.walk(seed) or {}).get("tool_calls", ()):
            value = json.loads(x) if isinstance(x := call["function"]["arguments"], str) else x
            assert is_valid(value), (seed, schema, value)
            written += 1
    assert min(refused, 3 * written) > EXAMPLES


def test_optional_arguments_come_in_any_order_and_once(requests):
    held = calling(requests, of(["path"], path=STRING, offset=INTEGER, limit=INTEGER))
    for order in itertools.permutations({"path": "a.py", "offset": 10, "limit": 5}.items()):
        assert held.takes(dict(order))
    assert not held.takes({"limit": 5})
    assert not held.takes({"path": "a.py", "limit": "5"})
    assert not (held.is_k3 and held.takes('{"path": "a", "limit": 1, "limit": 2}'))


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"anyOf": [STRING, {"type": "null"}]}, ["a\nb", None], [1]),
        ({"type": ["integer", "string"]}, [1, "1"], [True]),
        ({"$ref": "#/$defs/name"}, ["Sam"], [1]),
        ({"$ref": "#/properties/host"}, ["abc"], ["a"]),
        ({"$ref": "#user"}, [{"id": 1}], [{"id": "1"}]),
        ({"$ref": "#/definitions/a~1b%20c"}, [True], [1]),
        ({"type": "array", "items": {"$ref": "#"}}, [[{"host": "abc"}, {"x": []}]], [[[]], [{"host": "a"}]]),
        ({"type": "string", "format": "date-time"}, ["2024-02-29T23:59:00.5+08:00"], ["2023-02-29T00:00:00Z"]),
        ({"type": "string", "format": "uri"}, ["https://example.org/a%20b?c=d#e"], ["a b"]),
        ({"type": "string", "format": "duration"}, ["P1Y2DT3S", "P2W"], ["P"]),
        ({"type": "integer", "format": "int64"}, [1], [0.5]),
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 5e-5}, [1e-5, 5e-5, 2.5e-9], [1, 6e-5, -1e-5]),
        ({"type": "number", "minimum": 1, "exclusiveMinimum": True}, [1.5], [1]),
        ({"enum": [0.5, 1.0, 1.5]}, [1.0, 1, 1.5], [2]),
        ({"items": [STRING], "additionalItems": False}, [["a"]], [["a", "b"]]),
        (
            {"oneOf": [of(["k"], k={"const": 1}), of(["k"], k={"const": 2}, n=INTEGER)]},
            [{"n": 1, "k": 2}],
            [{"n": 1, "k": 1}],
        ),
    ],
    ids=lambda x: json.dumps(x) if isinstance(x, dict) else "",
)
@pytest.mark.parametrize("strict", [False, True])
def test_an_argument_is_written_as_under_auto_and_held_to_its_schema(requests, schema, good, bad, strict):
    definitions = {"user": {"$id": "#user"} | of(id=INTEGER), "a/b c": {"type": "boolean"}}
    whole = of(host={"type": "string", "minLength": 2}, x=schema) | {"$defs": {"name": STRING}}
    held = calling(requests, whole | {"definitions": definitions}, strict=strict)
    assert [held.takes({"x": value}) for value in good + bad] == [True] * len(good) + [False] * len(bad)


@pytest.mark.parametrize(
    ("schema", "good", "bad", "cause"),
    [
        ({"type": "array", "items": STRING, "uniqueItems": True}, ["a"], [1], "uniqueItems"),
        ({"type": "string", "not": {"const": "a"}}, "b", 1, "not"),
        ({"type": "string", "format": "path"}, "/a", 1, "path"),
        ({"type": "string", "pattern": "^(?!a)"}, "b", 1, "pattern"),
        ({"oneOf": [STRING, {"type": "string", "minLength": 2}]}, "a", 1, "oneOf"),
        ({"type": "object", "propertyNames": {"format": "path"}}, {"/a": 1}, 1, "path"),
        ({"type": "string", "$ref": "https://schemas.example/a"}, "a", 1, r"\$ref"),
        ({"type": "string", "required": True}, "a", 1, "required"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_cannot_be_enforced_is_refused_only_of_a_strict_tool_by_name(requests, schema, good, bad, cause):
    held = calling(requests, of(["x"], x=schema))
    assert (held.takes({"x": good}), held.takes({"x": bad}), held.takes({})) == (True, False, False)
    with pytest.raises(ValueError, match=f"The tool `picky` is strict.*{cause}"):
        Held(requests, tools=[tool(of(x=schema), "easy"), tool(of(x=schema), "picky", strict=True)])


def test_a_schema_that_nothing_fits_holds_only_a_strict_tool_up(requests):
    assert calling(requests, schema := of(["x"], x={"$ref": "#"})).takes({"y": 1})
    assert strictly(requests, schema) is None


def test_a_schema_that_explodes_is_refused_where_the_reply_must_fit_it(requests_of):
    requests = requests_of["k3"]
    choices = [{"anyOf": [{"required": [f"a{at}"]}, {"required": [f"b{at}"]}]} for at in range(40)]
    chain = {"$defs": {str(at): {"$ref": f"#/$defs/{at + 1}"} for at in range(600)}, "$ref": "#/$defs/0"}
    for schema in ({"allOf": choices}, chain):
        assert Held(requests, tools=[tool(schema)], parallel_tool_calls=False).takes({"y": 1})
        assert strictly(requests, schema) is None
        with pytest.raises(ValueError, match="The tool `f` must be obeyed, but"):
            calling(requests, schema)
        with pytest.raises(ValueError, match="`response_format` must be obeyed, but"):
            Held(requests, response_format={"type": "json_schema", "json_schema": {"schema": schema, "strict": False}})


@pytest.mark.slow
def test_tools_that_are_too_large_together_never_lose_a_required_calls_schema(requests_of):
    tools = [tool(of([f"{at}.0"], **{f"{at}.{x}": INTEGER for x in range(40)}), f"t{at}") for at in range(450)]
    tools.append(tool(of(["n"], n=INTEGER), strict=True))
    requests = replace(requests_of["k3"], max_context=10**6)
    with pytest.raises(ValueError, match=r"too large to be enforced together.*name one tool"):
        Held(requests, tools=tools, tool_choice="required")
    named = Held(requests, tools=tools, tool_choice={"type": "function", "function": {"name": "t7"}})
    assert (named.takes(("t7", {"7.0": 1})), named.takes(("t7", {"7.1": 1}))) == (True, False)
    free = Held(requests, tools=tools)
    assert (free.takes(("t7", {"7.0": 1}), {"n": 1}), free.takes({"n": "1"})) == (True, False)


def test_a_strict_tool_is_enforced_under_auto(requests):
    held = Held(requests, tools=[tool(of(["n"], n=INTEGER), strict=True), tool({}, "free")])
    assert held.takes(content="No call")
    assert held.takes({"n": 1}, ("free", {"any": [1]}), content="Two calls")
    assert not held.takes({"n": "1"})


@pytest.mark.parametrize("choice", ["auto", "required", {"type": "function", "function": {"name": "f"}}], ids=str)
def test_without_parallel_calls_there_is_one_at_most(requests, choice):
    held = Held(requests, tools=[tool(of(n=INTEGER))], tool_choice=choice, parallel_tool_calls=False)
    assert (held.takes(content="None"), held.takes({}), held.takes({}, {})) == (choice == "auto", True, False)
    assert Held(requests, parallel_tool_calls=False).takes(content="There are no tools")


@pytest.mark.parametrize("strict", [False, True])
def test_an_object_may_have_more_keys_than_a_rule_has_bits(requests, strict):
    names = [f"k{at:02}" for at in range(80)]
    assert calling(requests, of(**dict.fromkeys(names, INTEGER)), strict=strict).takes(dict.fromkeys(names[::-1], 1))
    held = calling(requests, of(names, **dict.fromkeys(names, INTEGER)), strict=strict)
    assert held.takes(dict.fromkeys(names[49::-1] + names[50:], 1))
    for missing in (0, 55, 70, 79):
        assert not held.takes({name: 1 for name in names if name != names[missing]})


def test_a_response_format_takes_its_keys_in_any_order(requests_of, family):
    def held(schema, **others):
        return Held(
            requests_of[family], response_format={"type": "json_schema", "json_schema": {"schema": schema, **others}}
        )

    assert held(of(z=INTEGER, a=INTEGER)).takes(content='{\n  "a": 1,\n  "z": 2\n}') or family == "dots"
    assert json.loads(held(of(["z"], z={"const": 1})).walk(0)["content"]) == {"z": 1}
    assert json.loads(held({"uniqueItems": True, "const": []}, strict=False).walk(0)["content"]) == []
    with pytest.raises(ValueError, match=r"`response_format` is strict.*uniqueItems"):
        held({"uniqueItems": True})


def test_a_map_may_have_thousands_of_keys(requests_of):
    held = Held(requests_of["k3"], response_format={"type": "json_object"})
    constraint, ids = held.start(), held.ids([], json.dumps({str(at): 0 for at in range(3000)}))
    for token in ids[:-30]:
        constraint.add(token)
    for token in ids[-30:]:
        assert held.allowed(constraint)[token]
        constraint.add(token)
