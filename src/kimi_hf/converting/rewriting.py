"""Takes one weight to its format: expands it, adds its update and rounds it once, a block of rows at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..checkpoint.verify import bad_values, raise_problems, where
from ..formats.base import DiskFormat, Layout
from ..formats.merging import Tally, before_tuning, merge_floats, merge_quantized
from ..formats.modelslim import W8A8Static
from ..formats.mxfp4 import Mxfp4
from ..formats.stored_tensors import StoredTensor
from ..ops.packed_products import GROUP_SIZE, decode
from .saved_adapter import Change
from .source_weights import SourceWeight

_VALUES_AT_ONCE = 1 << 19  # rounding makes several copies in float32, which should stay in the cache


@dataclass(frozen=True, slots=True)
class Rewrite:
    weight: SourceWeight
    target: DiskFormat | torch.dtype
    changes: Sequence[Change] = ()
    tuned: StoredTensor | None = None  # what full tuning has made of `weight`
    rows: list[int] | None = None  # of a pruned router's floats, those that are written

    def with_base(self, base: SourceWeight | None) -> "Rewrite":
        """Treats the difference from `base` as an update that must survive rounding, if floats are to be rounded."""
        if base is None or base.shape != self.weight.shape or not self.rounds_floats:
            return self
        weight = replace(self.weight, tensors=base.tensors, format=base.format)
        return replace(self, weight=weight, tuned=self.weight.tensors["weight"])

    @property
    def source(self) -> DiskFormat | torch.dtype:
        return self.tuned.dtype if self.tuned else self.weight.format or self.weight.tensors["weight"].dtype

    @property
    def rounds_floats(self) -> bool:
        return isinstance(self.source, torch.dtype) and self.source != self.target

    @property
    def format(self) -> DiskFormat | None:
        return None if isinstance(self.target, torch.dtype) else self.target

    @property
    def layout(self) -> Layout:
        """Gives the shape and type on disk of each tensor, by its whole name."""
        return {self._name_of(leaf): entry for leaf, entry in self._on_disk().items()}

    @property
    def size(self) -> int:
        return sum(math.prod(shape) * dtype.itemsize for shape, dtype in self._on_disk().values())

    def run(self) -> tuple[dict[str, Tensor], Tally]:
        if (offsets := self.weight.tensors.get("weight_offset")) is not None:  # expanding would pass over them
            raise_problems("The checkpoint cannot be converted", list(bad_values([offsets])))
        tensors = {leaf: stored.read() for leaf, stored in self.weight.tensors.items()}
        tally = Tally(tensors=1)
        if self.changes or self.target != self.source:
            tensors, tally = self._rounded(tensors)
        if self.rows is not None:
            tensors = {"weight": tensors["weight"][self.rows]}
        tensors |= self._constants()
        types = {leaf: dtype for leaf, (_, dtype) in self._on_disk().items()}
        return {self._name_of(leaf): x.contiguous().view(types[leaf]) for leaf, x in tensors.items()}, tally

    def _constants(self) -> dict[str, Tensor]:
        return self.format.constants(*self.weight.shape) if self.format else {}

    def _on_disk(self) -> Layout:
        leaves = self._leaves()
        if form := self.format:
            constants = {leaf: (tuple(x.shape), x.dtype) for leaf, x in self._constants().items()}
            return {leaf: (shape, form.disk_type(leaf, dtype)) for leaf, (shape, dtype) in leaves.items()} | constants
        shape, dtype = leaves["weight"]
        return {"weight": (shape if self.rows is None else (len(self.rows), *shape[1:]), dtype)}

    def _leaves(self) -> Layout:
        if isinstance(self.target, torch.dtype):
            return {"weight": (self.weight.shape, self.target)}
        return self.target.layout(*self.weight.shape)

    def _name_of(self, leaf: str) -> str:
        return self.weight.name if leaf == "weight" else f"{self.weight.name.removesuffix('weight')}{leaf}"

    def _rounded(self, stored: dict[str, Tensor]) -> tuple[dict[str, Tensor], Tally]:
        written = {leaf: torch.empty(shape, dtype=dtype) for leaf, (shape, dtype) in self._leaves().items()}
        filled, tally = dict.fromkeys(written, 0), Tally()
        tuned = self.tuned and torch.atleast_1d(self.tuned.read())
        for span, base in self._blocks(stored):
            wanted = own = base if tuned is None else tuned[span].float()
            for change in self.changes:
                wanted = change.merged(wanted, span)
            if not wanted.isfinite().all():
                raise self._not_finite(own)
            if self.weight.format is None:
                base = before_tuning(base, self._coarser_forms(), stored["weight"].dtype)
            made, measured = self._block(stored, span, base, wanted)
            tally += measured
            if not math.isfinite(tally.error):
                raise self._not_finite(own)
            for leaf, rows in made.items():
                torch.atleast_1d(written[leaf])[filled[leaf] : filled[leaf] + len(rows)] = rows
                filled[leaf] += len(rows)
        return written, tally.of_tensor(self.weight.name)

    def _coarser_forms(self) -> list[DiskFormat | torch.dtype]:
        """Lists the formats that the floats may have been expanded from, whose codes would take back their update."""
        if isinstance(self.target, torch.dtype):
            return [self.target] if self.weight.tensors["weight"].dtype.itemsize > self.target.itemsize else []
        also_mxfp4 = self.target.coding == "int4_rows" and not self.weight.shape[1] % GROUP_SIZE
        return [self.target, Mxfp4()] if also_mxfp4 else [self.target]

    def _block(self, stored: dict[str, Tensor], span: slice, base: Tensor, wanted: Tensor) -> tuple[Any, Tally]:
        updated = wanted is not base and not torch.equal(wanted, base)
        if isinstance(form := self.target, torch.dtype):
            result, tally = merge_floats(base, wanted, form) if updated else (base.to(form), None)
            return {"weight": result}, tally or Tally.measure(base, result.float())
        if form == self.weight.format:
            made = {leaf: _share(x, span, max(1, self.weight.shape[0] // len(x))) for leaf, x in stored.items()}
        else:
            made = form.requantize(base, stored)
        if updated:
            return merge_quantized(form, made, base, wanted)
        return made, Tally.measure(base, form.expand(made, base.shape[1], torch.float32))

    def _blocks(self, stored: dict[str, Tensor]) -> Iterator[tuple[slice, Tensor]]:
        """Yields each block of rows as a slice, with its values in float32."""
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

    def _not_finite(self, values: Tensor) -> ValueError:
        stored = self.tuned or next(iter(self.weight.tensors.values()))
        adapter = self.changes and values.isfinite().all()
        culprit = f"The adapter of {self.weight.name}" if adapter else f"{self.weight.name}{where(stored)}"
        return ValueError(f"{culprit} has NaN, infinite or huge values")


def _share(tensor: Tensor, span: slice, outputs_per_row: int) -> Tensor:
    return tensor[span.start // outputs_per_row : -(-span.stop // outputs_per_row)]
