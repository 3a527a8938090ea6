"""Loads Kimi K2.5's tokenizer, from `tokenizer.json` or from the release's `tiktoken.model`."""

from typing import Any

from transformers import TokenizersBackend

from ...processing.templates import apply_chat_template, encode_well_formed
from ...processing.vocabulary import NUM_SPECIAL_IDS, add_special_ids, read_bpe
from ...upstream.methods import Stock, Tokenizing
from .chat_kimi_k25 import add_tools, keep_reasoning


class KimiK25Tokenizer(TokenizersBackend):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.pop("auto_map", None)  # it names Moonshot's code, which is not saved along
        super().__init__(*args, **kwargs)
        self.sanitize_control_tokens = kwargs.get("sanitize_control_tokens", True)

    apply_chat_template = apply_chat_template  # type: ignore[assignment]
    _keeps_messages_plain = True
    _before_escaping, _after_escaping = staticmethod(add_tools), staticmethod(keep_reasoning)

    @Tokenizing.encode
    def _encode_well_formed(self, stock: Stock, *args: Any, **kwargs: Any) -> Any:
        return encode_well_formed(self, *args, **kwargs)

    @classmethod
    def convert_to_native_format(cls, trust_remote_code: bool = False, **kwargs: Any) -> dict[str, Any]:
        return super().convert_to_native_format(trust_remote_code=True, **kwargs)  # takes `tokenizer.json` as it is

    @Tokenizing.from_tiktoken.on_class
    def _read_ranks(cls, stock: Stock, vocab_file: str, local_kwargs: dict[str, Any]) -> dict[str, Any]:
        backend = read_bpe(vocab_file)
        special_ids = range(first := backend.get_vocab_size(), first + NUM_SPECIAL_IDS)
        named = {int(index): token for index, token in local_kwargs.get("added_tokens_decoder", {}).items()}
        if outside := [index for index in named if index not in special_ids]:
            raise ValueError(
                f"tokenizer_config.json gives {named[outside[0]]} the id {outside[0]}, but {vocab_file} has "
                f"{first} ranks. The vocabulary is truncated, or the two files do not belong together."
            )
        add_special_ids(backend, named, reserved_are_special=True)
        return local_kwargs | {"tokenizer_object": backend}
