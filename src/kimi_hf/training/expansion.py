"""Turns quantised weights into floating-point ones, which full fine-tuning can update, and experts back into MXFP4."""

from dataclasses import replace

import torch
from torch import nn
from transformers import PreTrainedModel

from ..checkpoint.remote_code import class_for
from ..experts.routed_experts import Experts
from ..experts.spec import MATRICES, entries_of, read_matrix, write_matrix
from ..formats.merging import before_tuning, merge_quantized
from ..formats.mxfp4 import Mxfp4
from ..formats.packed_linear import PackedLinear, PackedModule
from ..ops.packed_products import GROUP_SIZE
from ..upstream.transformers_internals import meshes_of


@torch.no_grad()
def expand_experts(model: PreTrainedModel) -> None:
    """Replaces quantised experts, and any quantised linear layers, by trainable ones in the model's type."""
    _check_in_memory(model, "Expand", "bf16")
    experts, packed_module = class_for(model, Experts), class_for(model, PackedModule)
    # By name, so that each packed module is freed as soon as it has been replaced.
    for path in [path for path, x in model.named_modules() if isinstance(x, packed_module) and x.packed_names]:
        packed = model.get_submodule(path)
        expanded = _float_experts(packed, model) if isinstance(packed, experts) else _float_linear(packed, model)
        model.set_submodule(path, expanded.train(packed.training))


@torch.no_grad()
def pack_experts(model: PreTrainedModel) -> None:
    """Rounds floating-point routed experts to MXFP4, the release's format. An update from tuning is kept."""
    _check_in_memory(model, "Pack", "mxfp4")
    if model.is_quantized:
        raise ValueError("This model is quantised already. To change its format, call `expand_experts` first")
    form, experts = class_for(model, Mxfp4)(), class_for(model, Experts)
    inside = set(model.get_decoder().modules())
    paths = [path for path, module in model.named_modules() if isinstance(module, experts) and module in inside]
    if any(size % GROUP_SIZE for path in paths for size in model.get_submodule(path).spec.features("down")):
        raise ValueError(f"MXFP4 needs experts whose widths are multiples of {GROUP_SIZE}")
    for path in paths:
        floats = model.get_submodule(path)
        with torch.device(next(floats.parameters()).device):
            packed = experts(floats.num_experts, replace(floats.spec, gate_up=form, down=form))
        for source, target in zip(entries_of(floats.stacks), entries_of(packed.stacks), strict=True):
            for matrix in MATRICES:
                weight = read_matrix(floats.spec, source, matrix, torch.float32)
                base = before_tuning(weight, [form], model.dtype)
                tensors = form.quantize(base)
                if base is not weight:
                    tensors = merge_quantized(form, tensors, base, weight)[0]
                write_matrix(packed.spec, target, matrix, tensors)
        packed.kernels_enabled = floats.kernels_enabled
        model.set_submodule(path, packed.train(floats.training))
    model.config.get_text_config()._quantization = form.settings()


def _check_in_memory(model: PreTrainedModel, verb: str, target: str) -> None:
    if hasattr(model, "peft_config"):
        raise ValueError(f"{verb} the experts before adding adapters, or after merging them")
    experts = class_for(model, Experts)
    offloaded = any(isinstance(module, experts) and module.hot for module in model.modules())
    if offloaded or meshes_of(model) is not None or any(weight.is_meta for weight in model.parameters()):
        raise ValueError(
            f"Experts that are offloaded or shared between processes cannot be {verb.lower()}ed in memory. "
            f"Run `kimi-hf convert --to {target}`, and load its output"
        )


def _float_experts(packed: Experts, model: PreTrainedModel) -> nn.Module:
    with torch.device("meta"):
        experts = type(packed)(packed.num_experts, replace(packed.spec, gate_up=None, down=None)).to(model.dtype)
    experts.to_empty(device=next(packed.parameters()).device).kernels_enabled = packed.kernels_enabled
    for source, target in zip(entries_of(packed.stacks), entries_of(experts.stacks), strict=True):
        for matrix in MATRICES:
            write_matrix(
                experts.spec, target, matrix, {"weight": read_matrix(packed.spec, source, matrix, model.dtype)}
            )
    return experts


def _float_linear(packed: PackedLinear, model: PreTrainedModel) -> nn.Module:
    linear = nn.Linear(packed.in_features, packed.out_features, bias=False, device="meta")
    linear.weight, linear.bias = nn.Parameter(packed.expanded(model.dtype)), packed.bias  # type: ignore[assignment]
    return linear
