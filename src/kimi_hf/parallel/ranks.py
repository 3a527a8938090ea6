"""The process group, and what its ranks must agree on."""

import itertools
import os
from collections.abc import Iterable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from ..upstream.torch_internals import collectives_so_far, default_store
from ..upstream.transformers_internals import meshes_of

_TIMEOUT = timedelta(hours=2)  # ranks finish loading at different times
_FAIL_TOGETHER_WITHIN = timedelta(seconds=10)
_failures = itertools.count()


def start_process_group() -> None:
    """transformers starts gloo and NCCL itself, but has no back end for `npu`."""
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


def share_seed(meshes: Iterable[DeviceMesh], device: torch.device) -> None:
    """Seed all ranks of these meshes from the first one's generator, so that they sample the same tokens."""
    seed = torch.randint(1 << 62, (1,)).to(device)
    for mesh in meshes:
        if mesh.size() > 1:
            dist.broadcast(seed, group=mesh.get_group(), group_src=0)
    torch.manual_seed(int(seed))


class Peers:
    """The ranks that are given the same inputs as this one: its tensor-parallel group, over all pipeline stages."""

    def __init__(self, model: PreTrainedModel) -> None:
        meshes = meshes_of(model)
        self._device = None if meshes is None else torch.empty(0, device=meshes.get_mesh("tp").device_type).device
        self.meshes = [] if meshes is None else [x for x in map(meshes.get_mesh, ("tp", "pp")) if x.size() > 1]
        self._groups = [mesh.get_group() for mesh in self.meshes]

    def __deepcopy__(self, memo: object) -> "Peers":
        return self

    def largest(self, values: Sequence[int]) -> list[int]:
        """Gives every rank each value's maximum. All must call it."""
        if not self._groups:
            return list(map(int, values))
        shared = torch.tensor(values, dtype=torch.int32).to(self._device)
        for group in self._groups:
            dist.all_reduce(shared, dist.ReduceOp.MAX, group)
        return shared.tolist()

    def any(self, flag: bool) -> bool:
        return bool(self.largest([flag])[0])

    def failed_alike(self) -> bool:
        """After an error here, whether every rank had one after as many collectives. If not, the others are waiting."""
        if not self._groups:
            return True
        store, number = default_store(), next(_failures)
        keys = [f"kimi-hf/failure {number}/{rank}" for rank in range(dist.get_world_size())]
        store.set(keys[dist.get_rank()], repr([collectives_so_far(group) for group in self._groups]))
        try:
            store.wait(keys, _FAIL_TOGETHER_WITHIN)
        except RuntimeError:
            return False
        return len(set(store.multi_get(keys))) == 1
