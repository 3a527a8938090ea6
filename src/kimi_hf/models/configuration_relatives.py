"""What the text configs of K3's relatives share. They use DeepSeek-V3's keys, and our layers read K3's."""

from typing import Any

from ..checkpoint.config import CheckpointConfig
from ..ops.moe import ACTIVATIONS


def _alias(key: str) -> property:
    return property(lambda config: getattr(config, key))


class RelativeTextConfig(CheckpointConfig):
    """Gives a relative's text config K3's keys, none of which is saved. It goes before the native base class."""

    _implemented = {
        "hidden_act": tuple(ACTIVATIONS),
        "attention_bias": (False,),
        "attention_dropout": (0,),
        "scoring_func": ("sigmoid", "noaux_tc"),  # the second is a name for sigmoid scores with a correction bias
        "topk_method": ("noaux_tc",),
    }

    num_experts = _alias("n_routed_experts")
    num_experts_per_token = _alias("num_experts_per_tok")
    num_expert_group = _alias("n_group")
    moe_renormalize = _alias("norm_topk_prob")
    moe_router_activation_func = "sigmoid"
    num_shared_experts = None  # the decoder layer adds them, since their width is a setting of its own in Dots3-Note
    activation_situ_beta = activation_situ_linear_beta = routed_expert_hidden_size = None
    latent_moe_use_norm = mla_use_output_gate = False

    def check(self: Any) -> None:
        super().check()
        self._check_routing("n_routed_experts", "num_experts_per_tok", "n_group")
        for key in ("layer_types", "mlp_layer_types"):
            if (kinds := getattr(self, key, None)) is not None and len(kinds) < self.num_hidden_layers:
                raise ValueError(f"`{key}` names {len(kinds)} of the {self.num_hidden_layers} layers")
        if self.num_experts_per_tok == 1 and self.norm_topk_prob:
            raise ValueError("With `num_experts_per_tok` 1, `norm_topk_prob` would make each weight 1: set it to false")
