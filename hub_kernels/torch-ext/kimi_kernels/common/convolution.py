"""KDA's causal convolution of four taps, followed by SiLU. A program walks down its tokens with three rows in hand."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import target
from .launch import block_for, cdiv, chunk_tables, empty_like, launch, require, require_float
from .primitives import sigmoid, storable


@triton.jit
def load_taps(BASE, channel, inside):
    """Loads the four columns of [channels, 4], oldest first, in float32."""
    block = tl.load(BASE + channel[:, None] * 4 + tl.arange(0, 4)[None, :], inside[:, None], 0.0).to(tl.float32)
    even, odd = tl.split(tl.reshape(block, (channel.shape[0], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _history(X, start, channel, inside, WIDTH: tl.constexpr):
    """Loads the three rows before `start`."""
    history = X + tl.cast(tl.maximum(start - 3, 0), tl.int64) * WIDTH
    x0 = tl.load(history + channel, inside, 0.0).to(tl.float32)
    x1 = tl.load(history + WIDTH + channel, inside, 0.0).to(tl.float32)
    return x0, x1, tl.load(history + 2 * WIDTH + channel, inside, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["tasks"])
def _short_conv(tasks, X, WEIGHT, WINDOW, CHUNKS, OUT, WIDTH: tl.constexpr, BLOCK: tl.constexpr, STAGES: tl.constexpr):
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        chunk = CHUNKS + task // blocks * 4
        start, tokens, document, place = tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 2), tl.load(chunk + 3)
        channel = task % blocks * BLOCK + tl.arange(0, BLOCK)
        inside = channel < WIDTH
        w0, w1, w2, w3 = load_taps(WEIGHT, channel, inside)

        if place > 0:
            x0, x1, x2 = _history(X, start, channel, inside, WIDTH)
        elif WINDOW is not None:
            _expired, x0, x1, x2 = load_taps(WINDOW + tl.cast(document, tl.int64) * (WIDTH * 4), channel, inside)
        else:
            x0, x1, x2 = tl.zeros_like(w0), tl.zeros_like(w0), tl.zeros_like(w0)

        for token in tl.range(start, start + tokens, num_stages=STAGES):
            row = tl.cast(token, tl.int64) * WIDTH
            x3 = tl.load(X + row + channel, inside, 0.0).to(tl.float32)
            out = x0 * w0 + x1 * w1 + x2 * w2 + x3 * w3
            tl.store(OUT + row + channel, (out * sigmoid(out)).to(OUT.dtype.element_ty), inside)
            x0, x1, x2 = x1, x2, x3


def short_conv(x: Tensor, weight: Tensor, window: Tensor | None, cu_seqlens: list[int]) -> Tensor:
    require_float(x)
    require(weight.shape[-1] == 4, "a convolution of four taps")
    width, out = x.shape[1], empty_like(x)
    tiles = target.conv_tiles(block_for(width))
    chunks, _ = chunk_tables(tuple(cu_seqlens), target.CONV_CHUNK, x.device)
    window = None if window is None else window.contiguous()
    tasks = len(chunks) * cdiv(width, tiles["BLOCK"])
    launch(_short_conv, tasks, x.contiguous(), weight.contiguous(), window, chunks, out, width, **tiles)
    return out


@triton.jit(do_not_specialize=["tasks", "chunks"])
def _short_conv_backward(
    tasks,
    GRAD,
    X,
    WEIGHT,
    CHUNKS,
    X_GRAD,
    SHARES,
    chunks,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
):
    """A token's gradient is whole three tokens later, so a program walks that far into the next chunk."""
    blocks: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        index = task // blocks
        chunk, following = CHUNKS + index * 4, CHUNKS + tl.minimum(index + 1, chunks - 1) * 4
        start, tokens, place = tl.load(chunk), tl.load(chunk + 1), tl.load(chunk + 3)
        readable = tokens + tl.where(tl.load(following + 3) > place, tl.load(following + 1), 0)
        channel = task % blocks * BLOCK + tl.arange(0, BLOCK)
        inside = channel < WIDTH
        w0, w1, w2, w3 = load_taps(WEIGHT, channel, inside)
        zeros = tl.zeros((BLOCK,), tl.float32)
        x0, x1, x2 = zeros, zeros, zeros
        if place > 0:
            x0, x1, x2 = _history(X, start, channel, inside, WIDTH)

        owed0, owed1, owed2, share0, share1, share2, share3 = zeros, zeros, zeros, zeros, zeros, zeros, zeros
        for step in tl.range(0, tokens + 3, num_stages=STAGES):
            row = tl.cast(start + tl.minimum(step, readable - 1), tl.int64) * WIDTH
            x3 = tl.load(X + row + channel, inside, 0.0).to(tl.float32)
            out = x0 * w0 + x1 * w1 + x2 * w2 + x3 * w3
            opening = sigmoid(out)
            grad = tl.load(GRAD + row + channel, inside, 0.0).to(tl.float32) * opening * (1 + out * (1 - opening))
            grad *= tl.where(step < readable, 1.0, 0.0)
            if step >= 3:
                whole = X_GRAD + tl.cast(start + tl.maximum(step - 3, 0), tl.int64) * WIDTH
                tl.store(whole + channel, (owed0 + grad * w0).to(X_GRAD.dtype.element_ty), inside)
            owed0, owed1, owed2 = owed1 + grad * w1, owed2 + grad * w2, grad * w3
            grad *= tl.where(step < tokens, 1.0, 0.0)
            share0, share1, share2, share3 = (
                share0 + grad * x0,
                share1 + grad * x1,
                share2 + grad * x2,
                share3 + grad * x3,
            )
            x0, x1, x2 = x1, x2, x3

        shares = SHARES + tl.cast(index, tl.int64) * (4 * WIDTH)
        tl.store(shares + channel, storable(share0), inside)
        tl.store(shares + WIDTH + channel, storable(share1), inside)
        tl.store(shares + 2 * WIDTH + channel, storable(share2), inside)
        tl.store(shares + 3 * WIDTH + channel, storable(share3), inside)


def short_conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, window: Tensor | None, cu_seqlens: list[int]
) -> list[Tensor]:
    require_float(x)
    require(weight.shape[-1] == 4 and window is None, "a convolution of four taps, with no cache before it")
    width, x_grad = x.shape[1], empty_like(x)
    tiles = target.conv_tiles(block_for(width))
    chunks, _ = chunk_tables(tuple(cu_seqlens), target.CONV_CHUNK, x.device)
    shares = x.new_empty(len(chunks), 4, width, dtype=torch.float32)  # of the weight's gradient
    launch(
        _short_conv_backward, len(chunks) * cdiv(width, tiles["BLOCK"]),
        grad.contiguous(), x.contiguous(), weight.contiguous(), chunks, x_grad, shares, len(chunks), width, **tiles,
    )  # fmt: skip
    return [x_grad, shares.sum(0).T.unsqueeze(1).to(weight.dtype)]
