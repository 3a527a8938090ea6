"""Keeps a machine's verdicts, and which back ends have ended a process there.

After a fault on an NPU the process cannot go on, and may just die. So a back end's name is written down before it is
tried, and a name that the next process finds there is not tried again.
"""

import hashlib
import json
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..kernel_loader import cache_folder
from .compare import DeviceFault, Verdict


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


class StoredVerdicts:
    """The verdicts on disk for one setting. Where nothing can be written, each process checks for itself."""

    def __init__(self, setting: Any) -> None:
        """`setting` is the kind of device, and all the software beneath the kernels."""
        self._folder = cache_folder() / "verdicts" / _digest(setting)
        self._trying, self._fatal = self._folder / "trying.json", self._folder / "fatal.json"

    @contextmanager
    def taking_turns(self) -> Iterator[None]:
        """Lets one process check while the others wait, so all ranks choose alike and none spoils the timing."""
        with ExitStack() as held:
            with suppress(OSError):
                held.enter_context(FileLock(self._folder / "lock"))
            if left := _read(self._trying):
                _write(self._fatal, [*_read(self._fatal), left])
                self._trying.unlink()
            held.enter_context(self._blameless_if_stopped())
            yield

    @contextmanager
    def trying(self, operator: str, backend: str) -> Iterator[None]:
        _write(self._trying, [operator, backend])
        broken = False
        try:
            yield
        except DeviceFault:
            broken = True
            raise
        finally:
            if not broken:
                self._clear()

    def fatal(self, operator: str, backend: str) -> str | None:
        """Says why a back end must not be tried, if so. One that ended processes in two operators would in all."""
        where = [name for name, culprit in _read(self._fatal) if culprit == backend]
        if operator in where or len(where) > 1:
            return f"it ended the process that checked {operator if operator in where else ' and '.join(where)}"
        return None

    def forget_fatal(self) -> None:
        with self.taking_turns():
            if self._fatal.exists():
                for file in self._folder.glob("*.json"):
                    file.unlink()

    def get(self, operator: str, call: Any) -> list[Verdict]:
        try:
            return [Verdict(**fields) for fields in _read(self._folder / f"{operator}-{_digest(call)}.json")]
        except TypeError:
            return []

    def put(self, operator: str, call: Any, verdicts: list[Verdict]) -> None:
        _write(self._folder / f"{operator}-{_digest(call)}.json", [asdict(verdict) for verdict in verdicts])

    def _clear(self) -> None:
        with suppress(OSError):
            self._trying.unlink()

    @contextmanager
    def _blameless_if_stopped(self) -> Iterator[None]:
        """Keeps SIGTERM from blaming a sound back end that is being tried. torchrun stops all ranks when one dies."""

        def stop(number: int, _: Any) -> None:
            self._clear()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

        in_main = threading.current_thread() is threading.main_thread()
        numbers = [x for x in (signal.SIGTERM,) if in_main and signal.getsignal(x) is signal.SIG_DFL]
        try:
            for number in numbers:
                signal.signal(number, stop)
            yield
        finally:
            for number in numbers:
                signal.signal(number, signal.SIG_DFL)


def _read(file: Path) -> list[Any]:
    try:
        return list(json.loads(file.read_text()))
    except (OSError, ValueError, TypeError):
        return []


def _write(file: Path, entries: list[Any]) -> None:
    """Writes a file so that it appears whole or not at all."""
    with suppress(OSError):
        (draft := file.with_suffix(".part")).write_text(json.dumps(entries))
        os.replace(draft, file)
