"""Where `generate` needs to know about this model."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, GenerationMixin, PreTrainedModel


class KimiK3GenerationMixin(GenerationMixin):
    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, cache: Cache, **_: Any) -> Tensor | None:
        """With a static cache, the mask stays two-dimensional and is padded to a size that never changes."""
        if attention_mask is None:
            return None
        return F.pad(attention_mask.bool(), (0, max(0, cache.get_max_length() - attention_mask.shape[1])))

    def get_compiled_call(self: Any, compile_config: Any) -> Callable[..., Any]:
        """Compiles decoding alone. A chunk of the prompt has shapes that depend on its padding."""
        compiled = PreTrainedModel.get_compiled_call(self, compile_config)

        def call(**inputs: Any) -> Any:
            input_ids, cache = inputs.get("input_ids"), inputs["cache"]
            started = cache.has_previous_state() if any(cache.is_linear) else cache.is_initialized
            if input_ids is None or input_ids.shape[1] > 1 or not started or inputs.get("mm_encoder_outputs"):
                return self(**inputs)
            inputs.pop("position_ids", None)  # one token cannot restart them
            return compiled(**inputs)

        return call

    def _prefill(self: Any, input_ids: Tensor, generation_config: Any, model_kwargs: dict[str, Any], **kwargs: Any) -> Any:
        mask, cache = model_kwargs.get("attention_mask"), model_kwargs.get("cache")
        if mask is not None and not mask.any(-1).all():
            raise ValueError(f"Row {int(mask.any(-1).int().argmin())} of the prompt is all padding")
        images = (model_kwargs.get("mm_encoder_outputs") or {}).get("image")
        if images is not None and cache is not None and (past := int(cache.get_seq_length())):
            images.pooler_output = _uncached_features(images.pooler_output, input_ids == self.config.image_token_id, past)
        return super()._prefill(input_ids, generation_config, model_kwargs, **kwargs)  # type: ignore[misc]


def _uncached_features(features: list[Tensor], placeholders: Tensor, past: int) -> list[Tensor]:
    """A later turn comes with all of the conversation's images, including those that the cache has already seen."""
    rows = torch.cat(list(features))
    if len(rows) != placeholders.sum():
        return features
    return [rows[(placeholders.nonzero()[:, 1] >= past).to(rows.device)]]
