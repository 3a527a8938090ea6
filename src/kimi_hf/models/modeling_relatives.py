"""What K2.5 and Dots3-Note share: K3's layers under the native models' names, with a plain residual stream."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig, PreTrainedModel
from transformers.utils import ModelOutput, can_return_tuple

from ..cache.seen_tokens import remembering
from ..checkpoint.pretrained import CheckpointModel
from ..experts.routed_experts import experts_for
from ..layers.decoder import (
    MEDIA_ARGUMENTS,
    Decoder,
    check_media_given,
    refuse_media,
)
from ..layers.documents import Documents, Step
from ..layers.hooks import DecoderLayer
from ..layers.loss import logits_and_loss
from ..layers.moe import MLP, MixtureOfExperts
from ..layers.norms import FinalRMSNorm, ResidualRMSNorm
from ..upstream.transformers_internals import replace_flash_attention

Positions = tuple[Tensor, ...]  # what an attention module takes after the cache: `cos`, `sin` and any more


def mixture_of_experts(config: PreTrainedConfig, shared_width: int) -> MixtureOfExperts:
    mixture = MixtureOfExperts(config, experts_for(config, config.num_experts))
    mixture.shared_experts = MLP(config, shared_width) if shared_width else None
    return mixture


def half_rotation(cos: Tensor, sin: Tensor) -> Positions:
    """Halves `cos` and `sin`. The native rotary embeddings give each angle twice."""
    return cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]


class RelativeDecoderLayer(DecoderLayer):
    opens_block = False  # there are no attention residuals
    kind = "full_attention"

    def __init__(self, config: PreTrainedConfig, attention: nn.Module, experts: MixtureOfExperts | None) -> None:
        super().__init__()
        self.input_layernorm = ResidualRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = ResidualRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = experts or MLP(config, config.intermediate_size)

    def fused(  # type: ignore[override]
        self,
        stream: Tensor,
        update: Tensor | None,
        *,
        layout: Documents | Step,
        cache: Cache | None,
        positions: dict[str, Positions],
    ) -> tuple[Tensor, Tensor]:
        shares = layout.shares
        stream, x = self.input_layernorm(stream, update, ())
        out = self.self_attn(hidden_states=shares.enter(x), layout=layout, cache=cache, positions=positions[self.kind])
        stream, x = self.post_attention_layernorm(stream, shares.leave(out[0]), ())
        return stream, shares.leave(self.mlp(shares.enter(x), layout=layout))


class RelativeDecoder(Decoder):
    def _assemble(self, layers: Iterable[RelativeDecoderLayer], rotary_emb: nn.Module) -> None:
        self.embed_tokens = nn.Embedding(self.config.vocab_size, self.config.hidden_size, self.config.pad_token_id)
        self.rotary_emb = rotary_emb  # before the layers, so that a device map keeps it with the embeddings
        self.layers = nn.ModuleList(layers)
        self.norm = FinalRMSNorm(self.config.hidden_size, self.config.rms_norm_eps)
        self.gradient_checkpointing = False
        self.post_init()

    def _positions(self, position_ids: Tensor, past: int | Tensor, layout: Documents | Step) -> dict[str, Positions]:
        """Gives the rotations for each kind of layer. `position_ids` are on the device of the embeddings."""
        raise NotImplementedError

    def _layer_arguments(
        self, stream: Tensor, position_ids: Tensor | None, layout: Documents | Step, cache: Cache | None
    ) -> dict[str, Any]:
        past = 0 if cache is None else cache.get_seq_length()
        past = past.to(stream.device) if isinstance(past, Tensor) else past
        if position_ids is None:
            position_ids = torch.arange(stream.shape[1], device=stream.device).unsqueeze(0) + past
        return {"positions": self._positions(position_ids.to(stream.device), past, layout)}


class RelativeModel(CheckpointModel):
    """The base of the relatives' models. It goes before the native class in the bases."""

    accepts_loss_kwargs = True
    _skip_keys_device_placement = ["cache", "past_key_values"]


def tower_config(config: PreTrainedConfig) -> Any:
    """Takes flash-attention out of a tower's config. The makers' scripts ask for it, and the tower would need it."""
    replace_flash_attention(config)
    return config


def checked_grids(pixel_values: Tensor, grid_thw: Tensor | None, window: Sequence[int]) -> list[list[int]]:
    """Gives each item's frames, rows and columns. `window` is the rows and columns of patches that make one token."""
    if grid_thw is None or grid_thw.dim() != 2 or grid_thw.shape[1] != 3:
        raise ValueError("Pixels need their grids, [items, 3], as `image_grid_thw` or `video_grid_thw`")
    grids, (high, wide) = grid_thw.tolist(), window
    if any(min(t, h, w) < 1 or h % high or w % wide for t, h, w in grids):
        raise ValueError(f"Grids have one or more frames of whole {high}x{wide} windows: {grids}")
    if (patches := sum(t * h * w for t, h, w in grids)) != len(pixel_values):
        raise ValueError(f"The grids call for {patches} patches, but there are {len(pixel_values)}")
    return grids


def with_our_head(native: Callable[..., Any], output_class: type[ModelOutput]) -> Callable[..., Any]:
    """Gives a `forward` with the arguments and the output of a native one, and also `skip_logits`."""
    signature = inspect.signature(native)
    *named, others = signature.parameters.values()
    names = list(signature.parameters)  # torch 2.11 and older cannot compile a look into the signature itself

    @can_return_tuple
    @functools.wraps(native)
    def forward(self: PreTrainedModel, *args: Any, skip_logits: bool = False, **kwargs: Any) -> ModelOutput:
        refuse_media(options := {key: value for key, value in kwargs.items() if key not in names})
        kwargs |= zip(names[1:-1], args, strict=False)
        labels, kept = kwargs.pop("labels", None), kwargs.pop("logits_to_keep", 0)
        if labels is not None and not kwargs.get("mm_encoder_outputs"):
            media, ids = {kind: kwargs.get(key) for kind, key in MEDIA_ARGUMENTS.items()}, kwargs.get("input_ids")
            check_media_given(kwargs.get("inputs_embeds") if ids is None else ids, self, **media)
        hidden = (decoded := dict(self.model(**kwargs, return_dict=True))).pop("last_hidden_state")
        return output_class(**logits_and_loss(self, hidden, labels, kept, skip_logits, **options), **decoded)

    # `generate` and the trainers read the signature.
    switch = inspect.Parameter("skip_logits", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=bool)
    forward.__signature__ = signature.replace(parameters=[*named, switch, others])  # type: ignore[attr-defined]
    return remembering(forward)
