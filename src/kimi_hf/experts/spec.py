"""What a layer's routed experts are, wherever they live: their sizes, formats and tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from ..formats.base import Layout, WeightFormat
from ..formats.merging import Tally, merge_floats, merge_quantized
from ..formats.packed_linear import for_some_inputs
from ..ops.dispatch import Operators
from ..ops.packed_products import GROUP_SIZE

Stacks = Mapping[str, Tensor]  # by parameter name, each [experts, rows, ...]
Entry = Mapping[str, Tensor]  # one expert's part of each stack
Parts = Mapping[str, Sequence[Tensor]]  # the same in pieces that fill its rows in order, as files hold them

# By K3's names: the stacks that hold each matrix, and which of how many equal parts of an entry it is.
MATRICES = {"w1": ("gate_up", 0, 2), "w3": ("gate_up", 1, 2), "w2": ("down", 0, 1)}
_FUSED_OPERATORS = {"e2m1": "mxfp4_experts", "int4": "int4_experts"}


class Adapter(NamedTuple):
    """Adds `scale * b @ a` to one matrix of each expert."""

    matrix: str
    a: Tensor  # [experts, rank, inputs]
    b: Tensor  # [experts, outputs, rank]
    scale: float

    def select(self, experts: Tensor) -> "Adapter":
        return self._replace(a=self.a.index_select(0, experts), b=self.b.index_select(0, experts))

    def apply(self, ops: Operators, rows: Tensor, ends: Tensor) -> Tensor:
        """Gives the adapter's term for rows that are sorted by expert. `ends` says where each expert's rows end."""
        reduced = ops.grouped_linear(rows, self.a.to(rows.dtype), ends)
        return ops.grouped_linear(reduced * self.scale, self.b.to(rows.dtype), ends)


@dataclass(frozen=True)
class ExpertSpec:
    """An entry of a `gate_up` stack is the gate's tensor and then the up projection's, along their first axis."""

    width: int  # that an expert reads and writes
    inner: int
    activation: tuple[str, float | None, float | None]
    gate_up: WeightFormat | None = None  # both are None for floats
    down: WeightFormat | None = None
    is_slice: bool = False  # whether `inner` is one rank's part

    # Worked out once, since every call needs them.
    fused_operator: str | None = field(init=False, compare=False)  # runs the whole block, if the formats have one
    by_output: bool = field(init=False, compare=False)  # whether they are 4-bit integers, with a scale for each output
    _names: dict[str, dict[str, str]] = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.gate_up and self.inner % self.gate_up.block(self.width)[0]:
            raise ValueError(
                f"The experts' inner width, {self.inner}, is not a whole number of blocks of {self.gate_up}"
            )
        forms = (self.gate_up, self.width), (self.down, self.inner)
        kinds = {(form.coding, *form.block(inputs)) for form, inputs in forms if form}
        fused = (name for coding, name in _FUSED_OPERATORS.items() if kinds == {(coding, 1, GROUP_SIZE)})
        names = {
            which: {x: f"{which}_{x.removeprefix('weight_') if self.packed else 'proj'}" for x in self._layout(which)}
            for which in ("gate_up", "down")
        }
        by_output = self.width % GROUP_SIZE == self.inner % GROUP_SIZE == 0 and all(
            form and form.coding == "int4_rows" and form.block(n)[1] == n and "weight_scale_second" not in names[which]
            for (form, n), which in zip(forms, names, strict=True)
        )
        vars(self).update(fused_operator=next(fused, None), by_output=by_output, _names=names)

    @property
    def packed(self) -> bool:
        return self.down is not None

    def format_of(self, stacks: str) -> WeightFormat | None:
        return self.down if stacks == "down" else self.gate_up

    def features(self, stacks: str) -> tuple[int, int]:
        """Gives the outputs and inputs of one matrix."""
        return (self.width, self.inner) if stacks == "down" else (self.inner, self.width)

    def _layout(self, stacks: str) -> Layout:
        form, shape = self.format_of(stacks), self.features(stacks)
        return form.layout(*shape) if form else {"weight": (shape, torch.get_default_dtype())}

    def stack_names(self, stacks: str) -> dict[str, str]:
        """Names the parameter for each of a format's tensors, such as `gate_up_scale` for `weight_scale`."""
        return self._names[stacks]

    def layout(self) -> Layout:
        """Gives the shape and type of an entry of each parameter."""
        return {
            self.stack_names(stacks)[name]: ((parts * shape[0], *shape[1:]), dtype)
            for stacks, parts in (("gate_up", 2), ("down", 1))
            for name, (shape, dtype) in self._layout(stacks).items()
        }

    def tensors(self, stacks: str, held: Stacks) -> dict[str, Tensor]:
        """Gives the tensors of "gate_up" or "down", under the names that their format gives them."""
        tensors = {name: held[stack] for name, stack in self.stack_names(stacks).items()}
        return for_some_inputs(tensors) if self.is_slice and stacks == "down" else tensors

    def slice_axes(self, ranks: int) -> dict[str, int] | None:
        """Gives the axis along which so many ranks cut each stack's entries, or None if the formats forbid the cut."""
        found: dict[str, int] = {}
        for stacks, dim in (("gate_up", 0), ("down", 1)):
            form = self.format_of(stacks)
            axes = form.split_axes(*self.features(stacks), dim, ranks) if form else {"weight": dim}
            if axes is None or self.inner % ranks:
                return None
            found |= {self.stack_names(stacks)[name]: axis for name, axis in axes.items()}
        return found

    def operands(self, stacks: str, held: Stacks) -> tuple[Tensor, Tensor]:
        form = self.format_of(stacks)
        assert form is not None
        codes, scales = form.operands(self.tensors(stacks, held))
        return codes, scales.detach()


@cache
def sliced(spec: ExpertSpec, ranks: int) -> ExpertSpec:
    return replace(spec, inner=spec.inner // ranks, is_slice=True)


def expert_bytes(stacks: Stacks) -> int:
    return sum(stack.shape[1:].numel() * stack.element_size() for stack in stacks.values())


def layout_of(stacks: Stacks) -> tuple[object, ...]:
    """Gives a key for the stacks' layout. Experts with the same key can take each other's places."""
    return tuple((name, stack.shape[1:], stack.stride(), stack.dtype) for name, stack in stacks.items())


def empty_stacks(like: Stacks, count: int, device: torch.device) -> dict[str, Tensor]:
    """Allocates stacks for so many experts, each laid out in memory as in `like`."""
    return {name: x.new_empty_strided((count, *x.shape[1:]), x.stride(), device=device) for name, x in like.items()}


def entries_of(stacks: Stacks) -> list[Entry]:
    """Gives views of each expert's entry in the stacks."""
    return [dict(zip(stacks, entry, strict=True)) for entry in zip(*(x.detach() for x in stacks.values()), strict=True)]


def as_parts(entry: Entry) -> Parts:
    return {name: [tensor] for name, tensor in entry.items()}


def matrix_features(spec: ExpertSpec, matrix: str) -> tuple[int, int]:
    """Gives the outputs and inputs of "w1", "w2" or "w3"."""
    return spec.features(MATRICES[matrix][0])


def read_matrix(spec: ExpertSpec, entry: Entry, matrix: str, dtype: torch.dtype) -> Tensor:
    tensors, form = _tensors(spec, entry, matrix), spec.format_of(MATRICES[matrix][0])
    return form.expand(tensors, matrix_features(spec, matrix)[1], dtype) if form else tensors["weight"].to(dtype)


@torch.no_grad()
def write_matrix(spec: ExpertSpec, entry: Entry, matrix: str, written: dict[str, Tensor]) -> None:
    """Copies a matrix into an entry. `written` has the format's tensors, or for floats the "weight"."""
    for name, tensor in _tensors(spec, entry, matrix).items():
        tensor.copy_(written[name])


def merged_matrix(spec: ExpertSpec, entry: Entry, matrix: str, update: Tensor) -> tuple[dict[str, Tensor], Tally]:
    """Adds an update to a matrix, and gives what `write_matrix` takes. `entry` stays as it is."""
    entry = {name: tensor.to(update.device) for name, tensor in entry.items()}
    tensors, base = _tensors(spec, entry, matrix), read_matrix(spec, entry, matrix, torch.float32)
    if form := spec.format_of(MATRICES[matrix][0]):
        return merge_quantized(form, tensors, base, base + update)
    weight, tally = merge_floats(base, base + update, tensors["weight"].dtype)
    return {"weight": weight}, tally


def _tensors(spec: ExpertSpec, entry: Entry, matrix: str) -> dict[str, Tensor]:
    stacks, part, parts = MATRICES[matrix]
    return {name: tensor.chunk(parts)[part] for name, tensor in spec.tensors(stacks, entry).items()}
