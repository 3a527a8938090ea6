"""The server's start and end: how far the load has come, and a stop that lets the running replies finish."""

import logging
import os
import select
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from transformers.utils.logging import set_tqdm_hook

from .app import Service

logger = logging.getLogger("kimi_hf.serving")

TERMINATED = 128 + signal.SIGTERM  # the exit status


@contextmanager
def reporting_load(service: Service) -> Iterator[None]:
    """Has `/health` show the latest of the load's progress bars, while the context is open."""

    def make_bar(factory: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        def progress() -> dict[str, Any]:
            counts = vars(bar)  # a bar that is switched off gives a function for any attribute
            return {"stage": options.get("desc"), "done": counts.get("n"), "total": counts.get("total")}

        bar, service.load_progress = factory(*args, **options), progress
        return bar

    previous = set_tqdm_hook(make_bar)
    try:
        yield
    finally:
        set_tqdm_hook(previous)
        service.load_progress = dict  # a bar holds what it counts, which may be weights


def finish_replies_on_sigterm(service: Service, close: Callable[[], None]) -> None:
    """Calls `close` after a SIGTERM, once no request is left. A second SIGTERM, or a stuck model, ends the process.

    The signals are read from a pipe, since Python runs no handler while the main thread waits in a collective.
    """

    def terminated(timeout: float | None) -> bool:
        return bool(select.select([signals], [], [], timeout)[0]) and signal.SIGTERM in os.read(signals, 1)

    def watch() -> None:
        while not terminated(None):
            pass
        service.stopping = True
        logger.info("Stopping after the %d requests that have begun. A second SIGTERM stops at once", service.admitted)
        while not terminated(0.1) and not service.is_stuck:
            if not service.admitted:
                close()
        os._exit(TERMINATED)

    signals, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing)
    signal.signal(signal.SIGTERM, lambda *_: None)
    threading.Thread(target=watch, daemon=True).start()
