"""Kimi K3 and K3.1, from a layer to the whole model.

Their layers have KDA or MLA, and a mixture of experts, and are joined by attention residuals. K3.1's MLA is sparse.
"""

import math
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache
from transformers import initialization as init
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import PrefixChange, WeightRenaming
from transformers.modeling_outputs import (
    BaseModelOutputWithPooling,
    MoeCausalLMOutputWithPast,
    MoeModelOutputWithPast,
    SequenceClassifierOutputWithPast,
)
from transformers.utils import can_return_tuple

from ...cache.seen_tokens import remembering
from ...checkpoint.naming import ByModule
from ...checkpoint.pretrained import CheckpointModel
from ...checkpoint.remote_code import write_remote_code
from ...experts.routed_experts import experts_for
from ...formats.stored_tensors import StoredTensor
from ...generation.mixin import KimiGenerationMixin
from ...layers.checkpointing import for_tower
from ...layers.decoder import (
    Decoder,
    check_media_given,
    refuse_media,
)
from ...layers.documents import Documents, Step
from ...layers.hooks import DecoderLayer
from ...layers.kda import DeltaAttention
from ...layers.loss import logits_and_loss
from ...layers.mla import LatentAttention
from ...layers.moe import MLP, MixtureOfExperts, Router
from ...layers.norms import FinalRMSNorm, ResidualRMSNorm, Weight
from ...layers.sparse_mla import SparseAttention
from .configuration_kimi_k3 import KimiK3Config, KimiK3TextConfig, KimiK31Config
from .vision_kimi_k3 import Projector, VisionTower

_HEAD = r"^(language_model\.)?lm_head\."

# The text-only classes also read the language model out of a whole checkpoint.
for _name in ("KimiK3TextModel", "KimiK3ForCausalLM", "KimiK3TextForSequenceClassification"):
    register_checkpoint_conversion_mapping(_name, [PrefixChange(prefix_to_remove="language_model")], overwrite=True)
_WITHOUT_HEAD = WeightRenaming(r"^language_model\.model\.", "language_model.")
register_checkpoint_conversion_mapping("KimiK3Model", [_WITHOUT_HEAD], overwrite=True)


class KimiK3PreTrainedModel(CheckpointModel):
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
        """Strips the zeros that follow `A_log`'s value for each head on disk."""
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


class KimiK3DecoderLayer(DecoderLayer):
    def __init__(self, config: KimiK3TextConfig, index: int) -> None:
        super().__init__()
        hidden, block = config.hidden_size, config.attn_res_block_size
        self.mixes = block is not None
        self.opens_block = block is not None and index % block == 0
        self.sparse = config.experts_in(index) > 0

        self.input_layernorm = ResidualRMSNorm(hidden, config.rms_norm_eps)
        mla = LatentAttention if config.dsa_config is None else SparseAttention
        attention = DeltaAttention if config.layer_types[index] == "linear_attention" else mla
        self.self_attn = attention(config, index)
        self.post_attention_layernorm = ResidualRMSNorm(hidden, config.rms_norm_eps)
        if self.sparse:
            self.block_sparse_moe = MixtureOfExperts(config, experts_for(config, config.experts_in(index)))
        else:
            self.mlp = MLP(config, config.intermediate_size)
        if self.mixes:
            self.self_attention_res_norm, self.self_attention_res_proj = Weight(hidden), Weight(1, hidden)
            self.mlp_res_norm, self.mlp_res_proj = Weight(hidden), Weight(1, hidden)

    def fused(  # type: ignore[override]
        self, stream: Tensor, update: Tensor | None, *bank: Tensor, layout: Documents | Step, cache: Cache | None
    ) -> tuple[Tensor, ...]:
        shares = layout.shares
        scorer = (self.self_attention_res_norm(), self.self_attention_res_proj()) if self.mixes else ()
        stream, x = self.input_layernorm(stream, update, bank, *scorer)
        update = shares.leave(self.self_attn(shares.enter(x), layout=layout, cache=cache))
        if self.opens_block:
            bank, stream, update = (*bank, stream), update.to(stream.dtype), None

        scorer = (self.mlp_res_norm(), self.mlp_res_proj()) if self.mixes else ()
        stream, x = self.post_attention_layernorm(stream, update, bank, *scorer)
        feed_forward = self.block_sparse_moe if self.sparse else self.mlp
        return stream, shares.leave(feed_forward(shares.enter(x), layout=layout)), *bank


class KimiK3TextModel(Decoder, KimiK3PreTrainedModel):
    """The decoder, without a head. `Decoder.forward` embeds the tokens, runs the layers in turn, and normalises."""

    config_class = KimiK3TextConfig
    base_model_prefix = "model"
    _auto_classes = ("AutoModel",)
    _keys_to_ignore_on_load_unexpected = [_HEAD, r"^vision_tower\.", r"^mm_projector\."]

    def __init__(self, config: KimiK3TextConfig) -> None:
        config.check()  # `from_pretrained` may have changed it since it was read
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size, config.pad_token_id)
        self.layers = nn.ModuleList(KimiK3DecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self.mixes = config.attn_res_block_size is not None
        if self.mixes:
            self.output_attn_res_norm = Weight(config.hidden_size)
            self.output_attn_res_proj = Weight(1, config.hidden_size)
        self.norm = FinalRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.gradient_checkpointing = False
        self.post_init()

    def _scorer(self, index: int) -> tuple[Tensor, ...]:
        if not self.mixes:
            return ()
        if index == len(self.layers):
            return self.output_attn_res_norm(), self.output_attn_res_proj()
        layer: Any = self.layers[index]
        return layer.self_attention_res_norm(), layer.self_attention_res_proj()


class KimiK3ForCausalLM(KimiK3PreTrainedModel, KimiGenerationMixin):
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
        return MoeCausalLMOutputWithPast(
            **logits_and_loss(self, decoded.last_hidden_state, labels, logits_to_keep, skip_logits, **kwargs),
            cache=decoded.cache,
            hidden_states=decoded.hidden_states,
            attentions=decoded.attentions,
            router_logits=decoded.router_logits,
        )


class _WithVision(KimiK3PreTrainedModel):
    """Image features take the places of the placeholder tokens, one for one."""

    _keys_to_ignore_on_load_unexpected: set[str]
    _body: Any = None  # what `base_model` last gave
    config_class = KimiK3Config
    base_model_prefix = "language_model"
    input_modalities = ("image", "text")

    def __init__(self, config: KimiK3Config, with_tower: bool = True) -> None:
        super().__init__(config)
        if with_tower and config.vision_config is not None:
            self.vision_tower = VisionTower(config.vision_config)
            self.mm_projector = Projector(config.vision_config, config.text_config.hidden_size)

    @property
    def base_model(self) -> "KimiK3Model":
        """Gives the same modules, without the head.

        It is no sub-module, since the release's names have no place for it.
        """
        parts = dict(self.named_children()) | {"language_model": self.get_decoder()}
        parts.pop("score", None)
        if (body := self._body) is None or dict(body.named_children()) != parts:
            object.__setattr__(self, "_body", body := KimiK3Model(self.config, parts))
        body.training = self.training
        return body

    def get_decoder(self) -> KimiK3TextModel:
        return self.language_model.model

    def get_input_embeddings(self) -> nn.Module:
        return self.get_decoder().embed_tokens

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.get_decoder().set_input_embeddings(value)

    @can_return_tuple
    def get_image_features(
        self,
        pixel_values: Tensor | None,
        image_grid_thw: Tensor | None = None,
        grid_thws: Tensor | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPooling:
        """`pooler_output` has each item's features, [rows * columns / 4, hidden]; `last_hidden_state` joins them.

        `grid_thws` is Moonshot's name for `image_grid_thw`.
        """
        if self.config.vision_config is None:
            raise ValueError("This checkpoint has no vision tower, and cannot take images")
        grids = grid_thws if image_grid_thw is None else image_grid_thw
        if pixel_values is None or grids is None or grids.dim() != 2 or grids.shape[1] != 3:
            raise ValueError("Images need `pixel_values` [patches, 3, size, size] and `image_grid_thw` [items, 3]")
        if grid_thws is not None and grid_thws is not grids and grid_thws.tolist() != grids.tolist():
            raise ValueError("`image_grid_thw` and `grid_thws` are two names for one argument, but they differ")
        pixel_values = for_tower(pixel_values, self, self.vision_tower)
        wanted = kwargs.get("output_hidden_states")
        wanted = self.config.vision_config.output_hidden_states if wanted is None else wanted
        with self.vision_tower.recording() if wanted else nullcontext() as states:
            items = self.vision_tower(pixel_values, grids.tolist())
        features = self.mm_projector(torch.cat(items))
        return BaseModelOutputWithPooling(
            features, tuple(features.split([len(item) for item in items])), states and tuple(states)
        )

    def _decoder_inputs(
        self,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        mm_encoder_outputs: dict[str, BaseModelOutputWithPooling] | None,
        pixel_values: Tensor | None,
        *grids: Tensor | None,
    ) -> dict[str, Tensor | None]:
        images = (mm_encoder_outputs or {}).get("image")
        if pixel_values is not None and len(pixel_values):
            images = self.get_image_features(pixel_values, *grids, return_dict=True)
        if images is None:
            return {"input_ids": input_ids, "inputs_embeds": inputs_embeds}
        return {"inputs_embeds": self._with_images(input_ids, inputs_embeds, torch.cat(list(images.pooler_output)))}

    def _with_images(self, input_ids: Tensor | None, inputs_embeds: Tensor | None, features: Tensor) -> Tensor:
        embed, placeholder = self.get_decoder()._embed, self.config.media_placeholder_token_id
        x = embed(input_ids) if inputs_embeds is None else inputs_embeds
        if input_ids is None:
            slots = (x == embed(torch.tensor([placeholder], device=x.device)).to(x.device)).all(-1)
        else:
            slots = (input_ids == placeholder).to(x.device)
        if (count := int(slots.sum())) != len(features):
            raise ValueError(f"The prompt has {count} image placeholders, but the images give {len(features)} features")
        return x.masked_scatter(slots.unsqueeze(-1), features.to(x.device, x.dtype))


class KimiK3Model(_WithVision):
    """The vision tower and the decoder, without a head."""

    def __init__(self, config: KimiK3Config, parts: dict[str, nn.Module] | None = None) -> None:
        """`parts` are another model's modules, which this one then shares."""
        super().__init__(config, with_tower=parts is None)
        self._shares_parts = parts is not None
        for name, part in (parts or {"language_model": KimiK3TextModel(config.text_config)}).items():
            self.add_module(name, part)
        self.post_init()
        self._keys_to_ignore_on_load_unexpected = {_HEAD}  # unlike its decoder, it reads the vision side

    def init_weights(self) -> None:
        if not self._shares_parts:
            super().init_weights()

    @property
    def base_model(self) -> "KimiK3Model":
        return self

    def get_decoder(self) -> KimiK3TextModel:
        return self.language_model

    @remembering
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        mm_encoder_outputs: dict[str, BaseModelOutputWithPooling] | None = None,
        grid_thws: Tensor | None = None,
        **kwargs: Any,
    ) -> MoeModelOutputWithPast:
        inputs = self._decoder_inputs(
            input_ids, inputs_embeds, mm_encoder_outputs, pixel_values, image_grid_thw, grid_thws
        )
        return self.language_model(**inputs, attention_mask=attention_mask, **kwargs)


class KimiK3ForConditionalGeneration(_WithVision, KimiGenerationMixin):
    """The whole model."""

    _auto_classes = ("AutoModel", "AutoModelForCausalLM", "AutoModelForImageTextToText")

    def __init__(self, config: KimiK3Config) -> None:
        super().__init__(config)
        self.language_model = KimiK3ForCausalLM(config.text_config)
        self.post_init()
        self._keys_to_ignore_on_load_unexpected = set()  # unlike its parts, this class reads every tensor

    def get_output_embeddings(self) -> nn.Module:
        return self.language_model.lm_head

    def set_output_embeddings(self, new_embeddings: nn.Module) -> None:
        self.language_model.set_output_embeddings(new_embeddings)

    @remembering
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        skip_logits: bool = False,
        mm_encoder_outputs: dict[str, BaseModelOutputWithPooling] | None = None,
        grid_thws: Tensor | None = None,
        **kwargs: Any,
    ) -> MoeCausalLMOutputWithPast:
        """`generate` runs the vision side once, and passes its result as `mm_encoder_outputs`."""
        if labels is not None and self.config.vision_config is not None and not mm_encoder_outputs:
            check_media_given(inputs_embeds if input_ids is None else input_ids, self, image=pixel_values)
        return self.language_model(
            **self._decoder_inputs(
                input_ids, inputs_embeds, mm_encoder_outputs, pixel_values, image_grid_thw, grid_thws
            ),
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            labels=labels,
            use_cache=use_cache,
            logits_to_keep=logits_to_keep,
            skip_logits=skip_logits,
            **kwargs,
        )

    @classmethod
    def _save_config(cls, config: KimiK3Config, folder: Path) -> None:
        """Engines go by the class's name. The classifier reads the same folder."""
        if (k31 := isinstance(config, KimiK31Config)) and cls is KimiK3ForConditionalGeneration:
            return KimiK31ForConditionalGeneration._save_config(config, folder)
        super()._save_config(config, folder)
        classifier = KimiK31ForSequenceClassification if k31 else KimiK3ForSequenceClassification
        config.auto_map["AutoModelForSequenceClassification"] = write_remote_code(classifier, folder)
        config.save_pretrained(folder)


class _Classifier(KimiK3PreTrainedModel):
    """Scores the last real token of each row. From a language model's checkpoint, `score` starts at random."""

    _auto_classes = ("AutoModelForSequenceClassification",)
    _new_heads = ("score",)

    def _add_head(self) -> None:
        self.num_labels = self.config.num_labels
        self.score = nn.Linear(self.config.get_text_config().hidden_size, self.num_labels, bias=False)
        self.post_init()

    def _classify(
        self, decoded: MoeModelOutputWithPast, input_ids: Tensor | None, mask: Tensor | None, labels: Tensor | None
    ) -> SequenceClassifierOutputWithPast:
        scores, pad = self.score(decoded.last_hidden_state), self.config.get_text_config().pad_token_id
        places = torch.arange(1, scores.shape[1] + 1, device=scores.device).expand(scores.shape[:2])
        if mask is not None:
            places = places * mask[:, -scores.shape[1] :].to(places)
        elif input_ids is not None and pad is not None:
            places = places * (input_ids != pad).to(places)
        pooled = scores[torch.arange(len(scores), device=scores.device), places.argmax(1)]
        loss = None if labels is None else self.loss_function(labels=labels, pooled_logits=pooled, config=self.config)
        return SequenceClassifierOutputWithPast(
            loss, pooled, cache=decoded.cache, hidden_states=decoded.hidden_states, attentions=decoded.attentions
        )


class KimiK3TextForSequenceClassification(_Classifier):
    config_class = KimiK3TextConfig
    base_model_prefix = "model"

    def __init__(self, config: KimiK3TextConfig) -> None:
        super().__init__(config)
        self.model = KimiK3TextModel(config)
        self._add_head()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutputWithPast:
        decoded = self.model(input_ids, attention_mask, inputs_embeds=inputs_embeds, return_dict=True, **kwargs)
        return self._classify(decoded, input_ids, attention_mask, labels)


class KimiK3ForSequenceClassification(_Classifier, _WithVision):
    config_class = KimiK3Config

    def __init__(self, config: KimiK3Config) -> None:
        super().__init__(config)
        self.language_model = nn.ModuleDict({"model": KimiK3TextModel(config.text_config)})  # the release's names
        self._add_head()
        self._keys_to_ignore_on_load_unexpected = {_HEAD}  # unlike its decoder, it reads the vision side

    @can_return_tuple
    @remembering
    def forward(
        self,
        input_ids: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_grid_thw: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        grid_thws: Tensor | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutputWithPast:
        if self.config.vision_config is not None:
            check_media_given(inputs_embeds if input_ids is None else input_ids, self, image=pixel_values)
        inputs = self._decoder_inputs(input_ids, inputs_embeds, None, pixel_values, image_grid_thw, grid_thws)
        decoded = self.get_decoder()(**inputs, attention_mask=attention_mask, return_dict=True, **kwargs)
        return self._classify(decoded, input_ids, attention_mask, labels)


class KimiK31ForConditionalGeneration(KimiK3ForConditionalGeneration):
    config_class = KimiK31Config


class KimiK31ForSequenceClassification(KimiK3ForSequenceClassification):
    config_class = KimiK31Config
