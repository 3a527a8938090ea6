"""Reads an adapter's tensors once, to refuse NaNs and to know it again after a merge."""

import hashlib
import re
from collections.abc import Iterable

import numpy as np
from torch import Tensor

_LEARNT = re.compile(r"\.lora_(B|embedding_A)(\.|$)")  # the factors that start at zero


def check_finite(key: str, tensor: Tensor) -> None:
    if not tensor.is_meta and not tensor.isfinite().all():
        weight = re.sub(r"\.lora_.*", ".weight", key.removeprefix("base_model.model."))
        raise ValueError(f"The adapter of {weight} has NaN or infinite values. Use an earlier checkpoint of its run")


def checked_digest(tensors: Iterable[tuple[str, Tensor]]) -> str | None:
    """Names a LoRA by the signs of what it has learnt. None if it has learnt nothing.

    Those stay the same when it is cast or exported, which renames, unstacks, scales and pads its tensors.
    """
    total = 0
    for key, tensor in tensors:
        check_finite(key, tensor)
        if (factor := _LEARNT.search(key)) and tensor.dim() > 1 and not tensor.is_meta:
            signs = (tensor.mT if factor[1] == "B" else tensor) > 0  # [..., rank, width]
            rows = np.packbits(signs.flatten(0, -2).cpu().numpy(), axis=1)
            total += sum(int.from_bytes(hashlib.sha256(row.tobytes()).digest()) for row in rows if row.any())
    return f"{total % 2**128:032x}" if total else None
