"""Notices when a shard that a model reads in place is overwritten. The weights would change, or the process die."""

import os
from collections import defaultdict
from collections.abc import Mapping

from transformers import PreTrainedModel

from ..experts.routed_experts import routed_experts
from ..formats.stored_tensors import Stored, StoredStack, StoredTensor
from ..upstream.torch_internals import storage_address
from .files import Checkpoint


def _state(file: str) -> tuple[int, int, int] | None:
    try:
        status = os.stat(file)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


class MappedFiles:
    def __init__(self, checkpoint: Checkpoint) -> None:
        """Takes note of the files, before any weight is read."""
        self._states = {file: _state(file) for file in (str(path.absolute()) for path in checkpoint.shards.values())}
        self._views: dict[str, set[int]] = defaultdict(set)  # the addresses of the model's tensors that lie in each
        self._reopened: set[str] = set()  # by accelerate, at each call
        self._with_experts: set[str] = set()

    def keep_those_of(self, model: PreTrainedModel, stored: Mapping[str, Stored]) -> None:
        """Keeps watch only on files that the loaded model maps. A file of which the model has a copy may change."""
        own = model.state_dict()
        for name, source in stored.items():
            parts = [x for expert in source.experts for x in expert] if isinstance(source, StoredStack) else [source]
            files = {x.file for x in parts if x.file}
            if name not in own:
                self._with_experts |= files
            elif own[name].is_meta:
                self._reopened |= files if isinstance(source, StoredTensor) else set()
            elif isinstance(source, StoredTensor) and source.file and own[name].is_cpu and own[name].numel():
                self._views[source.file] |= {storage_address(own[name])} & {storage_address(source.read())}
        used = {file for file, views in self._views.items() if views} | self._reopened | self._with_experts
        self._states = {file: state for file, state in self._states.items() if file in used}

    def check(self, model: PreTrainedModel) -> None:
        for file, before in self._states.items():
            if (now := _state(file)) == before:
                continue
            in_place = now is not None and before is not None and now[0] == before[0]  # a mapping outlives its name
            if file in self._reopened or (in_place and self._is_read(file, model)):
                raise OSError(f"{file} has changed since this model was loaded from it. Load the model again")

    def _is_read(self, file: str, model: PreTrainedModel) -> bool:
        stores = (module.hot.store for module in routed_experts(model).values() if module.hot)
        if file in self._with_experts and any(store.read_file for store in stores):
            return True
        return any(x.is_cpu and storage_address(x) in self._views[file] for x in model.state_dict().values())
