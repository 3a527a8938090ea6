"""A folder of adapters, each served under the name of its own folder, and read again when its files change."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

logger = logging.getLogger("kimi_hf.serving")

_FILES = ("adapter_config.json", "adapter_model.safetensors")
POLL_SECONDS = 2.0

Stamp = tuple[tuple[int, int, int], ...]  # the inode, size and time of each file


class AdapterFolder:
    """Iterates over the names of the adapters that are served. A request only ever chooses among these."""

    def __init__(self, folder: Path, base_name: str, check: Callable[[Path], None]) -> None:
        """`check` raises for an adapter that the model cannot take. At the start, that is an error of the command."""
        if not folder.is_dir():
            raise ValueError(f"--adapters must be a folder of adapters, and {folder} is no folder")
        if (folder / _FILES[0]).exists():
            raise ValueError(f"{folder} is itself an adapter. Give it to --adapter, or the folder above to --adapters")
        self._folder, self._base_name, self._check = folder, base_name, check
        self._served = self._seen = self._stamps()
        self._refused: dict[str, Stamp] = {}
        for name in self._served:
            self._check_named(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self._served)

    def folders(self) -> dict[str, str]:
        return {name: str(self._folder / name) for name in self._served}

    def watch(self, apply: Callable[[Mapping[str, str]], object]) -> None:
        """Never returns. It calls `apply` with the folders of all adapters whenever one has changed."""
        while True:
            time.sleep(POLL_SECONDS)
            try:
                self.poll(apply)
            except Exception as error:  # the server goes on with the adapters that it has
                logger.error("The adapters cannot be read again: %s", error)

    def poll(self, apply: Callable[[Mapping[str, str]], object]) -> None:
        """Files count once two polls have found them the same, since they may be half written."""
        seen, self._seen = self._seen, self._stamps()
        if seen != self._seen:
            return
        wanted = {name: stamp for name, stamp in seen.items() if self._is_sound(name, stamp)}
        if wanted != self._served:
            apply({name: str(self._folder / name) for name in wanted})
            self._served = wanted
            logger.info("The adapters are now: %s", ", ".join(wanted) or "none")

    def _is_sound(self, name: str, stamp: Stamp) -> bool:
        if stamp not in (self._served.get(name), self._refused.get(name)):
            try:
                self._check_named(name)
            except Exception as error:
                self._refused[name] = stamp
                logger.error("The adapter %r is not served: %s", name, error)
        return stamp != self._refused.get(name)

    def _check_named(self, name: str) -> None:
        if name == self._base_name or not name.isprintable():
            raise ValueError(f"An adapter cannot be named {name!r}: its name must be printable, and not the model's")
        self._check(self._folder / name)

    def _stamps(self) -> dict[str, Stamp]:
        folders = sorted(x for x in self._folder.iterdir() if not x.name.startswith(".") and (x / _FILES[0]).is_file())
        stats = {x.name: [(x / file).stat() for file in _FILES if (x / file).exists()] for x in folders}
        return {name: tuple((x.st_ino, x.st_size, x.st_mtime_ns) for x in found) for name, found in stats.items()}
