"""An evaluation whose figures depend neither on the layout nor on the size of a batch.

Trainer averages the batches' means, and on ranks it fills the last batches with records that it has counted already.
"""

import json
import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.data_loader import prepare_data_loader
from accelerate.utils import find_batch_size, recursively_apply
from torch.utils.data import DataLoader, SequentialSampler

from ..layers.loss import IGNORED, predicted_tokens
from ..upstream.patches import patch_during

_LOADING = ("collate_fn", "num_workers", "pin_memory", "multiprocessing_context", "prefetch_factor")


def is_read_in_order(loader: Any) -> bool:
    """Says whether a loader gives each record once, in order. GRPO's does not, and compares the ranks' batches."""
    batches = getattr(loader, "batch_sampler", None)
    sampler = getattr(getattr(batches, "batch_sampler", batches), "sampler", None)  # on ranks, accelerate wraps it
    return isinstance(sampler, SequentialSampler) and len(sampler) > 0


class Evaluation:
    """Deals one process's batches out to the ranks, and weighs each by its labelled tokens, or else by its rows."""

    def __init__(self, accelerator: Accelerator, loader: Any, size: int, copies: int) -> None:
        """`size` is that of a batch, and `copies` the number of ranks that are given the same one."""
        places, groups = range(len(loader.dataset)), accelerator.num_processes // copies
        batches = [list(places[start : start + size]) for start in places[::size]]
        own = batches[accelerator.process_index // copies :: groups]
        self._accelerator, self._left = accelerator, len(own)
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])  # of a figure, and of its weights
        own += [batches[-1]] * (math.ceil(len(batches) / groups) - len(own))  # all ranks must take part in each pass
        plain = DataLoader(loader.dataset, batch_sampler=own, **{name: getattr(loader, name) for name in _LOADING})
        self.loader = prepare_data_loader(plain, accelerator.device, 1, 0, put_on_device=True)

    def apart(self) -> AbstractContextManager[None]:
        """Has each rank work as if all had its batch, so that a trainer's figures are that batch's alone."""

        def gather(accelerator: Accelerator, own: Any) -> Any:
            return recursively_apply(lambda x: torch.cat([torch.atleast_1d(x)] * accelerator.num_processes), own)

        return patch_during(Accelerator, "gather", gather)

    def next_weight(self, batch: Mapping[str, Any]) -> int:
        self._left -= 1
        if self._left < 0:
            return 0
        if batch.get("shift_labels") is not None:
            return int((batch["shift_labels"] != IGNORED).sum())
        if batch.get("labels") is not None and batch["labels"].dim() == 2:
            return predicted_tokens(batch["labels"])
        return find_batch_size(batch)

    def add(self, name: str, value: float, weight: int) -> None:
        if weight:
            self._sums[name][0] += value * weight
            self._sums[name][1] += weight

    def means(self) -> dict[str, float]:
        """Gives each figure over all ranks, each of which must call it. They may have different ones."""
        accelerator = self._accelerator
        own = torch.tensor(list(json.dumps(self._sums).encode()), dtype=torch.int32, device=accelerator.device)
        texts = accelerator.gather(accelerator.pad_across_processes(own, pad_index=ord(" ")))
        ranks = [json.loads(bytes(text)) for text in texts.view(accelerator.num_processes, -1).tolist()]
        names = dict.fromkeys(name for sums in ranks for name in sums)
        parts = {name: [sums[name] for sums in ranks if name in sums] for name in names}
        return {name: sum(x for x, _ in own) / sum(weight for _, weight in own) for name, own in parts.items()}
