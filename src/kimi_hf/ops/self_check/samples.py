"""Random arguments for each operator, at K3's sizes unless told otherwise. Kernels are checked and timed on these."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

Arguments = tuple[Any, ...]

_PAGE = 128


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

    def _quantized(
        self, count: int, outputs: int, inputs: int, coding: str, block: tuple[int, int], scales: torch.dtype
    ) -> tuple[Tensor, Tensor]:
        """Gives random codes, and scales that keep the products near 1."""
        rows, columns, dtype, bits = {
            "e2m1": (outputs, inputs // 2, torch.uint8, 2),
            "int4": (outputs, inputs // 2, torch.int32, 3),
            "int4_rows": (outputs // 2, inputs, torch.int8, 3),
            "int8": (outputs, inputs, torch.int8, 7),
            "e4m3": (outputs, inputs, torch.uint8, 7),
        }[coding]
        codes = self._bytes(count, rows, columns)
        if coding == "e4m3":
            codes = codes.masked_fill(codes % 128 == 127, 0)  # NaN
        blocks, exponent = (count, -(-outputs // block[0]), -(-inputs // block[1])), -bits - inputs.bit_length() // 2
        if scales == torch.uint8:
            return codes.view(dtype), self._bytes(*blocks, low=exponent + 126, high=exponent + 130)
        return codes.view(dtype), (self._normal(*blocks, mean=2.0, std=0.5, wide=True) * 2.0**exponent).to(scales)

    def _ends(self, lengths: Sequence[int]) -> Tensor:
        return torch.tensor(list(accumulate(lengths)), device=self.device)

    def _visible(self, batch: int, used: int, slots: int) -> Tensor:
        """Gives a mask whose rows start ever later."""
        return (torch.arange(slots) >= torch.arange(batch).unsqueeze(1) * used // batch).to(self.device)

    def _paged(self, used: int, least: int, *caches: Tensor) -> tuple[list[Tensor], Tensor, Tensor]:
        """Gives pools with their pages out of order, lengths from `used` down towards `least`, and the page table."""
        batch = len(caches[0])
        pools = [cache.unflatten(1, (-1, _PAGE)).flatten(0, 1) for cache in caches]
        lengths = used - torch.arange(batch) * (used - least) // batch
        return pools, lengths.int().to(self.device), torch.randperm(len(pools[0])).int().view(batch, -1).to(self.device)

    def _with_gradients(self, arguments: Arguments, outputs: int = 1) -> Arguments:
        """Puts gradients, each shaped like the first argument, before a forward operator's arguments."""
        return *(self._normal(*arguments[0].shape) for _ in range(outputs)), *arguments

    def _decay(self, heads: int, dim: int, saturated: bool) -> tuple[Tensor, Tensor]:
        """Gives `A_log` and `dt_bias`. Saturated gates sit at their lower bound."""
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

    def linear_sum(self, rows: int, outputs: int = 3216, inputs: int = 7168, more: Sequence[int] = ()) -> Arguments:
        x, *others = (self._normal(rows, width + 8)[:, :width] for width in (inputs, *more))
        return x, [self._normal(outputs, width, std=width**-0.5) for width in (inputs, *more)], others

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
        coding: str = "e2m1",
        scales: torch.dtype = torch.uint8,
    ) -> Arguments:
        """Tokens choose among the last `among` experts."""
        among = among or experts
        chosen = torch.rand(tokens, among, device=self.device).topk(top_k).indices.int() + (experts - among)
        tensors: list[Tensor] = []
        for outputs, inputs in (2 * inner, width), (width, inner):
            block = 1, inputs if coding == "int4_rows" else 32
            tensors += self._quantized(experts, outputs, inputs, coding, block, scales)
        weights = self._normal(tokens, top_k, wide=True).softmax(-1)
        return self._normal(tokens, width), chosen, weights, *tensors, *activation

    def int4_experts(self, tokens: int, **sizes: Any) -> Arguments:
        """Gives `mxfp4_experts`'s arguments in INT4, at Kimi K2.5's sizes."""
        k25: dict[str, Any] = {"experts": 384, "top_k": 8, "width": 7168, "inner": 2048, "coding": "int4"}
        k25 |= {"activation": ("silu", None, None), "scales": torch.float16}
        return self.mxfp4_experts(tokens, **k25 | sizes)

    def sort_rows(self, tokens: int, experts: int = 896, top_k: int = 16, width: int = 3584) -> Arguments:
        chosen = torch.rand(tokens, experts, device=self.device).topk(top_k).indices.int()
        return self._normal(tokens, width), chosen, experts

    def sum_rows(self, tokens: int, experts: int = 896, top_k: int = 16, width: int = 3584) -> Arguments:
        places = torch.randperm(tokens * top_k, device=self.device).int()
        return self._normal(len(places), width), places, self._normal(tokens, top_k, wide=True).softmax(-1)

    def packed_linear(
        self,
        lengths: Sequence[int] | int,
        coding: str = "e2m1",
        block: tuple[int, int] = (1, 32),
        scales: torch.dtype = torch.uint8,
        transposed: bool = False,
        inputs: int = 3072,
        outputs: int = 3584,
        grouped: bool = True,
        repacked: bool = False,
    ) -> Arguments:
        """One length is a plain linear layer, as are rows that are not `grouped`. A block of 0 inputs is a row."""
        lengths = lengths if grouped or isinstance(lengths, int) else sum(lengths)
        groups, block = [lengths] if isinstance(lengths, int) else lengths, (block[0], block[1] or inputs)
        x, ends = self._normal(sum(groups), outputs if transposed else inputs), self._ends(groups)
        tensors = self._quantized(len(groups), outputs, inputs, coding, block, scales)
        held = (tensor.mT.contiguous().mT for tensor in tensors) if repacked else tensors
        return x, *held, None if isinstance(lengths, int) else ends, coding, list(block), transposed

    def quantized_linear(self, lengths: Sequence[int], coding: str = "int4_rows", **sizes: Any) -> Arguments:
        scaling: dict[str, Any] = {} if coding == "e2m1" else {"block": (1, 0), "scales": torch.float32}
        x, codes, scales, ends, *_ = self.packed_linear(lengths, coding, **scaling, **sizes)
        shifts = None
        if coding == "int4_rows":  # ModelSlim's `scale_bias`
            halves = (codes << 4) >> 4, codes >> 4
            shifts = 8 * scales * torch.stack([half.sum(2) for half in halves], 2).view_as(scales)
        return x, codes, scales, shifts, ends, coding

    def grouped_linear(self, lengths: Sequence[int], inputs: int = 3072, outputs: int = 3584) -> Arguments:
        weight = self._normal(len(lengths), outputs, inputs, std=inputs**-0.5)
        return self._normal(sum(lengths), inputs), weight, self._ends(lengths)

    def grouped_outer(self, lengths: Sequence[int], inputs: int = 3072, outputs: int = 16) -> Arguments:
        return self._normal(sum(lengths), outputs), self._normal(sum(lengths), inputs), self._ends(lengths)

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
        tokens, cu_seqlens = sum(lengths), [0, *accumulate(lengths)]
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
            cu_seqlens,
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
        tokens: int | None = None,
        pooled: bool = False,
    ) -> Arguments:
        """With `tokens`, each row has a block of so many. Pools have one slot more than there are rows."""
        rows = (batch,) if tokens is None else (batch, tokens)
        (q, k, v, gate), forget = self._normal(*rows, 4 * heads * dim).chunk(4, -1), self._normal(*rows, heads * dim)
        taps = (self._normal(heads * dim, 1, 4, std=0.5, wide=True) for _ in range(3))
        weights = *taps, *self._decay(heads, dim, saturated), self._gain(dim, wide=True)
        held, slots = batch + pooled, torch.arange(batch, 0, -1, device=self.device).int() if pooled else None
        memory = self._normal(held, 3 * heads * dim, 4), self._normal(held, heads, dim, dim, std=0.3, wide=True)
        real = torch.arange(batch * (tokens or 1), device=self.device).view(rows) % 2 == 1 if padded else None
        return q, k, v, forget, self._normal(*rows, heads), gate, *weights, *memory, real, lower_bound, 1e-5, slots

    def attention(
        self,
        lengths: Sequence[int],
        cached: Sequence[int] | None = None,
        heads: int = 96,
        dim: int = 192,
        value_dim: int = 128,
        causal: bool = True,
    ) -> Arguments:
        """Each document has `lengths` queries, after `cached` earlier keys."""
        keys = [new + old for new, old in zip(lengths, cached or [0] * len(lengths), strict=True)]
        q, k = self._normal(sum(lengths), heads, dim), self._normal(sum(keys), heads, dim)
        v = self._normal(sum(keys), heads, value_dim)
        return q, k, v, [0, *accumulate(lengths)], [0, *accumulate(keys)], dim**-0.5, causal

    def mla_decode(
        self,
        batch: int,
        used: int,
        slots: int | None = None,
        padded: bool = False,
        heads: int = 96,
        rank: int = 512,
        dim: int = 64,
        tokens: int | None = None,
        paged: bool = False,
    ) -> Arguments:
        """With `slots`, the cache is static. The last `tokens` in use are a block."""
        rows = (batch,) if tokens is None else (batch, tokens)
        length = None if slots is None else torch.tensor(used, device=self.device)
        room, pages = slots or -(-used // _PAGE) * _PAGE, None  # a growing cache has whole pages
        slots = room if paged else slots or used
        visible = self._visible(batch, used // 4 if paged else used, slots) if padded else None
        queries = self._normal(*rows, heads, rank), self._normal(*rows, heads, dim)
        cache = [self._normal(batch, room, width)[:, :slots] for width in (rank, dim)]
        if paged:
            cache, length, pages = self._paged(used, tokens or 1, *cache)
        return *queries, *cache, length, visible, 2 * (rank + dim) ** -0.5, pages

    def choose_tokens(
        self,
        batch: int,
        queries: int,
        used: int,
        slots: int | None = None,
        count: int = 2048,
        padded: bool = False,
        heads: int = 32,
        dim: int = 128,
        paged: bool = False,
    ) -> Arguments:
        """The default sizes are K3.1's. With `slots`, the cache is static."""
        length, slots = None if slots is None else torch.tensor(used, device=self.device), slots or used
        keys, pages = self._normal(batch, slots + -slots % _PAGE * paged, dim // 2 + dim), None
        if paged:
            (keys,), length, pages = self._paged(used, queries, keys)
        visible = self._visible(batch, used, slots) if padded else None
        q, weights = self._normal(batch, queries, heads, dim), self._normal(batch, queries, heads).float()
        return q, weights, keys[..., dim // 2 :], length, visible, count, pages  # cached after the shared keys

    def sparse_mla(
        self, batch: int, queries: int, slots: int, count: int, heads: int = 128, rank: int = 512, dim: int = 64
    ) -> Arguments:
        """The sizes are Dots3-Note's. A fifth of the choices are empty, as are all in the first of several rows."""
        chosen = torch.randint(-slots // 4, slots, (batch, queries, count), device=self.device).clamp_min(-1).int()
        chosen[:, :, -1] = slots - 1
        chosen[: int(batch > 1)] = -1
        q = self._normal(batch, queries, heads, rank), self._normal(batch, queries, heads, dim)
        cache = self._normal(batch, slots, rank), self._normal(batch, slots, 3 * dim)[..., :dim]
        return *q, *cache, chosen, 2 * (rank + dim) ** -0.5

    def rms_norm_backward(self, **sizes: Any) -> Arguments:
        return self._with_gradients(self.rms_norm(**sizes))

    def gated_rms_norm_backward(self, **sizes: Any) -> Arguments:
        return self._with_gradients(self.gated_rms_norm(**sizes))

    def residual_mix_backward(self, **sizes: Any) -> Arguments:
        return self._with_gradients(self.residual_mix(**sizes), outputs=2)

    def glu_backward(self, **sizes: Any) -> Arguments:
        return self._with_gradients(self.glu(**sizes))

    def short_conv_backward(self, **sizes: Any) -> Arguments:
        return self._with_gradients(self.short_conv(**sizes, resumed=False))

    def sparse_mla_backward(self, **sizes: Any) -> Arguments:
        return self._with_gradients(self.sparse_mla(**sizes))

    def kda_prefill_backward(self, **sizes: Any) -> Arguments:
        grad, *arguments = self._with_gradients(self.kda_prefill(**sizes))
        _, heads, dim = grad.shape
        return grad, self._normal(len(sizes["lengths"]), heads, dim, dim, std=0.1, wide=True), *arguments
