"""One weight's way to its format: expanded, merged with its adapter and rounded once, a block of rows at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.verify import where
from ..formats.base import DiskFormat, Layout
from ..formats.merging import Tally, merge_floats, merge_quantized
from ..formats.modelslim import W8A8Static
from ..ops.packed_products import decode
from .saved_adapter import Change
from .source_weights import SourceWeight

_VALUES_AT_ONCE = 1 << 19  # rounding makes several copies in float32, which should stay in the cache


@dataclass(frozen=True, slots=True)
class Rewrite:
    weight: SourceWeight
    target: DiskFormat | torch.dtype
    changes: Sequence[Change] = ()

    @property
    def source(self) -> DiskFormat | torch.dtype:
        return self.weight.format or self.weight.tensors["weight"].dtype

    @property
    def format(self) -> DiskFormat | None:
        return None if isinstance(self.target, torch.dtype) else self.target

    @property
    def layout(self) -> Layout:
        """By the tensors' whole names."""
        return {self._name_of(leaf): entry for leaf, entry in self._leaves().items()}

    @property
    def size(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._leaves().values())

    def run(self) -> tuple[dict[str, Tensor], Tally]:
        tensors = {leaf: stored.read() for leaf, stored in self.weight.tensors.items()}
        tally = Tally(tensors=1)
        if self.changes or self.target != self.source:
            tensors, tally = self._rounded(tensors)
        return {self._name_of(leaf): tensor.contiguous() for leaf, tensor in tensors.items()}, tally

    def _leaves(self) -> Layout:
        if isinstance(self.target, torch.dtype):
            return {"weight": (self.weight.shape, self.target)}
        return self.target.layout(*self.weight.shape)

    def _name_of(self, leaf: str) -> str:
        return self.weight.name if leaf == "weight" else f"{self.weight.name.removesuffix('weight')}{leaf}"

    def _rounded(self, stored: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tally]:
        written = {leaf: torch.empty(shape, dtype=dtype) for leaf, (shape, dtype) in self._leaves().items()}
        filled, tally = dict.fromkeys(written, 0), Tally()
        for span, base in self._blocks(stored):
            wanted = base
            for change in self.changes:
                wanted = change.merged(wanted, span)
            if not wanted.isfinite().all():
                raise self._not_finite(base)
            made, measured = self._block(stored, span, base, wanted)
            tally += measured
            if not math.isfinite(tally.error):
                raise self._not_finite(base)
            for leaf, rows in made.items():
                torch.atleast_1d(written[leaf])[filled[leaf] : filled[leaf] + len(rows)] = rows
                filled[leaf] += len(rows)
        return written, tally.of_tensor(self.weight.name)

    def _block(self, stored: dict[str, Tensor], span: slice, base: Tensor, wanted: Tensor) -> tuple[Any, Tally]:
        if isinstance(form := self.target, torch.dtype):
            result, tally = merge_floats(base, wanted, form) if self.changes else (base.to(form), None)
            return {"weight": result}, tally or Tally.measure(base, result.float())
        if form == self.source:
            made = {leaf: _share(x, span, max(1, self.weight.shape[0] // len(x))) for leaf, x in stored.items()}
        else:
            made = form.requantize(base, stored)
        if self.changes:
            return merge_quantized(form, made, base, wanted)
        return made, Tally.measure(base, form.expand(made, base.shape[1], torch.float32))

    def _blocks(self, stored: dict[str, Tensor]) -> Iterator[tuple[slice, Tensor]]:
        """Rows, and their values in float32."""
        form, (outputs, *others) = self.weight.format, self.weight.shape or (1,)
        block = form.block(*others) if form else [1]
        whole = self.weight.parts or isinstance(self.target, W8A8Static)  # whose calibration is not by row
        unit = math.lcm(2, block[0])  # so that no byte of codes, and no block of a scale, is cut
        step = outputs if whole else max(1, _VALUES_AT_ONCE // (max(1, math.prod(others)) * unit)) * unit
        codes, scales = form.operands(stored) if form else (torch.atleast_1d(stored["weight"]), None)
        for start in range(0, outputs, step):
            span = slice(start, start + step)
            if form is None or scales is None:
                yield span, codes[span].float()
            else:
                rows = (_share(codes, span, outputs // len(codes)), _share(scales, span, block[0]))
                yield span, decode(*rows, form.coding, block, torch.float32)

    def _not_finite(self, base: Tensor) -> ValueError:
        stored = next(iter(self.weight.tensors.values()))
        adapter = self.changes and base.isfinite().all()
        culprit = f"The adapter of {self.weight.name}" if adapter else f"{self.weight.name}{where(stored)}"
        return ValueError(f"{culprit} has NaN, infinite or huge values")


def _share(tensor: Tensor, span: slice, outputs_per_row: int) -> Tensor:
    return tensor[span.start // outputs_per_row : -(-span.stop // outputs_per_row)]
