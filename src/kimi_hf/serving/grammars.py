"""Holds a reply to `response_format` or `tool_choice`, with llguidance. The reasoning before it stays free."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer
from ..processing.segments import CLOSE, OPEN, SEP
from .replies import ARGUMENTS, CALL, CALL_END, CALLS, CALLS_END, THINK_END

_ANNOTATIONS = {"description", "title", "default", "examples", "$schema"}
_K3_TYPES = {"integer": "number", **{kind: kind for kind in ("number", "boolean", "object", "array", "null")}}
_OBJECT = {"type": "object"}


@dataclass(frozen=True)
class Demands:
    thinks: bool
    schema: Any = None  # of the content
    tools: Sequence[Mapping[str, Any]] = ()  # the functions that may be called
    must_call: bool = False


class Grammars:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, vocab_size: int, ends: Sequence[int]) -> None:
        self._tokenizer, self._vocab_size, self.ends = tokenizer, vocab_size, list(ends)

    @cached_property
    def _vocabulary(self) -> Any:
        """Every added token is special here, so that no text or JSON can hold a marker."""
        from llguidance import LLTokenizer

        settings = json.loads(self._tokenizer.backend_tokenizer.to_str())
        for token in settings["added_tokens"]:
            token["special"] = token["special"] or token["content"].startswith(("<", "["))
        size = max(self._vocab_size, len(self._tokenizer))
        return LLTokenizer(json.dumps(settings), n_vocab=size, eos_token=self.ends)

    def write(self, demands: Demands) -> str:
        """In llguidance's Lark. Raises ValueError for a schema that it cannot enforce."""
        from llguidance import LLMatcher

        rules: list[str] = []
        start = (self._k3 if isinstance(self._tokenizer, KimiK3Tokenizer) else self._relative)(demands, rules)
        grammar = LLMatcher.grammar_from_lark("\n".join([f"start: {start}", "text: TEXT?", "TEXT: /(.|\\n)+/", *rules]))
        if problem := LLMatcher.validate_grammar(grammar, self._vocabulary):
            raise ValueError(f"The schema cannot be enforced: {problem.splitlines()[0][:300]}")
        return grammar

    def start(self, grammar: str) -> "Constraint":
        from llguidance import LLMatcher

        return Constraint(LLMatcher(self._vocabulary, grammar, log_level=0))

    def _id(self, marker: str) -> str:
        return f"<[{self._tokenizer.convert_tokens_to_ids(marker)}]>"

    def _tag(self, marker: str, text: str, more: str = "") -> str:
        return f"{self._id(marker)} {json.dumps(text, ensure_ascii=False)} {more} {self._id(SEP)}"

    def _k3(self, demands: Demands, rules: list[str]) -> str:
        reasoning = f"text {self._tag(CLOSE, 'think')} {self._tag(OPEN, 'response')}" if demands.thinks else ""
        closed, end = self._tag(CLOSE, "response"), self._tag(CLOSE, "message")
        calls = " | ".join(self._k3_call(tool, rules) for tool in demands.tools)
        calling = f"{closed} {self._tag(OPEN, 'tools')} ({calls})+ {self._tag(CLOSE, 'tools')}"
        return f"{reasoning} {_either(demands, rules, calling, closed)} {end}"

    def _k3_call(self, tool: Mapping[str, Any], rules: list[str]) -> str:
        """An element for each argument, as K3 writes them. A schema that those cannot hold to goes as one JSON."""
        schema: Any = tool.get("parameters") or _OBJECT | {"properties": {}}
        arguments = [self._k3_argument(key, x, schema, rules) for key, x in (schema.get("properties") or {}).items()]
        is_plain = schema.keys() <= {"type", "properties", "required", "additionalProperties", "$defs", *_ANNOTATIONS}
        is_listed = "properties" in schema and {*schema.get("required", ())} <= {*schema["properties"]}
        body = " ".join(arguments)
        if not (is_plain and is_listed and all(arguments)):
            whole = _json(_OBJECT | schema, rules)
            body = f"{self._tag(OPEN, 'json type=' + _quoted('object'))} {whole} {self._tag(CLOSE, 'json')}"
        head = self._tag(OPEN, f'call tool={_quoted(tool["name"])} index="', '/[1-9][0-9]?/ "\\""')
        return f"({head} {body} {self._tag(CLOSE, 'call')})"

    def _k3_argument(self, key: str, schema: Any, whole: Mapping[str, Any], rules: list[str]) -> str:
        """Empty if it has no such form. Strings are written as they are, and not as JSON."""
        kind = schema.get("type") if isinstance(schema, Mapping) else None
        if kind == "string" and schema.keys() <= {"type", "enum", *_ANNOTATIONS}:
            choices = [json.dumps(x, ensure_ascii=False) for x in schema.get("enum", ()) if isinstance(x, str)]
            value = f"({' | '.join(choices)})" if "enum" in schema else "text"
        elif isinstance(kind, str) and kind in _K3_TYPES:
            value = _json({**schema, "$defs": whole.get("$defs", {})}, rules)
        else:
            return ""
        head = self._tag(OPEN, f"argument key={_quoted(key)} type={_quoted(_K3_TYPES.get(kind, 'string'))}")
        return f"({head} {value} {self._tag(CLOSE, 'argument')}){'' if key in whole.get('required', ()) else '?'}"

    def _relative(self, demands: Demands, rules: list[str]) -> str:
        calls = " | ".join(
            f"({self._id(CALL)} {json.dumps('functions.' + tool['name'] + ':')} /[0-9]{{1,4}}/ {self._id(ARGUMENTS)} "
            f"{_json(_OBJECT | (tool.get('parameters') or {}), rules)} {self._id(CALL_END)})"
            for tool in demands.tools
        )
        calling = calls and f"{self._id(CALLS)} ({calls})+ {self._id(CALLS_END)}"
        return f"{f'text {self._id(THINK_END)}' if demands.thinks else ''} {_either(demands, rules, calling, '')}"


def _either(demands: Demands, rules: list[str], calling: str, closed: str) -> str:
    """What may follow the reasoning: calls, an answer, or one of the two."""
    if demands.must_call:
        return calling
    answer = f"{'text' if demands.schema is None else _json(demands.schema, rules)} {closed}"
    return f"({answer} | {calling})" if demands.tools else answer


def _json(schema: Any, rules: list[str]) -> str:
    """Spaces are bounded, or a model could fill the reply with them."""
    schema = {} if schema is True else schema
    options = {"x-guidance": {"whitespace_pattern": r"[ \n]{0,20}"}}
    rules.append(f"json_{len(rules)}: %json {json.dumps(schema | options)}")
    return f"json_{len(rules) - 1}"


def _quoted(value: str) -> str:
    return '"' + value.replace("&", "&amp;").replace('"', "&quot;") + '"'


class Constraint:
    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher

    def mask(self, scores: Tensor) -> Tensor:
        """`scores` are [1, vocabulary]."""
        allowed = np.unpackbits(np.frombuffer(self._matcher.compute_bitmask(), np.uint8), bitorder="little")
        if self._matcher.is_error():
            raise ValueError(f"The schema cannot be enforced: {self._matcher.get_error().splitlines()[0][:300]}")
        return scores.masked_fill(torch.from_numpy(allowed[: scores.shape[1]] == 0).to(scores.device), -torch.inf)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
