"""Random arguments for each operator, at K3's sizes unless told otherwise. Kernels are checked and timed on these."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

Arguments = tuple[Any, ...]


@dataclass(frozen=True)
class Samples:
    device: torch.device | str
    dtype: torch.dtype

    def _normal(self, *shape: int, mean: float = 0.0, std: float = 1.0, wide: bool = False) -> Tensor:
        dtype = torch.float32 if wide else self.dtype
        return torch.empty(shape, dtype=dtype, device=self.device).normal_(mean, std)

    def _gain(self, width: int, wide: bool = False) -> Tensor:
        return self._normal(width, mean=1.0, std=0.2, wide=wide)

    def _bytes(self, *shape: int, low: int = 0, high: int = 256) -> Tensor:
        return torch.randint(low, high, shape, dtype=torch.uint8, device=self.device)

    def _decay(self, heads: int, dim: int, saturated: bool) -> tuple[Tensor, Tensor]:
        """`A_log` and `dt_bias`. Saturated gates sit at their lower bound."""
        bias = self._normal(heads * dim, mean=40.0 if saturated else -3.0, std=2.0, wide=True)
        return self._normal(heads, std=0.2, wide=True), bias

    def rms_norm(self, tokens: int, width: int = 3584) -> Arguments:
        return self._normal(tokens, width), self._gain(width), 1e-5

    def gated_rms_norm(self, tokens: int, heads: int = 96, dim: int = 128) -> Arguments:
        return self._normal(tokens, heads, dim), self._normal(tokens, heads, dim), self._gain(dim, wide=True), 1e-5

    def residual_mix(self, tokens: int, banked: int = 8, update: bool = True, width: int = 7168) -> Arguments:
        stream, added, *bank = (self._normal(1, tokens, width, std=1 + index / 2) for index in range(banked + 2))
        scorer = self._gain(width), self._normal(1, width, std=2 * width**-0.5)
        return stream, added if update else None, bank, *scorer, self._gain(width), 1e-5

    def glu(self, tokens: int, width: int = 6144, activation: Arguments = ("situ", 4.0, 25.0)) -> Arguments:
        return self._normal(tokens, width, std=4.0), self._normal(tokens, width, std=12.0), *activation

    def route(
        self,
        tokens: int,
        experts: int = 896,
        width: int = 7168,
        choice: Arguments = (16, 1, 1),
        weighting: Arguments = (False, True, 1.0),
    ) -> Arguments:
        weight, bias = self._normal(experts, width, std=width**-0.5), self._normal(experts, std=0.02, wide=True)
        return self._normal(tokens, width), weight, bias, *choice, *weighting

    def mxfp4_experts(
        self,
        tokens: int,
        experts: int = 896,
        top_k: int = 16,
        width: int = 3584,
        inner: int = 3072,
        among: int | None = None,
        activation: Arguments = ("situ", 4.0, 25.0),
    ) -> Arguments:
        """Tokens choose among the last `among` experts."""
        among = among or experts
        chosen = torch.rand(tokens, among, device=self.device).topk(top_k).indices.int() + (experts - among)
        tensors = []
        for rows, inputs in ((2 * inner, width), (width, inner)):
            scale = 125 - inputs.bit_length() // 2  # keeps the activations near 1
            tensors += [self._bytes(experts, rows, inputs // 2)]
            tensors += [self._bytes(experts, rows, inputs // 32, low=scale - 1, high=scale + 3)]
        weights = self._normal(tokens, top_k, wide=True).softmax(-1)
        return self._normal(tokens, width), chosen, weights, *tensors, *activation

    def short_conv(self, lengths: Sequence[int], width: int = 12288, resumed: bool = True) -> Arguments:
        window = self._normal(len(lengths), width, 4) if resumed else None
        weight = self._normal(width, 1, 4, std=0.5, wide=True)
        return self._normal(sum(lengths), width), weight, window, [0, *accumulate(lengths)]

    def kda_prefill(
        self,
        lengths: Sequence[int],
        heads: int = 96,
        dim: int = 128,
        lower_bound: float | None = -5.0,
        resumed: bool = True,
        saturated: bool = False,
    ) -> Arguments:
        tokens, bounds = sum(lengths), [0, *accumulate(lengths)]
        q, k, v, forget = (self._normal(tokens, heads, dim, mean=0.3) for _ in range(4))
        state = self._normal(len(lengths), heads, dim, dim, std=0.3, wide=True) if resumed else None
        return (
            q,
            k,
            v,
            forget,
            self._normal(tokens, heads),
            *self._decay(heads, dim, saturated),
            state,
            bounds,
            lower_bound,
        )

    def kda_step(
        self,
        batch: int,
        heads: int = 96,
        dim: int = 128,
        lower_bound: float | None = -5.0,
        padded: bool = False,
        saturated: bool = False,
    ) -> Arguments:
        q, k, v, forget, gate = (self._normal(batch, heads * dim) for _ in range(5))
        taps = (self._normal(heads * dim, 1, 4, std=0.5, wide=True) for _ in range(3))
        weights = *taps, *self._decay(heads, dim, saturated), self._gain(dim, wide=True)
        memory = self._normal(batch, 3 * heads * dim, 4), self._normal(batch, heads, dim, dim, std=0.3, wide=True)
        real = torch.arange(batch, device=self.device) % 2 == 1 if padded else None
        return q, k, v, forget, self._normal(batch, heads), gate, *weights, *memory, real, lower_bound, 1e-5

    def mla_decode(
        self,
        batch: int,
        used: int,
        slots: int | None = None,
        padded: bool = False,
        heads: int = 96,
        rank: int = 512,
        dim: int = 64,
    ) -> Arguments:
        """With `slots`, the cache is static. Padded rows start ever later."""
        length = None if slots is None else torch.tensor(used, device=self.device)
        slots, visible = slots or used, None
        if padded:
            visible = torch.arange(slots) >= torch.arange(batch).unsqueeze(1) * used // batch
            visible = visible.to(self.device)
        queries = self._normal(batch, heads, rank), self._normal(batch, heads, dim)
        cache = self._normal(batch, slots, rank), self._normal(batch, slots, dim)
        return *queries, *cache, length, visible, 2 * (rank + dim) ** -0.5

    def index_scores(
        self, batch: int, queries: int, used: int, slots: int | None = None, heads: int = 64, dim: int = 128
    ) -> Arguments:
        """At Dots3-Note's sizes. With `slots`, the cache is static."""
        length = None if slots is None else torch.tensor(used, device=self.device)
        keys = self._normal(batch, slots or used, dim // 2 + dim)[..., dim // 2 :]  # cached after the shared keys
        return self._normal(batch, queries, heads, dim), self._normal(batch, queries, heads, wide=True), keys, length

    def sparse_mla(
        self, batch: int, queries: int, slots: int, count: int, heads: int = 128, rank: int = 512, dim: int = 64
    ) -> Arguments:
        """At Dots3-Note's sizes. A fifth of the choices are empty, and all of the first of several rows."""
        chosen = torch.randint(-slots // 4, slots, (batch, queries, count), device=self.device).clamp_min(-1).int()
        chosen[:, :, -1] = slots - 1
        chosen[: int(batch > 1)] = -1
        q = self._normal(batch, queries, heads, rank), self._normal(batch, queries, heads, dim)
        cache = self._normal(batch, slots, rank), self._normal(batch, slots, 3 * dim)[..., :dim]
        return *q, *cache, chosen, 2 * (rank + dim) ** -0.5
