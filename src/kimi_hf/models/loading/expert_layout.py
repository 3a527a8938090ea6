"""How a module's stacked experts correspond to the tensors on disk, which are `<module>.<expert>.<part>.<tensor>`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...placement.offloaded_experts import OffloadedExperts, stacks_of
from ...quantization.disk_formats import DiskFormat
from ...quantization.packed_experts import PackedExperts


@dataclass(frozen=True)
class StackedMatrix:
    parts: tuple[str, ...]  # the matrices of one expert that fill its entry in a stack, in order
    outputs: int  # of each part
    inputs: int
    format: DiskFormat | None
    stacks: dict[str, str]  # the parameter that holds each of a part's tensors


def stacked_experts(model: Any) -> Iterator[tuple[str, Any, tuple[StackedMatrix, StackedMatrix]]]:
    """Each module of experts, whether packed, float or offloaded, with its path and its two matrices."""
    for path, module in list(model.named_modules()):
        if path.endswith(".experts") and (isinstance(module, OffloadedExperts) or stacks_of(module)):
            yield path, module, _matrices(module, *model._expert_names(path))


def _matrices(module: Any, gate: str, up: str, down: str) -> tuple[StackedMatrix, StackedMatrix]:
    arithmetic: Any = module.arithmetic if isinstance(module, OffloadedExperts) else module
    packed = isinstance(arithmetic, PackedExperts)
    width, inner = (arithmetic.width, arithmetic.inner) if packed else module.down_proj.shape[1:]

    def matrix(name: str, parts: tuple[str, ...], outputs: int, inputs: int) -> StackedMatrix:
        if not packed:
            return StackedMatrix(parts, outputs, inputs, None, {"weight": f"{name}_proj"})
        return StackedMatrix(parts, outputs, inputs, arithmetic.formats[name], arithmetic.stack_names[name])

    return matrix("gate_up", (gate, up), inner, width), matrix("down", (down,), width, inner)
