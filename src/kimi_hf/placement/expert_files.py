"""Offloaded experts and a checkpoint's files: mapped from them where they lie, and handed back to be saved."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from .expert_store import Parts, Stacks
from .offloaded_experts import OffloadedExperts

# The names and shapes on disk of the tensors that make up a stack of a given name and shape, expert by expert.
Naming = Callable[[str, torch.Size], Iterable[tuple[str, tuple[int, ...]]]]


class ExpertFiles:
    def __init__(self, locations: Mapping[str, tuple[str, str]], naming: Naming) -> None:
        """`locations` has the file and the key of each tensor, under the name that `naming` gives it."""
        self._locations, self._naming = locations, naming
        self._files: dict[str, Any] = {}

    def reader(self, module: str, stacks: Stacks) -> Callable[[int], Parts]:
        """Maps the files of a module's experts, and reads none of their bytes."""
        readers = {name: self._stack_reader(f"{module}.{name}", stack.shape) for name, stack in stacks.items()}
        return lambda expert: {name: read(expert) for name, read in readers.items()}

    def _stack_reader(self, name: str, shape: torch.Size) -> Callable[[int], list[Tensor]]:
        if name in self._locations:  # saved with `save_original_format=False`
            file, key = self._find(name)
            return lambda expert: [file.get_tensor(key)[expert]]
        parts = [self._find(part) for part, _ in self._naming(name, shape)]
        each = len(parts) // shape[0]
        return lambda expert: [file.get_tensor(key) for file, key in parts[expert * each : (expert + 1) * each]]

    def _find(self, name: str) -> tuple[Any, str]:
        if name not in self._locations:
            raise ValueError(f"{name} cannot be offloaded: the checkpoint does not have it in the config's shape")
        path, key = self._locations[name]
        if path not in self._files:
            self._files[path] = safe_open(path, "pt")
        return self._files[path], key


def offloaded_tensors(model: nn.Module, naming: Naming | None) -> dict[str, Tensor]:
    """What the state dict lacks: views under their names on disk, or without `naming`, stacked copies."""
    tensors = {}
    for path, module in model.named_modules():
        if not isinstance(module, OffloadedExperts):
            continue
        served, experts = module.store.experts, [module.store.read(expert) for expert in module.store.experts]
        for stack, like in module.like.items():
            name, parts = f"{path}.{stack}", [part.to(like.dtype) for expert in experts for part in expert[stack]]
            if naming is None:
                tensors[name] = torch.cat(parts).unflatten(0, (len(served), -1))
                continue
            names = [part for part, _ in naming(name, torch.Size([served.stop, *like.shape[1:]]))]
            names = names[len(names) // served.stop * served.start :]
            pieces = (piece for part in parts for piece in part.chunk(len(names) // len(parts)))
            # transformers would copy tensors that share a storage. Through DLPack, each view has its own.
            tensors |= dict(zip(names, map(torch.from_dlpack, pieces), strict=True))
    return tensors
