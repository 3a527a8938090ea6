"""Where `generate` needs to know about this model."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, GenerationMixin

from ...placement.process_group import share_seed


class KimiK3GenerationMixin(GenerationMixin):
    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None, cache: Cache, **_: Any) -> Tensor | None:
        """With a static cache, the mask stays two-dimensional and is padded to a size that never changes."""
        if attention_mask is None:
            return None
        return F.pad(attention_mask.bool(), (0, max(0, cache.get_max_length() - attention_mask.shape[1])))

    def _prefill(
        self: Any, input_ids: Tensor, generation_config: Any, model_kwargs: dict[str, Any], **kwargs: Any
    ) -> Any:
        mask, cache = model_kwargs.get("attention_mask"), model_kwargs.get("cache")
        if mask is not None and not mask.any(-1).all():
            raise ValueError(f"Row {int(mask.any(-1).int().argmin())} of the prompt is all padding")
        images = (model_kwargs.get("mm_encoder_outputs") or {}).get("image")
        placeholders = input_ids == getattr(self.config, "image_token_id", -1)
        past = 0 if cache is None else int(cache.get_seq_length())
        if images is None and placeholders[:, past:].any() and kwargs.get("is_first_iteration", True):
            raise ValueError("The prompt has image placeholders, but no images were passed")
        if images is not None and past:
            images.pooler_output = _uncached_features(images.pooler_output, placeholders, past)
        if generation_config.do_sample and self._mesh_manager is not None:
            share_seed(map(self._mesh_manager.get_mesh, ("tp", "pp")), self.device)
        # Only decoding is compiled: a chunk of the prompt has shapes that depend on its padding.
        uncompiled = copy.copy(generation_config)
        uncompiled.disable_compile = True
        return super()._prefill(input_ids, uncompiled, model_kwargs, **kwargs)  # type: ignore[misc]


def _uncached_features(features: list[Tensor], placeholders: Tensor, past: int) -> list[Tensor]:
    """A later turn comes with all of the conversation's images, including those that the cache has already seen."""
    rows = torch.cat(list(features))
    if len(rows) != placeholders.sum():
        return features
    return [rows[(placeholders.nonzero()[:, 1] >= past).to(rows.device)]]
