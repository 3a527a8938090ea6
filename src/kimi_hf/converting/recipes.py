"""Which weights each target quantises, and how. The rest are bfloat16."""

import re

import torch
from transformers import PreTrainedModel

from ..formats.base import DiskFormat
from ..formats.modelslim import W4A8Dynamic, W8A8Dynamic, W8A8Static
from ..formats.mxfp4 import Mxfp4
from ..ops.packed_products import GROUP_SIZE
from ..upstream.methods import Model
from .source_weights import SourceWeight

TARGETS = ("bf16", "mxfp4", "w4a8")


def _in_decoder(*modules: str) -> re.Pattern[str]:
    return re.compile(rf"(?:language_model\.)?(?:model\.)?layers\.\d+\.(?:{'|'.join(modules)})\.weight")


_ROUTED = _in_decoder(r"\w+\.experts\.\d+\.\w+")
# What has 8 bits in ModelSlim's published recipes. K3 takes K3.1's, since SGLang has no 4-bit linear layer for its
# shared experts. Dots3-Note takes K2.5's.
_PROJECTIONS, _MLA = r"(?:gate|up|down)_proj", r"self_attn\.(?:q_proj|q_a_proj|q_b_proj|kv_a_proj_with_mqa)"
_K3_EIGHT_BIT = _in_decoder(
    _MLA,
    r"self_attn\.(?:[kv]_proj|indexer\.wq_b)",
    rf"(?:mlp|block_sparse_moe\.shared_experts)\.{_PROJECTIONS}",
    r"block_sparse_moe\.routed_expert_(?:down|up)_proj",
)
_K25_EIGHT_BIT = _in_decoder(_MLA, r"self_attn\.o_proj", rf"mlp\.(?:shared_experts\.)?{_PROJECTIONS}")
_INPUT_RUNS = 16  # engines split a down projection along its inputs, so its `scale_bias` has a column for each run


def target_format(target: str, model: PreTrainedModel, weight: SourceWeight) -> DiskFormat | None:
    if target == "bf16":
        return None
    routed = _ROUTED.fullmatch(weight.name)
    if target == "mxfp4":
        return _fitting(Mxfp4(), weight, 1, GROUP_SIZE) if routed else None

    k3 = model.config.model_type.startswith("kimi_k3")
    if routed:
        runs = _INPUT_RUNS if weight.name.endswith((".w2.weight", ".down_proj.weight")) else 1
        return _fitting(W4A8Dynamic(bias_columns=runs), weight, 2, runs)
    if not (_K3_EIGHT_BIT if k3 else _K25_EIGHT_BIT).fullmatch(weight.name):
        return None
    # K2.5's recipe calibrates its attention. That is kept where the source has it, in the form that every engine reads.
    if isinstance(form := weight.format, W8A8Static) and form.tag == "W8A8":
        return form if weight.tensors["deq_scale"].dtype == torch.float32 else W8A8Dynamic()
    return W8A8Dynamic()


def float_type(model: PreTrainedModel, weight: SourceWeight) -> torch.dtype:
    """Gives the type of a weight that is not quantised. What a bfloat16 model holds in float32 stays as stored."""
    stored = weight.tensors["weight"].dtype if weight.format is None else torch.bfloat16
    exact = any(pattern in weight.own_name for pattern in Model.dtype_plan.of(model)(torch.bfloat16))
    return stored if exact or not stored.is_floating_point else torch.bfloat16


def _fitting(form: DiskFormat, weight: SourceWeight, outputs: int, inputs: int) -> DiskFormat:
    if weight.shape[0] % outputs or weight.shape[1] % inputs:
        raise ValueError(f"{weight.name} is {list(weight.shape)}, but {form} needs multiples of {[outputs, inputs]}")
    return form
