"""Kimi Delta Attention: a delta rule whose state decays per key channel.

The state is [values, keys] per head, in float32, so that each value's row is contiguous and updates on its own.

A window is a document's last `taps` inputs, oldest first, as transformers' caches hold it.
"""

from collections import defaultdict
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint

from .norms import gated_rms_norm


def short_conv(
    x: Tensor,  # [tokens, channels]
    weight: Tensor,  # [channels, 1, taps]; the last tap meets the current token
    window: Tensor | None,  # [documents, channels, taps]; None is zeros
    cu_seqlens: list[int],
) -> Tensor:
    """Gives the SiLU of the causal convolution, [tokens, channels]."""
    documents, taps = len(cu_seqlens) - 1, weight.shape[-1]
    if window is None:
        window = x.new_zeros(documents, x.shape[1], taps)
    lengths = torch.tensor(cu_seqlens).diff()
    # One long sequence in which each document follows its own window.
    pieces = zip(window.mT, x.split(lengths.tolist()), strict=True)
    joined = torch.cat([piece for pair in pieces for piece in pair]).float()
    span = len(joined) - taps
    out = joined[1 : 1 + span] * weight[:, 0, 0]
    for tap in range(1, taps):
        out = out + joined[tap + 1 : tap + 1 + span] * weight[:, 0, tap]
    tokens = torch.arange(len(x)) + taps * torch.arange(documents).repeat_interleave(lengths)
    return F.silu(out.index_select(0, tokens.to(x.device))).to(x.dtype)


def advance_window(x: Tensor, window: Tensor, cu_seqlens: list[int]) -> Tensor:
    """Gives the windows after the tokens of `x`."""
    taps = window.shape[-1]
    latest = [x[max(start, end - taps) : end] for start, end in pairwise(cu_seqlens)]
    return torch.stack([torch.cat([old, new.T], -1)[:, -taps:] for old, new in zip(window, latest, strict=True)])


_CHUNK = 16
# Tokens worked on at once. Scratch memory is bounded by this, in backward too.
_SPAN = 256
# Decays leave the matrix products only if e^(bound * _CHUNK) stays within float32.
_LOWEST_FACTORABLE_BOUND = -5.0


def kda_step(
    q: Tensor,  # [batch, heads * dim], before the convolution, like k and v
    k: Tensor,
    v: Tensor,
    forget: Tensor,  # [batch, heads * dim]
    beta: Tensor,  # [batch, heads], before the sigmoid
    gate: Tensor,  # [batch, heads * dim]
    q_conv: Tensor,  # [heads * dim, 1, taps]
    k_conv: Tensor,
    v_conv: Tensor,
    a_log: Tensor,  # [heads]
    dt_bias: Tensor,  # [heads * dim]
    norm_weight: Tensor,  # [dim]
    window: Tensor,  # [batch, 3 * heads * dim, taps], updated in place
    state: Tensor,  # [batch, heads, dim, dim], updated in place
    real: Tensor | None,  # [batch], false for padding, which changes neither and gives zeros
    lower_bound: float | None,
    eps: float,
    slots: Tensor | None,  # int32 [batch]; with it, `window` and `state` are pools, and these are the rows' entries
) -> Tensor:
    """Takes one token through the convolutions, the delta rule and the gated norm, giving [batch, heads * dim].

    For a block, the first six arguments, `real` and the result have an axis of tokens after the batch.
    """
    if slots is not None:
        own = window.index_select(0, slots), state.index_select(0, slots)
        weights = q_conv, k_conv, v_conv, a_log, dt_bias, norm_weight
        out = kda_step(q, k, v, forget, beta, gate, *weights, *own, real, lower_bound, eps, None)
        for pool, rows in zip((window, state), own, strict=True):
            pool.index_copy_(0, slots.long(), rows)
        return out
    if q.dim() == 3:
        inputs = zip(*(x.unbind(1) for x in (q, k, v, forget, beta, gate)), strict=True)
        shared = q_conv, k_conv, v_conv, a_log, dt_bias, norm_weight, window, state
        reals = [None] * q.shape[1] if real is None else real.unbind(1)
        steps: list[Any] = [(*x, *shared, at, lower_bound, eps, None) for x, at in zip(inputs, reals, strict=True)]
        return torch.stack([kda_step(*step) for step in steps], 1)

    dtype, heads = q.dtype, state.shape[:3]
    new_window = torch.cat([window[..., 1:], torch.cat([q, k, v], -1).unsqueeze(-1)], -1)
    convolved = F.silu((new_window.float() * torch.cat([q_conv, k_conv, v_conv]).squeeze(1)).sum(-1))
    q, k, v = (part.reshape(heads) for part in convolved.chunk(3, -1))
    q, k = _unit_length(q) * heads[-1] ** -0.5, _unit_length(k)

    new_state = state.clone() * _log_decay(forget.reshape(heads), a_log, dt_bias, lower_bound).exp().unsqueeze(-2)
    correction = beta.float().sigmoid().unsqueeze(-1) * (v - (new_state * k.unsqueeze(-2)).sum(-1))
    new_state = new_state + correction.unsqueeze(-1) * k.unsqueeze(-2)
    out = (new_state * q.unsqueeze(-2)).sum(-1)

    for old, new in ((window, new_window.detach()), (state, new_state.detach())):
        old.copy_(new if real is None else torch.where(real.view(-1, *[1] * (old.dim() - 1)), new, old))
    out = gated_rms_norm(out, gate.reshape(heads), norm_weight, eps).flatten(1).to(dtype)
    return out if real is None else out.masked_fill(~real.unsqueeze(1), 0)


def kda_prefill(
    q: Tensor,  # [tokens, heads, dim], after the convolution, like k and v
    k: Tensor,
    v: Tensor,
    forget: Tensor,  # [tokens, heads, dim]
    beta: Tensor,  # [tokens, heads], before the sigmoid
    a_log: Tensor,  # [heads]
    dt_bias: Tensor,  # [heads * dim]
    state: Tensor | None,  # [documents, heads, dim, dim]; None is zeros
    cu_seqlens: list[int],
    lower_bound: float | None,
) -> tuple[Tensor, Tensor]:
    """Runs the delta rule over documents. It gives the output [tokens, heads, dim], and each one's final state."""
    lengths = [end - start for start, end in pairwise(cu_seqlens)]
    if state is None:
        state = q.new_zeros(len(lengths), *q.shape[1:], q.shape[-1], dtype=torch.float32)
    real = q.new_ones(len(q), 1, 1, dtype=torch.float32)
    inputs = [x.split(lengths) for x in (q, k, v, forget, beta.unsqueeze(-1), real)]
    outputs, states = list(inputs[2]), list(state)

    for group in _similar_lengths(lengths):
        padded = [pad_sequence([x[document] for document in group], batch_first=True) for x in inputs]
        carried, pieces = torch.stack([states[document] for document in group]), []
        for span in zip(*(x.split(_SPAN, 1) for x in padded), strict=True):
            arguments: tuple[Any, ...] = (*span, a_log, dt_bias, carried, lower_bound)
            recompute = torch.is_grad_enabled() and padded[0].shape[1] > _SPAN
            piece, carried = checkpoint(_span, *arguments, use_reentrant=False) if recompute else _span(*arguments)
            pieces.append(piece.to(v.dtype))
        for document, out, final in zip(group, torch.cat(pieces, 1), carried, strict=True):
            outputs[document], states[document] = out[: lengths[document]], final
    return torch.cat(outputs), torch.stack(states)


def _similar_lengths(lengths: list[int]) -> list[list[int]]:
    """Groups the non-empty documents so that padding to a group's longest at most doubles them."""
    groups = defaultdict(list)
    for document, length in enumerate(lengths):
        if length:
            groups[max(length, _CHUNK).bit_length()].append(document)
    return list(groups.values())


def _span(
    q: Tensor,  # [documents, tokens, heads, dim]
    k: Tensor,
    v: Tensor,
    forget: Tensor,
    beta: Tensor,  # [documents, tokens, heads, 1]
    real: Tensor,  # [documents, tokens, 1, 1], zero after a document's end
    a_log: Tensor,
    dt_bias: Tensor,
    state: Tensor,
    lower_bound: float | None,
) -> tuple[Tensor, Tensor]:
    tokens = q.shape[1]
    decay = _chunks(_log_decay(forget, a_log, dt_bias, lower_bound) * real).cumsum(-2)
    beta = _chunks(beta.float().sigmoid() * real)
    q, k, v = _chunks(_unit_length(q) * q.shape[-1] ** -0.5), _chunks(_unit_length(k)), _chunks(v.float())

    # Within a chunk the corrections solve (I + L) c = beta (v - k S), where L[i, j] is what j's correction tells i.
    query_key, key_key = _decayed_products(q, k, decay, lower_bound)
    solve = _unit_lower_inverse(beta * key_key) * beta.mT
    last = decay[..., -1:, :]
    per_chunk = (solve @ v, solve @ (k * decay.exp()), q * decay.exp(), query_key, k * (last - decay).exp(), last.exp())

    outputs = []
    for written, recall, query, scores, key, survival in zip(*per_chunk, strict=True):
        correction = written - recall @ state.mT
        outputs.append(query @ state.mT + scores @ correction)
        state = state * survival + correction.mT @ key
    return torch.cat(outputs, -2).transpose(1, 2)[:, :tokens], state


def _chunks(x: Tensor) -> Tensor:
    """Turns [documents, tokens, heads, dim] into [chunks, documents, heads, _CHUNK, dim], padded with zeros."""
    x = F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % _CHUNK))
    return x.unflatten(1, (-1, _CHUNK)).permute(1, 0, 3, 2, 4).contiguous()


def _decayed_products(q: Tensor, k: Tensor, decay: Tensor, lower_bound: float | None) -> tuple[Tensor, Tensor]:
    """Gives `sum(x_i * k_j * exp(decay_i - decay_j))`: for x = q where j <= i, and for x = k where j < i."""
    if lower_bound is not None and lower_bound >= _LOWEST_FACTORABLE_BOUND:
        centred = decay - decay[..., _CHUNK // 2, None, :].detach()
        early, late = (k * (-centred).exp()).mT, centred.exp()
        return ((q * late) @ early).tril(), ((k * late) @ early).tril(-1)
    future = torch.ones(_CHUNK, _CHUNK, dtype=torch.bool, device=q.device).triu(1).unsqueeze(-1)
    keys = k.unsqueeze(-3) * (decay.unsqueeze(-2) - decay.unsqueeze(-3)).masked_fill(future, 0).exp()  # [i, j, dim]
    query_key, key_key = (keys @ torch.stack([q, k], -1)).unbind(-1)
    return query_key.tril(), key_key.tril(-1)


def _unit_lower_inverse(lower: Tensor) -> Tensor:
    """Gives (I + lower)^-1 by merging ever larger diagonal blocks. A power series cancels badly when keys repeat."""
    index = torch.arange(_CHUNK, device=lower.device)
    inverse = torch.eye(_CHUNK, dtype=lower.dtype, device=lower.device)
    for level in range(_CHUNK.bit_length() - 1):
        block = index // 2**level
        siblings = (block[:, None] == block + 1) & (block % 2 == 0)
        inverse = inverse - inverse @ (lower * siblings) @ inverse
    return inverse


def _unit_length(x: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _log_decay(forget: Tensor, a_log: Tensor, dt_bias: Tensor, lower_bound: float | None) -> Tensor:
    z = forget.float() + dt_bias.float().view(forget.shape[-2:])
    rate = a_log.float().exp().unsqueeze(-1)
    return -rate * F.softplus(z) if lower_bound is None else lower_bound * torch.sigmoid(rate * z)
