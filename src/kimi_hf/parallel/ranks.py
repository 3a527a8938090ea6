"""The process group, and what its ranks must agree on."""

import os
import re
import sys
import threading
import time
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from datetime import timedelta
from typing import NoReturn

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from ..upstream.torch_internals import collectives_so_far, default_store
from ..upstream.transformers_internals import meshes_of

_TIMEOUT = timedelta(hours=2)  # ranks finish loading at different times
_FAIL_TOGETHER_WITHIN = 10  # seconds
_LAUNCHER_NOTICES_WITHIN = 5  # seconds
_RANK_GONE = re.compile(r"(closed|reset) by peer|gloo.*Broken pipe|remote process exit")  # in gloo's and NCCL's words
_MESHES = ("tp", "pp", "fsdp", "dp_replicate", "ep", "efsdp")


class _FairLock:
    """A reentrant lock that lets a waiting thread in first. A loop of steps keeps an `RLock` for hundreds."""

    def __init__(self) -> None:
        self._lock, self._next, self._holders = threading.RLock(), threading.RLock(), list[int]()

    def __enter__(self) -> None:
        with nullcontext() if threading.get_ident() in self._holders else self._next:  # held while a thread waits
            self._lock.acquire()
            self._holders.append(threading.get_ident())

    def __exit__(self, *_: object) -> None:
        self._lock.release()
        self._holders.remove(threading.get_ident())


# Held by threads that would share more than weights: layers that accelerate swaps in, a runner's pools and buffers, the
# link to other ranks, or the device's random generator, which refuses other threads during a capture.
generate_lock = _FairLock()
leads = threading.Event()  # set while this is a user's process with `devices=`, which outlives its ranks


def start_process_group() -> None:
    """Starts HCCL's process group on an NPU. transformers starts gloo and NCCL, but has no back end for `npu`."""
    if dist.is_initialized():
        return
    if missing := [name for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE") if name not in os.environ]:
        raise ValueError(
            f"`distributed_config` needs a process for each device, and {missing[0]} is unset: use torchrun"
        )
    if (accelerator := torch.accelerator.current_accelerator()) is None or accelerator.type != "npu":
        return
    index, devices = int(os.environ["LOCAL_RANK"]), torch.accelerator.device_count()
    if index >= devices:
        raise ValueError(f"LOCAL_RANK is {index}, but this host shows {devices} NPUs: lower `--nproc-per-node`")
    torch.accelerator.set_device_index(index)  # HCCL takes the current device
    for name in ("HCCL_CONNECT_TIMEOUT", "HCCL_EXEC_TIMEOUT"):  # HCCL ignores torch's, and connects for only 120 s
        os.environ.setdefault(name, str(int(_TIMEOUT.total_seconds())))
    dist.init_process_group("hccl", timeout=_TIMEOUT)


def _next_number(name: str) -> int:
    """Numbers this rank's calls within the current process group, since some ranks may have been in earlier ones."""
    return default_store().add(f"kimi-hf/{name} of {dist.get_rank()}", 1)


def wait_for_ranks() -> None:
    """Waits until all ranks have loaded. That may take hours, and the model's collectives would not wait so long."""
    if "fake" not in dist.get_backend():  # whose other ranks do not exist
        store, key = default_store(), f"kimi-hf/load {_next_number('loads')}"
        store.add(key, 1)
        while store.add(key, 0) < dist.get_world_size():  # a launcher ends this rank if another has died
            time.sleep(0.05)


def share_seed(meshes: Iterable[DeviceMesh], device: torch.device) -> None:
    """Seeds all ranks of these meshes from the first one's generator, so that they sample the same tokens."""
    seed = torch.randint(1 << 62, (1,)).to(device)
    for mesh in meshes:
        if mesh.size() > 1:
            dist.broadcast(seed, group=mesh.get_group(), group_src=0)
    torch.manual_seed(int(seed))


def end_rank(reason: str, error: BaseException) -> NoReturn:
    """Exits a rank that is out of step with the others. They are waiting for it, until the launcher ends them."""
    message = f"Rank {dist.get_rank()} {reason}"
    if threading.current_thread() is threading.main_thread() or leads.is_set():
        raise SystemExit(message) from error
    print(message, file=sys.__stderr__, flush=True)  # a SystemExit would end the thread alone, and in silence
    os._exit(1)


def end_if_abandoned(error: BaseException) -> None:
    """Keeps the tracebacks of the ranks that are left from burying the first one's error."""
    if _RANK_GONE.search(str(error)):
        time.sleep(0 if leads.is_set() else _LAUNCHER_NOTICES_WITHIN)  # or it might name this rank as the cause
        end_rank("stops, since another rank has ended.", error)


class Peers:
    """The ranks that are given the same inputs as this one: its tensor-parallel group, over all pipeline stages."""

    def __init__(self, model: PreTrainedModel) -> None:
        meshes = meshes_of(model)
        self._all = {} if meshes is None else {x: mesh for x in _MESHES if (mesh := meshes.get_mesh(x)).size() > 1}
        self.meshes = [self._all[name] for name in ("tp", "pp") if name in self._all]
        self.groups = [mesh.get_group() for mesh in self.meshes]
        self._device = model.device if self.groups else None  # in a new thread, the current device is the first
        if self._device is not None and self._device.type == "meta":
            self._device = torch.empty(0, device=self.meshes[0].device_type).device

    @property
    def alone(self) -> bool:
        """Says whether one process has the model to itself, with no ranks for other batches either."""
        return not self._all

    def __deepcopy__(self, memo: object) -> "Peers":
        return self

    def largest(self, values: Sequence[int], in_stage: bool = False) -> list[int]:
        """Gives each value's maximum over all peers, or over this pipeline stage's. Every peer must call it."""
        groups = self.groups[:-1] if in_stage and "pp" in self._all else self.groups
        if not groups or not values:
            return list(map(int, values))
        shared = torch.tensor(values, dtype=torch.int32).to(self._device)
        for group in groups:
            dist.all_reduce(shared, dist.ReduceOp.MAX, group)
        return shared.tolist()

    def smallest(self, value: int) -> int:
        return -self.largest([-value])[0]

    def any(self, flag: bool) -> bool:
        return bool(self.largest([flag])[0])

    def failed_alike(self) -> bool:
        """Says whether every rank had an error after as many collectives as this one. If not, the others still wait."""
        if self.alone:
            return True
        store, number = default_store(), _next_number("failures")
        keys = [f"kimi-hf/failure {number}/{rank}" for rank in range(dist.get_world_size())]
        store.set(keys[dist.get_rank()], repr([collectives_so_far(x.get_group()) for x in self._all.values()]))
        deadline = time.monotonic() + _FAIL_TOGETHER_WITHIN
        while not store.check(keys):  # `wait` would log its time-out as a fault of the network
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
        return len(set(store.multi_get(keys))) == 1


def peers_of(model: PreTrainedModel) -> Peers:
    """Gives the peers that a loaded model has stored, since finding them afresh takes milliseconds."""
    return model.get_decoder()._peers or Peers(model)
