"""`load_state_dict` for the tensors that `save_pretrained` wrote, which is how Trainer resumes full tuning."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .loading.checkpoint_writing import as_stored


class LoadsSavedTensors:
    """Trainer is not strict, and would pass over every expert, since each is saved under a name of its own."""

    def load_state_dict(self: Any, state_dict: Mapping[str, Tensor], strict: bool = True, assign: bool = False) -> Any:
        own, given = self.state_dict(), dict(state_dict)
        for name in given.keys() & own.keys():
            if name.endswith(".A_log"):  # padded on disk
                given[name] = given[name].flatten()[: len(own[name])]
        if not assign and any(".experts." in name for name in given.keys() - own.keys()):
            stacks = {name: stack for name, stack in own.items() if ".experts." in name}
            parts: dict[int, dict[str, Tensor]] = defaultdict(dict)
            for key, part, _ in as_stored(self, stacks):
                parts[part.untyped_storage().data_ptr()][key] = part
            for name, stack in stacks.items():
                if _fill(stack, parts[stack.untyped_storage().data_ptr()], given):
                    given[name] = stack
        return super().load_state_dict(given, strict, assign)  # type: ignore[misc]


def _fill(stack: Tensor, parts: dict[str, Tensor], given: dict[str, Tensor]) -> bool:
    """Moves a stack's parts out of `given` and into it. Returns whether it got all: a shard may hold only some."""
    storage = stack.untyped_storage().data_ptr()
    found = [name for name, part in parts.items() if name in given and part.untyped_storage().data_ptr() == storage]
    for name in found:
        if given[name].shape != parts[name].shape:
            raise ValueError(f"{name} is {list(given[name].shape)}, but the model's is {list(parts[name].shape)}")
        parts[name].copy_(given.pop(name))
    return len(found) == len(parts)
