"""Makes a smaller model of a conversion's output: its first layers alone, or some of each layer's routed experts."""

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..checkpoint.adapter_base import ROUTER
from ..formats.modelslim import bare_name
from .rewriting import Rewrite

_LAYER = re.compile(r"layers\.(\d+)\.")
_EXPERT = re.compile(r"(?<=\.experts\.)\d+(?=\.)")
_BY_LAYER = ("layer_types", "mlp_layer_types", "moe_layer_freq", "n_routed_experts_per_layer")
_FROM_ONE = {"linear_attn_config": ("kda_layers", "full_attn_layers"), "dsa_config": ("dsa_layers",)}
_EXPERT_COUNTS = ("num_experts", "n_routed_experts", "num_local_experts")


@dataclass(frozen=True)
class Cut:
    """Says what a smaller model keeps. Multi-token prediction is dropped, as it learnt the whole model's states."""

    layers: int  # the first so many stay
    experts: Mapping[int, Sequence[int]] = field(default_factory=dict)  # by layer, those that stay, in rising order

    def rewrites(self, whole: Sequence[Rewrite]) -> Iterator[Rewrite]:
        """Yields what is left of a plan. Experts are numbered afresh, and a router keeps their rows."""
        numbers = {layer: {old: new for new, old in enumerate(kept)} for layer, kept in self.experts.items()}
        for rewrite in whole:
            name = bare_name(rewrite.weight.name)
            layer = int(match[1]) if (match := _LAYER.match(name)) else -1
            if layer >= self.layers or name.startswith("mtp."):
                continue
            if layer in numbers and rewrite.weight.expert:
                if (number := numbers[layer].get(rewrite.weight.expert[0])) is not None:
                    renamed = _EXPERT.sub(str(number), rewrite.weight.name)
                    yield replace(rewrite, weight=replace(rewrite.weight, name=renamed))
            elif layer in numbers and ROUTER.fullmatch(name):
                yield replace(rewrite, rows=list(self.experts[layer]))
            else:
                yield rewrite

    def settings(self, whole: Mapping[str, Any]) -> dict[str, Any]:
        """Gives config.json for the smaller model, with the keys that the whole one has."""
        settings = copy.deepcopy(dict(whole))
        text = settings["text_config"] if isinstance(settings.get("text_config"), dict) else settings
        text["num_hidden_layers"] = self.layers
        text |= {key: text[key][: self.layers] for key in _BY_LAYER if isinstance(text.get(key), list)}
        text |= dict.fromkeys(text.keys() & {"num_nextn_predict_layers", "num_mtp_layers"}, 0)
        for name, keys in _FROM_ONE.items():
            if section := text.get(name):
                section |= {key: [layer for layer in section[key] if layer <= self.layers] for key in keys}
        if text.get("per_layer_config"):
            text["per_layer_config"] = {key: x for key, x in text["per_layer_config"].items() if int(key) < self.layers}
        if self.experts:
            most = max(map(len, self.experts.values()))
            text |= dict.fromkeys([key for key in _EXPERT_COUNTS if key in text] or ["n_routed_experts"], most)
            for layer, kept in self.experts.items() if text.get("n_routed_experts_per_layer") else ():
                text["n_routed_experts_per_layer"][layer] = len(kept)
        return settings
