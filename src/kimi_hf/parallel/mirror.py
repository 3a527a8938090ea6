"""The user's process as the first rank. It has the others make each of its calls on their own part.

Calls travel as pickles, through pipes that no other process has. Objects that last, such as the model and its caches,
have a twin on every rank, and travel as a number.
"""

import atexit
import gc
import io
import itertools
import pickle
import signal
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from .memory import freeze_objects
from .ranks import Peers, generate_lock
from .supervisor import END, PATIENCE, Supervisor

_GO, _BROKEN_OFF = b"go", b"broken off"  # with `END`, the messages that are no calls
_PIPED = 1 << 16  # bytes of a tensor. A larger one is broadcast between the devices.

Handle = tuple[int, int]  # the number of the call that made a twin, and its place among those of the call

_leaders: "weakref.WeakSet[Leader]" = weakref.WeakSet()


class _Call(NamedTuple):
    number: int
    dropped: list[Handle]
    large: list[tuple[torch.Size, torch.dtype]]  # the tensors that follow it
    pickled: bytes
    autocast: torch.dtype | None
    inference: bool


def _no_twins(_: Any) -> Sequence[Any]:
    return ()


def _itself(result: Any) -> Sequence[Any]:
    return [result]


def own_device() -> torch.device:
    kind = torch.accelerator.current_accelerator(check_available=True)
    return torch.device("cpu") if kind is None else torch.device(kind.type, torch.accelerator.current_device_index())


class _Pickler(pickle.Pickler):
    def __init__(self, leader: "Leader") -> None:
        super().__init__(buffer := io.BytesIO())
        self.buffer, self.large, self._leader, self._places = buffer, list[Tensor](), leader, dict[int, int]()
        self._seen: list[Tensor] = []  # alive, so that no id is used twice

    def persistent_id(self, x: Any) -> Any:
        if x is self._leader:
            return ("link",)
        if isinstance(x, torch.device) and x.type == self._leader.device.type:
            return ("device",)
        if isinstance(x, Tensor):
            if id(x) in self._places:
                return "again", self._places[id(x)]
            self._places[id(x)] = len(self._seen)
            self._seen.append(x)
            values = x.detach().contiguous().as_strided([x.numel()], [1])  # a lone element may have any stride
            self.large += [values.view(x.shape)] if x.nbytes > _PIPED else []
            data = None if x.nbytes > _PIPED else values.cpu().view(torch.uint8).numpy().tobytes()
            return "tensor", data, tuple(x.shape), x.dtype, x.is_cpu, isinstance(x, nn.Parameter)
        if (handle := self._leader.handles.get(id(x))) is not None:
            return "twin", handle
        if getattr(x, "__module__", None) == "__main__":
            raise pickle.PicklingError(f"{x!r} is defined in the script, which they do not run")
        return None


class _Unpickler(pickle.Unpickler):
    def __init__(self, follower: "Follower", data: bytes, large: list[Tensor]) -> None:
        super().__init__(io.BytesIO(data))
        self._follower, self._large, self._seen = follower, iter(large), list[Tensor]()

    def persistent_load(self, key: Any) -> Any:
        kind, *rest = key
        if kind in ("link", "device"):
            return self._follower if kind == "link" else self._follower.device
        if kind != "tensor":
            return self._follower.twins[rest[0]] if kind == "twin" else self._seen[rest[0]]
        data, shape, dtype, on_host, is_parameter = rest
        x = next(self._large) if data is None else torch.empty(shape, dtype=dtype, device="cpu")
        if data:
            x.view(-1).view(torch.uint8).numpy().data[:] = data
        x = x.to("cpu" if on_host else self._follower.device)
        self._seen.append(nn.Parameter(x, requires_grad=False) if is_parameter else x)
        return self._seen[-1]


@contextmanager
def _modes(device: torch.device, call: _Call) -> Iterator[None]:
    autocast = torch.autocast(device.type, call.autocast, enabled=call.autocast is not None)
    with torch.inference_mode(call.inference), torch.no_grad(), autocast:
        yield


class Follower:
    """Another rank's end of the link."""

    def __init__(self, pipe: int) -> None:
        self._pipe, self.device, self.twins = Connection(pipe, writable=False), own_device(), dict[Handle, Any]()

    def checkpoint(self) -> None:
        """Waits until the first rank has come this far too, and raises if it will not."""
        if self._pipe.recv_bytes() != _GO:
            raise RuntimeError("The first rank has broken the call off")

    def follow(self, peers: Peers) -> None:
        with suppress(EOFError):
            while (message := self._pipe.recv_bytes()) != END:
                if message not in (_GO, _BROKEN_OFF):  # which come late if this rank failed first
                    self._make(pickle.loads(message), peers)

    def _make(self, call: _Call, peers: Peers) -> None:
        for handle in call.dropped:
            self.twins.pop(handle, None)
        large = [torch.empty(shape, dtype=dtype, device=self.device) for shape, dtype in call.large]
        for x in large:
            dist.broadcast(x.view(-1).view(torch.uint8), 0)
        try:
            function, arguments, twins = _Unpickler(self, call.pickled, large).load()
            with _modes(self.device, call):
                made = twins(function(*arguments))
        except Exception:
            if not peers.failed_alike():
                raise
        else:
            self.twins |= {(call.number, place): x for place, x in enumerate(made)}


def _follow(pipe: int, load: Callable[[], Any], twins: Callable[[Any], Any]) -> None:
    follower, parts = Follower(pipe), twins(load())
    follower.twins |= {(0, place): x for place, x in enumerate(parts)}
    freeze_objects()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a supervisor may send it to all, and the first rank decides
    follower.follow(Peers(parts[0]))


class Leader:
    """The first rank's end of the link. It holds no twin alive."""

    def __init__(self, count: int) -> None:
        self.handles: dict[int, Handle] = {}  # by the id of each twin
        self.pending: BaseException | None = None  # is raised once all ranks have left the call
        self.forbids_calls = False  # while the user's code runs within one
        self.draws_alike = False  # whether that code must leave the generators as the other ranks have them
        self._count, self._numbers, self._dropped = count, itertools.count(1), list[Handle]()
        self._ranks = Supervisor()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A model that was loaded with `devices=` cannot be copied or pickled. Use `save_pretrained`")

    def start(self, load: Callable[[], Any], twins: Callable[[Any], Any]) -> Any:
        """Starts the ranks, which all call `load`. `twins` lists the twins in its result, with the model first."""
        try:
            self._ranks.start(self._count, _follow, load, twins)
            if torch.accelerator.is_available():
                torch.accelerator.set_device_index(0)
            self.device = own_device()
            with self._ranks.calling():
                parts = twins(loaded := load())
                self._ranks.peers = Peers(parts[0])
            self.check()
        except BaseException as error:
            self._ranks.give_up(error, keeps_error=self._ranks.failure() is None)
        self._register(0, parts)
        weakref.finalize(parts[0], gc.callbacks.append, self._after_collection).atexit = False
        atexit.register(self.close)
        _leaders.add(self)
        return loaded

    def _after_collection(self, phase: str, _: Any) -> None:
        """Ends the ranks after the model's garbage collection, since NCCL does not shut down while its graphs live."""
        if phase == "stop":
            gc.callbacks.remove(self._after_collection)
            self.close()

    @property
    def is_calling(self) -> bool:
        """Says whether this thread is within a call that the other ranks make too."""
        if (within := self._ranks.caller is threading.current_thread()) and self.forbids_calls:
            raise ValueError("With `devices=`, a streamer, a logits processor or a criterion cannot call the model")
        return within

    def call(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        here: Callable[[], Any] | None = None,  # what this rank runs instead
        twins: Callable[[Any], Sequence[Any]] = _no_twins,  # finds the objects of the result that are to have twins
    ) -> Any:
        """Runs the function on every rank, without gradients, and gives this one's result. It waits for no other."""
        if self.is_calling:
            return function(*arguments)
        with generate_lock:
            self.check()
            pickler, kind = _Pickler(self), self.device.type
            try:
                pickler.dump((function, arguments, twins))
            except (pickle.PicklingError, AttributeError, TypeError) as error:
                raise ValueError(
                    f"With `devices=`, arguments are sent to the other ranks, and one cannot be: {error}"
                ) from None
            large = [x.to(self.device) for x in pickler.large]
            autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
            shapes, dropped = [(x.shape, x.dtype) for x in large], [self._dropped.pop() for _ in list(self._dropped)]
            modes = autocast, torch.is_inference_mode_enabled()
            call = _Call(next(self._numbers), dropped, shapes, pickler.buffer.getvalue(), *modes)
            with self._in_step():
                self._ranks.send(pickle.dumps(call))
                for x in large:
                    dist.broadcast(x.view(-1).view(torch.uint8), 0)
                with torch.no_grad():
                    result = here() if here else function(*arguments)
                self._register(call.number, twins(result))
            return result

    def make(self, factory: Callable[..., Any], *arguments: Any) -> Any:
        """Calls the factory on every rank. The results are twins."""
        return self.call(factory, *arguments, twins=_itself)

    def checkpoint(self) -> None:
        """Lets the other ranks go on from their checkpoint, or raises if the call is to end."""
        if self.pending is not None:
            raise RuntimeError("The call was broken off")
        self._ranks.send(_GO)

    def check(self) -> None:
        """Raises if the ranks have ended. Call it after reading a result: an aborted collective leaves wrong values."""
        self._ranks.check()

    def close(self) -> None:
        self._ranks.close()

    def _register(self, number: int, twins: Sequence[Any]) -> None:
        for place, twin in enumerate(twins):
            self.forget(twin)
            self.handles[id(twin)] = number, place
            weakref.finalize(twin, self._drop, id(twin), (number, place)).atexit = False

    def forget(self, twin: Any) -> None:
        if (handle := self.handles.get(id(twin))) is not None:
            self._drop(id(twin), handle)

    def _drop(self, identity: int, handle: Handle) -> None:
        if self.handles.get(identity) == handle:
            del self.handles[identity]
            self._dropped.append(handle)

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """Guards a call. After an error that all ranks had, or a Ctrl-C, they go on. After any other error they end."""
        self.pending = None
        try:
            with self._ranks.calling(), self._deferring_interrupts():
                try:
                    yield
                    self.check()
                except BaseException as error:
                    if not (isinstance(error, Exception) and self._all_failed()):
                        self._ranks.give_up(error, keeps_error=False)
                    if self.pending is None:
                        raise
        finally:
            pending, self.pending = self.pending, None
        if pending is not None:
            raise pending

    def _all_failed(self) -> bool:
        peers = self._ranks.peers
        with suppress(OSError, RuntimeError, ValueError):  # another thread may be closing the pipes and the groups
            self._ranks.send(_BROKEN_OFF)
            return peers is not None and self._ranks.failure() is None and peers.failed_alike()
        return False

    @contextmanager
    def _deferring_interrupts(self) -> Iterator[None]:
        """Defers a Ctrl-C, since a rank that left a pass halfway would leave the others waiting.

        Only a call that hangs is broken off.
        """
        before, first = signal.getsignal(signal.SIGINT), list[float]()
        if threading.current_thread() is not threading.main_thread() or not callable(before):
            yield
            return

        def defer(number: int, frame: Any) -> None:
            try:
                before(number, frame)
            except BaseException as error:
                first.append(time.monotonic())
                if first[-1] - first[0] > PATIENCE:
                    raise
                self.pending = error

        signal.signal(signal.SIGINT, defer)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, before)


@contextmanager
def closing_new_ranks() -> Iterator[None]:
    """Ends the ranks of any model that is loaded within it, without waiting for the model's collection."""
    before = set(_leaders)
    try:
        yield
    finally:
        for leader in set(_leaders) - before:
            leader.close()


def leader_of(model: Any) -> Leader | None:
    """Gives the link of a model that was loaded with `devices=`, in the user's process."""
    return model.get_decoder()._leader


def check_ranks(model: Any) -> None:
    if (leader := leader_of(model)) is not None:
        leader.check()


class _OnAllRanks:
    def __init__(self, leader: Leader, twin: Any, local: Collection[str]) -> None:
        self._leader, self._twin, self._local = leader, twin, local

    def __getattr__(self, name: str) -> Any:
        if name in self._local or not callable(found := getattr(self._twin, name)):
            return getattr(self._twin, name)
        return lambda *arguments: self._leader.call(found.__func__, self._twin, *arguments)


def on_all_ranks(model: Any, factory: Callable[..., Any], *arguments: Any, local: Collection[str] = ()) -> Any:
    """Gives `factory(model, *arguments)`. With `devices=`, every rank has one, and runs all but its `local` methods."""
    if (leader := leader_of(model)) is None:
        return factory(model, *arguments)
    return _OnAllRanks(leader, leader.make(factory, model, *arguments), local)
