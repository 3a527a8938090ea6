"""The error that a conversion or a merge introduces: what is written, against the source with its adapter."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor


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
        """`start` is what would have been written without the adapter's `update`."""
        missed = result - wanted
        error, weight = _inner(missed, missed), _inner(wanted, wanted)
        if update is None or start is None:
            return cls(0, error, weight)
        noise = (change := result - start) - update
        return cls(0, error, weight, _inner(noise, noise), _inner(update, update), _inner(change, update))

    def describe_update(self) -> str:
        kept, noise = self.kept / self.update, (self.adapted_error / self.update) ** 0.5
        of_weights = (self.adapted_error / self.weight) ** 0.5 if self.weight else 0.0
        return (
            f"{kept:.0%} of the adapter's update is kept; rounding it adds noise of {noise:.0%} of the update's size, "
            f"or {of_weights:.2%} of the weights"
        )

    def check_kept(self) -> None:
        if self.kept < self.update / 2:
            raise UpdateLost(
                f"Merging would keep only {self.kept / self.update:.0%} of the adapter's update, which is too small "
                "for the weights' format. Train for longer, or load the adapter beside the model"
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


def report(tallies: Mapping[str, Tally]) -> list[str]:
    """A line for each change of format, and another if the adapter touched it."""
    lines = []
    for kind, tally in sorted(tallies.items()):
        worst = f"error {tally.relative_error:.3%}, at most {tally.worst:.3%} in {tally.worst_name}"
        lines.append(f"{kind}: {tally.tensors:,} tensor(s), {worst if tally.error else 'no error'}")
        if tally.update:
            lines.append(f"  {tally.describe_update()}")
    return lines


def _inner(left: Tensor, right: Tensor) -> float:
    return float((left * right).sum())
