"""OpenAI's requests become jobs. Whatever can be wrong with one is found here, before it waits for the model."""

import math
import secrets
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..layers.decoder import check_ids, check_length
from ..models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer
from ..processing.requests import name_and_arguments
from ..processing.segments import END_OF_MESSAGE, OPEN
from .engine import Job, Work
from .grammars import Demands, Grammars
from .replies import THINK, THINK_END, Reply, TextReader, chat_reader, reads_tool_calls

_SHARED = ("model", "max_tokens", "temperature", "top_p", "top_k", "seed", "stop", "stream", "stream_options")
_PENALTIES = ("presence_penalty", "frequency_penalty")
_FOR_THE_PROMPT = ("tools", "tool_choice", "response_format", "reasoning_effort", "thinking", "thinking_effort")
_CHAT = (*_FOR_THE_PROMPT, "messages", "max_completion_tokens", "logprobs", "top_logprobs", "chat_template_kwargs")
_ABOUT_THE_CALLER = ("user", "metadata", "safety_identifier", "prompt_cache_key")  # which change no answer
# Clients send these by habit, and only another value asks for something.
_USUAL = {"n": 1, "best_of": 1, "store": False, "logit_bias": {}, "parallel_tool_calls": True, "modalities": ["text"]}
_PARTS = {"text": (), "image_url": ("url", "detail"), "video_url": ("url",), "input_audio": ("data", "format")}
_MOST_STOPS, _LONGEST_STOP, _MOST_PROMPTS, _MOST_TOP = 16, 256, 32, 20


class BadRequest(ValueError):
    def __init__(self, field: str, problem: str, status: int = 400) -> None:
        super().__init__(f"`{field}` {problem}")
        self.field, self.status = field, status


@dataclass(frozen=True)
class Requests:
    name: str  # of the model
    config: PreTrainedConfig
    encoder: Any  # the processor, or the tokenizer of a model without towers
    grammars: Grammars
    max_new_tokens: int
    max_media: int

    @property
    def tokenizer(self) -> Any:
        return getattr(self.encoder, "tokenizer", self.encoder)

    def chat(self, body: Any) -> list[Job]:
        body = self._known(body, _CHAT)
        messages = self._messages(body.get("messages"))
        options = {key: body[key] for key in _FOR_THE_PROMPT if key in body}
        switches = _typed(body, "chat_template_kwargs", dict) or {}
        _refuse_others(switches, ("thinking", "enable_thinking", "thinking_effort"), "chat_template_kwargs.")
        if twice := options.keys() & switches.keys():
            raise BadRequest(min(twice), "is also in `chat_template_kwargs`")
        schema, tools, choice = _schema(body), self._functions(body, messages), body.get("tool_choice", "auto")
        if not (is_k3 := isinstance(self.tokenizer, KimiK3Tokenizer)):  # their prompts have no note for these
            options = {key: x for key, x in options.items() if key not in ("tool_choice", "response_format")}

        encoded = self.encoder.apply_chat_template(
            messages,
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            **options | switches,
        )
        prompt = encoded["input_ids"][0].tolist()
        grammar = None
        if schema is not None or (tools and choice != "auto"):
            thinks = chat_reader(self.tokenizer, prompt).is_reasoning
            grammar = self.grammars.write(
                Demands(thinks, schema, _allowed(tools, choice), choice not in ("auto", "none"))
            )
        top = _number(body, "top_logprobs", 0, _MOST_TOP, int)
        if not _typed(body, "logprobs", bool) and top:
            raise BadRequest("top_logprobs", "needs `logprobs`")
        limit = _number(body, "max_completion_tokens", 1, math.inf, int) or _number(
            body, "max_tokens", 1, math.inf, int
        )
        work = self._work(
            body, dict(encoded), limit, grammar=grammar, top_logprobs=top or 0 if body.get("logprobs") else None
        )
        # Like Moonshot's API, this does not count the tag that opens the reply's first element.
        counted = (
            len(prompt) - prompt[::-1].index(self.tokenizer.convert_tokens_to_ids(OPEN)) - 1 if is_k3 else len(prompt)
        )
        return [Job(work, Reply(chat_reader(self.tokenizer, prompt), _stops(body)), counted)]

    def completion(self, body: Any) -> list[Job]:
        body = self._known(body, ("prompt", "echo", "logprobs"))
        top, echoes = _number(body, "logprobs", 0, _MOST_TOP, int), bool(_typed(body, "echo", bool))
        limit, scores = _number(body, "max_tokens", 0 if echoes else 1, math.inf, int), echoes and top is not None
        given = body.get("prompt")
        prompts = given if isinstance(given, list) and not any(type(x) is int for x in given) else [given]
        if not 0 < len(prompts) <= _MOST_PROMPTS:
            raise BadRequest("prompt", f"must hold from 1 to {_MOST_PROMPTS} prompts")
        jobs = []
        for ids in map(self._prompt_ids, prompts):
            if scores and self._ends_in_reasoning(ids):
                raise BadRequest("prompt", "ends inside an open `think`. To score answers, render `thinking=False`")
            inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.int64)}
            work = self._work(body, inputs, 16 if limit is None else limit, top_logprobs=top, scores_prompt=scores)
            jobs.append(Job(work, Reply(TextReader(self.tokenizer), _stops(body)), len(ids)))
        return jobs

    def _ends_in_reasoning(self, ids: list[int]) -> bool:
        added = self.tokenizer.get_added_vocab()
        if not isinstance(self.tokenizer, KimiK3Tokenizer):
            return next((x for x in ids[::-1] if x in (added.get(THINK), added.get(THINK_END))), -1) == added.get(THINK)
        last = ids[len(ids) - ids[::-1].index(end) :] if (end := added[END_OF_MESSAGE]) in ids else ids
        return added[OPEN] in last and chat_reader(self.tokenizer, last).is_reasoning

    def _prompt_ids(self, prompt: Any) -> list[int]:
        """Text stays text. Control tokens can be given as ids."""
        if isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt, add_special_tokens=False, split_special_tokens=True)
        if not isinstance(prompt, list) or not prompt or not all(type(x) is int and abs(x) < 2**31 for x in prompt):
            raise BadRequest("prompt", "must be text, a list of ids, or a list of either, and not empty")
        check_ids(torch.tensor(prompt), self.config.get_text_config().vocab_size)
        if {getattr(self.config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")} & {*prompt}:
            raise BadRequest("prompt", "has a placeholder for media, which only a chat can bring")
        return prompt

    def _known(self, body: Any, own: Collection[str]) -> dict[str, Any]:
        if not isinstance(body, dict):
            raise ValueError("The body must be a JSON object")
        body = {key: x for key, x in body.items() if x is not None and not (key in _USUAL and x == _USUAL[key])}
        _refuse_others(body, (*_SHARED, *_PENALTIES, *_ABOUT_THE_CALLER, *own))
        _refuse_others(_typed(body, "stream_options", dict) or {}, ("include_usage",), "stream_options.")
        _typed(body, "stream", bool)
        if (asked := _typed(body, "model", str)) not in (None, self.name):
            raise BadRequest("model", f"is {asked!r:.100}, but this server has {self.name!r}", 404)
        return body

    def _work(self, body: dict[str, Any], inputs: dict[str, Any], limit: int | None, **others: Any) -> Work:
        config, length = self.config.get_text_config(), inputs["input_ids"].shape[1]
        check_length(length + (limit != 0), config)
        temperature = _number(body, "temperature", 0, 2)
        sampling: dict[str, Any] = {}
        narrowing = {"top_p": _number(body, "top_p", 0, 1), "top_k": _number(body, "top_k", 0, 2**31 - 1, int)}
        if temperature is not None and temperature < 1e-5:
            sampling = {"do_sample": False}
        elif temperature is not None or any(x is not None for x in narrowing.values()):
            given = {key: x for key, x in narrowing.items() if x is not None}
            sampling = {"do_sample": True, "temperature": float(temperature or 1), "top_k": 0} | given
        seed = _number(body, "seed", -(2**63), 2**64 - 1, int)
        presence, frequency = (float(_number(body, name, -2, 2) or 0) for name in _PENALTIES)
        most = min(self.max_new_tokens, config.max_position_embeddings - length)
        seed = secrets.randbits(63) if seed is None else seed
        return Work(
            inputs, most if limit is None else min(limit, most), seed, sampling, (presence, frequency), **others
        )

    def _messages(self, messages: Any) -> list[dict[str, Any]]:
        """Only OpenAI's own parts pass: the processor's others could name files, or change its limits."""
        if not isinstance(messages, list) or not messages or not all(isinstance(x, dict) for x in messages):
            raise BadRequest("messages", "must be a list of objects, and not empty")
        parts = [part for x in messages if isinstance(x.get("content"), list) for part in x["content"]]
        for part in parts:
            if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str) or kind not in _PARTS:
                raise BadRequest("messages", f"has a part whose `type` is none of {', '.join(_PARTS)}")
            _refuse_others(part, ("type", kind, "cache_control"), "a part's ")
            if isinstance(held := part.get(kind), dict) and kind != "text":
                _refuse_others(held, _PARTS[kind], f"{kind}.")
                held = held.get(_PARTS[kind][0])
            if not isinstance(held, str):
                raise BadRequest("messages", f"has a part with no string in its `{kind}`")
        if (media := sum(part["type"] != "text" for part in parts)) > self.max_media:
            raise BadRequest(
                "messages", f"has {media} images, videos or sounds, and this server takes {self.max_media}"
            )
        if media and self.encoder is self.tokenizer:
            raise BadRequest("messages", "has media, but this model reads text only")
        return messages

    def _functions(self, body: dict[str, Any], messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """With those that system messages declare."""
        tools = [tool for holder in (body, *messages) for tool in _typed(holder, "tools", list) or ()]
        for tool in tools:
            function = tool.get("function") if isinstance(tool, dict) else None
            if not isinstance(function, dict) or not isinstance(function.get("name"), str):
                raise BadRequest("tools", "must list objects that each have a `function` with a `name`")
            _typed(function, "parameters", dict)
        if tools and not reads_tool_calls(self.tokenizer):
            raise BadRequest("tools", "is not implemented for this model, whose format for calls is not known")
        functions = [tool["function"] for tool in tools]
        if (choice := body.get("tool_choice", "auto")) not in ("auto", "none") and not _allowed(functions, choice):
            raise BadRequest(
                "tool_choice", 'must be "auto", "none", or with `tools` "required" or one of their functions'
            )
        return functions


def _allowed(functions: list[dict[str, Any]], choice: Any) -> list[dict[str, Any]]:
    if isinstance(choice, dict) and choice.get("type") == "function":
        return [function for function in functions if function["name"] == name_and_arguments(choice)[0]]
    return functions if choice in ("auto", "required") else []


def _schema(body: dict[str, Any]) -> Any:
    match _typed(body, "response_format", dict):
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict() as schema}}:
            return schema
    raise BadRequest("response_format", "must be of the type text or json_object, or json_schema with a `schema`")


def _stops(body: dict[str, Any]) -> list[str]:
    stops = given if isinstance(given := body.get("stop", []), list) else [given]
    if len(stops) > _MOST_STOPS or not all(isinstance(x, str) and len(x) <= _LONGEST_STOP for x in stops):
        raise BadRequest("stop", f"must be at most {_MOST_STOPS} strings of at most {_LONGEST_STOP} characters")
    return [stop for stop in stops if stop]


def _refuse_others(given: Mapping[str, Any], known: Collection[str], prefix: str = "") -> None:
    for key, value in given.items():
        if key not in known and value is not None:
            raise BadRequest(
                f"{prefix}{key:.100}", f"must be {_USUAL[key]!r}" if key in _USUAL else "is not implemented"
            )


def _typed(body: Mapping[str, Any], name: str, kind: type) -> Any:
    if (value := body.get(name)) is not None and type(value) is not kind:
        raise BadRequest(name, f"must be of type {kind.__name__}")
    return value


def _number(body: Mapping[str, Any], name: str, low: float, high: float, kind: type = float) -> Any:
    if (value := body.get(name)) is not None and (type(value) not in (int, kind) or not low <= value <= high):
        raise BadRequest(name, f"must be {'an integer' if kind is int else 'a number'} from {low} to {high}")
    return value
