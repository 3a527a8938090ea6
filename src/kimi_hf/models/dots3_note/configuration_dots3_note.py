"""Dots3-Note's configuration. The classes keep the native names, by which transformers finds the tokenizer."""

from typing import Any

from transformers import Dots3NoteAudioConfig, Dots3NoteVisionConfig
from transformers import Dots3NoteConfig as NativeConfig
from transformers import Dots3NoteTextConfig as NativeTextConfig

from ...checkpoint.config import CheckpointConfig
from ..configuration_relatives import RelativeTextConfig


class Dots3NoteTextConfig(RelativeTextConfig, NativeTextConfig):
    _implemented = RelativeTextConfig._implemented | {"apply_mla_qkv_lora_rescale": (True,)}
    _also_read = ()

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim


class Dots3NoteConfig(CheckpointConfig, NativeConfig):
    sub_configs_defaults = {
        "text_config": Dots3NoteTextConfig,
        "vision_config": Dots3NoteVisionConfig,
        "audio_config": Dots3NoteAudioConfig,
    }

    text_config: Any = None  # a Dots3NoteTextConfig, or its dict

    def __post_init__(self: Any, **kwargs: Any) -> None:
        if self.text_config is None:
            # The release has the text keys at the top.
            kwargs.pop("model_type", None)
            self.text_config = kwargs | {"tie_word_embeddings": self.tie_word_embeddings}
        elif type(self.text_config) is NativeTextConfig:
            self.text_config = self.text_config.to_dict()
        super().__post_init__(**kwargs)
