"""What every model class of K3's relatives adds to its native base."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from transformers.modeling_outputs import MoeCausalLMOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep

from ...generation.cache_memory import remembering
from ...layers.decoder_inputs import MEDIA_ARGUMENTS, check_media_given, refuse_media
from ...layers.next_token_loss import loss_in_pieces
from ...layers.weights import running_device
from ..loading.checkpoint_model import CheckpointModel


class RelativeModel(CheckpointModel):
    """Goes before the native class in the bases."""

    accepts_loss_kwargs = True
    _skip_keys_device_placement = ["cache", "past_key_values"]


def tower_config(config: Any) -> Any:
    """Scripts written for the makers' code ask for flash-attention, which the native towers would then require."""
    if (config._attn_implementation or "").startswith("flash_attention"):
        config._attn_implementation = "sdpa"
    return config


def checked_grids(pixel_values: Tensor, grid_thw: Tensor | None, window: Sequence[int]) -> list[list[int]]:
    """Frames, rows and columns for each item. `window` is the rows and columns of patches that make one token."""
    if grid_thw is None or grid_thw.dim() != 2 or grid_thw.shape[1] != 3:
        raise ValueError("Pixels need their grids, [items, 3], as `image_grid_thw` or `video_grid_thw`")
    grids, (high, wide) = grid_thw.tolist(), window
    if any(min(t, h, w) < 1 or h % high or w % wide for t, h, w in grids):
        raise ValueError(f"Grids have one or more frames of whole {high}x{wide} windows: {grids}")
    if (patches := sum(t * h * w for t, h, w in grids)) != len(pixel_values):
        raise ValueError(f"The grids call for {patches} patches, but there are {len(pixel_values)}")
    return grids


def with_skip_logits(native: Callable[..., Any]) -> Callable[..., Any]:
    """The native `forward` of a model with a head. Given `labels` and `skip_logits`, it finds the loss in pieces."""
    signature = inspect.signature(native)
    *named, others = signature.parameters.values()

    @functools.wraps(native)
    def forward(self: Any, *args: Any, skip_logits: bool = False, **kwargs: Any) -> Any:
        refuse_media({key: value for key, value in kwargs.items() if key not in signature.parameters})
        if isinstance(kept := kwargs.get("logits_to_keep"), Tensor):  # a device map ends elsewhere than it starts
            kwargs["logits_to_keep"] = kept.to(running_device(self.get_decoder().norm))
        if kwargs.get("labels") is None:
            return native(self, *args, **kwargs)
        kwargs |= zip((parameter.name for parameter in named[1:]), args, strict=False)
        if not kwargs.get("mm_encoder_outputs"):
            media = {kind: kwargs.get(key) for kind, key in MEDIA_ARGUMENTS.items()}
            ids = kwargs.get("input_ids")
            check_media_given(kwargs.get("inputs_embeds") if ids is None else ids, self, **media)
        if not skip_logits:
            return native(self, **kwargs)
        labels, kept, as_dict = kwargs.pop("labels"), kwargs.pop("logits_to_keep", 0), kwargs.pop("return_dict", None)
        decoded = self.model(**kwargs, return_dict=True)
        hidden = slice_logits_to_keep(decoded.last_hidden_state, kept)
        options = {key: value for key, value in kwargs.items() if key not in signature.parameters}
        out = MoeCausalLMOutputWithPast(
            loss=loss_in_pieces(hidden, self.lm_head, self.loss_function, labels, **options),
            **{key: decoded.get(key) for key in ("cache", "hidden_states", "router_logits")},
        )
        return out.to_tuple() if as_dict is False else out

    # `generate` and the trainers read the signature.
    switch = inspect.Parameter("skip_logits", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=bool)
    forward.__signature__ = signature.replace(parameters=[*named, switch, others])  # type: ignore[attr-defined]
    return remembering(forward)
