"""The configurations of the two kinds of DSpark draft. Each reads and writes its published keys."""

from typing import Any, ClassVar

from transformers import PreTrainedConfig, Qwen3Config

from ...checkpoint.numbers import check_numbers

STATE_KINDS = ("raw", "materialized")
_STREAMS = {"prefix": "raw", "attn_res": "materialized"}  # the published names for those


class DraftSettings:
    """What both kinds share. A key may stand at the top level or in `dflash_config`."""

    _usual_states: ClassVar[str]
    _target_depth_key: ClassVar[str]

    def setting(self, key: str, default: Any = None) -> Any:
        found = (getattr(self, "dflash_config", None) or {}).get(key, getattr(self, key, None))
        return default if found is None else found

    @property
    def _layer_ids(self) -> list[int]:
        return sorted(self.setting("target_layer_ids", ()))

    @property
    def tokens_per_block(self) -> int:
        return self.setting("block_size", 7)

    @property
    def _state_kind(self) -> str:
        return self.setting("hidden_states_kind", _STREAMS.get(self.setting("aux_hidden_stream"), self._usual_states))

    @property
    def first_row(self) -> int:
        """Gives the row of a block that gives its first guess."""
        return 0 if self.setting("sample_from_anchor", True) else 1

    def window_of(self, layer: int) -> int | None:
        kinds = self.setting("layer_types")
        return self.setting("sliding_window") if kinds and kinds[layer] == "sliding_attention" else None

    def is_causal_in(self, layer: int) -> bool:
        """Says whether a token of the block sees no later one."""
        return self.setting("is_causal", self.setting("causal", self.window_of(layer) is not None))

    @property
    def target_arguments(self) -> dict[str, Any]:
        """Gives the arguments for the target's `forward`. Its state `i + 1` is the boundary after layer `i`."""
        return {"output_hidden_states": [i + 1 for i in self._layer_ids], "hidden_states_kind": self._state_kind}

    def _check(self: Any) -> None:
        check_numbers(self)
        ids, mask = self._layer_ids, self.setting("mask_token_id")
        if not ids or ids[0] < 0 or len(set(ids)) < len(ids):
            raise ValueError(f"`target_layer_ids` is {ids}; it must list different layers, counted from 0")
        if mask is None or not 0 <= mask < self.vocab_size:
            raise ValueError(f"`mask_token_id` is {mask}; it must be in the vocabulary of {self.vocab_size}")
        if self.tokens_per_block <= self.first_row:
            raise ValueError(f"`block_size` is {self.tokens_per_block}; it must be over {self.first_row}")
        kinds = self.setting("layer_types", ["full_attention"] * self.num_hidden_layers)
        if len(kinds) != self.num_hidden_layers or {*kinds} - {"full_attention", "sliding_attention"}:
            raise ValueError(f"`layer_types` is {kinds}; each layer must be full_attention or sliding_attention")
        if "sliding_attention" in kinds and not self.setting("sliding_window", 0) > 1:
            raise ValueError("`layer_types` has sliding layers, which need a `sliding_window` of 2 or more")
        implemented = {
            "hidden_states_kind": STATE_KINDS,
            "hidden_act": ("silu",),
            "markov_head_type": ("vanilla",),
            "mla_use_nope": (False,),
            "mla_use_output_gate": (False,),
            "aux_hidden_stream": tuple(_STREAMS),
            "quantization_config": (None,),
        }
        found = {key: (self.setting(key, values[0]), values) for key, values in implemented.items()}
        found["rope_type"] = self.rope_parameters["rope_type"], ("default", "yarn")
        for key, (value, values) in found.items():
            if value not in values:
                raise ValueError(f"`{key}` is {value!r}; kimi-hf's drafts implement {' or '.join(map(repr, values))}")

    def check_target(self: Any, target: PreTrainedConfig) -> None:
        """Raises ValueError, with the reason, if this draft was made for another model."""
        text = target.get_text_config()
        if text.model_type != "kimi_k3_text":
            raise ValueError(f"DSpark drafts run with Kimi K3, and this model is a {target.model_type!r}")
        sizes = {
            "a width": ({self.hidden_size, self.setting("target_hidden_size", self.hidden_size)}, text.hidden_size),
            "a vocabulary": ({self.vocab_size}, text.vocab_size),
        }
        for what, (needed, found) in sizes.items():
            if other := needed - {found}:
                raise ValueError(f"The draft is for {what} of {other.pop()}, but the model has {found}")
        if (highest := self._layer_ids[-1]) >= (depth := text.num_hidden_layers):
            raise ValueError(
                f"The draft reads layer {highest} (`target_layer_ids`), but the model has 0 to {depth - 1}"
            )
        if (expected := self.setting(self._target_depth_key, depth)) != depth:
            raise ValueError(
                f"The draft is for {expected} layers (`{self._target_depth_key}`), but the model has {depth}"
            )
        if (rotated := text.quarot) != self.setting("target_rotated", False):
            raise ValueError(
                f"The model is {'' if rotated else 'not '}rotated (QuaRot), and the draft is for one that is"
                f"{' not' if rotated else ''}, so their hidden states differ. Train a draft for this model"
            )


class K3DSparkConfig(DraftSettings, PreTrainedConfig):
    """A draft with latent attention. Sizes default to those of the published one."""

    model_type = "k3_dspark"
    ignore_keys_at_rope_validation = {"attn_factor"}
    _usual_states = "raw"
    _target_depth_key = "target_num_hidden_layers"

    vocab_size: int = 163840
    hidden_size: int = 7168
    intermediate_size: int = 14336
    num_hidden_layers: int = 5
    num_attention_heads: int = 64
    q_lora_rank: int = 1536
    kv_lora_rank: int = 512
    qk_nope_head_dim: int = 128
    qk_rope_head_dim: int = 64
    v_head_dim: int = 128
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-5
    max_position_embeddings: int = 1048576
    rope_parameters: dict[str, Any] | None = None
    initializer_range: float = 0.02
    pad_token_id: int | None = None
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None

    @property
    def head_dim(self) -> int:
        """Gives the part of a head that is rotated, which is what transformers' RoPE takes this to be."""
        return self.qk_rope_head_dim

    def __post_init__(self, **kwargs: Any) -> None:
        kwargs.pop("head_dim", None)
        super().__post_init__(**kwargs)


class DSparkDraftConfig(DraftSettings, Qwen3Config):
    """A draft with grouped-query attention. On disk it calls itself `qwen3`, so the Auto classes cannot offer it."""

    ignore_keys_at_rope_validation = {"attn_factor"}
    _usual_states = "materialized"
    _target_depth_key = "num_target_layers"

    def __post_init__(self: Any, **kwargs: Any) -> None:
        if "sliding_attention" in (self.layer_types or ()):  # or Qwen3's config would drop the window
            self.use_sliding_window = True
        super().__post_init__(**kwargs)


def from_speculators(settings: dict[str, Any]) -> dict[str, Any]:
    """Gives the `speculators` layout as `DSparkDraftConfig`'s.

    Its defaults differ, and it counts states, not layers.
    """
    layers, states = settings.get("transformer_layer_config"), settings.get("aux_hidden_state_layer_ids")
    if not isinstance(layers, dict) or layers.get("model_type", "qwen3") != "qwen3":
        raise ValueError("`transformer_layer_config` must be a Qwen3 config")
    if not isinstance(states, list) or not all(type(state) is int and state > 0 for state in states):
        raise ValueError(f"`aux_hidden_state_layer_ids` is {states!r}; it must list states, counted from 1")
    left_out = ("transformer_layer_config", "aux_hidden_state_layer_ids", "auto_map", "sliding_window_non_causal")
    own = {key: x for key, x in settings.items() if x is not None and key not in left_out and "speculators" not in key}
    defaults = {"sample_from_anchor": False, "aux_hidden_stream": "prefix"}
    if settings.get("sliding_window_non_causal"):
        defaults["is_causal"] = False
    named = {"model_type": "qwen3", "architectures": ["DSparkDraftModel"], "target_layer_ids": [x - 1 for x in states]}
    return defaults | layers | own | named
