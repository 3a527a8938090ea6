"""KDA over whole documents, in chunks of 32 tokens.

`_prepare` does what needs no state, for all chunks at once. `_scan` then carries the state through each document.
What passes between them is float16 for 16-bit inputs: it is bounded, and bfloat16 would double the error.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..backend import target
from .kda_math import log_decay, unit_length
from .launch import block_for, chunk_tables, empty_like, launch, require, require_float
from .primitives import disposable, exp, sigmoid, storable, unit_lower_inverse

_CHUNK = 32
# Measured from the middle of a chunk, decays then stay within e^±80, which float32 holds.
_LOWEST_FACTORABLE_BOUND = -5.0


@triton.jit
def _decayed_products(q, k, g, decay, FACTORED: tl.constexpr, PRECISION: tl.constexpr):
    """Gives `sum(x_i * k_j * exp(decay_i - decay_j))` for x = q and x = k. Entries with j > i are meaningless."""
    token = tl.arange(0, q.shape[0])
    if FACTORED:
        first_half = (token < q.shape[0] // 2).to(tl.float32)
        centred = decay - tl.sum(g * first_half[:, None], 0)[None, :]
        late, early = exp(centred), tl.trans(k * exp(-centred))
        query_key = tl.dot(q * late, early, input_precision=PRECISION)
        key_key = tl.dot(k * late, early, input_precision=PRECISION)
    else:
        query_key = tl.zeros((q.shape[0], q.shape[0]), tl.float32)
        key_key = tl.zeros((q.shape[0], q.shape[0]), tl.float32)
        for j in range(q.shape[0]):
            pick = tl.where(token.to(tl.float32) == j, 1.0, 0.0)
            since = tl.minimum(decay - tl.sum(decay * pick[:, None], 0)[None, :], 0.0)
            key = tl.sum(k * pick[:, None], 0)[None, :] * exp(since)
            query_key += tl.sum(q * key, 1)[:, None] * pick[None, :]
            key_key += tl.sum(k * key, 1)[:, None] * pick[None, :]
    return query_key, key_key


@triton.jit(do_not_specialize=["tasks"])
def _prepare(
    tasks, Q, K, FORGET, BETA, A_LOG, DT_BIAS, CHUNKS, WIDE, SQUARE, SURVIVAL,
    LOWER_BOUND: tl.constexpr, FACTORED: tl.constexpr, PRECISION: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
):  # fmt: skip
    token, lane = tl.arange(0, CHUNK), tl.arange(0, BLOCK)
    i, j = token[:, None], token[None, :]
    stored: tl.constexpr = WIDE.dtype.element_ty
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        chunk, head = CHUNKS + task // HEADS * 4, task % HEADS
        first, tokens = tl.cast(tl.load(chunk), tl.int64) * HEADS + head, tl.load(chunk + 1)
        at, inside = i * (HEADS * DIM) + lane[None, :], (i < tokens) & (lane[None, :] < DIM)
        z = tl.load(FORGET + first * DIM + at, inside, 0.0).to(tl.float32)
        q = tl.load(Q + first * DIM + at, inside, 0.0).to(tl.float32)
        k = tl.load(K + first * DIM + at, inside, 0.0).to(tl.float32)
        beta = sigmoid(tl.load(BETA + first + token * HEADS, token < tokens, 0.0).to(tl.float32))

        z += tl.load(DT_BIAS + head * DIM + lane, lane < DIM, 0.0)[None, :]
        g = log_decay(z, exp(tl.load(A_LOG + head).to(tl.float32)), LOWER_BOUND)
        g *= tl.where(token.to(tl.float32) < tokens, 1.0, 0.0)[:, None]
        decay, whole = tl.cumsum(g, 0), tl.sum(g, 0)
        q, k = unit_length(q), unit_length(k)

        slot = tl.cast(task, tl.int64)
        wide = WIDE + slot * (3 * CHUNK * BLOCK) + i * BLOCK + lane[None, :]
        faded = exp(decay)
        tl.store(wide, (q * faded).to(stored))
        tl.store(wide + CHUNK * BLOCK, (k * faded).to(stored))
        tl.store(wide + 2 * CHUNK * BLOCK, (k * exp(whole[None, :] - decay)).to(stored))
        tl.store(SURVIVAL + slot * BLOCK + lane, exp(whole))

        query_key, key_key = _decayed_products(q, k, g, decay, FACTORED, PRECISION)
        lag = (i - j).to(tl.float32)
        lower = tl.where(lag > 0, key_key, 0.0) * beta[:, None]
        solve = unit_lower_inverse(lower, i, j, stored, PRECISION) * beta[None, :]
        square = SQUARE + slot * (2 * CHUNK * CHUNK) + i * CHUNK + j
        tl.store(square, tl.where(lag >= 0, query_key, 0.0).to(stored))
        tl.store(square + CHUNK * CHUNK, solve.to(stored))


@triton.jit(do_not_specialize=["tasks"])
def _scan(
    tasks, V, CHUNKS, OFFSETS, WIDE, SQUARE, SURVIVAL, INITIAL, OUT, FINAL, PRECISION: tl.constexpr,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK: tl.constexpr, CHUNK: tl.constexpr,
    ROWS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """A task is ROWS values of one head of one document. All products are transposed, to keep the state on the left."""
    token, lane = tl.arange(0, CHUNK), tl.arange(0, BLOCK)
    stored: tl.constexpr = WIDE.dtype.element_ty
    tiles: tl.constexpr = BLOCK // ROWS
    for task in range(tl.program_id(0), tasks, tl.num_programs(0)):
        document, head = task // (tiles * HEADS), task // tiles % HEADS
        value = task % tiles * ROWS + tl.arange(0, ROWS)
        state_start = tl.cast(task // tiles, tl.int64) * (DIM * DIM)
        state_at, covered = value[:, None] * DIM + lane[None, :], (value[:, None] < DIM) & (lane[None, :] < DIM)
        if INITIAL is None:
            state = tl.zeros((ROWS, BLOCK), tl.float32)
        else:
            state = tl.load(INITIAL + state_start + state_at, covered, 0.0)

        begin, end = tl.load(OFFSETS + document), tl.load(OFFSETS + document + 1)
        start, length = 0, 0
        if begin < end:
            start = tl.load(CHUNKS + begin * 4)
            length = tl.load(CHUNKS + (end - 1) * 4 + 1) + (end - 1 - begin) * CHUNK
        for chunk in tl.range(0, end - begin, num_stages=STAGES):
            slot = tl.cast(begin + chunk, tl.int64) * HEADS + head
            wide = WIDE + slot * (3 * CHUNK * BLOCK) + token[:, None] * BLOCK + lane[None, :]
            square = SQUARE + slot * (2 * CHUNK * CHUNK) + token[:, None] * CHUNK + token[None, :]
            first = (tl.cast(start + chunk * CHUNK, tl.int64) * HEADS + head) * DIM
            at = token[:, None] * (HEADS * DIM) + value[None, :]
            inside = (token[:, None] < length - chunk * CHUNK) & (value[None, :] < DIM)

            query, recall, key = tl.load(wide), tl.load(wide + CHUNK * BLOCK), tl.load(wide + 2 * CHUNK * BLOCK)
            scores, solve = tl.load(square), tl.load(square + CHUNK * CHUNK)
            v = tl.trans(tl.load(V + first + at, inside, 0.0)).to(tl.float32)
            survival = tl.load(SURVIVAL + slot * BLOCK + lane)

            narrow = state.to(stored)
            surprise = v - tl.dot(disposable(narrow), tl.trans(recall), input_precision=PRECISION)
            out = tl.dot(narrow, tl.trans(query), input_precision=PRECISION)
            correction = tl.dot(surprise.to(stored), tl.trans(solve), input_precision=PRECISION).to(stored)
            state = tl.dot(disposable(correction), key, state * survival[None, :], input_precision=PRECISION)
            out = tl.dot(correction, tl.trans(scores), out, input_precision=PRECISION) * DIM**-0.5
            tl.store(OUT + first + at, tl.trans(out.to(OUT.dtype.element_ty)), inside)
        tl.store(FINAL + state_start + state_at, storable(state), covered)


def kda_prefill(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    forget: Tensor,
    beta: Tensor,
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor | None,
    cu_seqlens: list[int],
    lower_bound: float | None,
) -> tuple[Tensor, Tensor]:
    require_float(q)
    _, heads, dim = q.shape
    require(dim <= 128, "heads of at most 128")
    q, k, v, forget, beta = (x.contiguous() for x in (q, k, v, forget, beta))
    chunks, offsets = chunk_tables(tuple(cu_seqlens), _CHUNK, q.device)
    documents, slots, block = len(cu_seqlens) - 1, len(chunks) * heads, block_for(dim)
    stored = torch.float32 if q.dtype == torch.float32 else torch.float16
    wide = q.new_empty(slots, 3, _CHUNK, block, dtype=stored)  # decayed queries, keys that recall, keys that write
    square = q.new_empty(slots, 2, _CHUNK, _CHUNK, dtype=stored)  # query-key scores, and the corrections' solver
    survival = q.new_empty(slots, block, dtype=torch.float32)
    factored = lower_bound is not None and lower_bound >= _LOWEST_FACTORABLE_BOUND
    shared = target.precision(q.dtype), heads, dim, block, _CHUNK

    launch(
        _prepare, slots, q, k, forget, beta, a_log, dt_bias, chunks, wide, square, survival, lower_bound, factored,
        *shared, **target.PREPARE_TILES,
    )  # fmt: skip
    out, final = empty_like(v), q.new_empty(documents, heads, dim, dim, dtype=torch.float32)
    tiles = target.scan_tiles(block, q.dtype)
    launch(
        _scan, documents * heads * (block // tiles["ROWS"]), v, chunks, offsets, wide, square, survival,
        None if state is None else state.contiguous(), out, final, *shared, **tiles,
    )  # fmt: skip
    return out, final
