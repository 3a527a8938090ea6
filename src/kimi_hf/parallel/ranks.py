"""What every kind of parallelism shares: the process group, and computing on a rank's part of a tensor.

Parameters are DTensors, so that they load, save and train as wholes. Operators are handed plain local tensors.
"""

import os
from collections.abc import Callable, Iterable
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate

from ..ops.graph_cuts import outside
from ..upstream.torch_internals import own_parameters
from ..upstream.transformers_internals import keep_adapters_whole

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


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """The module will run `wrapper(forward, *arguments)`. Unlike a hook, that is inside whatever FSDP does."""
    module.forward = partial(wrapper, module.forward)


def local(tensor: Any) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def redistribute(
    x: Tensor, mesh: DeviceMesh, source: Placement, target: Placement, gradient: Placement | None = None
) -> Tensor:
    """Between local tensors. `gradient` is how the result's gradient will lie, if not as `target`."""
    moved = DTensor.from_local(x.contiguous(), mesh, [source], run_check=False).redistribute(placements=[target])
    return moved.to_local(grad_placements=None if gradient is None else [gradient])


def sum_gradient(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """For a tensor that all ranks hold, and that feeds different work on each."""
    if torch.is_grad_enabled() and x.requires_grad:
        return redistribute(x, mesh, Replicate(), Replicate(), Partial())
    return x


def sum_over_ranks(x: Tensor, mesh: DeviceMesh) -> Tensor:
    """May overwrite `x`."""
    if x.requires_grad:
        return redistribute(x, mesh, Partial(), Replicate())
    return outside(_sum_in_place, x.contiguous(), mesh.get_group())


def _sum_in_place(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    dist.all_reduce(x, group=group)
    return x


def compute_locally(module: nn.Module, mesh: DeviceMesh, divided: Callable[[], bool] = lambda: True) -> None:
    """While the module runs, its parameters and its children's read as local tensors.

    If the ranks have `divided` the module's work, the gradients of its whole parameters are summed over them.
    """

    def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        held = [(owner, *item) for owner in module.modules() for item in own_parameters(owner).items()]
        try:
            for owner, name, parameter in held:  # an instance attribute hides the parameter of its name
                if isinstance(parameter, DTensor):
                    vars(owner)[name] = parameter.to_local()
                elif parameter is not None and divided():
                    whole, dim = sum_gradient(parameter, mesh), vars(owner).get("_sliced", {}).get(name)
                    vars(owner)[name] = whole if dim is None else whole.chunk(mesh.size(), dim)[mesh.get_local_rank()]
            return forward(*args, **kwargs)
        finally:
            for owner, name, _ in held:
                vars(owner).pop(name, None)

    wrap_forward(module, run)
    vars(module)["_divided_work"] = mesh, divided


def slice_when_run(owner: nn.Module, name: str, dim: int) -> None:
    """The parameter stays whole, and `compute_locally` gives each rank its slice."""
    vars(owner).setdefault("_sliced", {})[name] = dim


def mark_split(linear: nn.Module, dim: int) -> None:
    """Says that a rank computes only a slice of this layer's outputs, for `dim` 0, or from a slice of its inputs."""
    vars(linear).update(_split_dim=dim)
    keep_adapters_whole(linear)


def follow_base_layer(factor: nn.Module, base: nn.Module, dim: int) -> None:
    """Makes a LoRA factor work on the same part as the layer that it adapts. The two share the weight's axis `dim`."""
    if vars(base).get("_split_dim") == dim:
        slice_when_run(factor, "weight", dim)
    if "_divided_work" in vars(base) and "_divided_work" not in vars(factor):
        compute_locally(factor, *vars(base)["_divided_work"])
