"""LoRA on routed experts and on quantised layers. PEFT is imported on first use, since it is optional and slow."""

import copy
import os
from typing import TYPE_CHECKING, Any

import torch
from accelerate.utils import has_offloaded_params
from torch import nn

from ..layers.sorted_experts import MATRICES, ExpertMatrix
from ..quantization.packed_linear import PackedLinear

if TYPE_CHECKING:
    from peft import LoraConfig, PeftModel


def prepare_lora(model: nn.Module, config: "LoraConfig", routed_experts: bool = True) -> "LoraConfig":
    """A copy of `config` with which PEFT can adapt this model's routed experts and quantised linear layers.

    With `routed_experts`, their matrices `w1`, `w2` and `w3` join the targets. "all-linear" includes quantised layers.
    """
    from peft import LoraConfig

    from .lora_layers import ExpertLora, PackedLinearLora

    if not isinstance(config, LoraConfig):
        raise TypeError(f"`config` must be a peft.LoraConfig, not {type(config).__name__}")
    config = copy.deepcopy(config)
    config._register_custom_module({ExpertMatrix: ExpertLora, PackedLinear: PackedLinearLora})
    if config.target_modules == "all-linear":
        config.target_modules = _linear_layers(model)
    if _bind_expert_matrices(model) and routed_experts:
        if isinstance(config.target_modules, str):
            config.target_modules = rf"(?:{config.target_modules})|.*\.experts\.(?:{'|'.join(MATRICES)})"
        else:
            config.target_modules = {*(config.target_modules or ()), *MATRICES}
    return config


def load_adapter(model: nn.Module, path: str | os.PathLike[str], **kwargs: Any) -> "PeftModel":
    """`PeftModel.from_pretrained`, for adapters that needed `prepare_lora` and for any other LoRA."""
    from peft import LoraConfig, PeftModel

    config = prepare_lora(model, LoraConfig.from_pretrained(str(path)), routed_experts=False)
    return PeftModel.from_pretrained(model, str(path), config=config, **{"strict_adapter_check": "error"} | kwargs)


def _linear_layers(model: Any) -> set[str]:
    head = model.get_output_embeddings()
    return {
        name.removesuffix(".base_layer")
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | PackedLinear) and module is not head and ".lora_" not in name
    }


def _bind_expert_matrices(model: nn.Module) -> bool:
    """Tells each matrix whose it is, and where its adapters go. Returns whether the model has any."""
    bound = False
    for name, matrix in model.named_modules():
        if isinstance(matrix, ExpertMatrix):
            experts = name.removesuffix(".base_layer").rpartition(".")[0]
            # PEFT puts adapters where `weight` is. Offloaded experts have no device of their own, but their router has.
            router: Any = model.get_submodule(experts.rpartition(".")[0]).gate
            device = router._hf_hook.execution_device if has_offloaded_params(router) else router.weight.device
            anchor = torch.empty(0, dtype=router.weight.dtype, device=device)
            vars(matrix).update(experts=model.get_submodule(experts), weight=anchor)  # not as a child, nor a buffer
            bound = True
    return bound
