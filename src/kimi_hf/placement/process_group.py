"""Starting the processes' group on Ascend, and keeping the ranks that share a batch in step."""

import os
from collections.abc import Iterable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

_TIMEOUT = timedelta(hours=2)  # ranks finish loading at different times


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
