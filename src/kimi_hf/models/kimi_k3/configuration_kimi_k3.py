"""The configs of Kimi K3 and K3.1. They read the releases' keys, and write them back for serving engines."""

import copy
import inspect
from collections.abc import Mapping
from types import NoneType, UnionType
from typing import Any, ClassVar, get_args, get_origin

from transformers import PreTrainedConfig
from transformers.configuration_utils import SubConfigSpec

from ...checkpoint.config import CheckpointConfig
from ...ops.moe import ACTIVATIONS
from ...ops.packed_products import GROUP_SIZE

_ARGUMENTS = (
    *("name_or_path", "attn_implementation", "experts_implementation", "torch_dtype", "num_labels"),
    *("quantization_config", "transformers_weights", "load_plan"),
)
_KDA_KEYS = {
    **dict.fromkeys(("kda_layers", "full_attn_layers"), list | tuple | None),
    **dict.fromkeys(("num_heads", "head_dim", "short_conv_kernel_size"), int | None),
    "gate_lower_bound": float | None,
    "use_full_rank_gate": bool | None,
}
_DSA_SIZES = ("index_topk", "index_num_heads", "index_head_dim")
_DSA_CHOICES = {"index_rope_dim": 0, "index_k_norm_type": "layernorm", "index_topk_freq": 1}


def _check_types(settings: Mapping[str, Any], annotations: Mapping[str, Any]) -> None:
    """Refuses a setting of the wrong type.

    A quoted "false" would count as true, and a quoted size would fail far from its key.
    """
    for key, annotation in annotations.items():
        options = get_args(annotation) if isinstance(annotation, UnionType) else [annotation]
        kinds = tuple(get_origin(option) or option for option in options)
        if key not in settings or Any in kinds or ClassVar in kinds:
            continue
        also = (int,) if float in kinds else (NoneType,) if bool in kinds else ()  # a null switch is off
        if not isinstance(settings[key], kinds + also):
            raise ValueError(f"`{key}` is {settings[key]!r}; it must be of type {kinds[0].__name__}")


class _ReleaseConfig(CheckpointConfig, PreTrainedConfig):
    def __post_init__(self, **kwargs: Any) -> None:
        _check_types(vars(self), inspect.get_annotations(type(self)))
        super().__post_init__(**kwargs)
        # transformers discards keys that it no longer uses, such as generation defaults. Other readers may want them.
        self._discarded = {key: kwargs[key] for key in sorted(kwargs.keys() - self.to_dict().keys())}
        for argument in _ARGUMENTS:
            self._discarded.pop(argument, None)

    def to_dict(self) -> dict[str, Any]:
        return {key: value for key, value in super().to_dict().items() if key != "_discarded"}

    def _as_section(self) -> dict[str, Any]:
        """Gives this config as the release nests it in config.json."""
        return copy.deepcopy(self._discarded) | self.to_dict() | {"_name_or_path": ""}


class KimiK3TextConfig(_ReleaseConfig):
    """The language model. Sizes default to K3's; a switch that a config leaves out is off."""

    model_type = "kimi_k3_text"
    base_config_key = "text_config"
    keys_to_ignore_at_inference = ["cache", "past_key_values"]
    _implemented = {
        "hidden_act": ("situ", *ACTIVATIONS),
        "moe_router_activation_func": ("sigmoid", "softmax"),
        "mla_use_nope": (True,),
        "attention_bias": (False,),
        "topk_method": ("noaux_tc",),
        "sliding_window": (None,),
    }
    _synonyms = {
        **dict.fromkeys(("n_routed_experts", "num_local_experts"), "num_experts"),
        "num_experts_per_tok": "num_experts_per_token",
        "n_shared_experts": "num_shared_experts",
        "n_group": "num_expert_group",
        "norm_topk_prob": "moe_renormalize",
        "scoring_func": "moe_router_activation_func",
    }
    # `check` reads the first. The others decide nothing in this architecture, whose MLA has no rotary positions.
    _also_read = ("num_key_value_heads", "use_grouped_topk", "head_dim", "rope_theta", "rope_parameters")

    vocab_size: int = 163840
    hidden_size: int = 7168
    intermediate_size: int = 33792
    num_hidden_layers: int = 93
    max_position_embeddings: int = 1048576
    rms_norm_eps: float = 1e-5
    attn_res_block_size: int | None = None
    hidden_act: str | None = None  # SiLU
    activation_situ_beta: float | None = None
    activation_situ_linear_beta: float | None = None

    linear_attn_config: dict[str, Any] | None = None
    num_attention_heads: int = 96
    q_lora_rank: int | None = None
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    mla_use_nope: bool = True
    mla_use_output_gate: bool = False

    num_experts: int | None = None
    num_experts_per_token: int | None = None
    num_shared_experts: int | None = None
    moe_intermediate_size: int | None = None
    routed_expert_hidden_size: int | None = None
    latent_moe_use_norm: bool = False
    first_k_dense_replace: int = 0
    moe_layer_freq: int = 1
    moe_router_activation_func: str = "sigmoid"
    moe_renormalize: bool = True
    routed_scaling_factor: float = 1.0
    num_expert_group: int | None = 1
    topk_group: int | None = 1

    initializer_range: float = 0.02
    use_cache: bool = True
    tie_word_embeddings: bool = False
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    # These are not fields, so each is saved only where it has been set.
    logit_scale: ClassVar[float | None] = None
    dsa_config: ClassVar[dict[str, Any] | None] = None  # K3.1's indexers
    n_routed_experts_per_layer: ClassVar[list[int] | None] = None  # of a pruned model, in place of `num_experts`

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("model_type", None)  # "kimi_linear" on disk, which is another model to transformers
        layer_types = kwargs.pop("layer_types", None)
        for key in ("index_topk", "index_n_heads", "index_head_dim"):
            if kwargs.pop(key, None) is not None:
                raise ValueError(f"`{key}` is set, but the model reads an indexer's settings from `dsa_config`")
        if self.hidden_act is None and (self.activation_situ_beta or self.activation_situ_linear_beta):
            raise ValueError('`activation_situ_beta` is set, but `hidden_act` is missing. Set it to "situ"')
        self.hidden_act = "silu" if self.hidden_act is None else self.hidden_act
        super().__post_init__(**kwargs)
        if layer_types is not None and not self.linear_attn_config and set(layer_types) != {"full_attention"}:
            raise ValueError("`layer_types` is set, but the model reads `linear_attn_config`, which is missing")

    @property
    def layer_types(self) -> list[str]:
        kda_layers = (self.linear_attn_config or {}).get("kda_layers") or ()  # counted from 1
        return ["linear_attention" if i + 1 in kda_layers else "full_attention" for i in range(self.num_hidden_layers)]

    @property
    def qk_head_dim(self) -> int:
        return self.qk_nope_head_dim + self.qk_rope_head_dim

    # Under the names that transformers' sparse models have.
    index_topk = property(lambda self: (self.dsa_config or {}).get("index_topk"))
    index_n_heads = property(lambda self: (self.dsa_config or {}).get("index_num_heads"))
    index_head_dim = property(lambda self: (self.dsa_config or {}).get("index_head_dim"))

    def experts_in(self, index: int) -> int:
        """Gives the routed experts of a layer, or 0 for a dense one."""
        if not self.num_experts or index < self.first_k_dense_replace or index % self.moe_layer_freq:
            return 0
        return self.num_experts if self.n_routed_experts_per_layer is None else self.n_routed_experts_per_layer[index]

    def check(self) -> None:
        super().check()
        if self.hidden_act == "situ" and not self.activation_situ_beta:
            raise ValueError('`hidden_act` is "situ", which needs `activation_situ_beta`')
        if self.attn_res_block_size is not None and self.attn_res_block_size < 1:
            raise ValueError(f"`attn_res_block_size` is {self.attn_res_block_size}; it must be positive or null")
        if getattr(self, "num_key_value_heads", None) not in (None, self.num_attention_heads):
            raise ValueError("`num_key_value_heads` must equal `num_attention_heads`")
        if self.linear_attn_config:
            self._check_kda(self.linear_attn_config)
        if self.dsa_config is not None:
            self._check_indexers(self.dsa_config)
        if self.num_experts or self.n_routed_experts_per_layer is not None:
            self._check_experts()

    def _check_kda(self, kda: dict[str, Any]) -> None:
        _check_types(kda, _KDA_KEYS)
        if unknown := [key for key, value in kda.items() if value and key not in _KDA_KEYS]:
            raise ValueError(f"`linear_attn_config` sets `{unknown[0]}`, which kimi-hf does not implement")
        for key in ("kda_layers", "full_attn_layers", "num_heads", "head_dim", "short_conv_kernel_size"):
            if kda.get(key) is None:
                raise ValueError(f"`linear_attn_config` lacks `{key}`")
        listed, layers = [*kda["kda_layers"], *kda["full_attn_layers"]], range(1, self.num_hidden_layers + 1)
        for layer in sorted({*listed, *layers}):
            if listed.count(layer) != (layer in layers):
                raise ValueError(
                    f"`kda_layers` and `full_attn_layers` must name each layer from 1 to {self.num_hidden_layers} "
                    f"once, but name layer {layer} {listed.count(layer)} time(s)"
                )
        if (kda.get("gate_lower_bound") or 0) > 0:
            raise ValueError("`gate_lower_bound` bounds a log decay, and cannot be positive")

    def _check_indexers(self, dsa: Any) -> None:
        if not isinstance(dsa, dict):
            raise ValueError(f"`dsa_config` is {dsa!r}; it must be an object")
        layers = [index + 1 for index, kind in enumerate(self.layer_types) if kind == "full_attention"]
        for key, wanted in (_DSA_CHOICES | {"dsa_layers": layers}).items():
            if (value := dsa.get(key)) != wanted:  # an absent key too: the engines' defaults are not the release's
                raise ValueError(f"`{key}` in `dsa_config` is {value!r}; kimi-hf implements {wanted!r}")
        for key in _DSA_SIZES:
            if type(value := dsa.get(key)) is not int or value < 1:
                raise ValueError(f"`{key}` in `dsa_config` is {value!r}; it must be a positive integer")
        known = (
            *_DSA_SIZES,
            *_DSA_CHOICES,
            "dsa_layers",
            "index_skip_topk_offset",
        )  # the last is for other frequencies
        if unknown := [key for key, value in dsa.items() if value and key not in known]:
            raise ValueError(f"`dsa_config` sets `{unknown[0]}`, which kimi-hf does not implement")

    def _check_experts(self) -> None:
        if (counts := self.n_routed_experts_per_layer) is not None:
            key, layers = "n_routed_experts_per_layer", self.num_hidden_layers
            if not self.num_experts or not isinstance(counts, list) or len(counts) != layers:
                raise ValueError(f"`{key}` needs `num_experts`, and an entry for each of the {layers} layers")
            for index in (i for i in range(self.first_k_dense_replace, layers) if not i % self.moe_layer_freq):
                if type(counts[index]) is not int or counts[index] < (self.num_experts_per_token or 1):
                    raise ValueError(f"`{key}` gives layer {index} {counts[index]!r} experts, fewer than a token uses")
                self._check_routing(key, "num_experts_per_token", "num_expert_group", counts[index])
        if not self.num_experts_per_token or not self.moe_intermediate_size:
            raise ValueError("`num_experts` needs `num_experts_per_token` and `moe_intermediate_size`")
        self._check_routing("num_experts", "num_experts_per_token", "num_expert_group")
        widths = (self.moe_intermediate_size, self.routed_expert_hidden_size or self.hidden_size)
        if self._quantization and any(width % GROUP_SIZE for width in widths):
            raise ValueError(f"Packed experts need widths that are multiples of {GROUP_SIZE}, not {widths}")

    def _as_section(self) -> dict[str, Any]:
        return super()._as_section() | {"model_type": "kimi_linear"}


class KimiK3VisionConfig(_ReleaseConfig):
    """The vision tower and its projector."""

    model_type = "kimi_k3_vision"
    base_config_key = "vision_config"
    _implemented = {
        "activation_func": tuple(ACTIVATIONS),
        "projector_hidden_act": tuple(ACTIVATIONS),
        "pos_emb_interpolation_mode": ("bilinear", "bicubic"),
        "pos_emb_type": ("divided_fixed",),
        "norm_type": ("rmsnorm",),
        "mlp_type": ("mlp2",),
        "merge_type": ("sd2_tpool",),
        "mm_projector_type": ("patchmergerv2",),
        "attn_bias": (False,),
        "linear_bias": (False,),
        "patch_embed_proj_bias": (False,),
    }

    _also_read = ()

    patch_size: int = 14
    init_pos_emb_height: int = 64
    init_pos_emb_width: int = 64
    init_pos_emb_time: int = 4
    pos_emb_interpolation_mode: str = "bilinear"
    vt_hidden_size: int = 1024
    vt_intermediate_size: int = 4096
    vt_num_attention_heads: int = 12
    vt_num_hidden_layers: int = 27
    qkv_hidden_size: int | None = None
    activation_func: str = "gelu_pytorch_tanh"
    merge_kernel_size: tuple[int, int] | list[int] = (2, 2)
    projector_hidden_act: str = "gelu"
    projector_ln_eps: float = 1e-5

    def _as_section(self) -> dict[str, Any]:
        inherited = PreTrainedConfig().to_dict()  # the release's section has none of these
        return {key: value for key, value in super()._as_section().items() if key not in inherited}


class KimiK3Config(_ReleaseConfig):
    """The whole model. Without `vision_config` it reads text only."""

    model_type = "kimi_k3"
    keys_to_ignore_at_inference = KimiK3TextConfig.keys_to_ignore_at_inference
    attribute_map = {"image_token_id": "media_placeholder_token_id"}
    _also_read = ()
    sub_configs_defaults = {
        "text_config": SubConfigSpec(KimiK3TextConfig),
        "vision_config": SubConfigSpec(KimiK3VisionConfig, optional=True),
    }

    text_config: Any = None  # a KimiK3TextConfig, or its dict
    vision_config: Any = None  # a KimiK3VisionConfig, its dict, or None
    media_placeholder_token_id: int = 163605
    tie_word_embeddings: bool = False

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        if not config_dict.get("text_config") and not kwargs.get("text_config"):
            raise ValueError("The config has no `text_config`, where the language model's settings belong")
        if cls is KimiK3Config and config_dict.get("model_type") == KimiK31Config.model_type:
            return KimiK31Config.from_dict(config_dict, **kwargs)  # K3.1's own `auto_map` names this class
        return super().from_dict(config_dict, **kwargs)

    def to_diff_dict(self) -> dict[str, Any]:
        sections = {key: section._as_section() for key in self.sub_configs if (section := getattr(self, key))}
        return super().to_diff_dict() | sections


class KimiK31Config(KimiK3Config):
    """K3 with an indexer on each MLA layer."""

    model_type = "kimi_k31"

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        found = super().from_dict(config_dict, **kwargs)
        if (found[0] if isinstance(found, tuple) else found).text_config.dsa_config is None:
            raise ValueError("The config is Kimi K3.1's, but its `text_config` lacks `dsa_config`")
        return found
