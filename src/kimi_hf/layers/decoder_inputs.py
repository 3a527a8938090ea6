"""What a decoder does before its first layer: it checks its input, describes the tokens and sees to the cache."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import Cache, DynamicCache

from ..cache.whole_cache import adopt, commit, room_after
from .documents import Documents, Step, describe_documents, describe_step

MEDIA_ARGUMENTS = {"image": "pixel_values", "video": "pixel_values_videos", "audio": "input_features"}


def check_ids(input_ids: Tensor, vocab_size: int) -> None:
    if (outside := (input_ids < 0) | (input_ids >= vocab_size)).any():
        raise ValueError(f"`input_ids` has the id {int(input_ids[outside][0])}, outside the vocabulary of {vocab_size}")


def check_length(tokens: int, config: Any) -> None:
    if tokens > config.max_position_embeddings:
        raise ValueError(f"The prompt has {tokens} tokens, and the model's context is {config.max_position_embeddings}")


def check_media_given(input_ids: Tensor | None, config: Any, **given: Any) -> None:
    """`given` has each kind's tensors, or None. Without them the model would read the placeholders as text."""
    if input_ids is None or input_ids.is_meta or torch.compiler.is_compiling():
        return
    for kind, media in given.items():
        if media is None and (input_ids == getattr(config, f"{kind}_token_id", -1)).any():
            what = "sound" if kind == "audio" else kind
            raise ValueError(f"The prompt has {kind} placeholders, but no {what}s were passed")


def refuse_media(leftover: Mapping[str, Any]) -> None:
    """`leftover` has the arguments that a model does not name, among which media would be dropped in silence."""
    for kind, key in MEDIA_ARGUMENTS.items():
        if leftover.get(key) is not None:
            raise ValueError(
                f"This model takes no {kind} (`{key}`). "
                "If its checkpoint has a tower for that, load it with `AutoModelForImageTextToText`"
            )


class DecoderInputs:
    config: Any
    embed_tokens: Any
    gradient_checkpointing: bool
    training: bool
    _offloaded: Sequence[Any] = ()  # the modules of experts that loading has offloaded

    def _check_ids(self, input_ids: Tensor, decoding: bool) -> None:
        # On an accelerator a bad id would end the process. Decoding steps go unchecked there, so that they never wait.
        if (input_ids.is_cpu or not decoding) and not torch.compiler.is_compiling() and not input_ids.is_meta:
            check_ids(input_ids, self.config.vocab_size)

    def _embed(self, input_ids: Any, decoding: bool = False) -> Tensor:
        self._check_ids(input_ids, decoding)
        return self.embed_tokens(input_ids)

    def _records(self, options: Mapping[str, Any]) -> bool:
        return bool(options.get("output_router_logits", getattr(self.config, "output_router_logits", False)))

    def _prepare(
        self,
        x: Tensor,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cu_seq_lens: Tensor | None,
        cache: Cache | None,
        use_cache: bool | None,
    ) -> tuple[Documents | Step, Cache | None]:
        if x.dim() < 2:
            raise ValueError(f"The input must be [batch, tokens], not {list(x.shape)}")
        batch, length = x.shape[:2]
        if not batch or not length:
            raise ValueError("The input has no tokens")
        checkpointing = self.gradient_checkpointing and self.training and torch.is_grad_enabled()
        if cache is None or checkpointing:
            documents = describe_documents(batch, length, 0, attention_mask, position_ids, cu_seq_lens)
            wanted = self.config.use_cache and not self.training if use_cache is None else use_cache
            possible = not checkpointing and not documents.packed
            return documents, adopt(DynamicCache(), self.config) if wanted and possible else None

        adopt(cache, self.config)
        if length == 1 or length <= 1 + cache.get_recurrent_states_to_keep():
            return describe_step(attention_mask, batch, cache, length), cache
        commit(cache)
        past = int(cache.get_seq_length())
        documents = describe_documents(batch, length, past, attention_mask, position_ids, cu_seq_lens)
        if documents.packed:
            raise ValueError("A cache holds one document per row, but `position_ids` or `cu_seq_lens` mark several")
        room_after(cache, documents.seen.length)
        return documents, cache
