"""Reduces a JSON schema to shapes: values of one type, with no reference and no choice left at their top.

What a grammar cannot hold to is left out, so that the shapes allow more. For a strict schema it is an error instead.
"""

import itertools
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import Any, NamedTuple
from urllib.parse import unquote

from ..processing.segments import well_formed
from .scalars import ANY, FORMATS, Interval, Probe, all_of, any_of, inline_json, regex, repeats, whole_match

Schemas = tuple[Any, ...]  # all of which a value must fit

_KINDS = {type(None): "null", bool: "boolean", int: "number", float: "number", str: "string", list: "array"}
_KINDS |= {dict: "object"}
_TYPES = {kind: kind for kind in _KINDS.values()} | {"integer": "number"}
_LONGER_THAN_A_REPLY = 10**7
_PROBE_STEPS = 20


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < math.inf


def _each(kind: Any, test: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda given: isinstance(given, kind) and all(map(test, given.values() if kind is dict else given))


_COUNTS = [f"{end}{noun}" for end in ("min", "max") for noun in ("Length", "Items", "Properties")]
# What each keyword must be for a grammar to hold to it. Any other keyword only describes.
_ENFORCED: dict[str, Callable[[Any], bool]] = {
    "type": _each(list, lambda name: name in tuple(_TYPES)),
    "$ref": lambda x: isinstance(x, str),
    "const": lambda _: True,
    "enum": lambda x: isinstance(x, list),
    "pattern": lambda x: isinstance(x, str),
    "format": lambda x: x in tuple(FORMATS),
    "multipleOf": lambda x: _is_number(x) and x > 0,
    "required": _each(list, lambda name: isinstance(name, str)),
    "uniqueItems": lambda x: x is False,
    "not": lambda x: x in ({}, True, False),  # nothing, as zod writes it, or anything
    **dict.fromkeys(_COUNTS, lambda x: _is_number(x) and x == int(x) >= 0),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _is_number),
    **dict.fromkeys(("allOf", "anyOf", "oneOf", "prefixItems"), _each(list, _is_schema)),
    **dict.fromkeys(("properties", "patternProperties"), _each(dict, _is_schema)),
    **dict.fromkeys(("items", "additionalProperties", "propertyNames"), _is_schema),
    **dict.fromkeys(("unevaluatedItems", "unevaluatedProperties"), lambda x: x is True),
    **dict.fromkeys(("if", "contains", "$dynamicRef", "$recursiveRef"), lambda _: False),
    **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), lambda x: x == {}),
}
# Each is for what the keyword before it leaves over, and would forbid too much without that.
_LEFTOVERS = {"properties": "additionalProperties", "patternProperties": "additionalProperties", "prefixItems": "items"}


class Unenforceable(ValueError):
    pass


class TooComplex(Unenforceable):
    """Values may fit the schema, but no grammar of a workable size holds to any part of it."""


@dataclass(frozen=True, eq=False)
class Shape:
    kind: str  # one of JSON's six types
    parts: tuple[dict[str, Any], ...] = ()  # the keywords of each schema that it must fit
    branches: tuple[tuple[int, int], ...] = ()  # for each `oneOf` on the way, its id and the branch that was taken

    def __and__(self, other: "Shape") -> "Shape":
        parts = {id(part): part for part in (*self.parts, *other.parts)}
        return Shape(self.kind, tuple(parts.values()), tuple({*self.branches, *other.branches}))

    def given(self, keyword: str) -> list[Any]:
        return [part[keyword] for part in self.parts if keyword in part]

    def counts(self, noun: str) -> tuple[int, float]:
        """Gives the minimum and the maximum of "Length", "Items" or "Properties"."""
        most = (int(x) for x in self.given(f"max{noun}") if x < _LONGER_THAN_A_REPLY)
        return int(max(self.given(f"min{noun}"), default=0)), min(most, default=math.inf)

    @property
    def required(self) -> list[str]:
        return sorted({name for names in self.given("required") for name in names})  # as prompts show the keys

    @property
    def patterns(self) -> list[str]:
        """Gives the patterns that a string must each match whole. The first is for its length."""
        length = ANY + repeats(*self.counts("Length"))
        return [length, *map(whole_match, self.given("pattern")), *map(FORMATS.__getitem__, self.given("format"))]

    @property
    def is_integer(self) -> bool:
        return any("number" not in names for names in self.given("type"))

    @property
    def interval(self) -> Interval:
        lows, highs = (
            [(x, False) for x in self.given(end.lower())] + [(x, True) for x in self.given(f"exclusive{end}")]
            for end in ("Minimum", "Maximum")
        )
        return Interval.within(lows, highs)

    @property
    def numbers(self) -> str:
        """Gives an inline schema for the numbers that fit the shape's bounds and steps."""
        steps = [{"multipleOf": step} for step in self.given("multipleOf")]
        schema = {"type": "integer" if self.is_integer else "number", **self.interval.keywords()}
        return inline_json(schema | ({"allOf": steps} if steps else {}))

    def item(self, index: int) -> Schemas:
        firsts = ((part, part.get("prefixItems", ())) for part in self.parts)
        return tuple(first[index] if index < len(first) else part.get("items", True) for part, first in firsts)

    def member(self, name: str | None, matched: list[str]) -> Schemas:
        """Gives the schemas for the value of a key that matches just the `matched` ones of the `patternProperties`."""
        schemas = []
        for part in self.parts:
            own = [part["properties"][name]] if name in part.get("properties", ()) else []
            own += [schema for pattern, schema in part.get("patternProperties", {}).items() if pattern in matched]
            schemas += own or [part.get("additionalProperties", True)]
        return tuple(schemas)


class OtherKeys(NamedTuple):
    """A class of the keys that an object's schemas do not name."""

    patterns: list[str]  # which they match whole
    excluded: list[str]  # and which they do not
    schemas: Schemas  # for their values


class Schema:
    def __init__(self, root: Any, strict: bool) -> None:
        text = well_formed(json.dumps(root, ensure_ascii=False))
        self.root, self.strict = json.loads(text), strict
        self._steps_left = min(5000 + 50 * len(text), 500_000)  # choices within choices multiply
        self._anchors = dict(_anchors(self.root))
        self._expanded: dict[int, tuple[Any, list[Shape] | None]] = {}  # by id, which holding the schema keeps unique
        self._joined: dict[frozenset[int], list[Shape]] = {}
        self._shapes: dict[tuple[frozenset[int], str | None], list[Shape]] = {}
        self._possible: set[Shape] = set()
        self._probes: dict[str, Probe] = {}

    def give_up(self, what: str) -> None:
        if self.strict:
            raise Unenforceable(f"{what:.200} cannot be enforced")

    @staticmethod
    def key(schemas: Schemas) -> frozenset[int]:
        return frozenset(id(schema) for schema in schemas if schema is not True)

    def shapes(self, schemas: Schemas, kind: str | None = None) -> list[Shape]:
        """Gives the shapes that fit the schemas. Some value has each, so a grammar made of them has no dead end."""
        if (key := (self.key(schemas), kind)) not in self._shapes:
            shapes = [x for x in self._join(schemas) if kind in (None, x.kind) and self._is_possible(x, ())]
            self._shapes[key] = shapes
            for a, b in itertools.combinations([x for x in shapes if x.branches and self.strict], 2):
                taken = {*a.branches, *b.branches}
                if a.kind == b.kind and len(dict(taken)) < len(taken) and self._is_possible(a & b, ()):
                    self.give_up("a `oneOf` whose branches overlap")
                self._step()
        return self._shapes[key]

    def values(self, shape: Shape) -> list[Any] | None:
        """Gives the scalars of a shape that lists them, and otherwise None."""
        listed = [[x for x in values if _KINDS[type(x)] == shape.kind] for values in shape.given("enum")]
        if not listed:
            return {"null": [None], "boolean": [True, False]}.get(shape.kind)  # type: ignore[return-value]
        common = set.intersection(*map(set, listed))
        values = [x for x in dict.fromkeys(listed[0]) if x in common]
        self._step(len(values) // 10)
        if shape.kind == "string":
            least, most = shape.counts("Length")
            values, (_, *patterns) = [x for x in values if least <= len(x) <= most], shape.patterns
            return list(filter(self._probe(all_of(patterns)).accepts, values)) if patterns else values
        if shape.kind == "number":
            steps = [Fraction(str(x)) for x in [*shape.given("multipleOf"), *[1] * shape.is_integer]]
            inside = (x for x in values if _is_number(x) and shape.interval.holds(Decimal(str(x))))
            return [x for x in inside if not any(Fraction(str(x)) % step for step in steps)]
        return values

    def named_members(self, shape: Shape) -> dict[str, Schemas]:
        """Gives, for each key that an object's schemas name, the schemas that its value must fit."""
        names = {*shape.required, *(name for names in shape.given("properties") for name in names)}
        keys = self._key_shapes(shape)
        listed = {name for key in keys for name in self.values(key) or ()}
        open_keys = [self._probe(all_of(key.patterns)) for key in keys if self.values(key) is None]
        patterns = {x: self._probe(regex(whole_match(x))) for x in self._key_patterns(shape)}
        self._step(len(names) * (1 + len(patterns) + len(open_keys)) // 10)
        return {
            name: shape.member(name, [pattern for pattern, probe in patterns.items() if probe.accepts(name)])
            if name in listed or any(probe.accepts(name) for probe in open_keys)
            else (False,)
            for name in sorted(names | listed)
        }

    def other_members(self, shape: Shape) -> list[OtherKeys]:
        names, patterns = self.named_members(shape), self._key_patterns(shape)
        unnamed = f" & ~{any_of(names)}" if names else ""
        found = []
        # Each has the patterns of `propertyNames`, and whether it matches each of the first `patternProperties`.
        waiting = [(key.patterns, dict[str, bool]()) for key in self._key_shapes(shape) if self.values(key) is None]
        while waiting:
            own, decided = waiting.pop()
            matched, excluded = ([x for x in decided if decided[x] is wanted] for wanted in (True, False))
            keys = OtherKeys(
                [*own, *map(whole_match, matched)], list(map(whole_match, excluded)), shape.member(None, matched)
            )
            is_any_key = keys[:2] == (Shape("string").patterns, [])
            if not is_any_key and self._probe(all_of(keys.patterns, keys.excluded) + unnamed).is_empty():
                continue
            if len(decided) == len(patterns):
                found.append(keys)
            else:
                waiting += [(own, decided | {patterns[len(decided)]: matches}) for matches in (True, False)]
        return found

    def _key_shapes(self, shape: Shape) -> list[Shape]:
        return self.shapes(tuple(shape.given("propertyNames")), "string")

    @staticmethod
    def _key_patterns(shape: Shape) -> list[str]:
        return list(dict.fromkeys(pattern for patterns in shape.given("patternProperties") for pattern in patterns))

    def _is_possible(self, shape: Shape, around: tuple[Shape, ...]) -> bool:
        """Says whether some value has this shape.

        `around` are the shapes that hold this one. The smallest value of a shape does not hold that shape again.
        """

        def possible(schemas: Schemas) -> bool:
            return any(self._is_possible(inner, (*around, shape)) for inner in self._join(schemas))

        self._step()
        if shape in self._possible or shape in around:
            return shape in self._possible
        if shape.kind == "array":
            (least, most), first = shape.counts("Items"), max(map(len, shape.given("prefixItems")), default=0)
            found = least <= most and all(possible(shape.item(index)) for index in range(min(least, first + 1)))
        elif shape.kind == "object":
            (least, most), named, required = shape.counts("Properties"), self.named_members(shape), shape.required
            found = max(least, len(required)) <= most and all(possible(named[name]) for name in required)
            if found and least > len(required):
                others = (keys.schemas for keys in self.other_members(shape))
                found = any(map(possible, others)) or sum(map(possible, named.values())) >= least
        elif (values := self.values(shape)) is not None:
            found = bool(values)
        else:
            found = self._has_scalars(shape)
        self._possible |= {shape} if found else set()
        return found

    def _has_scalars(self, shape: Shape) -> bool:
        least, most = shape.counts("Length")
        if shape.kind == "string" and (least > most or len(shape.patterns) == 1):
            return least <= most
        probe = self._probe(all_of(shape.patterns) if shape.kind == "string" else shape.numbers)
        if not probe.is_understood:
            raise TooComplex(f"this {shape.kind}'s constraints cannot be enforced together")
        return not probe.is_empty()

    def _join(self, schemas: Schemas) -> list[Shape]:
        if (key := self.key(schemas)) not in self._joined:
            self._joined[key] = self._product([self._expand(schema) for schema in schemas])
        return self._joined[key]

    def _product(self, factors: list[list[Shape]]) -> list[Shape]:
        shapes = [Shape(kind) for kind in dict.fromkeys(_KINDS.values())]
        for factor in factors:
            self._step(1 + len(shapes) * len(factor) // 6)
            shapes = [a & b for a in shapes for b in factor if a.kind == b.kind]
        return shapes

    def _expand(self, schema: Any) -> list[Shape]:
        if isinstance(schema, bool):
            return self._product([] if schema else [[]])
        if id(schema) not in self._expanded:
            self._expanded[id(schema)] = schema, None
            self._expanded[id(schema)] = schema, self._product(list(self._factors(self._keywords(schema))))
        if (shapes := self._expanded[id(schema)][1]) is None:
            self.give_up("a `$ref` that leads only to itself")
        return self._expand(True) if shapes is None else shapes

    def _factors(self, keywords: dict[str, Any]) -> Iterator[list[Shape]]:
        """Yields a list of shapes for each constraint. A value must have one shape out of each list."""
        kinds = dict.fromkeys(_TYPES[name] for name in keywords.get("type", _TYPES))
        for key in keywords.keys() & {"const", "enum"}:
            values = [keywords.pop(key)] if key == "const" else keywords.pop(key)
            scalars = {"enum": [x for x in values if not isinstance(x, dict | list)]}
            yield [Shape(kind, (scalars,)) for kind in dict.fromkeys(_KINDS[type(x)] for x in scalars["enum"])] + [
                Shape(_KINDS[type(x)], (_exactly(x),)) for x in values if isinstance(x, dict | list)
            ]
        yield [Shape(kind, (keywords,)) for kind in kinds if keywords.get("not", False) is False]
        yield from map(self._expand, keywords.get("allOf", ()))
        if "$ref" in keywords:
            yield self._expand(self._target(keywords["$ref"]))
        if "anyOf" in keywords:
            yield [shape for branch in keywords["anyOf"] for shape in self._expand(branch)]
        if "oneOf" in keywords:
            branches = enumerate(map(self._expand, keywords["oneOf"]))
            yield [x & Shape(x.kind, (), ((id(keywords), at),)) for at, shapes in branches for x in shapes]

    def _keywords(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Gives the schema's keywords that can be enforced, as today's JSON Schema spells them."""
        schema = dict(schema)
        if isinstance(schema.get("type"), str):
            schema["type"] = [schema["type"], *["null"] * (schema.get("nullable") is True and not self.strict)]
        if isinstance(schema.get("items"), list):
            schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems", True)
        for end in ("Minimum", "Maximum"):
            if isinstance(schema.get(f"exclusive{end}"), bool) and schema.pop(f"exclusive{end}"):
                schema[f"exclusive{end}"] = schema.pop(end.lower(), None)
        if "string" not in (schema["type"] if isinstance(schema.get("type"), list) else ["string"]):
            schema.pop("format", None)  # such as OpenAPI's int32

        keywords = {key: value for key, value in schema.items() if key in _ENFORCED}
        for key in [key for key, value in keywords.items() if not self._is_enforced(key, value)]:
            self.give_up(f"`{key}: {json.dumps(schema[key], ensure_ascii=False):.100}`")
            keywords.pop(key, None)
            keywords.pop(_LEFTOVERS.get(key, key), None)
        return keywords

    def _is_enforced(self, key: str, value: Any) -> bool:
        if not _ENFORCED[key](value):
            return False
        if key in ("pattern", "patternProperties"):
            patterns = [value] if key == "pattern" else value
            return all(self._probe(regex(whole_match(pattern))).is_understood for pattern in patterns)
        if key == "multipleOf" or key.endswith("imum"):
            return self._probe(inline_json({"type": "number", key: value})).is_understood
        return True

    def _target(self, reference: str) -> Any:
        """Resolves a `$ref` from the whole schema, or from the part whose `$id` it names. Nothing is fetched."""
        if reference in self._anchors:
            return self._anchors[reference]
        name, _, pointer = reference.partition("#")
        target = self._anchors.get(name) if name else self.root
        first, *steps = unquote(pointer).split("/")
        for step in steps:
            members = {str(at): x for at, x in enumerate(target)} if isinstance(target, list) else target
            target = members.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(members, dict) else None
        if first or not _is_schema(target):
            self.give_up(f"`$ref: {reference}`, which leads to no part of the schema,")
            return True
        return target

    def _probe(self, expression: str) -> Probe:
        if expression not in self._probes:
            self._step(_PROBE_STEPS)
            self._probes[expression] = Probe(expression)
        return self._probes[expression]

    def _step(self, count: int = 1) -> None:
        self._steps_left -= count
        if self._steps_left < 0:
            raise TooComplex("its choices are too many to be enforced")


def _exactly(value: list[Any] | dict[str, Any]) -> dict[str, Any]:
    if isinstance(value, list):
        return {"prefixItems": [{"const": item} for item in value], "items": False, "minItems": len(value)}
    properties = {name: {"const": member} for name, member in value.items()}
    return {"properties": properties, "required": list(value), "additionalProperties": False}


def _anchors(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict):
        for key, prefix in (("$id", ""), ("$anchor", "#")):
            if isinstance(value.get(key), str) and (name := prefix + value[key].removesuffix("#")):
                yield name, value
    for inner in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _anchors(inner)
