"""Dots3-Note: transformers' model with our decoder. The classes keep the native names, which serving engines read."""

import functools
from pathlib import Path
from typing import Any, Self

import transformers.models.dots3_note.modeling_dots3_note as native
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, register_checkpoint_conversion_mapping
from transformers.modeling_outputs import MoeCausalLMOutputWithPast, MultimodalMoeCausalLMOutputWithPast

from ...cache.seen_tokens import remembering
from ...checkpoint.remote_code import write_remote_code
from ...experts.routed_experts import Experts
from ...experts.spec import ExpertSpec
from ...generation.mixin import KimiGenerationMixin
from ...layers.checkpointing import for_tower
from ...layers.documents import Documents, Step
from ...layers.norms import KeepsFloat32
from ...upstream.methods import Generation, Stock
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
from .attention_dots3_note import GatedLatentAttention, IndexedAttention, WindowAttention, window_span
from .configuration_dots3_note import Dots3NoteConfig, Dots3NoteTextConfig

_ATTENTION = {
    "full_attention": GatedLatentAttention,
    "sliding_attention": WindowAttention,
    "indexed_attention": IndexedAttention,
}

# transformers applies its tensor names to classes from outside only once they are registered. These stay as they were.
for _name in ("Dots3NoteTextModel", "Dots3NoteModel", "Dots3NoteForConditionalGeneration"):
    register_checkpoint_conversion_mapping(_name, get_checkpoint_conversion_mapping(_name), overwrite=True)


class Dots3NoteTextRotaryEmbedding(KeepsFloat32, native.Dots3NoteTextRotaryEmbedding):
    float32_tensors = tuple(f"{kind}_{name}" for kind in _ATTENTION for name in ("inv_freq", "original_inv_freq"))


class Dots3NoteTextDecoderLayer(RelativeDecoderLayer):
    def __init__(self, config: Dots3NoteTextConfig, index: int) -> None:
        shared_width = config.shared_experts_intermediate_size * config.n_shared_experts
        experts = mixture_of_experts(config, shared_width) if config.mlp_layer_types[index] == "sparse" else None
        super().__init__(config, _ATTENTION[config.layer_types[index]](config.per_layer_config[index], index), experts)
        self.kind = config.layer_types[index]


class Dots3NoteTextModel(RelativeDecoder, RelativeModel, native.Dots3NotePreTrainedModel):
    """The decoder, without a head."""

    config_class = Dots3NoteTextConfig
    _auto_classes = ("AutoModel",)

    def __init__(self, config: Dots3NoteTextConfig) -> None:
        config.check()  # `from_pretrained` may have changed it since it was read
        super().__init__(config)
        layers = (Dots3NoteTextDecoderLayer(config, index) for index in range(config.num_hidden_layers))
        self._assemble(layers, Dots3NoteTextRotaryEmbedding(config))

    def _positions(self, position_ids: Tensor, past: int | Tensor, layout: Documents | Step) -> dict[str, Positions]:
        kinds = dict.fromkeys(self.config.layer_types)
        by_kind = {kind: half_rotation(*self.rotary_emb(position_ids.float(), position_ids, kind)) for kind in kinds}
        if "sliding_attention" in by_kind:
            by_kind["sliding_attention"] += (window_span(layout, past, self.config.sliding_window, position_ids),)
        return by_kind


class Dots3NoteForCausalLM(RelativeModel, KimiGenerationMixin, native.Dots3NoteForCausalLM):
    """The language model alone. It also reads a whole checkpoint, leaving the towers on disk."""

    config_class = Dots3NoteTextConfig
    _auto_classes = ("AutoModelForCausalLM",)
    _keys_to_ignore_on_load_unexpected = [
        *native.Dots3NoteForCausalLM._keys_to_ignore_on_load_unexpected,
        r"^(model\.)?(vision_encoder|audio_encoder|audio_adapter)\.",
    ]

    def __init__(self, config: Dots3NoteTextConfig) -> None:
        native.Dots3NotePreTrainedModel.__init__(self, config)  # the native constructor would build its own decoder
        self.model = Dots3NoteTextModel(config)
        self.vocab_size = config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Self:
        if hasattr(kwargs.get("config"), "text_config"):  # the Auto classes pass remote code the whole config
            kwargs["config"] = kwargs["config"].text_config
        return super().from_pretrained(*args, **kwargs)

    forward = with_our_head(native.Dots3NoteForCausalLM.forward, MoeCausalLMOutputWithPast)


class _WithTowers(RelativeModel):
    def _expert_names(self, path: str) -> tuple[str, str, str]:
        return ("fc1", "fc3", "fc2") if "vision_tower." in path else super()._expert_names(path)


class Dots3NoteModel(_WithTowers, native.Dots3NoteModel):
    """The native vision and audio towers and the decoder, without a head."""

    config_class = Dots3NoteConfig
    _auto_classes = ("AutoModel",)
    _keys_to_ignore_on_load_unexpected = [*native.Dots3NoteModel._keys_to_ignore_on_load_unexpected, r"^lm_head\."]

    def __init__(self, config: Dots3NoteConfig) -> None:
        native.Dots3NotePreTrainedModel.__init__(self, config)
        self.vision_tower = native.Dots3NoteVisionModel(tower_config(config.vision_config))
        for block, settings in zip(self.vision_tower.blocks, config.vision_config.per_layer_config, strict=True):
            if isinstance(block.mlp, native.Dots3NoteVisionMoE):  # the native experts need an operator that NPUs lack
                spec = ExpertSpec(
                    settings.hidden_size, settings.moe_intermediate_size, (settings.hidden_act, None, None)
                )
                block.mlp.experts = Experts(settings.num_local_experts, spec)
                self._init_weights(block.mlp.experts)
        self.audio_tower = native.Dots3NoteAudioModel(tower_config(config.audio_config))
        self.language_model = Dots3NoteTextModel(config.text_config)
        self.post_init()

    @remembering
    @functools.wraps(native.Dots3NoteModel.forward)
    def forward(self, input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> Any:
        if input_ids is not None:
            self.language_model._check_ids(input_ids, decoding=input_ids.shape[-1] == 1)
        return super().forward(input_ids, *args, **kwargs)

    def get_image_features(self, pixel_values: Tensor, image_grid_thw: Tensor | None = None, **kwargs: Any) -> Any:
        checked_grids(pixel_values, image_grid_thw, [self.vision_tower.spatial_merge_size] * 2)
        return super().get_image_features(for_tower(pixel_values, self, self.vision_tower), image_grid_thw, **kwargs)

    def get_audio_features(self, input_features: Tensor, chunk_sample_lengths: Tensor, **kwargs: Any) -> Any:
        if chunk_sample_lengths is None:
            raise ValueError("`input_features` need `chunk_sample_lengths`")
        input_features = for_tower(input_features.to(self.audio_tower.dtype), self, self.audio_tower)
        return super().get_audio_features(input_features, chunk_sample_lengths, **kwargs)


class Dots3NoteForConditionalGeneration(_WithTowers, KimiGenerationMixin, native.Dots3NoteForConditionalGeneration):
    config_class = Dots3NoteConfig
    _auto_classes = ("AutoModelForImageTextToText", "AutoModelForMultimodalLM")

    def __init__(self, config: Dots3NoteConfig) -> None:
        native.Dots3NotePreTrainedModel.__init__(self, config)
        self.model = Dots3NoteModel(config)
        self.lm_head = nn.Linear(config.text_config.hidden_size, config.text_config.vocab_size, bias=False)
        self.post_init()

    forward = with_our_head(native.Dots3NoteForConditionalGeneration.forward, MultimodalMoeCausalLMOutputWithPast)

    @Generation.prefill
    def _skip_cached_sounds(
        self,
        stock: Stock,
        input_ids: Tensor,
        generation_config: GenerationConfig,
        model_kwargs: dict[str, Any],
        **kwargs: Any,
    ) -> Any:
        """Drops the cached sounds.

        A later turn comes with all of the conversation's sounds, including those that the cache has seen.
        """
        cache, samples = model_kwargs.get("cache"), model_kwargs.get("chunk_sample_lengths")
        if cache is not None and samples is not None and (past := int(cache.get_seq_length())):
            places = (input_ids == self.config.audio_token_id).nonzero()[:, 1].cpu()
            tokens = -(-samples.cpu() // self.config.audio_config.samples_per_token)
            if tokens.sum() == len(places):
                new = (places[tokens.cumsum(0) - 1] >= past).nonzero().flatten().tolist()
                for key in ("input_features", "chunk_sample_lengths"):
                    model_kwargs[key] = model_kwargs[key][new] if new else None
        return stock(input_ids, generation_config, model_kwargs, **kwargs)

    @classmethod
    def _save_config(cls, config: PreTrainedConfig, folder: Path) -> None:
        """Saves the config with the text model's code too, since that model reads the same folder."""
        super()._save_config(config, folder)
        config.auto_map["AutoModelForCausalLM"] = write_remote_code(Dots3NoteForCausalLM, folder)
        config.save_pretrained(folder)


def register_dots3_note() -> None:
    """Registers Dots3-Note's classes, and is safe to repeat."""
    for config in (Dots3NoteConfig, Dots3NoteTextConfig):
        AutoConfig.register(config.model_type, config, exist_ok=True)
    AutoModel.register(Dots3NoteConfig, Dots3NoteModel, exist_ok=True)
    AutoModel.register(Dots3NoteTextConfig, Dots3NoteTextModel, exist_ok=True)
    AutoModelForCausalLM.register(Dots3NoteTextConfig, Dots3NoteForCausalLM, exist_ok=True)
    MODEL_FOR_CAUSAL_LM_MAPPING.register(Dots3NoteConfig, Dots3NoteForCausalLM, exist_ok=True)  # text only, as native
    for auto_class in (AutoModelForImageTextToText, AutoModelForMultimodalLM):
        auto_class.register(Dots3NoteConfig, Dots3NoteForConditionalGeneration, exist_ok=True)
