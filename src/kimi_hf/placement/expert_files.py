"""Offloaded experts and a checkpoint's files: mapped from them where they lie, and handed back to be saved."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ..experts.expert_spec import Parts, Stacks
from ..experts.routed_experts import Experts
from .stored_tensors import StoredByName, StoredStack


class ExpertFiles:
    def __init__(self, stored: StoredByName, mapped: bool) -> None:
        """`stored` goes by the names of the model's parameters. Unless they are `mapped`, reading makes a copy."""
        self._stored, self.mapped = stored, mapped

    def reader(self, module: str, stacks: Stacks, first: int) -> Callable[[int], Parts]:
        """Reads none of the experts' bytes. It numbers them from the file's `first`."""
        readers = {name: self._stack_reader(f"{module}.{name}", stack.shape) for name, stack in stacks.items()}
        return lambda expert: {name: read(first + expert) for name, read in readers.items()}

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
        if isinstance(module, Experts) and module.hot:
            for stack in module.stack_names:
                parts = [part for expert in range(module.num_experts) for part in module.read(expert, [stack])[stack]]
                tensors[f"{path}.{stack}"] = torch.cat(parts).unflatten(0, (module.num_experts, -1))
    return tensors
