"""Starts the other ranks from the user's process, watches them from a thread, and ends them all when one fails."""

import _thread
import os
import pickle
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch.distributed as dist

from ..upstream.torch_internals import prepare_process_groups_to_end, refusing_collectives
from .launcher import Rank, end_all, open_store, rank_environment
from .ranks import Peers, leads

END = b"end"  # the last message in a rank's pipe
PATIENCE = 60.0  # seconds for a call to end, after a Ctrl-C or the death of a rank
STARTED = "kimi-hf/started"  # the key in the store that counts the other ranks
_TICK = 0.1  # seconds
_LEAVING = 10.0  # seconds for the ranks to end by themselves, and for aborted process groups to end
_WATCHDOG = {  # what NCCL's would otherwise do in the user's process, when it sees that a rank has died
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",  # end it
    "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "0",  # sleep for a minute, with a lock that every collective takes
    "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",  # dump its records, and hold the group's end up for eight minutes
}


class RanksEnded(RuntimeError):
    pass


class Supervisor:
    def __init__(self) -> None:
        self.caller: threading.Thread | None = None  # that is working with the other ranks
        self.peers: Peers | None = None  # from the end of the load until `close`
        self._ranks: list[Rank] = []
        self._pipes: list[Connection] = []
        self._aborts: dict[Any, threading.Thread | None] = {}  # for each process group
        self._ended: str | None = None  # why
        self._refuses = False  # collectives
        self._lock = threading.RLock()  # the watcher and the user's threads may all end the ranks at once
        self._closed, self._cleanup, self._process = threading.Event(), ExitStack(), os.getpid()

    def start(self, count: int, function: Callable[..., None], *arguments: Any) -> None:
        """Has each other rank call `function(pipe, *arguments)`, which gets what `send` sends."""
        store = open_store()
        self._cleanup.callback(id, store)  # it lives as long as the ranks
        for index in range(1, count):
            reading, writing = os.pipe()
            self._pipes.append(Connection(writing, readable=False))
            try:
                call = pickle.dumps((_begin, (function, reading, *arguments)))
                self._ranks.append(Rank(index, rank_environment(index, count, store.port), [reading]))
            finally:
                os.close(reading)
            self._ranks[-1].send(call)
        self._enter_environment(rank_environment(0, count, store.port) | _WATCHDOG)
        while store.add(STARTED, 0) < len(self._ranks):
            time.sleep(_TICK)
            if (failure := self.failure()) is not None:
                raise RanksEnded(failure)
        threading.Thread(target=self._watch, daemon=True).start()

    def _enter_environment(self, settings: dict[str, str]) -> None:
        """Sets the first rank's environment until `close`, since libraries may first read it long after the load."""

        def restore(name: str, value: str | None) -> None:
            os.environ.pop(name, None) if value is None else os.environ.__setitem__(name, value)

        for name in settings.keys() - {"OMP_NUM_THREADS", "PYTHONPATH"}:
            self._cleanup.callback(restore, name, os.environ.get(name))
            os.environ[name] = settings[name]
        leads.set()
        self._cleanup.callback(leads.clear)

    def send(self, message: bytes) -> None:
        for pipe in self._pipes:
            pipe.send_bytes(message)

    def check(self) -> None:
        if self._ended is not None:
            raise RanksEnded(self._ended)

    @contextmanager
    def calling(self) -> Iterator[None]:
        """Marks this thread as working with the other ranks. Meanwhile the watcher leaves their closing to it."""
        with self._lock:
            self.check()
            self.caller = threading.current_thread()
        try:
            yield
        finally:
            with self._lock:  # so the watcher's interrupt comes before this, or never
                self.caller = None

    def failure(self) -> str | None:
        """Says why the ranks have ended, or else how the first of them failed."""
        with self._lock:
            if self._ended is not None:
                return self._ended
            ends = sorted((end, rank.index) for rank in self._ranks if (end := rank.end(None)) is not None)
        return next((end.error or f"Rank {index} ended with status {end.status}" for end, index in ends), None)

    def give_up(self, error: BaseException, keeps_error: bool) -> NoReturn:
        """Ends the ranks, and raises. It blames another rank's failure first, since this one's may follow from it."""
        for _ in range(0 if isinstance(error, KeyboardInterrupt) else 10):
            time.sleep(0 if self.failure() else _TICK)
        with self._lock:
            cause = self.failure()
            self._end(cause or str(error) or repr(error))
            self.close()
        if (keeps_error and not isinstance(error, SystemExit)) or (isinstance(error, KeyboardInterrupt) and not cause):
            raise error
        raise RanksEnded(self._ended) from (None if cause else error)

    def _end(self, cause: str) -> None:
        advice = f"{cause.rstrip('.')}. All ranks have ended: delete the model, and load it again"
        self._ended = self._ended or (cause if self.peers is None else advice)

    def _watch(self) -> None:
        """Frees this rank from any collective after another has failed. If that does not work, it ends the process."""
        while self.failure() is None:
            self._closed.wait(_TICK)
        with self._lock:
            if self._closed.is_set():
                return
            self._end(str(self.failure()))
            if (loading := self.peers is None) and self.caller is threading.main_thread():
                _thread.interrupt_main()
            self._abort()
        deadline = time.monotonic() + PATIENCE
        while self.caller is not None and not self._closed.wait(_TICK):
            if not loading and time.monotonic() > deadline:
                print(self._ended, file=sys.__stderr__, flush=True)
                os._exit(1)
        self.close()

    def _abort(self) -> None:
        """Breaks off every collective.

        NCCL does so at once, but its `abort` returns only when the graphs are gone and the device is idle. So each
        group's has a thread of its own. Meanwhile a new collective would wait for it, and so keep the graphs.
        """
        if not self._refuses:
            self._refuses = True
            self._cleanup.enter_context(refusing_collectives(lambda: RanksEnded(self._ended)))
            if self.caller not in (None, threading.current_thread()):
                time.sleep(3 * _TICK)  # for one that has just got past that
        for rank in self._ranks:  # in a load, the self-check would blame the kernel in which a rank was killed
            rank.process.send_signal(signal.SIGTERM if self.peers is None else signal.SIGKILL)
        for group in filter(None, [dist.group.WORLD, *(self.peers.groups if self.peers else ())]):
            if group not in self._aborts:
                self._aborts[group] = _in_background(group.abort)

    def _leave_aborted_groups(self) -> None:
        with suppress(RuntimeError):  # the device may have failed too
            prepare_process_groups_to_end()
        for thread in filter(None, self._aborts.values()):
            thread.join()
        self._aborts.clear()
        _leave_groups()

    def close(self) -> None:
        """Ends the other ranks, or waits for the thread that is doing so. A forked child leaves them alone."""
        if os.getpid() != self._process:
            return
        with self._lock:
            if self._closed.is_set():
                return
            self._closed.set()
            orderly = self._ended is None and self.caller is None
            self._ended = self._ended or "The model's ranks have ended"
            with self._cleanup:
                self._cleanup.callback(end_all, self._ranks)
                for pipe in self._pipes:
                    with suppress(OSError), pipe:
                        pipe.send_bytes(END) if orderly else None
                if not orderly:
                    self._abort()
                self.peers, deadline = None, time.monotonic() + _LEAVING
                if orderly:
                    _leave_groups()
                    while time.monotonic() < deadline and any(x.process.poll() is None for x in self._ranks):
                        time.sleep(_TICK / 4)
                elif (leaving := _in_background(self._leave_aborted_groups)) is not None:
                    leaving.join(_LEAVING)


def _begin(function: Callable[..., None], *arguments: Any) -> None:
    dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])).add(STARTED, 1)
    function(*arguments)


def _leave_groups() -> None:
    if dist.is_initialized():
        with suppress(RuntimeError):
            dist.destroy_process_group()


def _in_background(function: Callable[[], object]) -> threading.Thread | None:
    """Gives the thread that calls the function. From Python 3.12 none starts at exit, and it is called here."""

    def call() -> None:
        with suppress(RuntimeError):  # not every back end can abort
            function()

    try:
        (thread := threading.Thread(target=call, daemon=True)).start()
    except RuntimeError:
        call()
        return None
    return thread
