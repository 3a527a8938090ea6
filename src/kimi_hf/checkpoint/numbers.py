"""Numbers in a checkpoint's settings that no tensor's shape would contradict, and that give NaNs or nonsense."""

import math
import re
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig

_POSITIVE = re.compile(
    r".*_(eps|epsilon|theta|attention_heads)|(routed_scaling_|rescale_)?factor|logit_scale|image_std|moe_layer_freq|"
    r"num_experts_per_tok|index_topk|sliding_window(_size)?"
)
_OFF_AT_ZERO = re.compile(r"activation_situ(_linear)?_beta|num_experts_per_token|n_group|num_expert_group|topk_group")


def check_numbers(settings: Any, key: str = "") -> None:
    """Raises ValueError, naming the key, at any depth of a config or a JSON object. Null means that a key is unset."""
    if isinstance(settings, PreTrainedConfig | Mapping):
        for inner, value in (settings if isinstance(settings, Mapping) else vars(settings)).items():
            check_numbers(value, str(inner))
    elif isinstance(settings, list | tuple):
        for value in settings:
            check_numbers(value, key)
    elif isinstance(settings, float) and not math.isfinite(settings):
        raise ValueError(f"`{key}` is {settings!r}; it must be a finite number")
    elif settings is not None and (_POSITIVE.fullmatch(key) or (settings and _OFF_AT_ZERO.fullmatch(key))):
        is_number = not isinstance(settings, bool | str)
        if not is_number or settings <= 0:
            raise ValueError(f"`{key}` is {settings!r}; it must be a positive number")
