"""Gives a model that is still on the meta device the modules that its checkpoint calls for."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..experts.routed_experts import Experts
from ..formats.base import DiskFormat
from ..formats.packed_linear import PackedLinear
from ..formats.settings import configured_format
from ..formats.stored_tensors import StoredTensor
from .files import Checkpoint
from .naming import ByModule, StackedMatrix, stacked_experts

# The format of matrices that must be alike, from the tensors of each and their number of inputs. None for floats.
_FormatOf = Callable[[Sequence[dict[str, StoredTensor]], int], DiskFormat | None]


def add_rotation(model: Any, checkpoint: Checkpoint) -> None:
    """QuaRot turns the residual stream. The weights absorb that, but for the image features that enter it."""
    config = model.config.get_text_config()
    if not (checkpoint.rotated or config.quarot):
        return
    config.quarot, width = True, config.hidden_size
    for path, module in list(model.named_modules()):
        if path.rpartition(".")[2] == "mm_projector":
            module.rot_proj = nn.Linear(width, width, bias=False, device="meta", dtype=model.dtype)
            module.register_forward_hook(_rotate)


def _rotate(projector: Any, inputs: Any, features: Tensor) -> Tensor:
    return projector.rot_proj(features)


def pack_modules(model: Any, checkpoint: Checkpoint, found: ByModule) -> None:
    """Swaps in a packed module wherever the files hold quantised tensors."""
    if (format_of := format_finder(model, checkpoint)) is None:
        return
    with torch.device("meta"):
        for path, linear in list(model.named_modules()):
            if isinstance(linear, nn.Linear) and (form := format_of([found.get(path, {})], linear.in_features)):
                packed = PackedLinear(linear.in_features, linear.out_features, form)
                packed.bias = linear.bias
                model.set_submodule(path, packed)

        for path, module, matrices in stacked_experts(model):
            count = module.num_experts
            gate_up, down = (format_of(_tensors_of(path, count, one, found), one.inputs) for one in matrices)
            if (gate_up, down) == (matrices[0].format, matrices[1].format):
                continue
            if bool(gate_up) != bool(down):
                raise ValueError(f"{path} has both float and quantised matrices; they must all be one or the other")
            model.set_submodule(path, Experts(count, replace(module.spec, gate_up=gate_up, down=down)).to(model.dtype))


def format_finder(model: Any, checkpoint: Checkpoint) -> _FormatOf | None:
    config = model.config.get_text_config()
    if (description := checkpoint.description) is not None:
        config._quantization = None  # it would be the source's, left behind

        def by_tag(matrices: Sequence[dict[str, StoredTensor]], inputs: int) -> DiskFormat | None:
            names = [next(iter(tensors.values())).key.rpartition(".")[0] for tensors in matrices if tensors]
            return description.format_of(names, _merged(matrices), inputs)

        return by_tag
    if config._quantization is None:
        return None
    announced = configured_format(config._quantization)
    return lambda matrices, inputs: announced.as_stored(_merged(matrices))


def _merged(matrices: Sequence[dict[str, StoredTensor]]) -> dict[str, StoredTensor]:
    """So that a tensor which one expert lacks is reported there, and is not taken for a different format."""
    return {name: stored for tensors in reversed(matrices) for name, stored in tensors.items()}


def _tensors_of(path: str, count: int, matrix: StackedMatrix, found: ByModule) -> list[dict[str, StoredTensor]]:
    if path not in found:
        return [found.get(f"{path}.{expert}.{part}", {}) for expert in range(count) for part in matrix.parts]
    # Saved with `save_original_format=False`, as stacks.
    prefix = "gate_up_" if len(matrix.parts) == 2 else "down_"
    stacks = {name.removeprefix(prefix): stored for name, stored in found[path].items() if name.startswith(prefix)}
    return [{name if name == "weight" else f"weight_{name}": stored for name, stored in stacks.items()}]
