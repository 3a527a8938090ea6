"""Several adapters on one model. A step has one of them, so their rows take turns, each with a scheduler of its own."""

import itertools
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from transformers import PreTrainedModel
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME

from ..checkpoint.adapter_base import BASE_RECORD
from ..checkpoint.files import Source, read_headers
from ..checkpoint.json_files import read_json_object
from ..generation.scheduler import Request, Scheduler
from ..parallel.adapters import PLAIN_INITIALIZATIONS, delete_adapter, is_adapter, lora_layers
from ..parallel.supervisor import RanksEnded
from ..training.adapters import load_adapter

_TURN = 10.0  # seconds. Changing the adapter drops the graphs, and capturing them again takes a few.


class AdapterFiles(NamedTuple):
    """An adapter's files at one moment. Two that differ show a change."""

    folder: Path
    stamps: dict[str, tuple[int, int]]  # the size and time of each file that a load reads

    @classmethod
    def of(cls, folder: Path) -> Self:
        stamps = {}
        for name in (ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, BASE_RECORD):
            with suppress(FileNotFoundError):
                stamps[name] = (stat := (folder / name).stat()).st_size, stat.st_mtime_ns
        return cls(folder, stamps)


@dataclass(eq=False)
class _Variant:
    inner_name: str | None  # PEFT's, or None for no adapter
    scheduler: Scheduler
    files: AdapterFiles | None = None


def check_switchable(folder: str | Path) -> None:
    """Refuses an adapter that changes more than its own matrices, since that would hold for every other name too."""
    config, weights = map(Source.of(folder, {}).find, (ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME))
    if config is None or weights is None:  # which `load_adapter` reports
        return
    settings = read_json_object(config)
    changes = [key for key in read_headers(weights) if not is_adapter(key)]
    changes += ["the layers, by `layer_replication`"] if settings.get("layer_replication") else []
    if settings.get("init_lora_weights", True) not in (*PLAIN_INITIALIZATIONS, "eva", "orthogonal"):
        changes.append("the base weights, by `init_lora_weights`")
    if changes:
        raise ValueError(
            f"{folder} changes {changes[0]}, which all adapters share. Serve it alone: --adapter without --adapters"
        )


class ServedAdapters:
    """A reply that has begun keeps its adapter, also when that is reloaded or dropped."""

    def __init__(self, model: Any, scheduler: Scheduler) -> None:
        tuned = hasattr(model, "get_base_model")
        self._model: PreTrainedModel = model.get_base_model() if tuned else model
        self._active = _Variant(model.active_adapter if tuned else None, scheduler)
        self._named: dict[str | None, _Variant] = {None: self._active}
        self._variants = [self._active]  # with those that have lost their name
        self._numbers, self._until = itertools.count(), 0.0

    @property
    def running(self) -> int:
        return sum(x.scheduler.running for x in self._variants)

    def submit(self, name: str | None, request: Request) -> None:
        if name not in self._named:
            return request.on_end(ValueError(f"The adapter {name!r} is not loaded"))
        self._named[name].scheduler.submit(request)

    def update(self, wanted: Mapping[str, AdapterFiles]) -> dict[str, Exception]:
        """Loads, reloads and drops adapters, and gives the errors. One that fails to load keeps any earlier weights."""
        failures: dict[str, Exception] = {}
        self._named = {name: x for name, x in self._named.items() if name is None or name in wanted}
        for name, files in wanted.items():
            try:
                if name not in self._named or self._named[name].files != files:
                    self._named[name] = self._load(files)
            except RanksEnded:
                raise
            except Exception as error:
                failures[name] = error
        return failures

    def _load(self, files: AdapterFiles) -> _Variant:
        check_switchable(files.folder)
        inner = f"served_{next(self._numbers)}"
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*(Already found a `peft_config`|for a second time)")
                load_adapter(self._model, files.folder, adapter_name=inner)
        except Exception:
            delete_adapter(self._model, inner)
            raise
        finally:
            self._switch(self._active)
        self._variants.append(variant := _Variant(inner, self._active.scheduler.sibling(), files))
        return variant

    def _switch(self, variant: _Variant) -> None:
        for layer in lora_layers(self._model).values():
            layer.set_adapter([variant.inner_name] if variant.inner_name else [], inference_mode=True)
        self._active, self._until = variant, time.monotonic() + _TURN
        variant.scheduler.model_may_have_changed()

    def turn(self) -> None:
        """Runs a forward pass, if there is work."""
        for variant in [x for x in self._variants if not x.scheduler.busy and x not in self._named.values()]:
            self._variants.remove(variant)
            self._switch(self._named[None] if variant is self._active else self._active)
            delete_adapter(self._model, variant.inner_name)  # only now, or PEFT would warn that it was active
        others = [x for x in self._variants if x.scheduler.busy and x is not self._active]
        if others and (not self._active.scheduler.busy or time.monotonic() > self._until):
            self._variants.sort(key=lambda x: x is self._active)  # to the end of the line
            self._switch(others[0])
        if self._active.scheduler.busy:
            self._active.scheduler.turn()

    def close(self) -> None:
        for variant in self._variants:
            variant.scheduler.close()
