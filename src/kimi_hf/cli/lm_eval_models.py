"""lm-eval's models for a format that reasons. Choices are scored with thinking off, as the start of the answer."""

import argparse
import random
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.models.utils import normalize_gen_kwargs
from torch import Tensor
from tqdm import tqdm

from ..generation.scheduler import Request, Scheduler
from ..generation.token_choice import TokenLogprob, checked_logits
from ..processing.text_replies import TextReader
from ..serving.replies import Reply, chat_reader
from ..serving.sampling import MAX_NEW_TOKENS, SAMPLING_FIELDS, Sampling
from .loading import checked_placement, default_sampling, load_encoder, load_model, read_config, reply_ends

_WINDOW = 8192  # tokens, in which perplexity is measured


def _rendering(add_generation_prompt: bool) -> dict[str, bool]:
    return {"add_generation_prompt": True} if add_generation_prompt else {"continue_final_message": True}


def _tokenizer(name: str) -> Any:
    return getattr(encoder := load_encoder(name, read_config(name)), "tokenizer", encoder)


class _InWindows:
    """Gives perplexity its own window, since lm-eval also cuts the start off any other prompt at `max_length`."""

    max_length: int = 0  # a plain attribute, where lm-eval may have a property
    window: int

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        whole, self.max_length = self.max_length, min(self.max_length, self.window)
        try:
            return super().loglikelihood_rolling(requests, disable_tqdm)  # type: ignore[misc]
        finally:
            self.max_length = whole


@register_model("kimi")
class InProcess(_InWindows, HFLM):
    def __init__(
        self,
        pretrained: str,
        adapter: str | None = None,
        thinking: bool = True,
        dtype: str = "auto",
        devices: int | None = None,
        device_map: str | None = None,
        draft: str | None = None,
        device: str | None = None,  # lm-eval always passes one
        **options: Any,
    ) -> None:
        tokenizer, self._sampling = _tokenizer(pretrained), default_sampling(pretrained)
        given = {
            "model": pretrained,
            "adapter": adapter,
            "draft": draft,
            "devices": devices,
            "device_map": device_map and "auto",
        }
        arguments = argparse.Namespace(**given, expert_offload=None, expert_cache=None)
        placement = checked_placement(arguments) | ({"device_map": device_map} if device_map else {})
        model, self._draft = load_model(arguments, placement | {"dtype": dtype})
        self._base = model if adapter is None else model.get_base_model()
        self._context = model.config.get_text_config().max_position_embeddings
        self.max_length, self.window = options.get("max_length") or self._context, options.get("max_length") or _WINDOW
        super().__init__(model, "causal", tokenizer=tokenizer, **options)
        self._ends, self._thinking = reply_ends(pretrained, model.config, tokenizer), thinking
        self._chats: dict[str, tuple[Any, bool]] = {}  # by their text with thinking off

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        options = _rendering(add_generation_prompt)
        text = self.tokenizer.apply_chat_template(chat_history, tokenize=False, thinking=False, **options)
        self._chats[text] = chat_history, add_generation_prompt
        return text

    def _model_call(self, *args: Any, **kwargs: Any) -> Any:
        return checked_logits(super()._model_call(*args, **kwargs))

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        answers, scheduler = dict[int, str | Exception](), Scheduler(self._base, self._draft)
        with tqdm(desc="Answering", total=len(requests), disable=disable_tqdm) as bar:

            def deliver(index: int, answer: str | Exception) -> None:
                answers[index] = answer
                if isinstance(answer, str):
                    self.cache_hook.add_partial("generate_until", requests[index].args, answer)
                    bar.update()

            for index, request in enumerate(requests):
                scheduler.submit(self._question(partial(deliver, index), *request.args))
            try:
                while scheduler.busy:
                    scheduler.turn()
            finally:
                scheduler.close(RuntimeError("The evaluation was broken off"))
        # A failure would count as a wrong answer. The others have gone on, and are in lm-eval's cache.
        if (error := next((x for x in answers.values() if isinstance(x, Exception)), None)) is not None:
            raise error
        return [str(answers[index]) for index in range(len(requests))]

    def _question(self, deliver: Callable[[str | Exception], None], text: str, settings: dict[str, Any]) -> Request:
        options = dict(normalize_gen_kwargs(settings, self.max_gen_toks))
        stops, count, samples = options.pop("until", ()), options.pop("max_gen_toks"), options.pop("do_sample", False)
        if unknown := sorted(options.keys() - {*SAMPLING_FIELDS}):
            raise ValueError(f"The model `kimi` does not implement `{unknown[0]}` in gen_kwargs")
        # A task that samples gets the server's defaults, and not transformers' top-k of 50.
        sampling = replace(self._sampling, temperature=self._sampling.temperature or 1.0).changed_by(options)
        sampling = sampling if samples else replace(sampling, temperature=0.0)
        if text in self._chats:
            messages, starts = self._chats[text]
            thinks, rendering = self._thinking and starts, _rendering(starts)
            ids = self.tokenizer.apply_chat_template(messages, thinking=thinks, return_tensors="pt", **rendering)[
                "input_ids"
            ]
            reader, count = (
                chat_reader(self.tokenizer, ids[0].tolist()),
                count + MAX_NEW_TOKENS * thinks,
            )  # a task's limit is for the answer
        else:  # plain text, with no chat template
            ids, reader = (
                self.tok_batch_encode([text], left_truncate_len=max(1, self.max_length - count))[0],
                TextReader(self.tokenizer),
            )
        question = _Question(
            {"input_ids": ids}, count, sampler=sampling.sampler, seed=random.getrandbits(63), ends=self._ends
        )
        question.sampling, question.reply, question.deliver = sampling, Reply(reader, [x for x in stops if x]), deliver
        return question


class _Question(Request):
    sampling: Sampling
    reply: Reply
    deliver: Callable[[str | Exception], None]

    def adjust(self, scores: Tensor) -> Tensor:
        return self.sampling.penalised(scores, self.inputs["input_ids"], self.counts)

    def on_token(self, token: int, logprob: TokenLogprob | None) -> bool:
        self.reply.add(token)
        return self.reply.stopped

    def on_end(self, error: Exception | None) -> None:
        self.deliver(error or self.reply.end()[1]["content"])


@register_model("kimi-completions")
class ThroughServer(_InWindows, LocalCompletionsAPI):
    """A served model, for choices and perplexity. lm-eval's `local-chat-completions` gets generated answers right."""

    def __init__(self, **options: Any) -> None:
        self.window = options.get("max_length") or _WINDOW
        super().__init__(**{"max_length": sys.maxsize} | options)  # the server refuses what is too long

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        options = _rendering(add_generation_prompt)
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, thinking=False, **options)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        raise ValueError("For generated answers, use `--model local-chat-completions`")
