"""What every Kimi K3 model class shares: initialisation, and how the release's tensors differ from the model's."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers import initialization as init
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import PrefixChange

from ...layers.kda import DeltaAttention
from ...layers.moe import Router
from ...layers.weights import Weight
from ...placement.stored_tensors import StoredTensor
from ..loading.checkpoint_model import CheckpointModel
from ..loading.tensor_naming import ByModule

# The text-only classes also read the language model out of a whole checkpoint.
for _name in ("KimiK3TextModel", "KimiK3ForCausalLM"):
    register_checkpoint_conversion_mapping(_name, [PrefixChange(prefix_to_remove="language_model")], overwrite=True)


class KimiK3PreTrainedModel(CheckpointModel, PreTrainedModel):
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
        """`A_log` has a value for each head, and on disk zeros after them."""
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
