"""`load_state_dict` for the tensors that `save_pretrained` wrote, which is how Trainer resumes full tuning.

Trainer is not strict, and would pass over each tensor whose name on disk is not the model's.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping

from ..formats.base import SHAPE_SUFFIX
from ..formats.stored_tensors import StoredTensor
from .naming import ByModule, StackedMatrix, converted, sort_by_module, stacked_experts


def as_held(model: PreTrainedModel, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """Gives `state` under the model's names.

    A shard may have only some of a stack's experts, so those are copied in now.
    """
    own = model.state_dict()

    def fits(key: str, tensor: Tensor) -> bool:
        return key in own and tensor.shape == own[key].shape and tensor.dtype != torch.float8_e4m3fn

    if not (others := [StoredTensor.held(key, tensor) for key, tensor in state.items() if not fits(key, tensor)]):
        return state
    given = {key: tensor for key, tensor in state.items() if not key.endswith(SHAPE_SUFFIX)}
    mapping = get_model_conversion_mapping(model)
    found = sort_by_module(model, others, mapping)
    model._adapt_stored(found)
    for path, _, matrices in stacked_experts(model):
        for matrix in matrices:
            _fill_stacks(path, matrix, own, found, given)

    dense = [stored for stored in others if ".experts." not in stored.key]
    for name, (tensor, sources) in converted(model, dense, mapping, StoredTensor.read).items():
        for stored in sources:
            given.pop(stored.key, None)
        given[name] = tensor
    names = ((f"{path}.{leaf}", stored) for path, tensors in found.items() for leaf, stored in tensors.items())
    renamed = {name: stored for name, stored in names if name in own}
    for stored in renamed.values():
        given.pop(stored.key, None)
    return given | {name: stored.read() for name, stored in renamed.items()}


def _fill_stacks(
    path: str, matrix: StackedMatrix, own: Mapping[str, Tensor], found: ByModule, given: dict[str, Tensor]
) -> None:
    """Moves the experts' tensors out of `given` and into the model. A stack that got all of them takes their place."""
    for leaf, name in matrix.stacks.items():
        if (stack := own.get(f"{path}.{name}")) is None:
            continue
        filled = 0
        for expert in range(len(stack)):
            for index, part in enumerate(matrix.parts):
                if (stored := found.get(f"{path}.{expert}.{part}", {}).get(leaf)) is not None:
                    rows = stack[expert].chunk(len(matrix.parts))[index]
                    tensor = matrix.format.as_read(leaf, stored.read()) if matrix.format else stored.read()
                    if tensor.shape != rows.shape:
                        raise ValueError(f"{stored.key} is {list(tensor.shape)}, but the model's is {list(rows.shape)}")
                    rows.copy_(tensor)
                    del given[stored.key]
                    filled += 1
        if filled == len(stack) * len(matrix.parts):
            given[f"{path}.{name}"] = stack
