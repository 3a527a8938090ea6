"""OpenAI's requests become jobs. Whatever can be wrong with one is found here, before it waits for the model."""

import hashlib
import json
import math
import random
import secrets
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from transformers import PreTrainedConfig

from ..layers.decoder import check_ids
from ..models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer
from ..processing.requests import REASONING_KEYS, pop_thinking
from ..processing.segments import END_OF_MESSAGE, OPEN, well_formed
from ..processing.templates import PlainText, drop_breakers_when_encoding
from ..processing.text_replies import THINK, THINK_END, TextReader
from .demands import declared_functions, needs_grammar, read_demands
from .engine import Job, Work
from .fields import BadRequest, number, refuse_others, typed
from .grammars import Grammars
from .lengths import TooLong, check_structure, check_text
from .reasoning_memory import ReasoningMemory
from .replies import Reply, chat_reader, reads_tool_calls
from .sampling import SAMPLING_FIELDS, Sampling

# Every API takes these under the same names.
COMMON_FIELDS = (*SAMPLING_FIELDS, "model", "seed", "ignore_eos", "stream", "cache_salt")
_SHARED = (*COMMON_FIELDS, "max_tokens", "n", "stop", "stream_options")
_SWITCHES, _EFFORTS = ("thinking", "enable_thinking"), ("reasoning_effort", "thinking_effort")
_THINKING = (*_SWITCHES, "preserve_thinking", *_EFFORTS)
_FOR_THE_PROMPT = (*_THINKING, "tools", "tool_choice", "response_format")
_CHAT = ("messages", "max_completion_tokens", "logprobs", "top_logprobs", "chat_template_kwargs", "parallel_tool_calls")
# These change no answer.
ABOUT_THE_CALLER = ["user", "metadata", "safety_identifier", "request_id", "service_tier"]
ABOUT_THE_CALLER += ["prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"]
# OpenAI's and vLLM's clients send these by habit, and only another value asks for something.
_USUAL: dict[str, Any] = {
    "best_of": 1,
    "length_penalty": 1,
    "min_tokens": 0,
    "priority": 0,
    "logit_bias": {},
    "stop_token_ids": [],
    "bad_words": [],
    "modalities": ["text"],
    "verbosity": "medium",
    **dict.fromkeys(
        ("store", "echo", "use_beam_search", "include_stop_str_in_output", "continue_final_message"), False
    ),
    **dict.fromkeys(("parallel_tool_calls", "add_generation_prompt", "include_reasoning"), True),
    **dict.fromkeys(("skip_special_tokens", "spaces_between_special_tokens"), True),
}
_PARTS = {"text": (), "image_url": ("url", "detail"), "video_url": ("url",), "input_audio": ("data", "format")}
_MOST_STOPS, _LONGEST_STOP, _MOST_CHOICES, _MOST_TOP = 16, 256, 32, 20


@dataclass(frozen=True)
class Requests:
    name: str  # of the model
    config: PreTrainedConfig
    encoder: Any  # the processor, or the tokenizer of a model without towers
    grammars: Grammars
    max_new_tokens: int
    max_media: int
    sampling: Sampling = field(default_factory=Sampling)  # for what a request leaves open
    reasoning_effort: str | None = None  # for a request that does not say
    reasoning_budget: int | None = None  # in tokens, for a request that gives none
    max_context: int | None = None  # in tokens, where it is less than the model's
    adapters: Iterable[str] = ()  # their names, which may change between requests
    memory: ReasoningMemory = field(default_factory=ReasoningMemory)

    @property
    def context(self) -> int:
        return self.max_context or self.config.get_text_config().max_position_embeddings

    @property
    def names(self) -> list[str]:
        return [self.name, *self.adapters]

    @property
    def tokenizer(self) -> Any:
        return getattr(self.encoder, "tokenizer", self.encoder)

    def chat(self, body: Any, key: str = "") -> list[Job]:
        """Gives a job for each choice. Callers with different API keys share no prefix and no reasoning."""
        body = self._known(body, (*_FOR_THE_PROMPT, *_CHAT))
        check_structure(body)
        messages = self._messages(body.get("messages"))
        if (functions := declared_functions(body, messages)) and not reads_tool_calls(self.tokenizer):
            raise BadRequest("tools", "is not implemented for this model, whose format for calls is not known")
        demands = read_demands(body, functions)
        top = number(body, "top_logprobs", 0, _MOST_TOP, int)
        if not typed(body, "logprobs", bool) and top:
            raise BadRequest("top_logprobs", "needs `logprobs`")
        limits = [number(body, name, 1, math.inf, int) for name in ("max_completion_tokens", "max_tokens")]
        options, budget = self._prompt_options(body)
        is_partial = typed(last := messages[-1], "partial", bool)
        messages, history = self.memory.restore(messages[:-1] if is_partial else messages, _salt(body, key))
        if is_partial:
            if demands.schema is not None and last.get("content"):
                raise BadRequest("response_format", "cannot be enforced on an answer that the request has begun")
            if continued := self._continued(last, options):
                messages.append(last | {"partial": None})
                options |= {"add_generation_prompt": False, "continue_final_message": continued}

        text = self.tokenizer.apply_chat_template(messages, tokenize=False, **options)
        check_text("messages", text, self.tokenizer, self.context)
        encoded = self.encoder.apply_chat_template(
            messages, tokenize=True, return_dict=True, return_tensors="pt", **options
        )
        prompt = encoded["input_ids"][0].tolist()
        self._check_length("messages", len(prompt), 1)

        thinks, grammar = chat_reader(self.tokenizer, prompt).is_reasoning, None
        budget = budget if thinks else None
        if needs_grammar(demands, functions) or budget is not None:
            grammar = self.grammars.write(demands, thinks)
        top = top or 0 if body.get("logprobs") else None
        limit = limits[0] or limits[1]
        works = self._works(body, key, dict(encoded), limit, grammar=grammar, reasoning_budget=budget, top_logprobs=top)
        counted = len(prompt)  # like Moonshot's API, without the tag that opens the reply
        if isinstance(self.tokenizer, KimiK3Tokenizer) and not is_partial:
            counted -= prompt[::-1].index(self.tokenizer.convert_tokens_to_ids(OPEN)) + 1
        new_reader = partial(chat_reader, self.tokenizer, prompt, streams_calls=True)
        remember = None if is_partial else partial(self.memory.remember, history)
        return [Job(work, Reply(new_reader(), _stops(body), remember), counted) for work in works]

    def _continued(self, message: dict[str, Any], options: dict[str, Any]) -> str | bool:
        """Gives the `continue_final_message` for a `partial` message. One with no content goes on reasoning."""
        if message.get("role") != "assistant":
            raise BadRequest("partial", "is only for a last message from the assistant")
        if message.get("content") or message.get("tool_calls"):
            return True
        if any(map(message.get, REASONING_KEYS)):
            return "reasoning_content"
        if not isinstance(self.tokenizer, KimiK3Tokenizer):  # in K3's prompt, an empty one still gives its `name`
            return False
        return pop_thinking(dict(options), ()).enabled is False or "reasoning_content"

    def _prompt_options(self, body: dict[str, Any]) -> tuple[dict[str, Any], int | None]:
        """Gives the chat template's options, and the reasoning budget, which the template does not take."""
        options = {key: body[key] for key in _FOR_THE_PROMPT if key in body}
        switches = typed(body, "chat_template_kwargs", dict) or {}
        refuse_others(switches, _THINKING, "chat_template_kwargs.")
        for key in _THINKING:
            if key in switches and switches[key] not in (options.setdefault(key, switches[key]), None):
                raise BadRequest(key, "has another value in `chat_template_kwargs`")
        overriding = (*_EFFORTS, *_SWITCHES) if self.reasoning_effort == "none" else _EFFORTS
        if self.reasoning_effort and options.keys().isdisjoint(overriding):
            options["reasoning_effort"] = self.reasoning_effort
        budget = None
        if isinstance(thinking := options.get("thinking"), dict):
            budget = number(thinking, "budget_tokens", 0, math.inf, int)
            options["thinking"] = {key: value for key, value in thinking.items() if key != "budget_tokens"}
        if not isinstance(self.tokenizer, KimiK3Tokenizer):  # their prompts have no note for these
            options = {key: x for key, x in options.items() if key not in ("tool_choice", "response_format")}
        return options | {"add_generation_prompt": True}, self.reasoning_budget if budget is None else budget

    def completion(self, body: Any, key: str = "") -> list[Job]:
        body = self._known(body, ("prompt", "echo", "logprobs"))
        top, echoes = number(body, "logprobs", 0, _MOST_TOP, int), bool(typed(body, "echo", bool))
        limit, scores = number(body, "max_tokens", 0 if echoes else 1, math.inf, int), echoes and top is not None
        given = body.get("prompt")
        prompts = given if isinstance(given, list) and not (given and type(given[0]) is int) else [given]
        if not 0 < len(prompts) <= (most := _MOST_CHOICES // choices_of(body)):
            raise BadRequest("prompt", f"must hold from 1 to {most} prompts")
        for text in (prompt for prompt in prompts if isinstance(prompt, str)):
            check_text("prompt", text, self.tokenizer, self.context)
        jobs = []
        for ids in (self._prompt_ids(prompt, int(limit != 0)) for prompt in prompts):
            if scores and self._ends_in_reasoning(ids):
                raise BadRequest("prompt", "ends inside an open `think`. To score answers, render `thinking=False`")
            inputs = {"input_ids": torch.tensor([ids]), "attention_mask": torch.ones(1, len(ids), dtype=torch.int64)}
            works = self._works(
                body, key, inputs, 16 if limit is None else limit, top_logprobs=top, scores_prompt=scores
            )
            jobs += [Job(work, Reply(TextReader(self.tokenizer), _stops(body)), len(ids)) for work in works]
        return jobs

    def _ends_in_reasoning(self, ids: list[int]) -> bool:
        added = self.tokenizer.get_added_vocab()
        if not isinstance(self.tokenizer, KimiK3Tokenizer):
            return next((x for x in ids[::-1] if x in (added.get(THINK), added.get(THINK_END))), -1) == added.get(THINK)
        last = ids[len(ids) - ids[::-1].index(end) :] if (end := added[END_OF_MESSAGE]) in ids else ids
        return added[OPEN] in last and chat_reader(self.tokenizer, last).is_reasoning

    def _check_length(self, name: str, tokens: int, room: int) -> None:
        if tokens + room > self.context:
            raise TooLong(name, self.context, str(tokens))

    def _prompt_ids(self, prompt: Any, room: int) -> list[int]:
        """Gives a prompt's checked token ids. Text is encoded as plain text, so control tokens must be given as ids."""
        if isinstance(prompt, str):
            if not (is_k3 := isinstance(self.tokenizer, KimiK3Tokenizer)):  # their `<think>` is not flagged as special
                drop_breakers_when_encoding(self.tokenizer)
                prompt = PlainText(self.tokenizer)(prompt)
            prompt = self.tokenizer.encode(prompt, add_special_tokens=False, split_special_tokens=is_k3)
        self._check_length("prompt", len(prompt) if isinstance(prompt, list) else 0, room)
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
        if unusual := (_USUAL.keys() - own) & body.keys():
            raise BadRequest(min(unusual), f"must be {json.dumps(_USUAL[min(unusual)])}")
        refuse_others(body, (*_SHARED, *ABOUT_THE_CALLER, *own))
        streaming = typed(body, "stream_options", dict) or {}
        refuse_others(streaming, ("include_usage", "include_obfuscation"), "stream_options.")
        typed(body, "stream", bool)
        if (asked := typed(body, "model", str)) not in (None, *(names := self.names)):
            raise BadRequest("model", f"is {asked!r:.100}, but this server has {', '.join(map(repr, names))}", 404)
        return body

    def _works(self, body: dict[str, Any], key: str, inputs: Any, limit: int | None, **others: Any) -> list[Work]:
        """Gives a `Work` for each choice. They differ only in their seeds, and the first has the request's."""
        seed = number(body, "seed", -(2**63), 2**64 - 1, int)
        following = random.Random(seed := secrets.randbits(63) if seed is None else seed)
        seeds = [seed, *(following.getrandbits(63) for _ in range(choices_of(body) - 1))]
        most = min(self.max_new_tokens, self.context - inputs["input_ids"].shape[1])
        limit, sampling = most if limit is None else min(limit, most), self.sampling.changed_by(body)
        others["ignores_end"] = bool(typed(body, "ignore_eos", bool))
        others["salt"] = _salt(body, key)
        others["adapter"] = None if (name := body.get("model", self.name)) == self.name else name
        return [Work(inputs, limit, seed, sampling, **others) for seed in seeds]

    def _messages(self, messages: Any) -> list[dict[str, Any]]:
        """Checks the messages. Only OpenAI's parts pass: the processor's others could name files, or set its limits."""
        if not isinstance(messages, list) or not messages or not all(isinstance(x, dict) for x in messages):
            raise BadRequest("messages", "must be a list of objects, and not empty")
        parts = [part for x in messages if isinstance(x.get("content"), list) for part in x["content"]]
        for part in parts:
            if not isinstance(part, dict) or not isinstance(kind := part.get("type"), str) or kind not in _PARTS:
                raise BadRequest("messages", f"has a part whose `type` is none of {', '.join(_PARTS)}")
            refuse_others(part, ("type", kind, "cache_control", "annotations"), "a part's ")
            if isinstance(held := part.get(kind), dict) and kind != "text":
                refuse_others(held, _PARTS[kind], f"{kind}.")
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


def has_media(body: Any) -> bool:
    """Says whether a body, which has not been checked yet, has a part that is not text."""

    def listed(holder: Any, key: str) -> list[Any]:
        return items if isinstance(holder, dict) and isinstance(items := holder.get(key), list) else []

    parts = (part for message in listed(body, "messages") for part in listed(message, "content"))
    return any(isinstance(part, dict) and part.get("type") != "text" for part in parts)


def choices_of(body: dict[str, Any]) -> int:
    """Gives the number of choices for each prompt."""
    return number(body, "n", 1, _MOST_CHOICES, int) or 1


def _salt(body: dict[str, Any], key: str) -> str:
    """Hashes the key with `cache_salt`, so that no key reaches the ranks, and no salt can pass for another caller's."""
    return hashlib.sha256(json.dumps([key, typed(body, "cache_salt", str) or ""]).encode()).hexdigest()


def _stops(body: dict[str, Any]) -> list[str]:
    stops = given if isinstance(given := body.get("stop", []), list) else [given]
    if len(stops) > _MOST_STOPS or not all(isinstance(x, str) and len(x) <= _LONGEST_STOP for x in stops):
        raise BadRequest("stop", f"must be at most {_MOST_STOPS} strings of at most {_LONGEST_STOP} characters")
    return [well_formed(stop) for stop in stops if stop]
