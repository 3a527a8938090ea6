"""A checkpoint as a list of weights under the release's names, whatever their format. Nothing is read yet."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import dot_natural_key, revert_weight_conversion

from ..checkpoint.files import Checkpoint, read_headers
from ..checkpoint.load import format_finder
from ..checkpoint.naming import ByModule, experts_on_disk, names_on_disk, sort_by_module, stacked_experts
from ..checkpoint.verify import where
from ..experts.spec import MATRICES
from ..formats.base import DiskFormat
from ..formats.packed_linear import PackedLinear
from ..formats.stored_tensors import StoredTensor
from ..ops.packed_products import matrix_shape


@dataclass(frozen=True, slots=True)
class SourceWeight:
    name: str  # that the release gives it, or would if it were in floating point
    own_name: str  # in the model. An expert's matrix goes by its stack of adapters, as in `experts.w1.weight`.
    shape: tuple[int, ...]
    tensors: Mapping[str, StoredTensor]  # by their names in the format; a float's is "weight"
    format: DiskFormat | None = None
    expert: tuple[int, int] | None = None  # which, and of how many
    parts: Mapping[str, Tensor] = field(default_factory=dict)  # where the model splits it: each part's rows


def list_weights(model: PreTrainedModel, checkpoint: Checkpoint) -> list[SourceWeight]:
    """Lists all weights, with those that the model skips and serving engines read: multi-token prediction's layers."""
    description = checkpoint.description
    kept = [x for x in checkpoint.tensors.values() if not (description and description.is_for_cache(x.key))]
    found = sort_by_module(model, kept, get_model_conversion_mapping(model))
    names, fused = _release_names(model)
    group = partial(_grouped, format_finder(model, checkpoint))

    weights = list(_expert_weights(model, found, group))
    weights += _fused_weights(model, found, fused)
    for path, tensors in found.items():
        for leaf, weight in group(tensors):
            own = f"{path}.{leaf}"
            weights.append(replace(weight, name=names.get(own, weight.name), own_name=own))
    return sorted(weights, key=lambda weight: dot_natural_key(weight.name))


def _grouped(format_of: Any, tensors: dict[str, StoredTensor]) -> Iterator[tuple[str, SourceWeight]]:
    """Yields one module's weights under their stored names, each with the last part of its name."""
    codes, others = tensors.get("weight_packed") or tensors.get("weight"), dict(tensors)
    if format_of and codes and len(codes.shape) == 2 and (form := format_of([tensors], codes.shape[1])):
        name = f"{codes.key.rpartition('.')[0]}.weight"
        shape = matrix_shape(torch.empty(codes.shape, device="meta"), form.coding)
        for leaf, (size, dtype) in (layout := form.layout(*shape)).items():  # loading never checks the layers it skips
            stored = others.pop(leaf, None)
            if stored is None or (stored.shape, stored.dtype) != (size, form.disk_type(leaf, dtype)):
                raise ValueError(f"{name}{where(codes)} is {form}, but its `{leaf}` is missing or does not fit")
        yield "weight", SourceWeight(name, name, shape, {leaf: tensors[leaf] for leaf in layout}, form)
        others = {leaf: stored for leaf, stored in others.items() if leaf not in form.constants(0, 0)} if others else {}
    for leaf, stored in others.items():
        yield leaf, SourceWeight(stored.key, stored.key, stored.shape, {"weight": stored})


def _release_names(model: PreTrainedModel) -> tuple[dict[str, str], dict[str, tuple[int, ...]]]:
    """Gives the release's name for each of the model's, and the shapes of the tensors that it stores only fused."""
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items() if ".experts." not in name}
    for path, module in model.named_modules():
        if isinstance(module, PackedLinear):
            shapes[f"{path}.weight"] = module.out_features, module.in_features
    names = names_on_disk(model, shapes)
    return names, {name: shape for name, shape in shapes.items() if name not in names}


def _expert_weights(model: PreTrainedModel, found: ByModule, group: Any) -> Iterator[SourceWeight]:
    """Yields the routed experts' matrices, and takes them out of `found`."""
    for path, module, matrices in stacked_experts(model):
        count, stacks = module.num_experts, found.pop(path, None)
        on_disk, roles = experts_on_disk(model, path), iter(MATRICES)
        if stacks:  # saved with `save_original_format=False`. Only a mapped file gives part of a tensor cheaply.
            stacks = {name: read_headers(Path(str(x.file)))[x.key] for name, x in stacks.items()}
        for matrix in matrices:
            for index, (part, role) in enumerate(zip(matrix.parts, roles, strict=False)):
                for expert in range(count):
                    if stacks:
                        place = expert, index, len(matrix.parts)
                        tensors = {leaf: _part_of(stacks[stack], *place) for leaf, stack in matrix.stacks.items()}
                    else:
                        tensors = found.pop(f"{path}.{expert}.{part}")
                    for leaf, weight in group(tensors):
                        name, own = f"{on_disk}.{expert}.{part}.{leaf}", f"{path}.{role}.{leaf}"
                        yield replace(weight, name=name, own_name=own, expert=(expert, count))


def _part_of(stack: StoredTensor, expert: int, index: int, parts: int) -> StoredTensor:
    shape = stack.shape[1] // parts, *stack.shape[2:]
    return _deferred(stack, shape, lambda: stack.read()[expert].chunk(parts)[index].clone())


def _fused_weights(
    model: PreTrainedModel, found: ByModule, shapes: Mapping[str, tuple[int, ...]]
) -> Iterator[SourceWeight]:
    """Yields the weights that a release stores fused, and takes them out of `found`.

    K2.5's tower stores q, k and v as one matrix, with the rows in another order.
    """
    if not shapes:
        return
    groups, places = defaultdict(list), {x.key: (path, leaf) for path in found for leaf, x in found[path].items()}
    for name in shapes:
        parent, _, leaf = name.rsplit(".", 2)
        groups[parent, leaf].append(name)
    for members in groups.values():
        sizes = [shapes[name][0] for name in members]
        numbers = torch.arange(sum(sizes)).view(-1, *[1] * (len(shapes[members[0]]) - 1)).split(sizes)
        ((name, order),) = revert_weight_conversion(model, dict(zip(members, numbers, strict=True))).items()
        order, shape = order.flatten(), (sum(sizes), *shapes[members[0]][1:])
        if name in places:
            stored = found[places[name][0]].pop(places[name][1])
        else:
            apart = [found[path].pop(leaf) for path, _, leaf in (member.rpartition(".") for member in members)]
            stored = _deferred(apart[0], shape, partial(_fuse, apart, order))
        parts = dict(zip(members, order.argsort().split(sizes), strict=True))
        yield SourceWeight(name, name, shape, {"weight": stored}, parts=parts)


def _fuse(parts: list[StoredTensor], order: Tensor) -> Tensor:
    return torch.cat([part.read() for part in parts])[order]


def _deferred(like: StoredTensor, shape: tuple[int, ...], read: Callable[[], Tensor]) -> StoredTensor:
    return replace(like, shape=shape, source=SimpleNamespace(get_tensor=lambda _: read()))
