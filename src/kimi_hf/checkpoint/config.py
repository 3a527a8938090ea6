"""What the configs of every family share: quantisation, refusals, and saving with their code."""

import os
import re
from collections.abc import Sequence
from typing import Any, ClassVar

from transformers.utils import CONFIG_NAME

from ..formats.base import ConfiguredFormat
from ..formats.settings import configured_format
from ..upstream.methods import Config, Stock
from .json_files import read_json_object
from .numbers import check_numbers
from .origin import write_origin
from .remote_code import unlink_links, write_remote_code

# Each can name a kernel on the Hub, which transformers would download and run. It ignores their private twins.
_CODE_CHOICES = ("attn_implementation", "experts_implementation", "fusion_config", "kernel_config")
# Sparse attention added to a dense model. It leaves short prompts as they were, so no quick trial would show the fault.
# So these are refused by the configs that do not declare them, like a count of experts for each layer.
_UNLESS_DECLARED: dict[str, tuple[Any, ...]] = {"dsa_config": (None,), "n_routed_experts_per_layer": (None,)}
# The same goes for these, in the families that have no such settings.
DENSE_ATTENTION: dict[str, tuple[Any, ...]] = dict.fromkeys(("sliding_window", "index_topk"), (None,))

_TRANSFORMERS_OWN = ("output_router_logits", "per_layer_config", "ignore_index")
# A key that this code does not read is refused if it has one of these words, and a value other than null, false or 0.
_ARCHITECTURE = re.compile(
    r"(^|_)(act|activation|alibi|attention|attn|bias|cap|clamp|clip|conv|dim|embedding|experts?|gated?|gating|geglu|"
    r"groups?|heads?|index|indexer|kda|layers?|limit|logits?|mla|mlp|moe|multiplier|mup|norm|layernorm|qk|rank|"
    r"residual|rope|rotary|routed|router|routing|scale|scaling|scoring|sinks?|situ|softcap|softcapping|sparse|swiglu|"
    r"topk|window)(_|$)"
)
# Those that have such a word, and change no result: they concern training, generation or layers that are skipped.
_HARMLESS = re.compile(r"_|.*(aux_loss|z_loss|_dropout|nextn|mtp|beam_groups|cross_attention|_token_(id|index)$)")


class CheckpointConfig:
    """What every family's config shares. It goes before a `PreTrainedConfig` among the bases."""

    # Keys that select an architecture, with the values that this code computes. Any other value is refused.
    _implemented: ClassVar[dict[str, tuple[Any, ...]]] = {}

    # Other keys for settings that it has, which must then agree; and keys that it reads without a field for them.
    _synonyms: ClassVar[dict[str, str]] = {}
    _also_read: ClassVar[tuple[str, ...] | None] = None  # None if its keys are transformers' own to judge

    # These are not fields, so each is saved only where it has been set.
    quarot: ClassVar[bool] = False  # whether the residual stream is rotated
    merged_adapters: ClassVar[Sequence[str]] = ()  # their digests, by which loading one again is refused
    transformers_weights: ClassVar[str | None] = None  # lets `from_pretrained` take it as an argument
    load_plan: ClassVar[Any] = None  # the one argument that `from_pretrained` hands on to the loading of weights
    _quantization: ClassVar[Any] = None

    def __post_init__(self: Any, **kwargs: Any) -> None:
        # Left under its own key, this would have transformers expand every expert.
        settings = kwargs.pop("quantization_config") if isinstance(kwargs.get("quantization_config"), dict) else None
        super().__post_init__(**kwargs)  # type: ignore[misc]
        # Releases keep the settings at the top or in `text_config`. Tools that have saved them again do both.
        if settings:
            configured_format(settings)
            text = self.get_text_config()
            text._quantization = text._quantization or settings
        self.check()

    @property
    def _expert_format(self) -> ConfiguredFormat | None:
        """Gives the format in which to build routed experts. Loading then fits each layer to its files."""
        return None if self._quantization is None else configured_format(self._quantization)

    def check(self) -> None:
        """Raises ValueError, naming the key, for a config that would not run as its authors meant."""
        absent = {key: values for key, values in _UNLESS_DECLARED.items() if not hasattr(type(self), key)}
        for key, values in (absent | self._implemented).items():
            if (value := getattr(self, key, values[0])) not in values:
                raise ValueError(f"`{key}` is {value!r}; kimi-hf implements {' or '.join(map(repr, values))}")
        self._check_other_keys()
        check_numbers(self)
        pad, vocab_size = getattr(self, "pad_token_id", None), getattr(self, "vocab_size", None)
        if pad is not None and vocab_size is not None and not -vocab_size <= pad < vocab_size:
            raise ValueError(f"`pad_token_id` is {pad}, outside the `vocab_size` of {vocab_size}")

    def _check_other_keys(self: Any) -> None:
        if self._also_read is None:
            return
        known = {*self._implemented, *self._also_read, *self.attribute_map, *_TRANSFORMERS_OWN}
        for key, value in vars(self).items():
            if key in self._synonyms:
                if value is not None and value != getattr(self, own := self._synonyms[key]):
                    raise ValueError(
                        f"`{key}` is {value!r}, but the model reads `{own}`, which is {getattr(self, own)!r}"
                    )
            elif key not in known and not hasattr(type(self), key) and _changes_results(key, value):
                raise ValueError(f"`{key}` is {value!r}; kimi-hf does not implement it")

    def _check_routing(self: Any, experts_key: str, chosen_key: str, groups_key: str, experts: int = 0) -> None:
        """Refuses routing that cannot work.

        The families differ in what they call these settings. `experts` is one layer's, where layers differ.
        """
        experts, groups = experts or getattr(self, experts_key), getattr(self, groups_key) or 1
        if experts % groups:
            raise ValueError(f"`{groups_key}` ({groups}) must divide `{experts_key}` ({experts})")
        if getattr(self, chosen_key) > (eligible := experts // groups * min(groups, self.topk_group or groups)):
            raise ValueError(f"`{chosen_key}` exceeds the {eligible} experts that a token can choose from")

    def to_dict(self) -> dict[str, Any]:
        settings = super().to_dict()  # type: ignore[misc]
        for argument in ("transformers_weights", "load_plan"):
            settings.pop(argument, None)
        if quantization := settings.pop("_quantization", None):
            settings["quantization_config"] = quantization
        return settings

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Drops a checkpoint's choice of kernels, which only the caller may make."""
        return super().from_dict(_without_code_choices(config_dict), **kwargs)  # type: ignore[misc]

    @Config.read_file.on_class
    def _read_as_users_save_it(cls: Any, stock: Stock, json_file: str | os.PathLike[str]) -> dict[str, Any]:
        return Config.decode_floats.of(cls)(read_json_object(json_file))

    def save_pretrained(self, save_directory: str | os.PathLike[str], push_to_hub: bool = False, **kwargs: Any) -> None:
        unlink_links(save_directory, [CONFIG_NAME])
        self.auto_map: dict[str, str] = getattr(self, "auto_map", {}) | {
            "AutoConfig": write_remote_code(type(self), save_directory)
        }
        write_origin(self.name_or_path, save_directory)  # type: ignore[attr-defined]
        super().save_pretrained(save_directory, push_to_hub, **kwargs)  # type: ignore[misc]

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoConfig") -> None:
        """Does nothing, since `save_pretrained` always writes the code. transformers' copying would follow links."""


def _changes_results(key: str, value: Any) -> bool:
    neutral = not value or (value == 1 and key.endswith(("_scale", "_multiplier")))
    return not neutral and _ARCHITECTURE.search(key) is not None and not _HARMLESS.match(key)


def _without_code_choices(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: _without_code_choices(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in _CODE_CHOICES
    }
