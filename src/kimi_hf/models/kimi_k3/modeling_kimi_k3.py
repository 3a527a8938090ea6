"""Kimi K3: the decoder with its head, behind a vision tower."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_outputs import BaseModelOutputWithPooling, MoeCausalLMOutputWithPast, MoeModelOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import can_return_tuple

from ...generation.cache_memory import remembering
from ...generation.generation_mixin import KimiK3GenerationMixin
from ...layers.decoder_inputs import check_media_given, refuse_media
from ...layers.next_token_loss import loss_in_pieces
from .configuration_kimi_k3 import KimiK3Config, KimiK3TextConfig
from .decoder_kimi_k3 import KimiK3TextModel
from .pretrained_kimi_k3 import KimiK3PreTrainedModel
from .vision_kimi_k3 import Projector, VisionTower

__all__ = ["KimiK3ForCausalLM", "KimiK3ForConditionalGeneration", "KimiK3TextModel"]


class KimiK3ForCausalLM(KimiK3PreTrainedModel, KimiK3GenerationMixin):
    """The language model alone. It also reads a whole checkpoint, leaving the vision side on disk."""

    config_class = KimiK3TextConfig
    base_model_prefix = "model"
    _auto_classes = ("AutoModelForCausalLM",)
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}

    def __init__(self, config: KimiK3TextConfig) -> None:
        super().__init__(config)
        self.model = KimiK3TextModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    @remembering
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        skip_logits: bool = False,
        **kwargs: Any,
    ) -> MoeCausalLMOutputWithPast:
        """With `labels` and `skip_logits`, the loss is worked out in pieces, and `logits` is None."""
        refuse_media(kwargs)
        decoded = self.model(
            input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            **kwargs,
        )
        if isinstance(logits_to_keep, Tensor):  # a device map ends on another device than the inputs'
            logits_to_keep = logits_to_keep.to(decoded.last_hidden_state.device)
        hidden, scale = slice_logits_to_keep(decoded.last_hidden_state, logits_to_keep), self.config.logit_scale
        loss = logits = None
        if skip_logits and labels is not None:
            loss = loss_in_pieces(hidden, self.lm_head, self.loss_function, labels, logit_scale=scale, **kwargs)
        else:
            logits = self.lm_head(hidden) if scale is None else self.lm_head(hidden) * scale
            if labels is not None:
                loss = self.loss_function(logits, labels, logits.shape[-1], **kwargs)
        return MoeCausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            cache=decoded.cache,
            hidden_states=decoded.hidden_states,
            router_logits=decoded.router_logits,
        )


class KimiK3ForConditionalGeneration(KimiK3PreTrainedModel, KimiK3GenerationMixin):
    """The whole model. Image features take the places of the placeholder tokens, one for one."""

    config_class = KimiK3Config
    base_model_prefix = "language_model"
    input_modalities = ("image", "text")
    _auto_classes = ("AutoModel", "AutoModelForCausalLM", "AutoModelForImageTextToText")

    def __init__(self, config: KimiK3Config) -> None:
        super().__init__(config)
        if config.vision_config is not None:
            self.vision_tower = VisionTower(config.vision_config)
            self.mm_projector = Projector(config.vision_config, config.text_config.hidden_size)
        self.language_model = KimiK3ForCausalLM(config.text_config)
        self.post_init()
        self._keys_to_ignore_on_load_unexpected: set[str] = set()  # unlike its parts, this class reads every tensor

    @property
    def base_model(self) -> nn.Module:
        return _WithoutHead(self)

    def get_decoder(self) -> nn.Module:
        return self.language_model.model

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.language_model.set_input_embeddings(value)

    def get_output_embeddings(self) -> nn.Module:
        return self.language_model.lm_head

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        self.language_model.set_output_embeddings(new_embeddings)

    @can_return_tuple
    def get_image_features(
        self, pixel_values: Tensor | None, grid_thws: Tensor | None = None, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        """`pooler_output` has each item's features, [rows * columns / 4, hidden]; `last_hidden_state` joins them."""
        if self.config.vision_config is None:
            raise ValueError("This checkpoint has no vision tower, and cannot take images")
        if pixel_values is None or grid_thws is None or grid_thws.dim() != 2 or grid_thws.shape[1] != 3:
            raise ValueError("Images need `pixel_values` [patches, 3, size, size] and `grid_thws` [items, 3]")
        if self.is_activation_checkpointing and any(weight.requires_grad for weight in self.vision_tower.parameters()):
            # Reentrant checkpointing gives a block no gradients unless its input asks for one.
            pixel_values = pixel_values if pixel_values.requires_grad else pixel_values.detach().requires_grad_()
        items = self.vision_tower(pixel_values, grid_thws.tolist())
        features = self.mm_projector(torch.cat(items))
        return BaseModelOutputWithPooling(features, list(features.split([len(item) for item in items])))

    @remembering
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        grid_thws: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        skip_logits: bool = False,
        mm_encoder_outputs: dict[str, BaseModelOutputWithPooling] | None = None,
        **kwargs: Any,
    ) -> MoeCausalLMOutputWithPast:
        """`generate` runs the vision side once, and passes its result as `mm_encoder_outputs`."""
        if labels is not None and self.config.vision_config is not None and not mm_encoder_outputs:
            check_media_given(inputs_embeds if input_ids is None else input_ids, self, image=pixel_values)
        return self.language_model(
            **self._decoder_inputs(input_ids, inputs_embeds, pixel_values, grid_thws, mm_encoder_outputs),
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            labels=labels,
            use_cache=use_cache,
            logits_to_keep=logits_to_keep,
            skip_logits=skip_logits,
            **kwargs,
        )

    def _decoder_inputs(
        self,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        pixel_values: Tensor | None,
        grid_thws: Tensor | None,
        mm_encoder_outputs: dict[str, BaseModelOutputWithPooling] | None,
    ) -> dict[str, Tensor | None]:
        images = (mm_encoder_outputs or {}).get("image")
        if pixel_values is not None and len(pixel_values):
            images = self.get_image_features(pixel_values, grid_thws, return_dict=True)
        if images is None:
            return {"input_ids": input_ids, "inputs_embeds": inputs_embeds}
        return {"inputs_embeds": self._with_images(input_ids, inputs_embeds, torch.cat(list(images.pooler_output)))}

    def _with_images(self, input_ids: Tensor | None, inputs_embeds: Tensor | None, features: Tensor) -> Tensor:
        embed, placeholder = self.language_model.model._embed, self.config.media_placeholder_token_id
        x = embed(input_ids) if inputs_embeds is None else inputs_embeds
        if input_ids is None:
            slots = (x == embed(torch.tensor([placeholder], device=x.device)).to(x.device)).all(-1)
        else:
            slots = (input_ids == placeholder).to(x.device)
        if (count := int(slots.sum())) != len(features):
            raise ValueError(f"The prompt has {count} image placeholders, but the images give {len(features)} features")
        return x.masked_scatter(slots.unsqueeze(-1), features.to(x.device, x.dtype))


class _WithoutHead(nn.Module):
    """A view of the whole model that ends at `last_hidden_state`. TRL calls it, and `generate` encodes images by it.

    It cannot be a sub-module, because the release's names put the head inside `language_model`.
    """

    _tp_plan = _pp_plan = None

    def __init__(self, whole: KimiK3ForConditionalGeneration) -> None:
        super().__init__()
        for name, child in whole.named_children():
            self.add_module(name, whole.get_decoder() if child is whole.language_model else child)
        self.config, self.training = whole.config, whole.training
        self.get_image_features, self._decoder_inputs = whole.get_image_features, whole._decoder_inputs

    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        grid_thws: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        mm_encoder_outputs: dict[str, BaseModelOutputWithPooling] | None = None,
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        inputs = self._decoder_inputs(input_ids, inputs_embeds, pixel_values, grid_thws, mm_encoder_outputs)
        return self.get_submodule("language_model")(**inputs, **kwargs)
