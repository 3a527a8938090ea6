"""Kimi K2.5's configuration: the native one, which here also reads the release's own keys."""

from typing import Any

from transformers import DeepseekV3Config, Kimi_K25Config, Kimi_K25VisionConfig

from ...checkpoint.config import DENSE_ATTENTION, CheckpointConfig
from ..configuration_relatives import RelativeTextConfig

# The release's keys by the native ones. transformers ignores them, which is right only at the release's sizes.
_VISION_KEYS = {
    "hidden_size": "vt_hidden_size",
    "intermediate_size": "vt_intermediate_size",
    "num_attention_heads": "vt_num_attention_heads",
    "num_hidden_layers": "vt_num_hidden_layers",
    "pos_emb_height": "init_pos_emb_height",
    "pos_emb_width": "init_pos_emb_width",
    "pos_emb_time": "init_pos_emb_time",
}


class KimiK25TextConfig(RelativeTextConfig, DeepseekV3Config):
    model_type = "kimi_k2"  # as in the release. It is not registered, so K2 and DeepSeek-V3 stay transformers' own.
    base_config_key = "text_config"
    _implemented = RelativeTextConfig._implemented | DENSE_ATTENTION | {"moe_layer_freq": (1,)}
    _also_read = ("head_dim", "qk_head_dim")

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("model_type", None)
        super().__post_init__(**kwargs)


class KimiK25Config(CheckpointConfig, Kimi_K25Config):
    sub_configs_defaults = {"text_config": KimiK25TextConfig, "vision_config": Kimi_K25VisionConfig}

    def __post_init__(self: Any, **kwargs: Any) -> None:
        if type(self.text_config) is DeepseekV3Config:
            self.text_config = self.text_config.to_dict()
        if isinstance(vision := self.vision_config, dict):
            self.vision_config = {key: vision[old] for key, old in _VISION_KEYS.items() if old in vision} | vision
            self.projection_hidden_size = vision.get("mm_hidden_size", self.projection_hidden_size)
            self.projection_layer_norm_eps = vision.get("projector_ln_eps", self.projection_layer_norm_eps)
        self.image_token_id = kwargs.get("media_placeholder_token_id", self.image_token_id)
        super().__post_init__(**kwargs)
