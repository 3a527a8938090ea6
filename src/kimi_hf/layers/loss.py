"""The next-token loss, a piece of the tokens at a time. K3 has 163,840 logits a token."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel
from transformers.modeling_utils import slice_logits_to_keep

IGNORED = -100
LOSS_PIECE = 1024  # tokens whose logits exist at once


def predicted_tokens(labels: Tensor) -> int:
    """Counts the tokens in the loss of `labels`, [batch, length]. Nothing predicts a row's first."""
    return int((labels[:, 1:] != IGNORED).sum())


def logits_and_loss(
    model: PreTrainedModel,
    hidden: Tensor,  # [batch, length, hidden]
    labels: Tensor | None,
    logits_to_keep: int | Tensor,
    skip_logits: bool,
    **options: Any,
) -> dict[str, Tensor | None]:
    """Runs the model's `lm_head`. With `labels` and `skip_logits`, the loss comes in pieces, without logits."""
    if isinstance(logits_to_keep, Tensor):  # a device map ends on another device than the inputs'
        logits_to_keep = logits_to_keep.to(hidden.device)
    hidden, scale = slice_logits_to_keep(hidden, logits_to_keep), getattr(model.config, "logit_scale", None)
    if skip_logits and labels is not None:
        return {
            "loss": loss_in_pieces(hidden, model.lm_head, model.loss_function, labels, logit_scale=scale, **options)
        }
    logits = model.lm_head(hidden) if scale is None else model.lm_head(hidden) * scale
    loss = None if labels is None else model.loss_function(logits, labels, logits.shape[-1], **options)
    return {"loss": loss, "logits": logits}


def loss_in_pieces(
    hidden: Tensor,  # [batch, length, hidden]
    head: nn.Module,
    loss_function: Callable[..., Tensor],
    labels: Tensor,  # [batch, length]
    *,
    logit_scale: float | None = None,
    shift_labels: Tensor | None = None,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = IGNORED,
    **_: object,
) -> Tensor:
    """Gives what transformers' `loss_function` gives for all the logits, or 0 where no token has a label.

    Only tokens with a label pass through `head`, and backward calls it again. So the head may be adapted, offloaded or
    split.
    """
    targets = F.pad(labels[:, 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
    if targets.shape != hidden.shape[:2]:
        raise ValueError(f"`labels` must have the input's shape, {list(hidden.shape[:2])}, not {list(targets.shape)}")
    targets = targets.flatten().to(hidden.device)
    rows = (targets != ignore_index).nonzero().flatten()
    count = torch.as_tensor(len(rows) if num_items_in_batch is None else num_items_in_batch).clamp_min(1)

    pieces = _count_pieces(len(rows), head, hidden.device)
    size = max(1, -(-len(rows) // pieces))
    filler = (0, pieces * size - len(rows))  # ignored tokens, so that no piece is empty
    targets = F.pad(targets.index_select(0, rows), filler, value=ignore_index)
    hidden = hidden.flatten(0, 1).index_select(0, F.pad(rows, filler))

    def piece_loss(x: Tensor, wanted: Tensor) -> Tensor:
        logits = head(x) if logit_scale is None else head(x) * logit_scale
        options = {"shift_labels": wanted, "num_items_in_batch": count, "ignore_index": ignore_index}
        return loss_function(logits, wanted, logits.shape[-1], **options)

    split = zip(hidden[None].split(size, 1), targets[None].split(size, 1), strict=True)
    return torch.stack([checkpoint(piece_loss, *piece, use_reentrant=False) for piece in split]).sum()


def _count_pieces(tokens: int, head: nn.Module, device: torch.device) -> int:
    pieces = max(1, -(-tokens // LOSS_PIECE))
    if not any(hasattr(module, "unshard") for module in head.modules()):
        return pieces
    # accelerate's FSDP makes the head a unit. Its calls are then collective, and the ranks' batches differ.
    dist.all_reduce(most := torch.tensor(pieces, dtype=torch.int32, device=device), dist.ReduceOp.MAX)
    return int(most)
