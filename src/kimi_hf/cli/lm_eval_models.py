"""lm-eval's models for a format that reasons. Choices are scored with thinking off, as the start of the answer."""

import sys
from dataclasses import replace
from typing import Any

from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.models.utils import normalize_gen_kwargs
from tqdm import tqdm

from ..checkpoint.pretrained import empty_model, model_class_of
from ..serving.replies import Reply, chat_reader
from ..serving.sampling import MAX_NEW_TOKENS, checked_logits
from ..training.adapters import check_adapter, load_adapter
from .loading import default_sampling, load_encoder, read_config, reply_ends

_WINDOW = 8192  # tokens, in which perplexity is measured


def _rendering(add_generation_prompt: bool) -> dict[str, bool]:
    return {"add_generation_prompt": True} if add_generation_prompt else {"continue_final_message": True}


def _tokenizer(name: str) -> Any:
    return getattr(encoder := load_encoder(name, read_config(name)), "tokenizer", encoder)


class _InWindows:
    """lm-eval has one length for the windows of perplexity, and for cutting the start off any other prompt."""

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
        device_map: str = "auto",
        device: str | None = None,  # lm-eval always passes one
        **options: Any,
    ) -> None:
        tokenizer, self._sampling = _tokenizer(pretrained), default_sampling(pretrained)
        if adapter is not None:
            check_adapter(empty_model(pretrained), adapter)
        model = model_class_of(pretrained).from_pretrained(pretrained, dtype=dtype, device_map=device_map)
        self._context = model.config.get_text_config().max_position_embeddings
        self.max_length, self.window = options.get("max_length") or self._context, options.get("max_length") or _WINDOW
        super().__init__(
            model if adapter is None else load_adapter(model, adapter), "causal", tokenizer=tokenizer, **options
        )
        self._ends, self._thinking = reply_ends(pretrained, model.config, tokenizer), thinking
        self._chats: dict[str, tuple[Any, bool]] = {}  # by their text with thinking off

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        options = _rendering(add_generation_prompt)
        text = self.tokenizer.apply_chat_template(chat_history, tokenize=False, thinking=False, **options)
        self._chats[text] = chat_history, add_generation_prompt
        return text

    def _model_call(self, *args: Any, **kwargs: Any) -> Any:
        return checked_logits(super()._model_call(*args, **kwargs))

    def _model_generate(self, context: Any, max_length: int, stop: list[str], **options: Any) -> Any:
        return super()._model_generate(context, max_length, stop, **self._for_generate(options))

    def _for_generate(self, options: dict[str, Any]) -> dict[str, Any]:
        """A task that samples gets the server's defaults, and not transformers' top-k of 50."""
        checking = {"logits_processor": [lambda _, scores: checked_logits(scores)]}
        if not options.get("do_sample"):
            return {key: value for key, value in options.items() if key != "temperature"} | checking
        defaults = replace(self._sampling, temperature=self._sampling.temperature or 1.0).for_generate()
        return defaults | options | checking

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        if not all(request.args[0] in self._chats for request in requests):  # plain text, with no chat template
            return super().generate_until(requests, disable_tqdm)
        return [self._answer(*request.args) for request in tqdm(requests, "Answering", disable=disable_tqdm)]

    def _answer(self, text: str, settings: dict[str, Any]) -> str:
        (messages, starts), options = self._chats[text], dict(normalize_gen_kwargs(settings, self.max_gen_toks))
        thinks = self._thinking and starts
        inputs = self.tokenizer.apply_chat_template(
            messages, thinking=thinks, return_tensors="pt", **_rendering(starts)
        )
        reply = Reply(chat_reader(self.tokenizer, inputs["input_ids"][0].tolist()), options.pop("until", ()))

        def add(ids: Any, *_: Any, **__: Any) -> Any:
            reply.add(int(ids[0, -1]))
            return ids.new_tensor([reply.stopped]).bool()

        # A task's own limit is meant for the answer.
        room = self._context - inputs["input_ids"].shape[1]
        options["max_new_tokens"] = min(options.pop("max_gen_toks") + MAX_NEW_TOKENS * thinks, room)
        options = self._for_generate(options)
        self.model.generate(**inputs.to(self.device), **options, eos_token_id=self._ends, stopping_criteria=[add])
        self.cache_hook.add_partial("generate_until", (text, settings), answer := reply.end()[1]["content"])
        return answer


@register_model("kimi-completions")
class ThroughServer(_InWindows, LocalCompletionsAPI):
    """For choices and perplexity. lm-eval's own `local-chat-completions` gets generated answers right."""

    def __init__(self, **options: Any) -> None:
        self.window = options.get("max_length") or _WINDOW
        super().__init__(**{"max_length": sys.maxsize} | options)  # the server refuses what is too long

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        options = _rendering(add_generation_prompt)
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, thinking=False, **options)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        raise ValueError("For generated answers, use `--model local-chat-completions`")
