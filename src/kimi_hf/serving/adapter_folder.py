"""A folder of adapters, each served under the name of its own folder, and read again when its files change."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path

from transformers.utils import ADAPTER_CONFIG_NAME

from .engine import Engine, EngineEnded
from .served_adapters import AdapterFiles, check_switchable

logger = logging.getLogger("kimi_hf.serving")

_POLL_SECONDS = 1.0


class AdapterFolder:
    """Iterates over the names of the adapters that are served. A request only ever chooses among these."""

    def __init__(self, folder: Path, base_name: str, check: Callable[[Path], None]) -> None:
        """`check` raises for an adapter that the model cannot take, so that its faults show before the model loads."""
        if not folder.is_dir():
            raise ValueError(f"--adapters must be a folder of adapters, and {folder} is no folder")
        if (folder / ADAPTER_CONFIG_NAME).exists():
            raise ValueError(f"{folder} is itself an adapter. Give it to --adapter, or the folder above to --adapters")
        self._folder, self._base_name = folder, base_name
        self._applied = self._seen = self._look()
        for name in self._seen:
            if problem := self._problem_of(name):
                raise ValueError(f"The adapter {name!r} cannot be served: {problem}")
            check_switchable(folder / name)
            check(folder / name)
        self._names = list(self._seen)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def follow(self, engine: Engine) -> None:
        """Has the engine load the adapters before any later job, and from then on whenever their files change."""
        threading.Thread(target=self._watch, args=(engine, self._put_in_force(engine)), daemon=True).start()

    def _watch(self, engine: Engine, first: Future[dict[str, Exception]]) -> None:
        with suppress(EngineEnded):
            self._settle(first, loaded=[])
            problem = None
            while True:
                time.sleep(_POLL_SECONDS)
                try:
                    self._poll(engine)
                    problem = None
                except OSError as error:  # the server goes on with the adapters that it has
                    if problem != (problem := str(error)):
                        logger.error("The folder of adapters cannot be read: %s", problem)

    def _poll(self, engine: Engine) -> None:
        """Applies changed files once two polls have found them the same, since they may be half written."""
        before, self._seen = self._seen, self._look()
        if before == self._seen != self._applied:
            self._applied = self._seen
            self._settle(self._put_in_force(engine), self._names)

    def _put_in_force(self, engine: Engine) -> Future[dict[str, Exception]]:
        return engine.set_adapters({name: x for name, x in self._applied.items() if not self._problem_of(name)})

    def _settle(self, applying: Future[dict[str, Exception]], loaded: list[str]) -> None:
        """Waits for the engine, and notes which adapters are served. One of `loaded` that fails keeps its weights."""
        failures, names = applying.result(), []
        for name in self._applied:
            if problem := self._problem_of(name) or failures.get(name):
                outcome = "keeps its earlier weights" if name in loaded else "is not served"
                logger.error("The adapter %r %s: %s", name, outcome, problem)
            names += [name] if not problem or name in loaded else []
        self._names = names
        logger.info("The adapters are: %s", ", ".join(names) or "none")

    def _problem_of(self, name: str) -> str | None:
        is_usable = name != self._base_name and name.isprintable()
        return None if is_usable else "its name must be printable, and not the model's"

    def _look(self) -> dict[str, AdapterFiles]:
        folders = sorted(x for x in self._folder.iterdir() if not x.name.startswith("."))
        return {x.name: AdapterFiles.of(x) for x in folders if (x / ADAPTER_CONFIG_NAME).is_file()}
