"""How a checkpoint's tensor names correspond to the model's, by transformers' conversion mapping."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    apply_renamings,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from ..experts.routed_experts import Experts
from ..formats.base import DiskFormat
from ..formats.stored_tensors import StoredTensor

# By the path of a module, or of one expert's matrix, and then by the last part of the name.
ByModule = dict[str, dict[str, StoredTensor]]

_EXPERT = re.compile(r"(.*\.experts)\.(\d+\.\w+)\.(\w+)")
_LAYER = re.compile(r"(?:(?:language_)?model\.)*layers\.(\d+)\.(\w+)")
_PREDICTOR = re.compile(r"(?:(?:language_)?model\.)*mtp\.")
_PREDICTORS_OWN = ("eh_proj", "enorm", "hnorm", "shared_head")


def sort_by_module(model: PreTrainedModel, tensors: Iterable[StoredTensor], mapping: list[Any]) -> ByModule:
    mapping = copy.deepcopy(mapping)  # its entries remember what they have matched
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    modules, base = dict(model.named_modules(remove_duplicate=False)), f"{model.base_model_prefix}."

    def rename(key: str) -> tuple[str, str]:
        path, _, leaf = apply_renamings(key, renamings).rpartition(".")
        owner = next((name for name in (path.removeprefix(base), base + path, path) if name in modules), None)
        return (owner, leaf) if owner is not None else tuple(key.rpartition(".")[::2])  # type: ignore[return-value]

    @cache  # K3 has up to a million tensors, but only 92 such paths
    def rename_experts(path: str) -> str:
        return rename(f"{path}.down_proj")[0]

    found: ByModule = defaultdict(dict)

    def put(path: str, leaf: str, stored: StoredTensor) -> None:
        if (other := found[path].setdefault(leaf, stored)) is not stored:
            raise ValueError(f"The checkpoint has both {other.key} and {stored.key}, which are one tensor")

    dense = []
    for stored in tensors:
        if match := _EXPERT.fullmatch(stored.key):
            put(f"{rename_experts(match[1])}.{match[2]}", match[3], stored)
        else:
            dense.append(stored)
    for stored in sorted(dense, key=lambda stored: dot_natural_key(stored.key)):  # some renamings depend on the order
        put(*rename(stored.key), stored)
    return dict(found)


def converted(
    model: PreTrainedModel, tensors: Iterable[StoredTensor], mapping: list[Any], read: Callable[[StoredTensor], Tensor]
) -> dict[str, tuple[Tensor, list[StoredTensor]]]:
    """Gives what the mapping's converters make of the tensors that they take. Each result comes with its sources."""
    mapping, own = copy.deepcopy(mapping), model.state_dict()
    renamings = [entry for entry in mapping if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in mapping if isinstance(entry, WeightConverter)]
    jobs: dict[str, tuple[Any, list[StoredTensor]]] = {}
    for stored in sorted(tensors, key=lambda stored: dot_natural_key(stored.key)) if converters else ():
        target, pattern = rename_source_key(stored.key, renamings, converters, model.base_model_prefix, own)
        if pattern is not None and target in own:
            converter = next(entry for entry in converters if pattern in entry.source_patterns)
            job, sources = jobs.setdefault(target, (copy.deepcopy(converter), []))
            job.add_tensor(target, stored.key, pattern, read(stored))
            sources.append(stored)

    results = {}
    for target, (job, sources) in jobs.items():
        try:
            made = job.convert(target, model=model, config=model.config)
        except (RuntimeError, ValueError, KeyError) as error:
            raise ValueError(f"{sources[0].key} is {list(sources[0].shape)}, which contradicts the config") from error
        for name, tensor in made.items():
            results[name] = tensor[0] if isinstance(tensor, list) else tensor, sources
    return results


def names_on_disk(model: PreTrainedModel, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """Gives the name under which each of these tensors is saved. One that is saved fused with others has none."""
    probes = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    saved = {id(probe): name for name, probe in revert_weight_conversion(model, dict(probes)).items()}
    return {name: saved[id(probe)] for name, probe in probes.items() if id(probe) in saved}  # renaming keeps identity


def experts_on_disk(model: PreTrainedModel, path: str) -> str:
    """Gives the saved name of a module of experts. The mapping renames tensors, so a made-up one reveals it."""
    return names_on_disk(model, {f"{path}.0": (0,)})[f"{path}.0"].removesuffix(".0")


def skipped_keys(model: PreTrainedModel, tensors: Mapping[str, StoredTensor]) -> Callable[[str], bool]:
    """Tells the tensors that a model has no use for: other classes' parts, and multi-token prediction's layers.

    Those follow the decoder's. Any other layer beyond the config's count means that the config is wrong.
    """
    config = model.config.get_text_config()
    layers, declared = config.num_hidden_layers, getattr(config, "num_nextn_predict_layers", None) or 0
    predictors = set(range(layers, layers + declared))
    for key in tensors:
        if (match := _LAYER.match(key)) and match[2] in _PREDICTORS_OWN:
            predictors.add(int(match[1]))
        elif _PREDICTOR.match(key):
            predictors.add(layers)
    patterns = [_PREDICTOR.pattern, *(model._keys_to_ignore_on_load_unexpected or ())]
    ignored = re.compile("|".join(f"(?:{pattern})" for pattern in patterns))

    def skipped(key: str) -> bool:
        return bool(ignored.search(key) or ((match := _LAYER.match(key)) and int(match[1]) in predictors))

    return skipped


@dataclass(frozen=True)
class StackedMatrix:
    parts: tuple[str, ...]  # the matrices of one expert that fill its entry in a stack, in order
    outputs: int  # of each part
    inputs: int
    format: DiskFormat | None
    stacks: dict[str, str]  # the parameter that holds each of a part's tensors


def stacked_experts(model: PreTrainedModel) -> Iterator[tuple[str, Experts, tuple[StackedMatrix, StackedMatrix]]]:
    """Gives each module of experts, whether packed, float or offloaded, with its path and its two matrices."""
    for path, module in list(model.named_modules()):
        if isinstance(module, Experts):
            yield path, module, _matrices(module.spec, *model._expert_names(path))


def _matrices(spec: Any, gate: str, up: str, down: str) -> tuple[StackedMatrix, StackedMatrix]:
    def matrix(name: str, parts: tuple[str, ...]) -> StackedMatrix:
        outputs, inputs = spec.features(name)
        return StackedMatrix(parts, outputs, inputs, spec.format_of(name), spec.stack_names(name))

    return matrix("gate_up", (gate, up)), matrix("down", (down,))
