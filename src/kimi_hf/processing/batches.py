"""Joins conversations that were encoded one by one into a batch."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers.loss import IGNORED


class Sample(NamedTuple):
    tokens: dict[str, Tensor]  # `input_ids`, and whatever else has a value for each token: [length]
    media: dict[str, Tensor]  # such as `pixel_values`, whose rows a batch joins
    truncated: bool = False

    @classmethod
    def of(cls, encoded: Mapping[str, Tensor]) -> Self:
        """Makes a sample from an encoded batch of one."""
        tokens = {name: x[0] for name, x in encoded.items() if x.shape == encoded["input_ids"].shape}
        return cls(tokens, {name: x for name, x in encoded.items() if name not in tokens})


def padded(samples: Sequence[Sample], pad_id: int, multiple: int | None = None) -> dict[str, Tensor]:
    """Joins samples into a batch that is padded on the right, up to a `multiple` of tokens."""
    rows = [{"attention_mask": torch.ones_like(sample.tokens["input_ids"])} | sample.tokens for sample in samples]
    length, fill = max(len(row["input_ids"]) for row in rows), {"input_ids": pad_id, "labels": IGNORED}
    length += -length % (multiple or 1)
    return _joined_media(samples) | {
        name: torch.stack([F.pad(row[name], (0, length - len(row[name])), value=fill.get(name)) for row in rows])
        for name in rows[0]
    }


def in_one_row(samples: Sequence[Sample]) -> dict[str, Tensor]:
    """Packs samples into one row, in which `position_ids` keep them apart."""
    rows = [sample.tokens | {"position_ids": torch.arange(len(sample.tokens["input_ids"]))} for sample in samples]
    return _joined_media(samples) | {name: torch.cat([row[name] for row in rows])[None] for name in rows[0]}


def _joined_media(samples: Sequence[Sample]) -> dict[str, Tensor]:
    joined = {}
    for name in dict.fromkeys(name for sample in samples for name in sample.media):
        tensors = [sample.media[name] for sample in samples if name in sample.media]
        longest = max(x.shape[-1] for x in tensors)  # sounds differ in length, which is their last axis
        joined[name] = torch.cat(
            [F.pad(x, (0, longest - x.shape[-1])) if x.dim() > 1 and x.shape[-1] < longest else x for x in tensors]
        )
    return joined
