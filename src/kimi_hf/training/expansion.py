"""Turns quantised weights into floating-point ones, which full fine-tuning can update."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn

from ..checkpoint.remote_code import class_for
from ..experts.routed_experts import Experts
from ..experts.spec import MATRICES, entries_of, read_matrix, write_matrix
from ..formats.packed_linear import PackedLinear, PackedModule
from ..upstream.transformers_internals import meshes_of


@torch.no_grad()
def expand_experts(model: Any) -> None:
    """Replace quantised experts, and any quantised linear layers, by trainable ones in the model's type."""
    if hasattr(model, "peft_config"):
        raise ValueError("Expand the experts before adding adapters, or after merging them")
    experts, packed_module = class_for(model, Experts), class_for(model, PackedModule)
    offloaded = any(isinstance(module, experts) and module.hot for module in model.modules())
    if offloaded or meshes_of(model) is not None or any(weight.is_meta for weight in model.parameters()):
        raise ValueError(
            "Experts that are offloaded or shared between processes cannot be expanded in memory. "
            "Run `kimi-hf convert --to bf16`, and load its output"
        )
    # By name, so that each packed module is freed as soon as it has been replaced.
    for path in [path for path, x in model.named_modules() if isinstance(x, packed_module) and x.packed_names]:
        packed = model.get_submodule(path)
        expanded = _float_experts(packed, model) if isinstance(packed, experts) else _float_linear(packed, model)
        model.set_submodule(path, expanded.train(packed.training))


def _float_experts(packed: Experts, model: Any) -> nn.Module:
    with torch.device("meta"):
        experts = type(packed)(packed.num_experts, replace(packed.spec, gate_up=None, down=None)).to(model.dtype)
    experts.to_empty(device=next(packed.parameters()).device).kernels_enabled = packed.kernels_enabled
    for source, target in zip(entries_of(packed.stacks), entries_of(experts.stacks), strict=True):
        for matrix in MATRICES:
            write_matrix(
                experts.spec, target, matrix, {"weight": read_matrix(packed.spec, source, matrix, model.dtype)}
            )
    return experts


def _float_linear(packed: PackedLinear, model: Any) -> nn.Module:
    linear = nn.Linear(packed.in_features, packed.out_features, bias=False, device="meta")
    linear.weight, linear.bias = nn.Parameter(packed.expanded(model.dtype)), packed.bias  # type: ignore[assignment]
    return linear
