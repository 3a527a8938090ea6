"""Holds a reply to `response_format` and to its tools, with llguidance. The reasoning before it stays free."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..experts.link import can_pin
from ..models.kimi_k3.chat_kimi_k3 import escape_attribute
from ..models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer
from ..processing.segments import CLOSE, OPEN, SEP, well_formed
from ..processing.text_replies import ARGUMENTS, CALL, CALL_END, CALLS, CALLS_END, THINK_END
from .scalars import ANY, regex
from .schema_rules import Notation, Rules, SchemaRules, TooManyRules
from .schemas import Schema, Schemas, TooComplex, Unenforceable

_NO_ARGUMENTS = {"additionalProperties": False}
# Several times llguidance's own, for agents with hundreds of tools.
_LIMITS: dict[str, Any] = {"max_items_in_row": 20_000, "step_max_items": 500_000}
_LIMITS |= {"initial_lexer_fuel": 10**7, "step_lexer_fuel": 10**6}


@dataclass(frozen=True)
class Demands:
    schema: Any = None  # of the content
    tools: Sequence[Mapping[str, Any]] = ()  # the functions that may be called, each of which may be `strict`
    must_call: bool = False
    one_call: bool = False  # at most
    strict_schema: bool = True


class Grammars:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int, ends: Sequence[int]) -> None:
        self._tokenizer, self._vocab_size, self.ends = tokenizer, vocab_size, list(ends)
        self._is_k3 = isinstance(tokenizer, KimiK3Tokenizer)

    @cached_property
    def _vocabulary(self) -> Any:
        """Gives llguidance's tokenizer, in which markers are special tokens, so that no text or JSON can hold one."""
        from llguidance import LLTokenizer

        settings = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for token in settings["added_tokens"]:
            token["special"] = token["special"] or token["content"].startswith(("<", "["))
        size = max(self._vocab_size, len(self._tokenizer))
        return LLTokenizer(json.dumps(settings), n_vocab=size, eos_token=self.ends)

    def write(self, demands: Demands, thinks: bool) -> str:
        """Returns a grammar in llguidance's Lark. Raises ValueError if the reply could not be held to the demands."""
        if (grammar := self._checked(demands, thinks)) is None and not demands.must_call:
            # Under "auto" only a strict tool is promised its schema.
            tools = [tool if tool.get("strict") else {**tool, "parameters": {}} for tool in demands.tools]
            grammar = self._checked(replace(demands, tools=tools), thinks)
        if grammar is None:
            raise ValueError(
                "The request's schemas are too large to be enforced together. Send fewer or simpler ones, name one "
                'tool in `tool_choice`, or use "auto" with fewer strict tools'
            )
        return grammar

    def _checked(self, demands: Demands, thinks: bool) -> str | None:
        """Returns the grammar, or None if it is too large for llguidance."""
        try:
            grammar = self._lark(demands, thinks)
        except TooManyRules:
            return None
        return None if self._matcher(grammar).is_error() else grammar

    def start(self, grammar: str, reasoning_budget: int | None = None) -> "Constraint":
        closing = self._tokenizer.convert_tokens_to_ids(CLOSE if self._is_k3 else THINK_END)
        return Constraint(self._matcher(grammar), reasoning_budget, closing)

    def _matcher(self, grammar: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(**_LIMITS)
        return LLMatcher(self._vocabulary, LLMatcher.grammar_from_lark(grammar), log_level=0, limits=limits)

    def _lark(self, demands: Demands, thinks: bool) -> str:
        rules = Rules()
        text = rules.terminal(regex(f"{ANY}*"))
        call = self._k3_call if self._is_k3 else self._k25_call
        calls = " | ".join(call(tool, rules, demands.must_call) for tool in demands.tools)
        calls = calls and f"({calls}){'' if demands.one_call else '+'}"
        if self._is_k3:
            reasoning = f"{text} {self._tag(CLOSE, 'think')} {self._tag(OPEN, 'response')}"
            closed, end = self._tag(CLOSE, "response"), self._tag(CLOSE, "message")
            calls = calls and f"{self._tag(OPEN, 'tools')} {calls} {self._tag(CLOSE, 'tools')}"
        else:
            reasoning, closed, end = f"{text} {self._id(THINK_END)}", "", ""
            calls = calls and f"{self._id(CALLS)} {calls} {self._id(CALLS_END)}"

        if demands.must_call:
            answer = f"{closed} {calls}"
        elif demands.schema is None:
            answer = f"{text} {closed} {calls and f'({calls})?'}"
        else:
            name = "The schema of `response_format`"
            content = _enforced(rules, demands.schema, demands.strict_schema, True, name, _json)
            answer = f"({content} {closed} {calls and f'| {closed} {calls}'})"
        return rules.text(f"{reasoning if thinks else ''} {answer} {end}")

    def _id(self, marker: str) -> str:
        return f"<[{self._tokenizer.convert_tokens_to_ids(marker)}]>"

    def _tag(self, marker: str, text: str, more: str = "") -> str:
        return f"{self._id(marker)} {json.dumps(well_formed(text))} {more} {self._id(SEP)}"

    def _k3_call(self, tool: Mapping[str, Any], rules: Rules, demanded: bool) -> str:
        head = self._tag(OPEN, f'call tool="{escape_attribute(tool["name"])}" index="', '/[1-9][0-9]{0,3}/ "\\""')
        return rules.rule(f"{head} {_arguments(tool, rules, demanded, self._k3_arguments)}")

    def _k3_arguments(self, writer: SchemaRules) -> str:
        """Gives the grammar for a call's arguments, an element for each, up to the call's end.

        An element's tag has the argument's type, and a string stands without quotes or escapes.
        """

        def argument(key: str, schemas: Schemas) -> str:
            forms = dict.fromkeys(
                f"{json.dumps(f' type={json.dumps(x.kind)}')} {self._id(SEP)} "
                f"{writer.bare_string(x) if x.kind == 'string' else writer.json(x)}"
                for x in writer.schema.shapes(schemas)
            )
            value = writer.rules.rule(" | ".join(forms))
            return f'{self._id(OPEN)} "argument key=" {key} {value} {self._tag(CLOSE, "argument")}'

        closing = self._tag(CLOSE, "call")
        escapes = {character: escape_attribute(character) for character in '"&'}
        notation = Notation(argument, lambda name: [escape_attribute(name)], escapes, "", closing)
        return " | ".join(writer.members(shape, notation) for shape in writer.top_shapes("object"))

    def _k25_call(self, tool: Mapping[str, Any], rules: Rules, demanded: bool) -> str:
        name = json.dumps(well_formed(f"functions.{tool['name']}:"))
        arguments = _arguments(tool, rules, demanded, _json_object)
        return rules.rule(
            f"{self._id(CALL)} {name} /[0-9]{{1,6}}/ {self._id(ARGUMENTS)} {arguments} {self._id(CALL_END)}"
        )


def _json(writer: SchemaRules) -> str:
    return " | ".join(map(writer.json, writer.top_shapes()))


def _json_object(writer: SchemaRules) -> str:
    return " | ".join(map(writer.json, writer.top_shapes("object")))


def _arguments(tool: Mapping[str, Any], rules: Rules, demanded: bool, write: Callable[[SchemaRules], str]) -> str:
    schema = _NO_ARGUMENTS if tool.get("parameters") is None else tool["parameters"]
    return _enforced(rules, schema, bool(tool.get("strict")), demanded, f"The tool `{tool['name']:.100}`", write)


def _enforced(
    rules: Rules, schema: Any, strict: bool, demanded: bool, name: str, write: Callable[[SchemaRules], str]
) -> str:
    """Gives a rule for all of the schema, or, if it is not strict, for as much as can be enforced.

    A schema that no value fits, or that is too complex and not `demanded` of the reply, leaves the value free.
    """

    def rule(schema: Any) -> str:
        key = json.dumps([write.__name__, strict, schema])
        return rules.once(key, lambda: write(SchemaRules(rules, Schema(schema, strict))))

    try:
        return rule(schema)
    except Unenforceable as problem:
        if isinstance(problem, TooComplex) and (strict or demanded):
            raise ValueError(f"{name} {'is strict' if strict else 'must be obeyed'}, but {problem}") from None
        if strict:
            raise ValueError(f"{name} is strict, but {problem}. With `strict: false`, the rest is enforced") from None
    return rule({})


class Constraint:
    """Follows one reply. After `budget` tokens of reasoning, the token `closing` is the only one allowed."""

    def __init__(self, matcher: Any, budget: int | None, closing: int) -> None:
        self._matcher, self._budget, self._closing = matcher, budget, closing

    def mask(self, scores: Tensor) -> Tensor:
        """`scores` are [1, vocabulary]."""
        allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        if self._matcher.is_error():
            raise ValueError(f"The schema cannot be enforced: {self._matcher.get_error().splitlines()[0][:300]}")
        if self._budget is not None and self._budget <= 0 and allowed[self._closing]:  # not within a character
            allowed = np.arange(len(allowed)) == self._closing
        # From pinned memory the copy does not wait for the step, so all rows' masks are made while that runs.
        pinned = can_pin(scores.device)
        forbidden = torch.empty(scores.shape[1], dtype=torch.bool, device="cpu", pin_memory=pinned)
        np.equal(allowed[: scores.shape[1]], 0, out=forbidden.numpy())
        return scores.masked_fill(forbidden.to(scores.device, non_blocking=pinned), -torch.inf)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        if self._budget is not None:
            self._budget = None if token == self._closing else self._budget - 1
