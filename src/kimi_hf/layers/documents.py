"""Works out which tokens of a batch belong together, once per forward pass, for all layers.

A document is a row's real tokens, or one of several runs packed into a row. Nothing crosses between documents.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import Cache

from ..cache.interface import length_on_host
from .projections import SEPARATE, Projections
from .ranks import WHOLE, TokenShares


class AttentionWeights:
    """Collects each MLA layer's attention weights. It is no dict or dataclass, which FSDP would copy for each layer."""

    def __init__(self) -> None:
        self.by_layer: dict[int, Tensor] = {}


@dataclass(frozen=True)
class Step:
    """One new token per row, or a short block of them, after a cache. Describing it needs no value from the device."""

    visible: Tensor | None  # [batch, slots], false for padding; None if there is none
    real: Tensor | None  # the new tokens' entries in `visible`: [batch], or [batch, tokens] for a block
    shares: TokenShares
    project: Projections
    paged: bool = False  # whether the cache is in the runner's pool
    attentions: AttentionWeights | None = None  # if they are asked for


@dataclass(frozen=True)
class Tokens:
    """The real tokens of a [batch, length] grid, in one line and cut into documents."""

    batch: int
    length: int
    cu_seqlens: list[int]  # document d is the tokens from entry d up to entry d + 1
    places: Tensor | None  # their places in the flattened grid; None if there is no padding

    def gather(self, x: Tensor) -> Tensor:
        """Turns [batch, length or more, ...] into the real tokens, [tokens, ...]."""
        x = x[:, : self.length].flatten(0, 1)
        return x if self.places is None else x.index_select(0, self.places.to(x.device))

    def scatter(self, x: Tensor) -> Tensor:
        """Turns [tokens, ...] into [batch, length, ...], with zeros for padding."""
        if self.places is not None:
            x = x.new_zeros(self.batch * self.length, *x.shape[1:]).index_copy(0, self.places.to(x.device), x)
        return x.unflatten(0, (self.batch, self.length))

    def numbers(self, device: torch.device) -> Tensor:
        """Gives the number of each token's document, from 1, with 0 for padding: int32 [batch, length]."""
        sizes = torch.tensor(self.cu_seqlens).diff()
        return self.scatter(torch.arange(1, len(sizes) + 1, dtype=torch.int32).repeat_interleave(sizes).to(device))


@dataclass(frozen=True)
class Documents:
    new: Tokens
    seen: Tokens  # the cached tokens and the new ones
    shares: TokenShares = WHOLE
    project: Projections = SEPARATE
    attentions: AttentionWeights | None = None

    @property
    def packed(self) -> bool:
        return len(self.new.cu_seqlens) - 1 > self.new.batch


def check_mask(attention_mask: Tensor, batch: int, tokens: int) -> None:
    if attention_mask.dim() != 2 or len(attention_mask) != batch or attention_mask.shape[1] < tokens:
        raise ValueError(
            f"`attention_mask` must be [batch, cached + new tokens], here [{batch}, {tokens}], "
            f"not {list(attention_mask.shape)}"
        )


def check_mask_values(mask: Tensor) -> None:
    if mask.dtype != torch.bool and (
        ((mask != 0) & (mask != 1)).any() or (mask.is_floating_point() and not mask.any())
    ):
        raise ValueError(
            "`attention_mask` must be 1 for a token and 0 for padding. It is not additive, and does not number "
            "documents: pack those with `position_ids`"
        )


def describe_step(attention_mask: Tensor | None, batch: int, cache: Cache, length: int = 1) -> Step:
    return Step(*_step_masks(attention_mask, batch, cache, length), WHOLE, SEPARATE)


def _step_masks(mask: Tensor | None, batch: int, cache: Cache, length: int) -> tuple[Tensor | None, Tensor | None]:
    if mask is None:
        return None, None
    known = length_on_host(cache)
    check_mask(mask, batch, (known or 0) + length)
    if mask.is_cpu and not torch.compiler.is_compiling():  # on a device, a step must not wait
        check_mask_values(mask)
    visible = mask.bool()
    if known is not None:
        return visible, visible[:, known : known + length].squeeze(1)
    if (unlisted := cache.get_max_length() - visible.shape[1]) > 0:
        visible = torch.nn.functional.pad(visible, (0, unlisted))
    past = torch.as_tensor(cache.get_seq_length(), device=visible.device)
    slots = past.view(1) if length == 1 else past + torch.arange(length, device=visible.device)
    return visible, visible.index_select(1, slots).squeeze(1)


def describe_documents(
    batch: int,
    length: int,
    past: int,
    attention_mask: Tensor | None,  # [batch, past + length or more]
    position_ids: Tensor | None,  # [batch or 1, length]; a document starts wherever they do not increase
    cu_seq_lens: Tensor | None,  # documents' offsets in the flattened batch
) -> Documents:
    if attention_mask is None and position_ids is None and cu_seq_lens is None:
        new, seen = (Tokens(batch, n, [row * n for row in range(batch + 1)], None) for n in (length, past + length))
        return Documents(new, seen)

    real, device = torch.ones(batch, past + length, dtype=torch.bool), None
    if attention_mask is not None:
        check_mask(attention_mask, batch, past + length)
        check_mask_values(given := attention_mask[:, : past + length].cpu())
        real, device = given.bool(), attention_mask.device

    new = _tokens(real[:, past:], device, _document_starts(real[:, past:], position_ids, cu_seq_lens))
    return Documents(new, _tokens(real, device, []) if past else new)


def _document_starts(real: Tensor, position_ids: Tensor | None, cu_seq_lens: Tensor | None) -> list[int]:
    """Lists the places, among the real tokens, at which a document starts in the middle of a row."""
    rows, columns = real.nonzero().unbind(1)
    if cu_seq_lens is not None:
        offsets = cu_seq_lens.cpu().flatten()
        if offsets[0] != 0 or offsets[-1] != real.numel() or (offsets.diff() < 0).any():
            raise ValueError(f"`cu_seq_lens` must rise from 0 to the number of tokens, {real.numel()}")
        restarts = torch.bucketize(rows * real.shape[1] + columns, offsets, right=True).diff() != 0
    elif position_ids is not None:
        restarts = position_ids.cpu()[..., -real.shape[1] :].expand_as(real)[real].diff() <= 0
    else:
        return []
    return ((restarts & (rows.diff() == 0)).nonzero().flatten() + 1).tolist()


def _tokens(real: Tensor, device: torch.device | None, starts: list[int]) -> Tokens:
    cu_seqlens = sorted([0, *starts, *real.sum(1).cumsum(0).tolist()])
    places = None if real.all() else real.flatten().nonzero().flatten().to(device)
    return Tokens(len(real), real.shape[1], cu_seqlens, places)
