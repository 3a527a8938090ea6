"""Kimi K2.5: transformers' model, with our decoder in the place of DeepSeek-V3's.

transformers' own renamings are not anchored: on saving they call the decoder's layers `blocks`, and put the patch
embedding inside the encoder. Such checkpoints are read here, and saved under the release's names.
"""

import functools
from typing import Any

from torch import Tensor, nn
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    DeepseekV3PreTrainedModel,
    Kimi_K25ForConditionalGeneration,
    Kimi_K25Model,
    Kimi_K25PreTrainedModel,
    Kimi_K25VisionModel,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3RotaryEmbedding
from transformers.models.kimi_k25.modeling_kimi_k25 import Kimi_K25CausalLMOutputWithPast, Kimi_K25MultimodalProjection

from ...cache.seen_tokens import remembering
from ...generation.mixin import KimiGenerationMixin
from ...layers.checkpointing import for_tower
from ...layers.documents import Documents, Step
from ...layers.mla import RotaryLatentAttention
from ...layers.norms import KeepsFloat32
from ...upstream.methods import Model
from ..modeling_relatives import (
    Positions,
    RelativeDecoder,
    RelativeDecoderLayer,
    RelativeModel,
    checked_grids,
    half_rotation,
    mixture_of_experts,
    tower_config,
    with_our_head,
)
from .configuration_kimi_k25 import KimiK25Config, KimiK25TextConfig
from .vision_kimi_k25 import PositionEmbeddings

_BLOCK = r"vision_tower\.encoder\.blocks\.(\d+)\."
_IN_A_BLOCK = {"norm1": "norm2", "norm0": "norm1", "mlp.fc1": "mlp.fc2", "mlp.fc0": "mlp.fc1", "wo": "attn.proj"}
_PREFIXES = {
    "language_model.model": "language_model",
    "vision_tower.encoder.blocks": "vision_tower.layers",
    "vision_tower.encoder.final_layernorm": "vision_tower.final_layernorm",
    "mm_projector.proj.0": "mm_projector.in_proj",
    "mm_projector.proj.2": "mm_projector.out_proj",
}
_MISSAVED = {
    "language_model.model.blocks": "language_model.model.layers",
    "vision_tower.encoder.patch_embed": "vision_tower.patch_embed",
}


class _OnReading(WeightRenaming):
    def reverse_transform(self) -> WeightRenaming:
        return WeightRenaming(self.target_patterns, self.target_patterns)


def register_conversions() -> None:
    """Registers how K2.5's tensors are named on disk, and is safe to repeat."""
    without_head = [
        *(_OnReading(f"^{old}.", f"{new}.") for old, new in _MISSAVED.items()),
        *(
            WeightRenaming(f"{_BLOCK}{old}", rf"vision_tower.encoder.blocks.\1.{new}")
            for old, new in _IN_A_BLOCK.items()
        ),
        *(WeightRenaming(f"^{old}.", f"{new}.") for old, new in _PREFIXES.items()),
        WeightRenaming("pos_emb.weight", "pos_emb.position_embeddings"),
        *(rule for rule in get_checkpoint_conversion_mapping("kimi_k25") if isinstance(rule, WeightConverter)),
    ]
    with_head = [
        WeightRenaming(r"^language_model\.lm_head\.", "lm_head."),
        WeightRenaming(r"^(language_model|vision_tower|mm_projector)\.", r"model.\1."),
    ]
    register_checkpoint_conversion_mapping("KimiK25Model", without_head, overwrite=True)
    register_checkpoint_conversion_mapping("KimiK25ForConditionalGeneration", with_head, overwrite=True)


register_conversions()


class KimiK25RotaryEmbedding(KeepsFloat32, DeepseekV3RotaryEmbedding):
    float32_tensors = ("inv_freq", "original_inv_freq")


class KimiK25DecoderLayer(RelativeDecoderLayer):
    def __init__(self, config: KimiK25TextConfig, index: int) -> None:
        shared_width = config.moe_intermediate_size * config.n_shared_experts
        experts = mixture_of_experts(config, shared_width) if index >= config.first_k_dense_replace else None
        super().__init__(config, RotaryLatentAttention(config, index), experts)


class KimiK25TextModel(RelativeDecoder, RelativeModel, DeepseekV3PreTrainedModel):
    config_class = KimiK25TextConfig
    _no_split_modules = ["KimiK25DecoderLayer"]
    _keys_to_ignore_on_load_unexpected = None

    def __init__(self, config: KimiK25TextConfig) -> None:
        config.check()  # `from_pretrained` may have changed it since it was read
        super().__init__(config)
        layers = (KimiK25DecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self._assemble(layers, KimiK25RotaryEmbedding(config))

    def _positions(self, position_ids: Tensor, past: int | Tensor, layout: Documents | Step) -> dict[str, Positions]:
        return {RelativeDecoderLayer.kind: half_rotation(*self.rotary_emb(position_ids.float(), position_ids))}


class KimiK25Model(RelativeModel, Kimi_K25Model):
    """The vision tower and the decoder, without a head."""

    config_class = KimiK25Config
    _auto_classes = ("AutoModel",)
    _no_split_modules = ["Kimi_K25VisionEncoderLayer", "Kimi_K25VisionPatchEmbed"]
    _keys_to_ignore_on_load_unexpected = [r"^(language_model\.)?lm_head\."]

    def __init__(self, config: KimiK25Config) -> None:
        Kimi_K25PreTrainedModel.__init__(self, config)  # the native constructor would build DeepSeek-V3's decoder
        self.vision_tower = Model.from_config.of(Kimi_K25VisionModel)(tower_config(config.vision_config))
        self.vision_tower.patch_embed.pos_emb = PositionEmbeddings(config.vision_config)
        self.vision_tower._init_weights(self.vision_tower.patch_embed.pos_emb)
        self.mm_projector = Kimi_K25MultimodalProjection(config)
        self.language_model = Model.from_config.of(KimiK25TextModel)(config.text_config)
        self.post_init()

    def get_image_features(self, pixel_values: Tensor, image_grid_thw: Tensor | None = None, **kwargs: Any) -> Any:
        vision = self.config.vision_config
        grids = checked_grids(pixel_values, image_grid_thw, vision.merge_kernel_size)
        if any(frames > vision.pos_emb_time for frames, _, _ in grids):
            raise ValueError(f"Grids have 1 to {vision.pos_emb_time} frames: {grids}")
        pixel_values = for_tower(pixel_values.to(self.vision_tower.dtype), self, self.vision_tower)
        return super().get_image_features(pixel_values, image_grid_thw, **kwargs)

    @remembering
    @functools.wraps(Kimi_K25Model.forward)
    def forward(self, input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        if input_ids is not None and len(args) < 4 and kwargs.get("inputs_embeds") is None:
            # The video placeholder lies outside the vocabulary. Any other id that does is refused.
            media = (input_ids == self.config.image_token_id) | (input_ids == self.config.video_token_id)
            kwargs["inputs_embeds"] = self.language_model._embed(
                input_ids.masked_fill(media, 0), input_ids.shape[-1] == 1
            )
        return super().forward(input_ids, *args, **kwargs)


class KimiK25ForConditionalGeneration(RelativeModel, KimiGenerationMixin, Kimi_K25ForConditionalGeneration):
    config_class = KimiK25Config
    _auto_classes = ("AutoModelForCausalLM", "AutoModelForImageTextToText")

    def __init__(self, config: KimiK25Config) -> None:
        Kimi_K25PreTrainedModel.__init__(self, config)
        self.model = KimiK25Model(config)
        self.lm_head = nn.Linear(config.text_config.hidden_size, config.text_config.vocab_size, bias=False)
        self.post_init()

    forward = with_our_head(Kimi_K25ForConditionalGeneration.forward, Kimi_K25CausalLMOutputWithPast)


def register_kimi_k25() -> None:
    """Registers K2.5's classes, and is safe to repeat."""
    AutoConfig.register(KimiK25Config.model_type, KimiK25Config, exist_ok=True)
    AutoModel.register(KimiK25Config, KimiK25Model, exist_ok=True)
    AutoModel.register(KimiK25TextConfig, KimiK25TextModel, exist_ok=True)
    for auto_class in (AutoModelForCausalLM, AutoModelForImageTextToText):
        auto_class.register(KimiK25Config, KimiK25ForConditionalGeneration, exist_ok=True)
