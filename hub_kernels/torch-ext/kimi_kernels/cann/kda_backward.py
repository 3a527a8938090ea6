"""The gradients of `kda_prefill`, in float32 throughout, since small gradients would vanish in float16.

A slot is one head's chunk of 32 tokens. `_spread` lays the slots out, batched products do all that needs no state, and
`_carry` takes the state forwards through each document and its gradient backwards. `_collect` then leads the slots'
gradients back to the inputs. Only `_carry` uses both kinds of core.
"""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..common.kda_math import unit_length
from ..common.launch import block_for, cdiv, chunk_tables, empty_like, launch, require, require_float
from ..common.primitives import sigmoid, storable
from . import target

_CHUNK = 32
_ROWS = 64  # of the state, in a task
_LOWEST_BOUND = -5.0  # measured from the middle of a chunk, decays then stay within e^±80
_SLOTS_AT_ONCE = 2048  # or a tenth of the heads. It bounds the scratch memory, which is about 400 KB a slot.


@triton.jit
def _place(CHUNKS, task, first_head, heads, HEADS: tl.constexpr):
    """Gives a slot's head, the row of its first token among all tokens' heads, and how many tokens it has."""
    chunk, head = CHUNKS + task // heads * 4, first_head + task % heads
    return head, tl.cast(tl.load(chunk), tl.int64) * HEADS + head, tl.load(chunk + 1)


@triton.jit
def _gate(FORGET, DT_BIAS, A_LOG, at, inside, head, tokens, DIM: tl.constexpr):
    """Gives the sigmoid's argument, its rate, and the sigmoid, which is zero after the last token."""
    token, lane = tl.arange(0, at.shape[0]).to(tl.float32), tl.arange(0, at.shape[1])
    z = tl.load(FORGET + at, inside, 0.0).to(tl.float32)
    rate = tl.exp(tl.load(A_LOG + head).to(tl.float32))
    z = (z + tl.load(DT_BIAS + head * DIM + lane, lane < DIM, 0.0).to(tl.float32)[None, :]) * rate
    return z, rate, sigmoid(z) * tl.where(token < tokens, 1.0, 0.0)[:, None]


@triton.jit
def _decays(g):
    """Gives the logarithm of the decay up to each token, up to the chunk's middle, and over all of it."""
    first_half = tl.where(tl.arange(0, g.shape[0]).to(tl.float32) < g.shape[0] // 2, 1.0, 0.0)
    return tl.cumsum(g, 0), tl.sum(g * first_half[:, None], 0)[None, :], tl.sum(g, 0)


@triton.jit(do_not_specialize=["tasks", "first_head", "heads"])
def _spread(
    tasks, Q, K, V, FORGET, BETA, A_LOG, DT_BIAS, GRAD, CHUNKS, WIDE, LATE, SURVIVAL, BETAS, first_head, heads,
    LOWER_BOUND: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    token, lane = tl.arange(0, CHUNK), tl.arange(0, BLOCK)
    size: tl.constexpr = CHUNK * BLOCK
    at, within = token[:, None] * (HEADS * DIM) + lane[None, :], token[:, None] * BLOCK + lane[None, :]
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        head, row, tokens = _place(CHUNKS, task, first_head, heads, HEADS)
        slot, apart = tl.cast(task, tl.int64), tl.cast(tasks, tl.int64) * size
        inside = (token[:, None] < tokens) & (lane[None, :] < DIM)
        wide, late = WIDE + slot * size, LATE + slot * (2 * size)
        tl.store(wide + within, tl.load(V + row * DIM + at, inside, 0.0).to(tl.float32))
        tl.store(wide + apart + within, tl.load(GRAD + row * DIM + at, inside, 0.0).to(tl.float32) * DIM**-0.5)
        beta = tl.load(BETA + row + token * HEADS, token < tokens, 0.0).to(tl.float32)
        tl.store(BETAS + slot * CHUNK + token, sigmoid(beta))

        _, _, opening = _gate(FORGET + row * DIM, DT_BIAS, A_LOG, at, inside, head, tokens, DIM)
        decay, middle, whole = _decays(opening * LOWER_BOUND)
        tl.store(SURVIVAL + slot * BLOCK + lane, tl.exp(whole))
        faded, centred = tl.exp(decay), tl.exp(decay - middle)
        q = unit_length(tl.load(Q + row * DIM + at, inside, 0.0).to(tl.float32))
        tl.store(late + within, q * centred)
        tl.store(wide + 2 * apart + within, q * faded)
        k = unit_length(tl.load(K + row * DIM + at, inside, 0.0).to(tl.float32))
        tl.store(late + size + within, k * centred)
        tl.store(wide + 3 * apart + within, k * -faded)
        tl.store(wide + 4 * apart + within, k * tl.exp(whole[None, :] - decay))
        tl.store(wide + 5 * apart + within, k / centred)


@triton.jit(do_not_specialize=["tasks", "first_head", "heads"])
def _carry(
    tasks, BASE, READ, WRITE, INITIAL, FOUND, STATES, GRAD, QUERY, FORWARD, OVERLAPS, FINAL, SURVIVAL, OFFSETS,
    first_head, heads, PRECISION: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr,
    CHUNK: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """A task is ROWS values of one head of one document. For each slot it stores the state that it meets, and then

        found = base + read @ state.T
        state = state * survival + found.T @ write

    With GRAD it walks backwards, and the state is a gradient, to which it adds `grad.T @ query`. OVERLAPS then gets
    each channel's product of that gradient with the FORWARD state, which is the gradient of the first token's decay.
    """
    token, lane = tl.arange(0, CHUNK)[:, None], tl.arange(0, BLOCK)[None, :]
    tiles: tl.constexpr = BLOCK // ROWS
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        document, head = task // (tiles * heads), task // tiles % heads
        value = task % tiles * ROWS + tl.arange(0, ROWS)
        own = tl.cast(document * HEADS + first_head + head, tl.int64) * (DIM * DIM)
        at, covered = value[:, None] * DIM + lane, (value[:, None] < DIM) & (lane < DIM)
        state = tl.load(INITIAL + own + at, covered, 0.0)
        begin, end = tl.load(OFFSETS + document), tl.load(OFFSETS + document + 1)
        for step in range(end - begin):
            slot = tl.cast(begin + step if GRAD is None else end - 1 - step, tl.int64) * heads + head
            start = slot * (CHUNK * BLOCK)
            keys, values = token * BLOCK + lane, token * BLOCK + value[None, :]
            stored = value[:, None] * BLOCK + lane
            state = storable(state)
            tl.store(STATES + slot * (BLOCK * BLOCK) + stored, state)
            found = tl.dot(tl.load(READ + start + keys), tl.trans(state), input_precision=PRECISION)
            found += tl.load(BASE + start + values)
            tl.store(FOUND + start + values, found)
            added = tl.dot(tl.trans(found), tl.load(WRITE + start + keys), input_precision=PRECISION)
            if GRAD is not None:
                grad = tl.trans(tl.load(GRAD + start + values))
                added = tl.dot(grad, tl.load(QUERY + start + keys), added, input_precision=PRECISION)
            state = state * tl.load(SURVIVAL + slot * BLOCK + lane) + added
            if GRAD is not None:
                overlap = tl.sum(state * tl.load(FORWARD + slot * (BLOCK * BLOCK) + stored), 0)
                tl.store(OVERLAPS + (slot * tiles + task % tiles) * BLOCK + tl.arange(0, BLOCK), overlap)
        if GRAD is not None:
            tl.store(FINAL + own + at, storable(state), covered)


@triton.jit
def _through_unit_length(X, X_GRAD, at, inside, grad):
    """Stores the gradient of X, given that of its `unit_length`, and returns X at unit length."""
    x = tl.load(X + at, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1) + 1e-6)[:, None]
    x *= scale
    tl.store(X_GRAD + at, ((grad - x * tl.sum(grad * x, 1)[:, None]) * scale).to(X_GRAD.dtype.element_ty), inside)
    return x


@triton.jit(do_not_specialize=["tasks", "first_head", "heads"])
def _collect(
    tasks, Q, K, FORGET, A_LOG, DT_BIAS, CHUNKS, BY_VALUE, BY_BETA, BY_FADED, BY_WRITE, BY_LATE, BY_EARLY, UNITS,
    OVERLAPS, Q_GRAD, K_GRAD, V_GRAD, FORGET_GRAD, BETA_GRAD, SHARES, first_head, heads,
    LOWER_BOUND: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    """Leads the slots' gradients back to the inputs.

    BY_LATE and BY_EARLY are to be multiplied by the slot's entry in UNITS. SHARES gets each slot's share of the
    gradients of `a_log` and `dt_bias`.
    """
    token, lane = tl.arange(0, CHUNK), tl.arange(0, BLOCK)
    size: tl.constexpr = CHUNK * BLOCK
    stored: tl.constexpr = V_GRAD.dtype.element_ty
    at, within = token[:, None] * (HEADS * DIM) + lane[None, :], token[:, None] * BLOCK + lane[None, :]
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        head, row, tokens = _place(CHUNKS, task, first_head, heads, HEADS)
        slot, first, inside = tl.cast(task, tl.int64), row * DIM, (token[:, None] < tokens) & (lane[None, :] < DIM)
        tl.store(V_GRAD + first + at, tl.load(BY_VALUE + slot * size + within).to(stored), inside)
        tl.store(BETA_GRAD + row + token * HEADS, tl.load(BY_BETA + slot * CHUNK + token), token < tokens)

        _, _, opening = _gate(FORGET + first, DT_BIAS, A_LOG, at, inside, head, tokens, DIM)
        decay, middle, whole = _decays(opening * LOWER_BOUND)
        unit, by_faded, by_late = tl.load(UNITS + slot), BY_FADED + slot * (2 * size), BY_LATE + slot * (2 * size)
        faded, centred = tl.exp(decay), tl.exp(decay - middle)
        early = tl.load(BY_EARLY + slot * size + within) / centred * unit
        early += tl.load(BY_WRITE + slot * size + within) * tl.exp(whole[None, :] - decay)
        late = tl.load(by_late + size + within) * centred * unit + tl.load(by_faded + size + within) * faded
        by_decay = (late - early) * _through_unit_length(K + first, K_GRAD + first, at, inside, late + early)
        late = tl.load(by_late + within) * centred * unit + tl.load(by_faded + within) * faded
        by_decay += late * _through_unit_length(Q + first, Q_GRAD + first, at, inside, late)

        by_gate = tl.load(OVERLAPS + slot * BLOCK + lane)[None, :] + by_decay - tl.cumsum(by_decay, 0)
        z, rate, opening = _gate(FORGET + first, DT_BIAS, A_LOG, at, inside, head, tokens, DIM)
        by_z = by_gate * opening * (1 - opening) * LOWER_BOUND
        tl.store(SHARES + slot * (2 * BLOCK) + lane, tl.sum(by_z * z, 0))
        tl.store(SHARES + slot * (2 * BLOCK) + BLOCK + lane, tl.sum(by_z, 0) * rate)
        tl.store(FORGET_GRAD + first + at, (by_z * rate).to(FORGET_GRAD.dtype.element_ty), inside)


@cache
def _patterns(device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Gives the token pairs that queries and then keys do not see, the identity, and each level's blocks to merge."""
    i, j = torch.arange(_CHUNK, device="cpu").unsqueeze(1), torch.arange(_CHUNK, device="cpu")
    sides = [1 << level for level in range(_CHUNK.bit_length() - 1)]
    merged = torch.stack([(i // side == j // side + 1) & (j // side % 2 == 0) for side in sides])
    return torch.cat([j > i, j >= i]).to(device), (i == j).float().to(device), merged.float().to(device)


def _unit_lower_inverse(lower: Tensor) -> Tensor:
    """Gives (I + lower)^-1 by merging ever larger diagonal blocks."""
    _, identity, merged = _patterns(lower.device)
    inverse = identity - lower * merged[0]
    for blocks in merged[1:]:
        inverse = inverse - inverse @ (lower * blocks) @ inverse
    return inverse


def _of_heads(
    heads: range, inputs: list[Tensor], grads: list[Tensor], states: list[Tensor], cu_seqlens: list[int], bound: float
) -> Tensor:
    """Writes these heads' parts of `grads`, and gives their gradients of `a_log` and `dt_bias`, [heads, 2, channels].

    `states` are the initial state, the final state's gradient, and room for the initial state's gradient.
    """
    q, k, _, forget, _, a_log, dt_bias, _ = inputs
    chunks, offsets = chunk_tables(tuple(cu_seqlens), _CHUNK, q.device)
    slots, block, hidden = len(chunks) * len(heads), block_for(q.shape[2]), _patterns(q.device)[0]
    which, sizes, rows = (heads.start, len(heads)), (*q.shape[1:], block, _CHUNK), min(block, _ROWS)

    def empty(*shape: int) -> Tensor:
        return q.new_empty(shape, dtype=torch.float32)

    def carry(base: Tensor, read: Tensor, write: Tensor, initial: Tensor, *backwards: Tensor) -> list[Tensor]:
        found = [empty(slots, _CHUNK, block), empty(slots, block, block)]
        launch(
            _carry, len(initial) * len(heads) * (block // rows), base, read, write, initial, *found,
            *(backwards or [None] * 5), survival, offsets, *which, target.precision(torch.float32), *sizes, rows,
        )  # fmt: skip
        return found

    wide, late = empty(6, slots, _CHUNK, block), empty(slots, 2 * _CHUNK, block)
    survival, beta, overlaps = empty(slots, block), empty(slots, _CHUNK, 1), empty(slots, block // rows, block)
    launch(_spread, slots, *inputs, chunks, wide, late, survival, beta, *which, bound, *sizes)
    v, grad, query, recall, write, early = wide

    # A chunk's corrections are `solve @ (v + recall @ state.T)`. Queries and keys lie one above the other.
    scores, key_key = (late @ early.mT).masked_fill_(hidden, 0).chunk(2, 1)
    inverse = _unit_lower_inverse(beta * key_key)
    solve = inverse * beta.mT
    read = solve @ recall
    corrections, met = carry(solve @ v, read, write, states[0])
    by_correction, by_state = carry(scores.mT @ grad, write, read, states[1], grad, query, met, overlaps, states[2])

    solved = inverse.mT @ by_correction
    by_value, by_beta = solved * beta, (solved * corrections).sum(2, keepdim=True) * (1 - beta)
    both = torch.cat([grad, -by_value], 1)
    by_square = (both @ corrections.mT).masked_fill_(hidden, 0)
    units = by_square.abs().amax((1, 2), keepdim=True) + 1e-30  # only values near 1 stay in range beside e^±80
    by_square /= units
    by_slot = both @ met, corrections @ by_state, by_square @ early, by_square.mT @ late, units, overlaps.sum(1)
    shares = empty(len(chunks), len(heads), 2, block)
    launch(
        _collect, slots, q, k, forget, a_log, dt_bias, chunks, by_value, by_beta, *by_slot, *grads, shares, *which,
        bound, *sizes,
    )  # fmt: skip
    return shares.sum(0)


def kda_prefill_backward(grad: Tensor, state_grad: Tensor, *arguments: Any) -> list[Tensor]:
    *tensors, state, cu_seqlens, bound = arguments
    require_float(grad)
    (_, heads, dim), inputs = grad.shape, [x.contiguous() for x in (*tensors, grad)]
    require(dim <= 128, "heads of at most 128")
    require(bound is not None and bound >= _LOWEST_BOUND, "a gate whose bound is -5 or more")
    grads = [*map(empty_like, inputs[:4]), torch.empty_like(inputs[4], dtype=torch.float32)]
    state_grad = state_grad.float().contiguous()
    states = [torch.zeros_like(state_grad) if state is None else state.contiguous(), state_grad, empty_like(state_grad)]
    chunks = len(chunk_tables(tuple(cu_seqlens), _CHUNK, grad.device)[0])
    at_once = max(_SLOTS_AT_ONCE // chunks, cdiv(heads, 10))
    with torch.autocast(grad.device.type, enabled=False):
        groups = (range(heads)[first : first + at_once] for first in range(0, heads, at_once))
        shares = torch.cat([_of_heads(group, inputs, grads, states, cu_seqlens, bound) for group in groups])
    grads += [shares[:, 0].sum(1), shares[:, 1, :dim].flatten()]
    return [found.to(x.dtype) for found, x in zip(grads, tensors)] + ([] if state is None else states[2:])
