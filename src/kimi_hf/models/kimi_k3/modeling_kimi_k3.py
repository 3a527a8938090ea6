"""Kimi K3, from a layer to the whole model.

Its layers have KDA or MLA, and a mixture of experts, and are joined by attention residuals.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache, PreTrainedModel
from transformers import initialization as init
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import PrefixChange
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import BaseModelOutputWithPooling, MoeCausalLMOutputWithPast, MoeModelOutputWithPast
from transformers.modeling_utils import slice_logits_to_keep
from transformers.utils import can_return_tuple
from transformers.utils.output_capturing import OutputRecorder, capture_outputs, selected_hidden_states

from ...cache.seen_tokens import remembering
from ...checkpoint.naming import ByModule
from ...checkpoint.pretrained import CheckpointModel
from ...experts.routed_experts import experts_for
from ...formats.stored_tensors import StoredTensor
from ...generation.mixin import KimiK3GenerationMixin
from ...layers.decoder import DecoderInputs, LayerPass, check_media_given, document_offsets, refuse_media, run_layers
from ...layers.documents import Documents, Step
from ...layers.kda import DeltaAttention
from ...layers.loss import loss_in_pieces
from ...layers.mla import LatentAttention
from ...layers.moe import MLP, MixtureOfExperts, Router
from ...layers.norms import ResidualRMSNorm, Weight
from ...ops.norms import mix_residuals
from ...parallel.memory import room_for
from .configuration_kimi_k3 import KimiK3Config, KimiK3TextConfig
from .vision_kimi_k3 import Projector, VisionTower

# The text-only classes also read the language model out of a whole checkpoint.
for _name in ("KimiK3TextModel", "KimiK3ForCausalLM"):
    register_checkpoint_conversion_mapping(_name, [PrefixChange(prefix_to_remove="language_model")], overwrite=True)


class KimiK3PreTrainedModel(CheckpointModel, PreTrainedModel):
    supports_gradient_checkpointing = True
    _no_split_modules = ["KimiK3DecoderLayer", "KimiK3VisionBlock", "PatchEmbedding"]
    _skip_keys_device_placement = ["cache", "past_key_values"]
    _keep_in_fp32_modules_strict = [*DeltaAttention.float32_tensors, *Router.float32_tensors]
    _supports_sdpa = True
    _can_compile_fullgraph = True

    _stored_a_log_shape: tuple[int, ...] | None = None

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, Weight) and module.weight.dim() == 1:
            init.ones_(module.weight)
        elif isinstance(module, Weight):
            init.normal_(module.weight, std=self.config.get_text_config().initializer_range)
        elif isinstance(module, DeltaAttention):
            # Under either form of the gate, channels start with memories of tens to hundreds of tokens.
            init.uniform_(module.A_log, 0.0, math.log(1.5))
            init.uniform_(module.dt_bias, -6.0, -3.0)
            for conv in (module.q_conv1d, module.k_conv1d, module.v_conv1d):
                init.uniform_(conv.weight, -(module.taps**-0.5), module.taps**-0.5)
        else:
            super()._init_weights(module)

    def _expert_names(self, path: str) -> tuple[str, str, str]:
        return "w1", "w3", "w2"

    def _adapt_stored(self, found: ByModule) -> None:
        """`A_log` has a value for each head, and on disk zeros after them."""
        for path, module in self.named_modules():
            stored = found.get(path, {}).get("A_log")
            if isinstance(module, DeltaAttention) and stored and math.prod(stored.shape) >= module.heads:
                values = stored.read().flatten()
                if values[module.heads :].any():
                    raise ValueError(f"{stored.key} has values beyond the {module.heads} heads of the config")
                self._stored_a_log_shape = stored.shape
                found[path]["A_log"] = StoredTensor.held(stored.key, values[: module.heads].clone())

    def _restore_stored(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        def padded(a_log: Tensor) -> Tensor:
            kda: Any = self.config.get_text_config().linear_attn_config
            shape = self._stored_a_log_shape or (max(len(a_log), kda["head_dim"]),)
            return F.pad(a_log, (0, math.prod(shape) - len(a_log))).view(shape)

        return {name: padded(tensor) if name.endswith(".A_log") else tensor for name, tensor in tensors.items()}


class KimiK3DecoderLayer(GradientCheckpointingLayer):
    def __init__(self, config: KimiK3TextConfig, index: int) -> None:
        super().__init__()
        hidden, block = config.hidden_size, config.attn_res_block_size
        self.mixes = block is not None
        self.opens_block = block is not None and index % block == 0
        self.sparse = config._is_moe_layer(index)

        self.input_layernorm = ResidualRMSNorm(hidden, config.rms_norm_eps)
        attention = DeltaAttention if config.layer_types[index] == "linear_attention" else LatentAttention
        self.self_attn = attention(config, index)
        self.post_attention_layernorm = ResidualRMSNorm(hidden, config.rms_norm_eps)
        if self.sparse:
            self.block_sparse_moe = MixtureOfExperts(config, experts_for(config))
        else:
            self.mlp = MLP(config, config.intermediate_size)
        if self.mixes:
            self.self_attention_res_norm, self.self_attention_res_proj = Weight(hidden), Weight(1, hidden)
            self.mlp_res_norm, self.mlp_res_proj = Weight(hidden), Weight(1, hidden)

    def forward(
        self, stream: Tensor, update: Tensor | None, *bank: Tensor, layout: Documents | Step, cache: Cache | None
    ) -> tuple[Tensor, ...]:
        """Takes and returns (stream, update, *bank), each [batch, length, hidden].

        The running sum is `stream + update`: each add is left to the norm that follows, which reads both anyway.
        """
        scorer = (self.self_attention_res_norm(), self.self_attention_res_proj()) if self.mixes else ()
        stream, x = self.input_layernorm(stream, update, bank, *scorer)
        update = self.self_attn(x, layout, cache)
        if self.opens_block:
            bank, stream, update = (*bank, stream), update.to(stream.dtype), None

        scorer = (self.mlp_res_norm(), self.mlp_res_proj()) if self.mixes else ()
        stream, x = self.post_attention_layernorm(stream, update, bank, *scorer)
        return stream, self.block_sparse_moe(x) if self.sparse else self.mlp(x), *bank


class KimiK3TextModel(DecoderInputs, KimiK3PreTrainedModel):
    """The decoder, without a head."""

    config_class = KimiK3TextConfig
    base_model_prefix = "model"
    _auto_classes = ("AutoModel",)
    _keys_to_ignore_on_load_unexpected = [r"^(language_model\.)?lm_head\.", r"^vision_tower\.", r"^mm_projector\."]
    _can_record_outputs = {"router_logits": OutputRecorder(Router, index=0)}

    def __init__(self, config: KimiK3TextConfig) -> None:
        config.check()  # `from_pretrained` may have changed it since it was read
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(KimiK3DecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.mixes = config.attn_res_block_size is not None
        if self.mixes:
            self.output_attn_res_norm = Weight(config.hidden_size)
            self.output_attn_res_proj = Weight(1, config.hidden_size)
        self.norm = ResidualRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.gradient_checkpointing = False
        self.post_init()

    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | int | Sequence[int] | None = None,
        past_key_values: Cache | None = None,
        hidden_states_kind: str | None = None,
        _on_hidden_states: Callable[[tuple[Tensor | None, ...]], object] | None = None,
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        """`position_ids` only mark where packed documents start. `past_key_values` is another name for `cache`.

        `output_hidden_states` may list indices: `i` is the boundary before layer `i`, and those not listed are None.
        `hidden_states_kind` is "raw", the running sum, or "materialized", the mixture that the next norm reads. Without
        it they are raw, but for the last, which is the output.
        """
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("Pass exactly one of `input_ids` and `inputs_embeds`")
        if kwargs.get("output_attentions"):
            raise ValueError("Kimi K3 never forms attention weights, so `output_attentions` is not available")
        if not torch.compiler.is_compiling():
            self._check_files()
        wanted = self._wanted_states(output_hidden_states, hidden_states_kind)
        given: Any = input_ids if inputs_embeds is None else inputs_embeds
        cu_seq_lens = document_offsets(kwargs)
        cache = past_key_values if cache is None else cache
        layout, cache = self._prepare(given, attention_mask, position_ids, cu_seq_lens, cache, use_cache)
        stream = self._embed(given, isinstance(layout, Step)) if inputs_embeds is None else given

        last, kind = len(self.layers), hidden_states_kind
        work = LayerPass((stream, None), layout, cache, {}, wanted, self._hidden_state, kind, self._records(kwargs))
        with room_for(self, work):
            (stream, update, *bank), states = run_layers(self.layers, work)

        _, out = self.norm(stream, update, bank, *self._scorer(last))
        if last in wanted:
            states[last] = self._hidden_state(last, kind, stream, update, *bank) if kind else out
        hidden_states = tuple(states.get(index) for index in range(last + 1)) if wanted else None
        if _on_hidden_states is not None and hidden_states:  # `generate` keeps only the output of a prompt's last chunk
            _on_hidden_states(hidden_states)
        return MoeModelOutputWithPast(last_hidden_state=out, cache=cache, hidden_states=hidden_states)

    def _wanted_states(self, selection: bool | int | Sequence[int] | None, kind: str | None) -> Sequence[int]:
        if kind not in (None, "raw", "materialized"):
            raise ValueError(f'`hidden_states_kind` is {kind!r}, and must be "raw" or "materialized"')
        selection = self.config.output_hidden_states if selection is None else selection
        count, indices = len(self.layers) + 1, selected_hidden_states(selection)
        if indices is None:
            return range(count if selection else 0)
        if not all(-count <= index < count for index in indices):
            raise ValueError(f"`output_hidden_states` is {indices}, but the model has the states 0 to {count - 1}")
        return [index % count for index in indices]

    def _hidden_state(
        self, index: int, kind: str | None, stream: Tensor, update: Tensor | None, *bank: Tensor
    ) -> Tensor:
        total = stream if update is None else stream + update
        if kind != "materialized" or not bank:
            return total
        score_norm, score_proj = (weight.to(total.device) for weight in self._scorer(index))
        return mix_residuals(total, list(bank), score_norm, score_proj, self.config.rms_norm_eps).to(total.dtype)

    def _scorer(self, index: int) -> tuple[Tensor, ...]:
        """The weights of the mixture before layer `index`, or after the last."""
        if not self.mixes:
            return ()
        if index == len(self.layers):
            return self.output_attn_res_norm(), self.output_attn_res_proj()
        layer: Any = self.layers[index]
        return layer.self_attention_res_norm(), layer.self_attention_res_proj()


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
