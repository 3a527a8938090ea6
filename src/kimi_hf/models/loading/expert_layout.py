"""How a module's stacked experts correspond to the tensors on disk, which are `<module>.<expert>.<part>.<tensor>`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...experts.routed_experts import Experts
from ...quantization.disk_formats import DiskFormat


@dataclass(frozen=True)
class StackedMatrix:
    parts: tuple[str, ...]  # the matrices of one expert that fill its entry in a stack, in order
    outputs: int  # of each part
    inputs: int
    format: DiskFormat | None
    stacks: dict[str, str]  # the parameter that holds each of a part's tensors


def stacked_experts(model: Any) -> Iterator[tuple[str, Experts, tuple[StackedMatrix, StackedMatrix]]]:
    """Each module of experts, whether packed, float or offloaded, with its path and its two matrices."""
    for path, module in list(model.named_modules()):
        if isinstance(module, Experts):
            yield path, module, _matrices(module.spec, *model._expert_names(path))


def _matrices(spec: Any, gate: str, up: str, down: str) -> tuple[StackedMatrix, StackedMatrix]:
    def matrix(name: str, parts: tuple[str, ...]) -> StackedMatrix:
        outputs, inputs = spec.features(name)
        return StackedMatrix(parts, outputs, inputs, spec.format_of(name), spec.stack_names(name))

    return matrix("gate_up", (gate, up)), matrix("down", (down,))
