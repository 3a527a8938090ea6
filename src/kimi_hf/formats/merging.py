"""Adds an update, from an adapter or from full tuning, to a weight that must then be rounded.

A stored weight sits on a code, so rounding to the nearest undoes any update of under half a step. Instead each weight
goes to the code above or below it at random, in proportion to its distance, which keeps the update on average.
"""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.packed_products import code_values, decode
from .base import WeightFormat

ADAPTERS_UPDATE = "the adapter's update"


class UpdateLost(ValueError):
    pass


@dataclass(frozen=True)
class Tally:
    tensors: int = 0
    error: float = 0.0  # this and the next three are sums of squares
    weight: float = 0.0
    adapted_error: float = 0.0  # the noise that rounding the update adds
    update: float = 0.0
    kept: float = 0.0  # the inner product of the update with the change that was written
    worst: float = 0.0
    worst_name: str = ""

    @classmethod
    def measure(
        cls, wanted: Tensor, result: Tensor, update: Tensor | None = None, start: Tensor | None = None
    ) -> "Tally":
        """Measures `result` against `wanted`. `start` is what would have been written without the `update`."""
        missed = result - wanted
        error, weight = _inner(missed, missed), _inner(wanted, wanted)
        if update is None or start is None:
            return cls(0, error, weight)
        noise = (change := result - start) - update
        return cls(0, error, weight, _inner(noise, noise), _inner(update, update), _inner(change, update))

    def describe_update(self, name: str = ADAPTERS_UPDATE) -> str:
        kept, noise = self.kept / self.update, (self.adapted_error / self.update) ** 0.5
        of_weights = (self.adapted_error / self.weight) ** 0.5 if self.weight else 0.0
        return (
            f"{kept:.0%} of {name} is kept; rounding it adds noise of {noise:.0%} of the update's size, "
            f"or {of_weights:.2%} of the weights"
        )

    def check_kept(self, name: str = ADAPTERS_UPDATE) -> None:
        if self.kept < self.update / 2:
            raise UpdateLost(
                f"Merging would keep only {self.kept / self.update:.0%} of {name}, which is too small for the "
                "weights' format. Train for longer, or load what was trained as it is"
            )

    @property
    def relative_error(self) -> float:
        return (self.error / self.weight) ** 0.5 if self.weight else 0.0

    def of_tensor(self, name: str) -> "Tally":
        """Closes the sum over one tensor's blocks."""
        return replace(self, tensors=1, worst=self.relative_error, worst_name=name)

    def __add__(self, other: "Tally") -> "Tally":
        sums = ("tensors", "error", "weight", "adapted_error", "update", "kept")
        worse = other if other.worst > self.worst else self
        return replace(worse, **{name: getattr(self, name) + getattr(other, name) for name in sums})


def report(tallies: Mapping[str, Tally], update: str) -> list[str]:
    """Gives a line for each change of format, and another if its weights had an update, which is called `update`."""
    lines = []
    for kind, tally in sorted(tallies.items()):
        worst = f"error {tally.relative_error:.3%}, at most {tally.worst:.3%} in {tally.worst_name}"
        lines.append(f"{kind}: {tally.tensors:,} tensor(s), {worst if tally.error else 'no error'}")
        if tally.update:
            lines.append(f"  {tally.describe_update(update)}")
    return lines


def _inner(left: Tensor, right: Tensor) -> float:
    return float((left * right).sum())


# A row's update, against its weights, from which it spans several steps. The nearest code is then as fair, and closer.
_LARGE = {"e2m1": 0.35, "int4": 0.35, "int4_rows": 0.35, "int8": 0.05, "e4m3": 0.1}
_SAMPLED = 1 << 14  # values that show whether a weight lies close to a format's codes
_CLOSE, _BY_CHANCE = 0.23, 0.7  # in steps; the second is five standard deviations of one value's distance


def merge_floats(base: Tensor, wanted: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tally]:
    """Rounds an updated weight to `dtype`. `base` and `wanted` are the float32 weight without and with the update."""
    result, start, update = wanted.to(dtype), base.to(dtype).float(), wanted - base
    if dtype.itemsize != 2:
        return result, Tally.measure(wanted, result.float(), update, start)
    small = update.norm(dim=-1, keepdim=True) < torch.finfo(dtype).eps * base.norm(dim=-1, keepdim=True)
    if small.any():
        near = (goal := start + update).to(dtype)
        away = torch.where(goal > near, torch.inf, -torch.inf).to(dtype)
        other = torch.nextafter(near.cpu(), away.cpu()).to(near)
        drawn = torch.where(_chances(base) < (goal - near.float()) / (other.float() - near.float()), other, near)
        result = torch.where(small, drawn, result)
    return result, Tally.measure(wanted, result.float(), update, start)


def merge_quantized(
    form: WeightFormat, tensors: Mapping[str, Tensor], base: Tensor, wanted: Tensor
) -> tuple[dict[str, Tensor], Tally]:
    """Rounds an updated weight, `wanted`, to a format.

    `tensors` hold `base` in `form`, as well as that can. Weights with no update keep their bytes.
    """
    (outputs, inputs), update, coding = base.shape, wanted - base, form.coding
    levels, numbers = _levels(coding, base.device)
    start, block = form.expand(tensors, inputs, torch.float32), form.block(inputs)
    goal = start + update

    # A row keeps its scales, unless its update is large, or takes a weight over half a step beyond the last code.
    scaled, margin = (goal / _scales(form, tensors, base)).nan_to_num(), (levels[-1] - levels[-2]) / 2
    large = update.norm(dim=1) > _LARGE[coding] * base.norm(dim=1)
    outgrown = (scaled.amax(1) > levels[-1] + margin) | (scaled.amin(1) < levels[0] - margin)
    unit = 2 if coding == "int4_rows" else block[0]  # rows that share bytes or scales
    refit = F.pad(large | outgrown, (0, -outputs % unit)).view(-1, unit).any(1).repeat_interleave(unit)[:outputs]
    if refit.any():
        fresh = form.requantize(wanted, tensors)
        tensors = {name: _by_row(refit, block[0], fresh[name].to(old), old) for name, old in tensors.items()}
        scaled = (torch.where(refit[:, None], wanted, goal) / _scales(form, tensors, base)).nan_to_num()

    steps = _positions(scaled, levels, coding).add_(_chances(base)).clamp_(0, len(levels) - 1).int()
    drawn = numbers.index_select(0, steps.flatten()).view_as(steps)
    codes = form.operands(tensors)[0]
    chosen = torch.where((update == 0) | large[:, None], _unpacked(codes, coding), drawn)
    tensors = form.with_codes(tensors, _packed(chosen, coding).view(codes.dtype))
    return tensors, Tally.measure(wanted, form.expand(tensors, inputs, torch.float32), update, start)


def before_tuning(weight: Tensor, forms: Sequence[WeightFormat | torch.dtype], stored: torch.dtype) -> Tensor:
    """Guesses the weight's base: its nearest codes, if it lies close to those of one of `forms`, and else itself.

    Any other weight lies anywhere between two codes, a quarter of a step from the nearest on average. `weight` is in
    float32, and has been held in the type `stored`.
    """
    sample = weight[: max(2, _SAMPLED // weight[0].numel() // 2 * 2)]
    distances = {form: _distance_from_codes(sample, form) for form in forms}
    if not distances or distances[form := min(distances, key=distances.__getitem__)] > _CLOSE:
        return weight
    if isinstance(form, torch.dtype):
        return weight.to(form).float()
    nearest = form.expand(form.quantize(weight), weight.shape[1], torch.float32)
    if form.coding == "e2m1":
        return nearest
    # The other formats' values were rounded when they were expanded, and that is no update.
    return torch.where((weight - nearest).abs() <= torch.finfo(stored).eps * weight.abs(), weight, nearest)


def _distance_from_codes(weight: Tensor, form: WeightFormat | torch.dtype) -> float:
    """Gives the mean distance from the nearest code, in steps, plus what chance could take off it.

    Zero is a code of every format, so it shows nothing.
    """
    if isinstance(form, torch.dtype):
        nearest = weight.to(form).float()
        steps = (weight - nearest) / (torch.finfo(form).eps / 2 * 2.0 ** torch.frexp(weight).exponent)
    else:
        tensors, levels = form.quantize(weight), _levels(form.coding, weight.device)[0]
        nearest = form.expand(tensors, weight.shape[1], torch.float32)
        steps = _positions(weight / _scales(form, tensors, weight), levels, form.coding)
        steps = steps - steps.round()
    distances = steps[nearest != 0].abs()
    return float(distances.mean()) + _BY_CHANCE / len(distances) ** 0.5 if len(distances) else math.inf


def _positions(values: Tensor, levels: Tensor, coding: str) -> Tensor:
    """Gives each value's position among the levels: 2.25 is a quarter of the way from the third to the fourth."""
    if coding == "e2m1":  # its steps are 0.5 up to 2, then 1 up to 4, then 2
        size = values.abs()
        return torch.minimum(2 * size, size + 2).minimum(size / 2 + 4).copysign_(values).add_(7)
    if coding != "e4m3":
        return values - levels[0]
    above = torch.bucketize(values, levels).clamp_(1, len(levels) - 1)
    return above - (levels[above] - values) / levels.diff()[above - 1]


def _chances(base: Tensor) -> Tensor:
    """Draws uniform numbers, seeded by the weight itself: every run draws alike, and a second merge draws anew."""
    seed = zlib.crc32(base.cpu().contiguous().numpy().data)
    return torch.rand(base.shape, generator=torch.Generator().manual_seed(seed), device="cpu").to(base.device)


def _scales(form: WeightFormat, tensors: Mapping[str, Tensor], like: Tensor) -> Tensor:
    """Gives the scale of each weight."""
    ones = torch.ones_like(like, dtype=torch.int8)
    return decode(ones, form.operands(tensors)[1], "int8", form.block(like.shape[1]), torch.float32)


def _by_row(rows: Tensor, block: int, yes: Tensor, no: Tensor) -> Tensor:
    step = block if len(no) == -(-len(rows) // block) else len(rows) // len(no)
    return torch.where(rows[::step].view(-1, *[1] * (no.dim() - 1)), yes, no)


def _levels(coding: str, device: torch.device) -> tuple[Tensor, Tensor]:
    """Gives the values that codes have, rising, and a code for each."""
    numbers = torch.arange(256 if coding in ("int8", "e4m3") else 16, dtype=torch.uint8, device="cpu")
    values = code_values(numbers.view(torch.int8)[:, None], coding).view(len(numbers), -1)[:, 0]
    usable = values.isfinite() & ~((values == 0) & values.signbit())
    levels, order = values[usable].sort()
    return levels.to(device), numbers[usable][order].to(device)


def _unpacked(codes: Tensor, coding: str) -> Tensor:
    """Gives one code a byte, as uint8 [outputs, inputs]."""
    codes = codes.contiguous().view(torch.uint8)
    if coding in ("int8", "e4m3"):
        return codes
    axis = 1 if coding == "int4_rows" else 2
    return torch.stack([codes % 16, codes // 16], axis).flatten(axis - 1, axis)


def _packed(codes: Tensor, coding: str) -> Tensor:
    if coding in ("int8", "e4m3"):
        return codes
    return (
        codes[::2] + 16 * codes[1::2] if coding == "int4_rows" else (codes[:, ::2] + 16 * codes[:, 1::2]).contiguous()
    )
