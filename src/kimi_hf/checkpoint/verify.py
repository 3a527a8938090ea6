"""Compares a checkpoint's headers with the model, before any weight is read.

Left to itself, transformers fills a missing tensor with random values and carries on.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..formats.base import FLOAT_TYPES, SHAPE_SUFFIX, DiskFormat
from ..formats.modelslim import scale_products
from ..formats.packed_linear import PackedLinear
from ..formats.stored_tensors import Stored, StoredStack, StoredTensor
from .files import Checkpoint
from .naming import ByModule, StackedMatrix, converted, skipped_keys, stacked_experts

_SHOWN = 5


@dataclass
class Match:
    """Where the model's tensors are in a checkpoint."""

    stored: dict[str, Stored] = field(default_factory=dict)  # by the model's names
    sources: dict[str, dict[str, Stored]] = field(default_factory=dict)  # of each, by the keys that the loader takes
    unread: list[StoredTensor] = field(default_factory=list)  # such as the layers for multi-token prediction


def match_checkpoint(
    model: PreTrainedModel,
    checkpoint: Checkpoint,
    found: ByModule,
    mapping: list[Any],
    check_shapes: bool = True,
    all_offsets: bool = True,
) -> Match:
    """Pairs the model's tensors with the checkpoint's, which are `found` by module, and changes neither.

    Raises ValueError unless the files hold each of the model's tensors once, in its shape, and nothing else.
    Without `all_offsets`, only those of each layer's first expert are read: K3's come to gigabytes.
    """
    pairing, own = _Pairing(found, check_shapes, all_offsets), model.state_dict()
    for path, _, matrices in stacked_experts(model):
        for matrix in matrices:
            stacks = {tensor: own.pop(f"{path}.{stack}") for tensor, stack in matrix.stacks.items()}
            pairing.pair_experts(path, matrix, stacks)

    dense = [stored for stored in pairing.left() if ".experts." not in stored.key]
    made = converted(model, dense, mapping, lambda stored: torch.empty(stored.shape, dtype=stored.dtype, device="meta"))
    for name, tensor in own.items():
        path, _, leaf = name.rpartition(".")
        if name in made:
            pairing.pair_converted(name, tensor, *made[name])
        elif leaf in found.get(path, ()) or not (name in model.all_tied_weights_keys or path in model._new_heads):
            module = model.get_submodule(path)
            packed = isinstance(module, PackedLinear) and leaf in module.packed_names
            pairing.pair(path, leaf, tensor, module.format if packed else None)

    skipped, description = skipped_keys(model, checkpoint.tensors), checkpoint.description
    for stored in pairing.left():
        if stored.key.endswith((SHAPE_SUFFIX, "rotary_emb.inv_freq")):  # the config implies them
            continue
        if skipped(stored.key) or (description and description.is_for_cache(stored.key)):
            pairing.match.unread.append(stored)
        else:
            pairing.problems.append(f"{stored.key} has no place in the model")
    raise_problems("The checkpoint does not match its config", pairing.problems)
    return pairing.match


def raise_problems(heading: str, problems: list[str]) -> None:
    if problems:
        more = f"; and {len(problems) - _SHOWN} more" if len(problems) > _SHOWN else ""
        raise ValueError(f"{heading}: {'; '.join(problems[:_SHOWN])}{more}")


def where(stored: StoredTensor) -> str:
    return f" in {Path(stored.file).name}" if stored.file else ""


class _Pairing:
    def __init__(self, found: ByModule, check_shapes: bool, all_offsets: bool) -> None:
        self.found, self.check_shapes, self.all_offsets = found, check_shapes, all_offsets
        self.match, self.used = Match(), set[str]()
        self.problems: list[str] = []

    def left(self) -> list[StoredTensor]:
        return [stored for tensors in self.found.values() for stored in tensors.values() if stored.key not in self.used]

    def pair(self, path: str, leaf: str, tensor: Tensor, form: Any, name_in_format: str | None = None) -> None:
        dtype = _disk_type(form, name_in_format or leaf, tensor)
        if stored := self._take(path, leaf, path, tuple(tensor.shape), dtype):
            name = f"{path}.{leaf}".lstrip(".")
            self.match.stored[name], self.match.sources[name] = stored, {stored.key: stored}
            self._check_symmetry(stored)

    def pair_converted(self, name: str, tensor: Tensor, result: Tensor, sources: list[StoredTensor]) -> None:
        header = replace(sources[0], key=f"{sources[0].key}, as {name},", shape=tuple(result.shape))
        self._compare(header, tuple(tensor.shape), _disk_type(None, "", tensor))
        self.used.update(stored.key for stored in sources)
        self.match.sources[name] = {stored.key: stored for stored in sources}

    def pair_experts(self, path: str, matrix: StackedMatrix, stacks: dict[str, Tensor]) -> None:
        if path in self.found:  # saved with `save_original_format=False`
            for leaf, stack in stacks.items():
                self.pair(path, matrix.stacks[leaf], stack, matrix.format, leaf)
            return
        count = len(next(iter(stacks.values())))
        parts = [f"{expert}.{part}" for expert in range(count) for part in matrix.parts]
        present = (stored for part in parts for stored in self.found.get(f"{path}.{part}", {}).values())
        on_disk = next((stored.key.rsplit(".", 3)[0] for stored in present), path)

        for leaf, stack in stacks.items():
            each, dtype = len(matrix.parts), _disk_type(matrix.format, leaf, stack)
            shape = (stack.shape[1] // each, *stack.shape[2:])
            taken: list[Any] = [self._take(f"{path}.{part}", leaf, f"{on_disk}.{part}", shape, dtype) for part in parts]
            if all(stored is not None and stored.shape == shape for stored in taken):
                experts = [taken[start : start + each] for start in range(0, len(taken), each)]
                name, whole = matrix.stacks[leaf], StoredStack(experts, tuple(stack.shape), stack.dtype)
                self.match.stored[f"{path}.{name}"] = whole
                self.match.sources[f"{path}.{name}"] = {f"{on_disk}.{name}": whole}
                for stored in taken if self.all_offsets else experts[0]:
                    self._check_symmetry(stored)

    def _take(
        self, path: str, leaf: str, on_disk: str, shape: tuple[int, ...], dtype: torch.dtype | None
    ) -> StoredTensor | None:
        tensors = self.found.get(path, {})
        if (stored := tensors.get(leaf)) is None:
            on_disk = next((sibling.key.rpartition(".")[0] for sibling in tensors.values()), on_disk)
            self.problems.append(f"{on_disk}.{leaf} is missing")
            return None
        self.used.add(stored.key)
        self._compare(stored, shape, dtype)
        return stored

    def _compare(self, stored: StoredTensor, shape: tuple[int, ...], dtype: torch.dtype | None) -> None:
        if stored.dtype not in (FLOAT_TYPES if dtype is None else (dtype,)):
            found, wanted = (str(kind or "floats").removeprefix("torch.") for kind in (stored.dtype, dtype))
            self.problems.append(f"{stored.key} has the type {found}{where(stored)}; the config calls for {wanted}")
        elif stored.shape != shape and self.check_shapes:
            self.problems.append(
                f"{stored.key} is {list(stored.shape)}{where(stored)}; the config calls for {list(shape)}"
            )

    def _check_symmetry(self, stored: StoredTensor) -> None:
        """Refuses asymmetric quantisation.

        Only its offsets, a few kilobytes, show that ModelSlim quantised a matrix asymmetrically.
        """
        if stored.key.endswith(".weight_offset") and stored.read().any():
            self.problems.append(f"{stored.key} is not zero; kimi-hf implements symmetric quantisation")


def _disk_type(form: DiskFormat | None, leaf: str, tensor: Tensor) -> torch.dtype | None:
    """Gives the type that a tensor must have on disk. None stands for any float, which loading casts."""
    if form is not None:
        return form.disk_type(leaf, tensor.dtype)
    return None if tensor.is_floating_point() else tensor.dtype


_VALUES_AT_ONCE = 1 << 24


def bad_values(tensors: Iterable[StoredTensor]) -> Iterator[str]:
    for stored in tensors:
        pieces = stored.read().flatten().split(_VALUES_AT_ONCE)
        if any(_has_non_finite(stored, piece) for piece in pieces):
            yield f"{stored.key}{where(stored)} has NaN or infinite values"
        elif stored.key.endswith(".weight_offset") and any(piece.any() for piece in pieces):
            yield f"{stored.key}{where(stored)} is not zero; kimi-hf implements symmetric quantisation"
        elif stored.key.endswith(".input_scale") and not all(piece.all() for piece in pieces):
            yield f"{stored.key}{where(stored)} is zero, and the weights are divided by it"


def _has_non_finite(stored: StoredTensor, values: Tensor) -> bool:
    if stored.dtype == torch.float8_e4m3fn:  # read as bytes
        return bool((values & 0x7F == 0x7F).any())
    if stored.dtype == torch.uint8 and stored.key.endswith("_scale"):  # exponents, of which the last is NaN
        return bool((values == 0xFF).any())
    if stored.key.endswith(".deq_scale"):
        values = scale_products(values)
    return values.dtype.itemsize > 1 and values.is_floating_point() and not values.isfinite().all()
