"""Offloaded experts and a checkpoint's files: mapped from them where they lie, and handed back to be saved."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .expert_store import Parts, Stacks
from .offloaded_experts import OffloadedExperts
from .stored_tensors import StoredByName, StoredStack


class ExpertFiles:
    def __init__(self, stored: StoredByName) -> None:
        """`stored` goes by the names of the model's parameters."""
        self._stored = stored

    def reader(self, module: str, stacks: Stacks) -> Callable[[int], Parts]:
        """Reads none of the experts' bytes."""
        readers = {name: self._stack_reader(f"{module}.{name}", stack.shape) for name, stack in stacks.items()}
        return lambda expert: {name: read(expert) for name, read in readers.items()}

    def _stack_reader(self, name: str, shape: torch.Size) -> Callable[[int], list[Tensor]]:
        if (stored := self._stored.get(name)) is None or stored.shape != shape:
            raise ValueError(f"{name} cannot be offloaded: the checkpoint does not have it in the config's shape")
        if isinstance(stored, StoredStack):
            return stored.read_expert
        return lambda expert: [stored.read()[expert]]  # saved with `save_original_format=False`


def offloaded_tensors(model: nn.Module) -> dict[str, Tensor]:
    """What the state dict lacks, as stacked copies."""
    tensors = {}
    for path, module in model.named_modules():
        if isinstance(module, OffloadedExperts):
            experts = [module.store.read(expert) for expert in module.store.experts]
            for stack, like in module.like.items():
                parts = [part.to(like.dtype) for expert in experts for part in expert[stack]]
                tensors[f"{path}.{stack}"] = torch.cat(parts).unflatten(0, (len(experts), -1))
    return tensors
