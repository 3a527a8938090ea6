"""The vision tower and the projector. An item is an image or a clip; its patches run by frame, row and column."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from math import prod

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import Replicate, Shard
from transformers.modeling_layers import GradientCheckpointingLayer

from ...layers.norms import RMSNorm, Weight
from ...layers.ranks import Divided
from ...ops.dispatch import OperatorModule
from ...ops.moe import ACTIVATIONS
from ...ops.self_check.cases import Form
from .configuration_kimi_k3 import KimiK3VisionConfig

_NORM_EPS = torch.finfo(torch.float32).eps
_THETA = 10000.0

Grids = list[list[int]]  # per item: frames, rows, columns


class PatchEmbedding(nn.Module):
    def __init__(self, config: KimiK3VisionConfig) -> None:
        super().__init__()
        self.interpolation = config.pos_emb_interpolation_mode
        self.proj = nn.Conv2d(3, config.vt_hidden_size, config.patch_size, stride=config.patch_size, bias=False)
        self.pos_emb = Weight(config.init_pos_emb_height, config.init_pos_emb_width, config.vt_hidden_size)

    def forward(self, patches: Tensor, grids: Grids) -> Tensor:
        table = self.pos_emb()
        x = self.proj(patches.to(table.dtype)).flatten(1)
        positions = {grid: self._positions(table, *grid).to(x.dtype) for grid in set(map(tuple, grids))}
        return x + torch.cat([positions[tuple(grid)] for grid in grids])

    def _positions(self, table: Tensor, frames: int, rows: int, columns: int) -> Tensor:
        table = table.float()
        if table.shape[:2] != (rows, columns):
            table = F.interpolate(table.permute(2, 0, 1)[None], (rows, columns), mode=self.interpolation)[0]
            table = table.permute(1, 2, 0)
        if frames > 1:
            half = table.shape[-1] // 2
            angles = torch.outer(torch.arange(frames), _THETA ** -(torch.arange(half) / half))
            table = table + torch.cat([angles.sin(), angles.cos()], -1).to(table.device)[:, None, None]
        return table.flatten(0, -2)


def _rotation_angles(grids: Grids, head_dim: int) -> Tensor:
    """Gives [patches, 1, head_dim / 2]: even pairs of channels turn with the column, odd pairs with the row."""
    frequencies = _THETA ** -(torch.arange(0, head_dim, 4) / head_dim)
    places = [torch.cartesian_prod(torch.arange(h), torch.arange(w)).flip(1).repeat(t, 1) for t, h, w in grids]
    return (torch.cat(places)[:, None, :] * frequencies[:, None]).flatten(1).unsqueeze(1)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.float().unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2).to(x.dtype)


class VisionMLP(nn.Module):
    def __init__(self, config: KimiK3VisionConfig) -> None:
        super().__init__()
        self.activation = config.activation_func
        self.fc0 = nn.Linear(config.vt_hidden_size, config.vt_intermediate_size, bias=False)
        self.fc1 = nn.Linear(config.vt_intermediate_size, config.vt_hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.fc1(ACTIVATIONS[self.activation](self.fc0(x)))


class KimiK3VisionBlock(GradientCheckpointingLayer, OperatorModule):
    def __init__(self, config: KimiK3VisionConfig, head_dim: int) -> None:
        super().__init__()
        self.head_dim = head_dim
        hidden, inner = config.vt_hidden_size, config.vt_num_attention_heads * head_dim
        self.norm0 = RMSNorm(hidden, _NORM_EPS)
        self.wqkv = nn.Linear(hidden, 3 * inner, bias=False)
        self.wo = nn.Linear(inner, hidden, bias=False)
        self.norm1 = RMSNorm(hidden, _NORM_EPS)
        self.mlp = VisionMLP(config)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: list[int]) -> Tensor:
        q, k, v = self.wqkv(self.norm0(x)).unflatten(-1, (3, -1, self.head_dim)).unbind(1)
        q, k = _rotate(q, cos, sin), _rotate(k, cos, sin)
        x = x + self.wo(self.ops.attention(q, k, v, cu_seqlens, cu_seqlens, self.head_dim**-0.5, False).flatten(1))
        return x + self.mlp(self.norm1(x))

    def calls(self) -> Iterator[tuple[str, Form]]:
        yield "attention", {"dim": self.head_dim, "value_dim": self.head_dim, "causal": False}


class VisionEncoder(nn.Module):
    def __init__(self, config: KimiK3VisionConfig) -> None:
        super().__init__()
        self.head_dim = (config.qkv_hidden_size or config.vt_hidden_size) // config.vt_num_attention_heads
        self.blocks = nn.ModuleList(
            KimiK3VisionBlock(config, self.head_dim) for _ in range(config.vt_num_hidden_layers)
        )
        self.final_layernorm = RMSNorm(config.vt_hidden_size, _NORM_EPS)

    def forward(self, x: Tensor, grids: Grids) -> Tensor:
        angles = _rotation_angles(grids, self.head_dim).to(x.device)
        cos, sin = angles.cos(), angles.sin()
        cu_seqlens = [0, *accumulate(t * h * w for t, h, w in grids)]
        for block in self.blocks:
            x = block(x, cos, sin, cu_seqlens)
        return self.final_layernorm(x)


def _assign_to_ranks(sizes: list[int], ranks: int) -> list[list[int]]:
    """Lists each rank's items: the largest that is left goes to the rank that has least."""
    by_rank: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for item in sorted(range(len(sizes)), key=lambda item: -sizes[item]):
        rank = loads.index(min(loads))  # by its number, since dynamo's `min` of lists gives a copy
        by_rank[rank].append(item)
        loads[rank] += sizes[item]
    return by_rank


class VisionTower(Divided):
    def __init__(self, config: KimiK3VisionConfig) -> None:
        super().__init__()
        self.patch_size, self.max_frames = config.patch_size, config.init_pos_emb_time
        self.window = tuple(config.merge_kernel_size)
        self.patch_embed = PatchEmbedding(config)
        self.encoder = VisionEncoder(config)

    def forward(self, pixel_values: Tensor, grids: Grids) -> list[Tensor]:
        """Averages each item's frames, and joins each window's patches: [windows, window size * width]."""
        self._check(pixel_values, grids)  # on every rank, so that none is left waiting
        return self._encode(pixel_values, grids) if self.ranks.size == 1 else self._in_shares(pixel_values, grids)

    def _in_shares(self, pixel_values: Tensor, grids: Grids) -> list[Tensor]:
        """Has each rank encode some of the items, and gives the results to all."""
        ranks, sizes = self.ranks, [prod(grid) for grid in grids]
        by_rank, patches = _assign_to_ranks(sizes, ranks.size), pixel_values.split(sizes)
        if mine := by_rank[ranks.rank]:
            encoded = self._encode(torch.cat([patches[item] for item in mine]), [grids[item] for item in mine])
        else:  # the smallest item there is, so that this rank takes part in the backward pass
            encoded = self._encode(pixel_values[: prod(self.window)], [[1, *self.window]])

        rows = [[prod(grids[item][1:]) // prod(self.window) for item in items] for items in by_rank]
        own, longest = torch.cat(encoded), max(map(sum, rows))
        gathered = ranks.redistribute(F.pad(own, (0, 0, 0, longest - len(own))), Shard(0), Replicate())
        features: dict[int, Tensor] = {}
        for items, counts, block in zip(by_rank, rows, gathered.split(longest), strict=True):
            features.update(zip(items, block[: sum(counts)].split(counts) if items else (), strict=True))
        return [features[item] for item in range(len(grids))]

    def _encode(self, pixel_values: Tensor, grids: Grids) -> list[Tensor]:
        x = self.encoder(self.patch_embed(pixel_values, grids), grids)
        high, wide = self.window
        return [
            item.view(t, h // high, high, w // wide, wide, -1).mean(0).transpose(1, 2).flatten(2).flatten(0, 1)
            for item, (t, h, w) in zip(x.split([t * h * w for t, h, w in grids]), grids, strict=True)
        ]

    @contextmanager
    def recording(self) -> Iterator[list[Tensor]]:
        """Collects the first block's input and each block's output, [patches, width]."""
        states: list[Tensor] = []
        with ExitStack() as hooks:
            for module in (self.patch_embed, *self.encoder.blocks):
                hooks.enter_context(module.register_forward_hook(lambda _, __, out: states.append(out)))
            yield states

    def _check(self, pixel_values: Tensor, grids: Grids) -> None:
        for t, h, w in grids:
            if not 1 <= t <= self.max_frames or min(h, w) < 1 or h % self.window[0] or w % self.window[1]:
                raise ValueError(
                    f"`image_grid_thw` has the row {[t, h, w]}; it needs 1 to {self.max_frames} frames, "
                    f"and rows and columns that are multiples of {self.window}"
                )
        expected = [sum(t * h * w for t, h, w in grids), 3, self.patch_size, self.patch_size]
        if list(pixel_values.shape) != expected:
            raise ValueError(f"`pixel_values` is {list(pixel_values.shape)}, but `image_grid_thw` calls for {expected}")


class _Activation(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor) -> Tensor:
        return ACTIVATIONS[self.name](x)


class Projector(nn.Module):
    def __init__(self, config: KimiK3VisionConfig, text_width: int) -> None:
        super().__init__()
        width = config.vt_hidden_size * config.merge_kernel_size[0] * config.merge_kernel_size[1]
        self.proj = nn.Sequential(
            nn.Linear(width, width, bias=False),
            _Activation(config.projector_hidden_act),
            nn.Linear(width, text_width, bias=False),
        )
        self.post_norm = RMSNorm(text_width, config.projector_ln_eps)

    def forward(self, x: Tensor) -> Tensor:
        return self.post_norm(self.proj(x))
