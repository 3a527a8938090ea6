"""The ranks that divide a layer's work, and the collectives between them. For one process each is a no-op.

A sub-layer runs between `enter` and `leave`. Within it, a tensor that all ranks hold has only a part of its gradient
on each. Split parameters are DTensors, for loading, saving and optimisers; layers compute on their local tensors.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from ..ops.graph_cuts import before_collective, graph_break
from .checkpointing import checkpointed_call, results_in_parts


def all_gather(whole: Tensor, own: Tensor, group: Any) -> None:
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(whole, own, group)  # torch 2.13 warns of the latter


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _differentiates(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


class _Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, value: float, gradient: float) -> Tensor:
        ctx.gradient = gradient
        return x * value

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad * ctx.gradient, None, None


class _Recalled(torch.autograd.Function):
    """Stands for a collective on `x` whose result is known. `backward` is that of the collective."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, result: Tensor, backward: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.exchange = backward
        return result.clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.exchange(grad), None, None


class Ranks:
    """A group of processes that are given the same tokens."""

    def __init__(self, mesh: DeviceMesh | None = None) -> None:
        self.mesh: Any = mesh
        self.size, self.rank = (1, 0) if mesh is None else (mesh.size(), mesh.get_local_rank())
        self.group = None if mesh is None else mesh.get_group()
        self._on_host = mesh is not None and dist.get_backend(self.group) == "gloo"
        # By a weight's `id`, what gives its stand-in, whose gradient is summed together with those of other weights.
        self.bucketed: dict[int, Callable[[], Tensor]] = {}

    def __deepcopy__(self, memo: object) -> "Ranks":
        return self

    def own(self, x: Tensor, dim: int) -> Tensor:
        """Gives this rank's slice of a tensor that all hold."""
        if self.size == 1:
            return x
        length = x.shape[dim]
        each = -(-length // self.size)
        return x.narrow(dim, start := min(self.rank * each, length), min(each, length - start))

    def run_of(self, count: int) -> range:
        """Gives this rank's share of so many items. Shares differ by one at most."""
        return range(self.rank * count // self.size, (self.rank + 1) * count // self.size)

    def part(self, weight: Tensor, dim: int | None = None) -> Tensor:
        """Gives this rank's part of a parameter that is split along `dim`, or with None is used whole."""
        if isinstance(weight, DTensor):
            return weight.to_local()
        stand_in = self.bucketed.get(id(weight)) if self.bucketed and _differentiates(weight) else None
        entered = self.enter(weight) if stand_in is None else stand_in()
        return entered if dim is None else self.own(entered, dim)

    def enter(self, x: Tensor) -> Tensor:
        """Hands a tensor that all ranks hold to work that they divide. Backward sums its gradient."""
        if self.size == 1 or not _differentiates(x):
            return x
        return self.redistribute(x, Replicate(), Replicate(), Partial())

    def leave(self, x: Tensor) -> Tensor:
        """Sums the ranks' partial results. It may overwrite `x`."""
        if self.size == 1:
            return x
        if _differentiates(x):
            return self.redistribute(x, Partial(), Replicate())
        return self._collective(self._summed, x.contiguous())

    def gather(self, x: Tensor, leaves: bool = False) -> Tensor:
        """Joins the ranks' channels, [tokens, channels / ranks], for more divided work unless it `leaves` that."""
        if self.size == 1:
            return x
        if _differentiates(x):
            return self.redistribute(x, Shard(1), Replicate(), Replicate() if leaves else Partial())
        return self._collective(self._stacked, x.contiguous()).transpose(0, 1).reshape(len(x), -1)

    def summed(self, compute: Callable[[Tensor], Tensor], x: Tensor, gathers: bool) -> Tensor:
        """Sums the ranks' results, for more divided work. If it `gathers`, each has only its channels of `x`."""
        return self.enter(self.leave(compute(self.gather(x) if gathers else x)))

    def _collective(self, run: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Runs a collective. Graphs hold NCCL's and HCCL's, but gloo takes a device's tensors through the host."""
        if self._on_host and not x.is_cpu:
            return graph_break(run, x)
        before_collective()
        return run(x)

    def _summed(self, x: Tensor) -> Tensor:
        dist.all_reduce(x, group=self.group)
        return x

    def _stacked(self, x: Tensor) -> Tensor:
        all_gather(parts := x.new_empty(self.size * len(x), x.shape[1]), x, self.group)
        return parts.view(self.size, *x.shape)

    def undivided(self, x: Tensor) -> Tensor:
        """Hands a tensor from divided work to work that every rank repeats, whose gradient must count once."""
        return _Scaled.apply(x, 1.0, 1 / self.size) if self.size > 1 and _differentiates(x) else x

    def as_partial(self, x: Tensor) -> Tensor:
        """Turns the result of work that every rank repeats into a partial sum."""
        return x if self.size == 1 else _Scaled.apply(x, 1 / self.size, 1.0)

    def redistribute(
        self, x: Tensor, source: Placement, target: Placement, gradient: Placement | None = None
    ) -> Tensor:
        """Moves a local tensor. `gradient` is how the result's gradient will lie, if not as `target`."""
        moved = DTensor.from_local(x.contiguous(), self.mesh, [source], run_check=False)
        return moved.redistribute(placements=[target]).to_local(grad_placements=[gradient or target])


ALONE = Ranks()


@dataclass(frozen=True)
class TokenShares:
    """Says how tokens lie between sub-layers: whole on every rank, or as shares [1, tokens / ranks, hidden]."""

    ranks: Ranks  # with a default, older versions of dynamo could not construct it
    grid: tuple[int, int] | None = None  # batch and length, under sequence parallelism

    def enter(self, x: Tensor) -> Tensor:
        """Gives every rank all tokens, for a sub-layer."""
        return self.ranks.enter(x) if self.grid is None else self._joined(x, Partial())

    def leave(self, x: Tensor) -> Tensor:
        """Sums the ranks' outputs of a sub-layer."""
        if self.grid is None:
            return self.ranks.leave(x)
        if (call := checkpointed_call()) is None or not call.sum_is_due:
            return self._shared(x, Partial())
        if call.share_of_sum is not None:
            return _Recalled.apply(x, call.share_of_sum, partial(self._joined, gradient=Replicate()))
        total = self._shared(x, Partial())
        call.share_of_sum = total.detach()
        return total

    def routed_part(self, experts: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Runs experts whose result goes straight into the sub-layer's sum, of which checkpointing keeps a share."""
        if self.grid is None or (call := checkpointed_call()) is None:
            return experts(x)
        call.sum_is_due = True
        with results_in_parts(call):
            return experts(x)

    def routed_sum(self, ranks: Ranks, experts: Callable[[Tensor], Tensor], latent: Tensor, gathers: bool) -> Tensor:
        """Does as `ranks.summed`. Checkpointing keeps a rank's channels of the sum, and gathers them with `latent`."""
        if self.grid is None or (call := checkpointed_call()) is None:
            return ranks.summed(experts, latent, gathers)
        if (share := call.share_of_sum) is None:
            with results_in_parts(call):
                total = ranks.summed(experts, latent, gathers)
            call.share_of_sum = ranks.own(F.pad(total.detach(), (0, -total.shape[1] % ranks.size)), 1).clone()
            return total

        own = [latent.detach(), share] if gathers else [share]
        by_rank = ranks.gather(torch.cat(own, 1)).unflatten(1, (ranks.size, -1))  # [tokens, ranks, channels]
        *inputs, total = (x.flatten(1) for x in by_rank.split([x.shape[1] for x in own], 2))
        if gathers:
            scatter = partial(ranks.redistribute, source=Partial(), target=Shard(1))
            latent = _Recalled.apply(latent, inputs.pop().to(latent.dtype), scatter)
        with results_in_parts(call):
            part = experts(latent)
        reduce = partial(ranks.redistribute, source=Partial(), target=Replicate())
        return _Recalled.apply(part, total[:, : part.shape[1]].to(part.dtype), reduce)

    def to_keep(self, stream: Tensor, update: Tensor | None, *bank: Tensor) -> tuple[Tensor | None, ...]:
        """Adds the update now where that is cheap, so that checkpointing keeps one tensor in place of two."""
        if self.grid is None or update is None or not torch.is_grad_enabled():
            return stream, update, *bank
        return stream + update, None, *bank

    def share(self, x: Tensor) -> Tensor:
        return x if self.grid is None else self._shared(x, Replicate())

    def join(self, x: Tensor) -> Tensor:
        return x if self.grid is None else self._joined(x, Replicate())

    def _shared(self, x: Tensor, source: Placement) -> Tensor:
        tokens = x.flatten(0, 1)
        tokens = F.pad(tokens, (0, 0, 0, -len(tokens) % self.ranks.size))
        return self.ranks.redistribute(tokens, source, Shard(0)).unsqueeze(0)

    def _joined(self, x: Tensor, gradient: Placement) -> Tensor:
        assert self.grid is not None
        tokens = self.ranks.redistribute(x[0], Shard(0), Replicate(), gradient)
        return tokens[: prod(self.grid)].unflatten(0, self.grid)


WHOLE = TokenShares(ALONE)


class Divided(nn.Module):
    """A module whose work ranks may divide. Its sizes stay those of the whole."""

    ranks = ALONE
    split_dim: int | None = None  # of its `weight`: 0 by outputs, 1 by inputs, or None if each rank uses all of it
    weight: Any

    @property
    def own_weight(self) -> Tensor:
        return self.ranks.part(self.weight, self.split_dim)


def own_weight(layer: Any) -> Tensor:
    """Gives the weight that this rank computes with, for a layer that may be divided or whole."""
    return layer.own_weight if isinstance(layer, Divided) else layer.weight


class DividedLinear(Divided, nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.own_weight)


class DividedConv2d(Divided, nn.Conv2d):  # type: ignore[misc]
    def forward(self, x: Tensor) -> Tensor:
        return F.conv2d(x, self.own_weight, None, self.stride, self.padding, self.dilation, self.groups)


def _whole_output(own: Tensor, ranks: Ranks, width: int) -> Tensor:
    """Gathers the ranks' output channels. The last ranks have fewer if they cannot share them equally."""
    rows, short = own.reshape(prod(own.shape[:-1]), -1), -(-width // ranks.size) - own.shape[-1]
    return ranks.gather(F.pad(rows, (0, short)) if short else rows, leaves=True)[:, :width].unflatten(0, own.shape[:-1])


class GatheredEmbedding(nn.Embedding):
    """An embedding of which each rank has some columns. Seen from outside it is whole, like `GatheredLinear`."""

    ranks: Ranks

    def forward(self, ids: Tensor) -> Tensor:
        return _whole_output(F.embedding(ids, local(self.weight), self.padding_idx), self.ranks, self.embedding_dim)


class GatheredLinear(nn.Linear):
    ranks: Ranks

    def forward(self, x: Tensor) -> Tensor:
        return _whole_output(F.linear(self.ranks.enter(x), local(self.weight)), self.ranks, self.out_features)


def divide(module: Any, ranks: Ranks, dim: int | None = None) -> None:
    """Makes one module part of divided work. torch's own layers get our subclass, which PEFT still knows."""
    module.__class__ = {nn.Linear: DividedLinear, nn.Conv2d: DividedConv2d}.get(type(module), type(module))
    if isinstance(module, Divided):
        module.ranks, module.split_dim = ranks, dim
