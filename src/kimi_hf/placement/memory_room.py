"""Makes room for each pass among a device's experts, and says what to change when memory runs out all the same."""

from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from ..cache.whole_cache import length_on_host
from ..experts.device_room import DeviceRoom, experts_lock
from ..layers.decoder_loop import LayerPass
from ..layers.documents import Documents
from ..layers.weights import running_device
from ..ops.self_check import out_of_memory
from .local_tensors import local
from .memory_needs import RUNTIME_SHARE, Workload

_CGROUP = Path("/sys/fs/cgroup")
_ON_DEVICE = (
    "A device ran out of memory. Use a smaller batch, read a long prompt in pieces with `prefill_chunk_size`, or train "
    "with activation checkpointing. To leave more room beside the weights, load with a lower `max_memory` or "
    "`expert_cache`. The model is still usable."
)
_ON_DEVICE_LOADING = (
    'A device ran out of memory. Pass `device_map="auto"` to keep experts in host memory or on disk, or lower '
    "`max_memory` or `expert_cache`."
)
_ON_HOST = (
    'The host ran out of memory. Use a smaller batch or prompt, or load with `expert_offload="disk"` or a lower '
    '`max_memory["cpu"]`, which leave more experts in their files.'
)


def available_on_host() -> int:
    """Bytes. A container's limit counts, since the system would kill the process at it."""
    available = int(psutil.virtual_memory().available)
    for folder, limit, anonymous in ((_CGROUP, "max", "anon"), (_CGROUP / "memory", "limit_in_bytes", "total_rss")):
        with suppress(OSError, ValueError, KeyError):  # no such version of cgroups, or no limit
            used = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())[anonymous]
            available = min(available, int((folder / f"memory.{limit}").read_text()) - int(used))
    return available


@contextmanager
def advising_on_memory(loading: bool = False) -> Iterator[None]:
    """The error keeps its type, which accelerate and Trainer look for."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        on_host = isinstance(error, MemoryError) or "can't allocate memory" in str(error)
        advice = _ON_HOST if on_host else _ON_DEVICE_LOADING if loading else _ON_DEVICE
        if (on_host or out_of_memory(error)) and advice not in str(error):
            error.args = (f"{error}\n{advice}",)
        raise


def room_for(decoder: Any, work: LayerPass) -> AbstractContextManager[None]:
    """Around a pass. Threads take turns with offloaded experts."""
    return nullcontext() if torch.compiler.is_compiling() else _room_for(decoder, work)


@contextmanager
def _room_for(decoder: Any, work: LayerPass) -> Iterator[None]:
    with advising_on_memory(), experts_lock if decoder._offloaded else nullcontext():
        rooms = dict.fromkeys(experts.hot.room for experts in decoder._offloaded)
        stream: Any = work.states[0]
        batch, length = stream.shape[:2]
        due = [room for room in rooms if isinstance(work.layout, Documents) or room.is_due(batch * length)]
        if due:
            _fit(decoder, work, due, batch, length)
        yield


def _fit(decoder: Any, work: LayerPass, rooms: list[DeviceRoom], batch: int, length: int) -> None:
    trains, cache = decoder.training and torch.is_grad_enabled(), work.cache
    past = 0 if cache is None else length_on_host(cache)
    context = cache.get_max_length() if cache is not None and past is None else (past or 0) + length
    workload = Workload(decoder, context, batch, 0 if trains else None, piece=batch * length)
    needs: Counter[torch.device] = Counter()
    for index, layer in enumerate(decoder.layers):
        if hasattr(layer, "input_layernorm"):  # not another pipeline stage's
            device = running_device(layer.input_layernorm)
            needs[device] += workload.kept(index)
            if trains:  # gradients and Adam's two moments, and without checkpointing all that the layer computes
                needs[device] += 3 * sum(local(x).nbytes for x in layer.parameters() if x.requires_grad)
                needs[device] += 0 if decoder.gradient_checkpointing else workload.activations // 2
    needs[running_device(decoder.norm)] += workload.for_the_head()
    for room in rooms:
        need = needs[room.device] + workload.activations + int(RUNTIME_SHARE * room.total)
        room.training_need = max(room.training_need, need * trains)
        room.fit(need)
