"""lm-eval's models for a format that reasons. Choices are scored with thinking off, as the start of the answer."""

from typing import Any

from lm_eval.api.registry import register_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from lm_eval.models.utils import normalize_gen_kwargs
from tqdm import tqdm

from ..checkpoint.pretrained import model_class_of
from ..serving.replies import Reply, chat_reader
from ..training.adapters import load_adapter
from .loading import load_encoder, read_config, reply_ends

_REASONING_TOKENS = 32768  # beyond a task's own limit, which is meant for the answer


def _rendering(add_generation_prompt: bool) -> dict[str, bool]:
    return {"add_generation_prompt": True} if add_generation_prompt else {"continue_final_message": True}


def _tokenizer(name: str) -> Any:
    return getattr(encoder := load_encoder(name, read_config(name)), "tokenizer", encoder)


@register_model("kimi")
class InProcess(HFLM):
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
        tokenizer = _tokenizer(pretrained)
        model = model_class_of(pretrained).from_pretrained(pretrained, dtype=dtype, device_map=device_map)
        options.setdefault("max_length", min(8192, model.config.get_text_config().max_position_embeddings))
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
        if not options.get("do_sample"):
            options.pop("temperature", None)

        def add(ids: Any, *_: Any, **__: Any) -> Any:
            reply.add(int(ids[0, -1]))
            return ids.new_tensor([reply.stopped]).bool()

        options["max_new_tokens"] = options.pop("max_gen_toks") + _REASONING_TOKENS * thinks
        self.model.generate(**inputs.to(self.device), **options, eos_token_id=self._ends, stopping_criteria=[add])
        self.cache_hook.add_partial("generate_until", (text, settings), answer := reply.end()[1]["content"])
        return answer


@register_model("kimi-completions")
class ThroughServer(LocalCompletionsAPI):
    """For choices and perplexity. lm-eval's own `local-chat-completions` gets generated answers right."""

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        options = _rendering(add_generation_prompt)
        return self.tokenizer.apply_chat_template(chat_history, tokenize=False, thinking=False, **options)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        raise ValueError("For generated answers, use `--model local-chat-completions`")
