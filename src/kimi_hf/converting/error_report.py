"""The error that a conversion introduces: what is written, against the source with its adapter."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor


@dataclass(frozen=True)
class Tally:
    tensors: int = 0
    error: float = 0.0  # this and the next three are sums of squares
    weight: float = 0.0
    adapted_error: float = 0.0  # of the tensors that the adapter changes
    update: float = 0.0
    kept: float = 0.0  # the inner product of the update with the change that was written
    worst: float = 0.0
    worst_name: str = ""

    @classmethod
    def measure(cls, wanted: Tensor, result: Tensor, base: Tensor | None) -> "Tally":
        """`base` is the weight before its adapter, if it has one."""
        missed = result - wanted
        error, weight = _inner(missed, missed), _inner(wanted, wanted)
        if base is None:
            return cls(0, error, weight)
        update = wanted - base
        return cls(0, error, weight, error, _inner(update, update), _inner(result - base, update))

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


def report(tallies: Mapping[str, Tally]) -> list[str]:
    """A line for each change of format, and another if the adapter touched it."""
    lines = []
    for kind, tally in sorted(tallies.items()):
        worst = f"error {tally.relative_error:.3%}, at most {tally.worst:.3%} in {tally.worst_name}"
        lines.append(f"{kind}: {tally.tensors:,} tensor(s), {worst if tally.error else 'no error'}")
        if tally.update:
            kept, noise = tally.kept / tally.update, (tally.adapted_error / tally.update) ** 0.5
            lines.append(f"  {kept:.0%} of the adapter's update is kept; the error is {noise:.0%} of the update's size")
    return lines


def _inner(left: Tensor, right: Tensor) -> float:
    return float((left * right).sum())
