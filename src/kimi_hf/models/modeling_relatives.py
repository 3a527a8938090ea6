"""What K2.5 and Dots3-Note share: K3's layers under the native models' names, with a plain residual stream."""

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import MoeCausalLMOutputWithPast, MoeModelOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils.output_capturing import OutputRecorder, capture_outputs

from ..cache.seen_tokens import remembering
from ..checkpoint.pretrained import CheckpointModel
from ..experts.routed_experts import experts_for
from ..layers.decoder import (
    MEDIA_ARGUMENTS,
    DecoderInputs,
    LayerPass,
    check_media_given,
    document_offsets,
    refuse_media,
    run_layers,
)
from ..layers.documents import Documents, Step
from ..layers.loss import loss_in_pieces
from ..layers.moe import MLP, MixtureOfExperts, Router
from ..layers.norms import ResidualRMSNorm, running_device
from ..parallel.memory import room_for

Positions = tuple[Tensor, ...]  # what an attention module takes after the cache: `cos`, `sin` and any more


def mixture_of_experts(config: PreTrainedConfig, shared_width: int) -> MixtureOfExperts:
    mixture = MixtureOfExperts(config, experts_for(config))
    mixture.shared_experts = MLP(config, shared_width) if shared_width else None
    return mixture


def half_rotation(cos: Tensor, sin: Tensor) -> Positions:
    """The native rotary embeddings give each angle twice."""
    return cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]


class RelativeDecoderLayer(GradientCheckpointingLayer):
    opens_block = False  # there are no attention residuals
    kind = "full_attention"

    def __init__(self, config: PreTrainedConfig, attention: nn.Module, experts: MixtureOfExperts | None) -> None:
        super().__init__()
        self.input_layernorm = ResidualRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = attention
        self.post_attention_layernorm = ResidualRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = experts or MLP(config, config.intermediate_size)

    def forward(
        self,
        stream: Tensor,
        update: Tensor | None,
        *,
        layout: Documents | Step,
        cache: Cache | None,
        positions: dict[str, Positions],
    ) -> tuple[Tensor, Tensor]:
        """Takes and returns (stream, update), whose sum is the hidden state, as K3's layers do."""
        stream, x = self.input_layernorm(stream, update, ())
        update = self.self_attn(x, layout, cache, *positions[self.kind])
        stream, x = self.post_attention_layernorm(stream, update, ())
        return stream, self.mlp(x)


class RelativeDecoder(DecoderInputs):
    """Goes before the native `PreTrainedModel` in the bases of a text model."""

    _can_record_outputs = {"router_logits": OutputRecorder(Router, index=0)}

    def _assemble(self: Any, layers: Iterable[RelativeDecoderLayer], rotary_emb: nn.Module) -> None:
        self.embed_tokens = nn.Embedding(self.config.vocab_size, self.config.hidden_size, self.config.pad_token_id)
        self.rotary_emb = rotary_emb  # before the layers, so that a device map keeps it with the embeddings
        self.layers = nn.ModuleList(layers)
        self.norm = ResidualRMSNorm(self.config.hidden_size, self.config.rms_norm_eps)
        self.gradient_checkpointing = False
        self.post_init()

    def _positions(self, position_ids: Tensor, past: int | Tensor, layout: Documents | Step) -> dict[str, Positions]:
        """For each kind of layer. `position_ids` are on the device of the embeddings."""
        raise NotImplementedError

    @capture_outputs
    def forward(
        self: Any,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        """A packed document starts wherever `position_ids` do not increase, or where `cu_seq_lens` say."""
        if (input_ids is None) is (inputs_embeds is None):
            raise ValueError("The decoder takes either `input_ids` or `inputs_embeds`")
        if kwargs.get("output_attentions"):
            raise ValueError("Fused attention forms no weights, so `output_attentions` is not available")
        if not torch.compiler.is_compiling():
            self._check_files()
        stream: Any = inputs_embeds if input_ids is None else self._embed(input_ids, decoding=input_ids.shape[-1] == 1)
        offsets = document_offsets(kwargs)
        given = past_key_values if cache is None else cache
        layout, cache = self._prepare(stream, attention_mask, position_ids, offsets, given, use_cache)

        past = 0 if cache is None else cache.get_seq_length()
        past = past.to(stream.device) if isinstance(past, Tensor) else past
        if position_ids is None:
            position_ids = torch.arange(stream.shape[1], device=stream.device).unsqueeze(0) + past
        positions = self._positions(position_ids.to(stream.device), past, layout)

        keeps_states = self.config.output_hidden_states if output_hidden_states is None else output_hidden_states
        wanted = range(len(self.layers) if keeps_states else 0)
        work = LayerPass(
            (stream, None),
            layout,
            cache,
            {"positions": positions},
            wanted,
            _hidden_state,
            records=self._records(kwargs),
        )
        with room_for(self, work):
            (stream, update), states = run_layers(self.layers, work)
        _, out = self.norm(stream, update, ())
        return MoeModelOutputWithPast(out, cache=cache, hidden_states=(*states.values(), out) if keeps_states else None)


def _hidden_state(index: int, kind: None, stream: Tensor, update: Tensor | None) -> Tensor:
    return stream if update is None else stream + update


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
