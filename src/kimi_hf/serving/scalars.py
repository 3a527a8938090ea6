"""The strings and numbers that a JSON schema allows, in llguidance's Lark."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any, NamedTuple

ANY = "(?s:.)"  # character

_HEX, _BYTE = "[0-9a-fA-F]", "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"(([1-9][0-9]{{3}}|0[1-9][0-9]{{2}}|00[1-9][0-9]|000[1-9])-{_DAY}|{_LEAP_YEAR}-02-29)"
_HOUR = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_HOUR}:[0-5][0-9](\.[0-9]+)?([zZ]|[+-]{_HOUR})"
_SPAN = "T([0-9]+H([0-9]+M)?([0-9]+S)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_HOST, _IPV4 = rf"{_LABEL}(\.{_LABEL})*", rf"{_BYTE}(\.{_BYTE}){{3}}"
_WORD, _GROUP = "[a-zA-Z0-9!#$%&'*+/=?^_`{|}~-]+", f"{_HEX}{{1,4}}"
_IN_URI = f"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"


def _ipv6(groups: int, end: str) -> str:
    """Gives a pattern for IPv6 addresses of so many `groups` and then `end`. `::` stands for one group or more."""
    shortened = (
        f"{':'.join([_GROUP] * before)}::({_GROUP}:){{0,{groups - before - 1}}}{end}" for before in range(groups)
    )
    return "|".join([f"({_GROUP}:){{{groups}}}{end}", *shortened])


_IPV6 = f"({_ipv6(7, _GROUP)}|{_ipv6(6, _IPV4)}|({_GROUP}(:{_GROUP}){{0,6}})?::)"
# llguidance knows these only between JSON's quotes, and K3 writes a string argument without any.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": f"P(([0-9]+Y([0-9]+M)?([0-9]+D)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_SPAN})?|{_SPAN}|[0-9]+W)",
    "email": rf"{_WORD}(\.{_WORD})*@{_HOST}",
    "hostname": _HOST,
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uuid": f"{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:(//\[{_IPV6}\])?{_IN_URI}(#{_IN_URI})?",
}

_PATTERN_PART = re.compile(
    r"\(\?s:\.\)|\\(?:[pPxu]\{[^}]*\}|x..|u....|[pP]?.)|\[(?:\\.|[^\]\\])*+\]"  # what stands for a character
    r"|\(\?(?:[a-zA-Z-]*[:)]|P?<\w+>)|\{[\d,]*\}|.",
    re.DOTALL,
)


def whole_match(pattern: str) -> str:
    """Turns a schema's pattern, which is searched for, into one without end anchors that matches those texts whole."""
    parts, branches, depth = _PATTERN_PART.findall(pattern), [list[tuple[str, int]]()], 0
    for part in parts:
        depth += part.startswith("(") - part.endswith(")") if part[0] in "()" else 0
        if part == "|" and not depth:
            branches.append([])
        else:
            branches[-1].append((part, depth))
    return "|".join(map(_whole_branch, branches))


def _whole_branch(branch: list[tuple[str, int]]) -> str:
    parts = [part for part, _ in branch]
    if parts[:1] in (["("], ["(?:"]) and parts[-1] == ")" and all(depth for _, depth in branch[:-1]):
        return whole_match("".join(parts[1:-1]))  # it is one group, which may hold the anchors
    starts, ends = parts[:1] == ["^"], parts[-1:] == ["$"]
    return f"{'' if starts else ANY + '*'}(?:{''.join(parts[starts : len(parts) - ends])}){'' if ends else ANY + '*'}"


def escaped(pattern: str, escapes: Mapping[str, str]) -> str:
    """Gives a pattern for the same texts, with each character of `escapes` replaced by its escape."""
    special = "".join(escapes)
    unescaped = "".join(f"\\x{ord(character):02x}" for character in special)

    def respelt(part: str) -> str:
        is_operator = part != ANY and part[0] in "(){|*+?^$"
        if is_operator or not (found := _matching(part, special)):
            return part
        characters = {ANY: r"\s\S", ".": r"[^\n]"}.get(part, part)
        spellings = (escapes[character].replace("\\", "\\\\") for character in found)
        return f"(?:[[{characters}]&&[^{unescaped}]]|{'|'.join(spellings)})"

    return "".join(map(respelt, _PATTERN_PART.findall(pattern)))


@lru_cache(1024)
def _matching(part: str, characters: str) -> str:
    if len(part) == 1 and part != ".":
        return part if part in characters else ""
    return "".join(filter(Probe(regex(part)).accepts, characters))


def regex(pattern: str) -> str:
    """Gives a pattern as a Lark regex. As in JavaScript, whose patterns schemas use, digits and letters are ASCII's."""
    from llguidance import regex_to_lark

    return f"/{regex_to_lark(pattern, 'dw')}/"


def all_of(patterns: Iterable[str], excluded: Iterable[str] = ()) -> str:
    return " & ".join([*map(regex, patterns), *(f"~{regex(pattern)}" for pattern in excluded)])


def any_of(texts: Iterable[str]) -> str:
    return f"({' | '.join(map(json.dumps, dict.fromkeys(texts)))})"


def repeats(least: int, most: float) -> str:
    return f"{{{least},{'' if most == float('inf') else most}}}"


def inline_json(schema: dict[str, Any]) -> str:
    """Gives an inline schema that allows no spaces, so llguidance reads it with the lexer of the rules around it."""
    return f"%json {json.dumps(schema | {'x-guidance': {'whitespace_flexible': False}})}"


class Probe:
    """Asks llguidance about one terminal, or one inline schema."""

    def __init__(self, expression: str) -> None:
        from llguidance import LLMatcher

        rule = f"start: {expression}" if expression.startswith("%json") else f"start: IT\nIT: {expression}"
        self._matcher = LLMatcher(_bytes_as_tokens(), LLMatcher.grammar_from_lark(rule), log_level=0)
        error = self._matcher.get_error()
        self.is_understood = not error or "Unsatisfiable" in error

    def is_empty(self) -> bool:
        if self._matcher.is_error():
            return True
        (matcher := self._matcher.deep_copy()).compute_bitmask()
        return matcher.is_stopped() and not self.accepts("")

    def accepts(self, text: str) -> bool:
        matcher, data = self._matcher.deep_copy(), list(text.encode())
        return not matcher.is_error() and matcher.try_consume_tokens(data) == len(data) and matcher.is_accepting()


@cache
def _bytes_as_tokens() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")


class Interval(NamedTuple):
    """An interval of numbers. Each end is a number, and whether that is left out."""

    low: tuple[Decimal, bool]
    high: tuple[Decimal, bool]

    @classmethod
    def within(cls, lows: Iterable[tuple[Any, bool]], highs: Iterable[tuple[Any, bool]]) -> "Interval":
        lows, highs = ([(Decimal(str(x)), is_open) for x, is_open in ends] for ends in (lows, highs))
        return cls(
            max(lows, default=(Decimal("-inf"), True)),
            min(highs, key=lambda end: (end[0], not end[1]), default=(Decimal("inf"), True)),
        )

    def holds(self, value: Decimal) -> bool:
        return (value, False) >= self.low and (value, self.high[1]) <= (self.high[0], False)

    def is_empty(self) -> bool:
        return self.low[0] >= self.high[0] and not self.holds(self.low[0])

    def keywords(self) -> dict[str, float]:
        ends = (("minimum", "exclusiveMinimum"), self.low), (("maximum", "exclusiveMaximum"), self.high)
        return {names[is_open]: float(x) for names, (x, is_open) in ends if x.is_finite()}


@lru_cache(256)
def with_exponents(interval: Interval) -> Sequence[tuple[str, str]]:
    """Gives mantissas, and the exponents that keep each within the interval.

    Given a bound, llguidance allows no exponent, and a model that means 1e-5 would be made to say 1.
    """
    exponents = defaultdict(list)
    decades = Interval((Decimal(1), False), (Decimal(10), True)), Interval((Decimal(-10), True), (Decimal(-1), False))
    for power in range(-307, 308):
        low, high = ((x.scaleb(-power), is_open) for x, is_open in interval)
        for decade in decades:
            if low[0] <= decade.high[0] and high[0] >= decade.low[0]:
                whole = low[0] < decade.low[0] and high[0] > decade.high[0]
                mantissas = decade if whole else Interval.within([low, decade.low], [high, decade.high])
                exponents[mantissas].append(f"-0*{-power}" if power < 0 else rf"\+?0*{power}")
    return [
        (inline_json({"type": "number", **mantissas.keywords()}), f"/[eE]({'|'.join(powers)})/")
        for mantissas, powers in exponents.items()
        if not mantissas.is_empty()
    ]
