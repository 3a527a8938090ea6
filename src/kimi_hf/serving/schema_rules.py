"""Writes a JSON schema as rules in llguidance's Lark.

llguidance's own translation fixes the order of an object's keys. A model that starts with a later key could then never
give an earlier one, so here a rule's parameter has a bit for each key that has come.
"""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from .scalars import all_of, any_of, escaped, repeats, with_exponents
from .schemas import Schema, Schemas, Shape, TooComplex, Unenforceable

_SPACE = r"/[ \t\n]{0,40}/"  # bounded, or a model could fill the reply with it
_UNIT = "[0-9a-fA-F]"
_IN_STRING = (
    rf'/[^"\\\x00-\x1f]|\\["\\\/bfnrt]|\\u([0-9a-cA-CefEF]{_UNIT}|[dD][0-7]){_UNIT}{{2}}'
    rf"|\\u[dD][89abAB]{_UNIT}{{2}}\\u[dD][c-fC-F]{_UNIT}{{2}}/"
)
_QUOTE = json.dumps('"')
_JSON_ESCAPES = {x: json.dumps(x)[1:-1] for x in ('"', "\\", *map(chr, range(32)))}
_PARAMETER_BITS, _QUEUE_BITS = 64, 13
_MOST_RULES = 2**16  # llguidance numbers its symbols in 16 bits


class TooManyRules(ValueError):
    pass


class Rules:
    """A grammar's rules, in which each body is defined once."""

    def __init__(self) -> None:
        self._bodies: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def reserve(self, prefix: str = "rule") -> str:
        """Gives a name for a rule that is used before it is defined."""
        if len(self._bodies) >= _MOST_RULES:
            raise TooManyRules
        self._bodies[name := f"{prefix}_{len(self._bodies)}"] = ""
        return name

    def define(self, name: str, body: str) -> str:
        self._bodies[name] = f"{name}{'::_' * name.startswith('state')}: {body}"
        return name

    def rule(self, body: str, prefix: str = "rule") -> str:
        if (key := f"{prefix} {body}") not in self._names:
            self._names[key] = self.define(self.reserve(prefix), body)
        return self._names[key]

    def terminal(self, body: str) -> str:
        return self.rule(body, "TERMINAL")

    def once(self, key: str, write: Callable[[], str]) -> str:
        """Gives a rule for what `write` returns, cached by `key`. If that raises Unenforceable, no rule is left."""
        bodies, names = len(self._bodies), len(self._names)
        try:
            if key not in self._names:
                self._names[key] = self.rule(write())
            return self._names[key]
        except (Unenforceable, RecursionError) as problem:
            for table, size in ((self._bodies, bodies), (self._names, names)):
                while len(table) > size:
                    table.popitem()
            if isinstance(problem, RecursionError):
                raise TooComplex("it is nested too deeply to be enforced") from None
            raise

    def text(self, start: str) -> str:
        # Forced text would have to come in its usual tokens, and K3 cuts its tags elsewhere.
        return "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._bodies.values()])


class Notation(NamedTuple):
    """How the members of an object are written. Keys stand in quotes."""

    member: Callable[[str, Schemas], str]  # from a terminal for the key, and what the value must fit
    spellings: Callable[[str], list[str]]  # of a key
    escapes: Mapping[str, str]  # the one usual spelling of each character that cannot stand for itself
    separator: str
    closing: str  # what follows the last member


class SchemaRules:
    def __init__(self, rules: Rules, schema: Schema) -> None:
        self.rules, self.schema = rules, schema
        self._values: dict[frozenset[int], str] = {}
        self._comma = rules.terminal(f'{_SPACE} "," {_SPACE}')
        colon = rules.terminal(f'{_SPACE} ":" {_SPACE}')
        self._json = Notation(
            lambda key, schemas: f"{key} {colon} {self.value(schemas)}",
            _json_spellings,
            _JSON_ESCAPES,
            self._comma,
            self._closing("}"),
        )

    def top_shapes(self, kind: str | None = None) -> list[Shape]:
        if not (shapes := self.schema.shapes((self.schema.root,), kind)):
            raise Unenforceable(f"no {kind or 'value'} fits it")
        return shapes

    def value(self, schemas: Schemas) -> str:
        """Gives a rule for the JSON that fits all of the `schemas`. Some value must fit them."""
        if (key := self.schema.key(schemas)) not in self._values:
            self._values[key] = name = self.rules.reserve()
            self.rules.define(name, " | ".join(dict.fromkeys(map(self.json, self.schema.shapes(schemas)))))
        return self._values[key]

    def json(self, shape: Shape) -> str:
        if shape.kind == "object":
            return self.rules.rule(f"{self._opening('{')} {self.members(shape, self._json)}")
        if shape.kind == "array":
            return self.rules.rule(f"{self._opening('[')} {self._items(shape)} {self._closing(']')}")
        if (values := self.schema.values(shape)) is not None:
            return self.rules.terminal(any_of(text for value in values for text in _literals(value, shape)))
        if shape.kind == "number":
            return self._number(shape)
        if len(shape.patterns) > 1:
            return self._quoted(all_of(escaped(pattern, _JSON_ESCAPES) for pattern in shape.patterns))
        return self._quoted(self.rules.terminal(_IN_STRING) + repeats(*shape.counts("Length")))

    def _quoted(self, text: str) -> str:
        return self.rules.terminal(f"{_QUOTE} ({text}) {_QUOTE}")

    def bare_string(self, shape: Shape) -> str:
        """Gives a terminal for a shape's strings, with neither quotes nor escapes."""
        values = self.schema.values(shape)
        return self.rules.terminal(all_of(shape.patterns) if values is None else any_of(values))

    def _opening(self, bracket: str) -> str:
        return self.rules.terminal(f'"{bracket}" {_SPACE}')

    def _closing(self, bracket: str) -> str:
        return self.rules.terminal(f'{_SPACE} "{bracket}"')

    def _number(self, shape: Shape) -> str:
        forms = [self.rules.rule(shape.numbers)]
        if shape.interval.keywords() and not shape.is_integer and not shape.given("multipleOf"):
            pairs = with_exponents(shape.interval)
            forms += [f"{self.rules.rule(mantissa)} {self.rules.terminal(exponent)}" for mantissa, exponent in pairs]
        return self.rules.rule(" | ".join(forms))

    def _items(self, shape: Shape) -> str:
        least, most = shape.counts("Items")
        first = max([1, *map(len, shape.given("prefixItems"))])  # all after these are alike
        most = min([most, *(index for index in range(first + 1) if not self.schema.shapes(shape.item(index)))])
        rest = ""
        if most > first:
            rest = f"({self._comma} {self.value(shape.item(first))}){repeats(max(0, least - first), most - first)}"
        for index in reversed(range(int(min(first, most)))):
            rest = self.rules.rule(f"{self._comma if index else ''} {self.value(shape.item(index))} {rest}")
            rest += "?" * (index >= least)
        return rest

    def members(self, shape: Shape, notation: Notation) -> str:
        """Gives a rule for an object's members in any order, and its closing."""
        named, schema = self.schema.named_members(shape), self.schema

        def member(key: str, schemas: Schemas) -> str:
            return self.rules.rule(notation.member(self._quoted(key), schemas))

        rules = {name: member(any_of(notation.spellings(name)), x) for name, x in named.items() if schema.shapes(x)}
        required = [rules.pop(name) for name in shape.required]
        # Another key has one spelling, or it could be a named one in disguise.
        unnamed = f" & ~{any_of(text for name in named for text in notation.spellings(name))}" if named else ""
        others = []
        for keys in schema.other_members(shape):
            if schema.shapes(keys.schemas):
                patterns = ([escaped(x, notation.escapes) for x in given] for given in (keys.patterns, keys.excluded))
                others.append(member(all_of(*patterns) + unnamed, keys.schemas))
        least, most = (count - len(required) for count in shape.counts("Properties"))
        return self._any_order(required, list(rules.values()), others, max(0, int(least)), most, notation)

    def _any_order(
        self, required: list[str], optional: list[str], others: list[str], least: int, most: float, notation: Notation
    ) -> str:
        """Gives a rule for each required member once, and `least` to `most` of the rest. The `others` may repeat.

        The parameter has, from its lowest bit: the number of `others` so far; a bit for each member, while bits last;
        and the number of those required members that have none, which must then keep their order.
        """
        start = max(1, least, 0 if most == math.inf else int(most)).bit_length()
        count, queue, bits = f"[0:{start}]", f"[{_PARAMETER_BITS - _QUEUE_BITS}:{_PARAMETER_BITS}]", _PARAMETER_BITS
        queued: list[str] = []
        if len(required) > bits - start:
            bits -= _QUEUE_BITS
            required, queued = required[: bits - start], required[bits - start :]
            if len(queued) >> _QUEUE_BITS:
                raise TooComplex("an object has too many required keys to be enforced")
        middle = start + len(required)
        optional, others = optional[: bits - middle], others + optional[bits - middle :]
        if others and least > 1:
            self.schema.give_up("a `minProperties` that a repeated key would meet")

        def fewer(limit: float) -> str:
            """Gives the condition that optional members and others total less than `limit`. llguidance cannot add."""
            if limit in (0, math.inf) or not optional:
                return "true" if limit == math.inf else f"lt({count}, {limit})"
            seen, splits = f"[{middle}:{middle + len(optional)}]", range(min(int(limit), len(optional) + 1))
            return _either([f"and(bit_count_le({seen}, {x}), lt({count}, {limit - x}))" for x in splits])

        done = f"not({fewer(least)})"
        done = f"and({done}, is_ones([{start}:{middle}]))" if required else done
        done = f"and({done}, eq({queue}, {len(queued)}))" if queued else done
        steps = [(x, f"set_bit({at})", f"bit_clear({at})") for at, x in enumerate(required, start)]
        steps += [(x, f"incr({queue})", f"eq({queue}, {at})") for at, x in enumerate(queued)]
        steps += [
            (x, f"set_bit({at})", f"and(bit_clear({at}), {fewer(most)})") for at, x in enumerate(optional, middle)
        ]

        first, later, other = self.rules.reserve("state"), self.rules.reserve("state"), " | ".join(others)
        # Others that need no counting go in a loop, which costs the parser less than a rule that ends in itself.
        loop = self.rules.rule(f"({notation.separator} ({other}))*") if others and most == math.inf else ""
        for name, before, limit in ((first, "", most), (later, notation.separator, least if loop else most)):
            own = [*steps, (self.rules.rule(other), f"incr({count})", fewer(limit))] if others else steps
            choices = (f"{before} {x} {loop} {later}::{change} %if {condition}" for x, change, condition in own)
            self.rules.define(name, "\n  | ".join([f"{notation.closing} %if {done}", *choices]))
        return f"{first}::0x0"


def _either(conditions: list[str]) -> str:
    half = len(conditions) // 2
    return f"or({_either(conditions[:half])}, {_either(conditions[half:])})" if half else conditions[0]


def _json_spellings(text: str) -> list[str]:
    return [json.dumps(text, ensure_ascii=in_ascii)[1:-1] for in_ascii in (False, True)]


def _literals(value: Any, shape: Shape) -> list[str]:
    if shape.kind == "string":
        return [f'"{text}"' for text in _json_spellings(value)]
    if shape.kind == "number" and value == int(value):
        return [json.dumps(value), str(int(value)), *[f"{int(value)}.0"] * (not shape.is_integer)]
    return [json.dumps(value)]
