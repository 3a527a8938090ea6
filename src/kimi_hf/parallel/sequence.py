"""Between the modules that tensor parallelism splits, each rank can keep a share of the tokens instead of all.

The residual stream and its bank, the norms, the router and the latent projections then cost each rank a share too.
"""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from transformers import PreTrainedModel

from ..layers.documents import Documents, Step
from ..upstream.torch_internals import own_parameters
from .ranks import compute_locally, redistribute, sum_gradient, sum_over_ranks, wrap_forward


class TokenShares:
    """How the running layer's tokens lie: whole on every rank, or as shares [1, tokens / ranks, hidden]."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh
        self.grid: tuple[int, int] | None = None  # batch and length, while the tokens are shared out

    def divided(self) -> bool:
        return self.grid is not None

    def enter(self, x: Tensor) -> Tensor:
        """All tokens, for a module of which each rank has a part."""
        return self.join(x, Partial()) if self.divided() else sum_gradient(x, self.mesh)

    def leave(self, x: Tensor) -> Tensor:
        """The sum of those parts' outputs."""
        return self.share(x, Partial()) if self.divided() else sum_over_ranks(x, self.mesh)

    def share(self, x: Tensor, source: Placement) -> Tensor:
        tokens = x.flatten(0, 1)
        tokens = F.pad(tokens, (0, 0, 0, -len(tokens) % self.mesh.size()))
        return redistribute(tokens, self.mesh, source, Shard(0)).unsqueeze(0)

    def join(self, x: Tensor, gradient: Placement) -> Tensor:
        assert self.grid is not None
        return redistribute(x[0], self.mesh, Shard(0), Replicate(), gradient)[: prod(self.grid)].unflatten(0, self.grid)


def share_tokens(decoder: PreTrainedModel, shares: TokenShares, split: Iterable[nn.Module]) -> None:
    """`split` are the modules that see to their own gradients. A decoding step is too short to share out."""

    def run_layer(forward: Callable[..., Any], *states: Any, layout: Documents | Step, **kwargs: Any) -> Any:
        # Set by each layer, since gradient checkpointing runs them again after other inputs have passed.
        shares.grid = (layout.new.batch, layout.new.length) if isinstance(layout, Documents) else None
        stream, update, *bank = states
        if update is None and shares.divided():  # only the embeddings come without an update
            stream = shares.share(stream, Replicate())
        return forward(stream, update, *bank, layout=layout, **kwargs)

    def run_last_norm(forward: Callable[..., Any], *args: Any) -> tuple[Tensor, Tensor]:
        stream, out = forward(*args)
        return stream, shares.join(out, Replicate()) if shares.divided() else out

    skipped = {module for parent in (*split, decoder.embed_tokens) for module in parent.modules()}
    for module in decoder.modules():
        if own_parameters(module) and module not in skipped:
            compute_locally(module, shares.mesh, shares.divided)
    for layer in decoder.layers:
        wrap_forward(layer, run_layer)
    wrap_forward(decoder.norm, run_last_norm)


def share_images(tower: Any, mesh: DeviceMesh) -> None:
    """Each rank encodes some of the items, and all receive the results."""
    ranks, rank = mesh.size(), mesh.get_local_rank()

    def run(forward: Callable[..., list[Tensor]], pixel_values: Tensor, grids: list[list[int]]) -> list[Tensor]:
        tower._check(pixel_values, grids)  # on every rank, so that none is left waiting
        sizes = [prod(grid) for grid in grids]
        by_rank, patches = assign_to_ranks(sizes, ranks), pixel_values.split(sizes)
        if mine := by_rank[rank]:
            encoded = forward(torch.cat([patches[item] for item in mine]), [grids[item] for item in mine])
        else:  # the smallest item there is, so that this rank takes part in the backward pass
            encoded = forward(pixel_values[: prod(tower.window)], [[1, *tower.window]])

        rows = [[prod(grids[item][1:]) // prod(tower.window) for item in items] for items in by_rank]
        local, longest = torch.cat(encoded), max(map(sum, rows))
        gathered = redistribute(F.pad(local, (0, 0, 0, longest - len(local))), mesh, Shard(0), Replicate())
        features: dict[int, Tensor] = {}
        for items, counts, block in zip(by_rank, rows, gathered.split(longest), strict=True):
            features.update(zip(items, block[: sum(counts)].split(counts) if items else (), strict=True))
        return [features[item] for item in range(len(grids))]

    for module in tower.modules():
        if own_parameters(module):
            compute_locally(module, mesh)
    wrap_forward(tower, run)


def assign_to_ranks(sizes: list[int], ranks: int) -> list[list[int]]:
    """Each rank's items: the largest that is left goes to the rank that has least."""
    by_rank: list[list[int]] = [[] for _ in range(ranks)]
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        min(by_rank, key=lambda items: sum(sizes[held] for held in items)).append(item)
    return by_rank
