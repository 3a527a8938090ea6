"""Parameters are DTensors, so that they load, save and train as wholes. Operators are handed plain local tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """The module will run `wrapper(forward, *arguments)`. Unlike a hook, that is inside whatever FSDP does."""
    module.forward = partial(wrapper, module.forward)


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
    dist.all_reduce(x := x.contiguous(), group=mesh.get_group())
    return x


def compute_locally(module: nn.Module, mesh: DeviceMesh, divided: Callable[[], bool] = lambda: True) -> None:
    """While the module runs, its parameters and its children's read as local tensors.

    If the ranks have `divided` the module's work, the gradients of its whole parameters are summed over them.
    """

    def run(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        held = [(owner, *item) for owner in module.modules() for item in owner._parameters.items()]
        try:
            for owner, name, parameter in held:  # an instance attribute hides the parameter of its name
                if isinstance(parameter, DTensor):
                    vars(owner)[name] = parameter.to_local()
                elif parameter is not None and divided():
                    vars(owner)[name] = sum_gradient(parameter, mesh)
            return forward(*args, **kwargs)
        finally:
            for owner, name, _ in held:
                vars(owner).pop(name, None)

    wrap_forward(module, run)
