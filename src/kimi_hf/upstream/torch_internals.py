"""What kimi-hf uses of torch's private modules and attributes."""

import atexit
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as _module
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from .patches import override_methods

__all__ = ["TorchDispatchMode", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only", "tree_unflatten"]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """Gives the module's own table, which may be changed. An attribute of the same name does not hide an entry."""
    return module._parameters


def with_parameters(module: nn.Module, parameters: dict[str, Any]) -> Any:
    """Makes a shallow copy of the module that has these parameters."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module), _parameters=parameters)
    return twin


def both_halves(dim: int) -> Any:
    """Gives the placement that gives a rank its slice of each half of a tensor."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard(dim, split_factor=2)


def full_tensor(tensor: Tensor) -> Tensor:
    """Gathers a DTensor, and leaves any other as it is. torch 2.10 cannot gather one that is split in `both_halves`."""
    from torch.distributed.tensor import DTensor, Shard

    if not isinstance(tensor, DTensor):
        return tensor
    if not any(halved := [repr(x) == repr(both_halves(1)) for x in tensor.placements]):
        return tensor.full_tensor()
    placements = [Shard(2) if split else x for x, split in zip(tensor.placements, halved, strict=True)]
    halves = DTensor.from_local(tensor.to_local().unflatten(1, (2, -1)), tensor.device_mesh, placements)
    return halves.full_tensor().flatten(1, 2)


def forward_hooks(module: nn.Module | None) -> tuple[dict[int, Any], dict[int, Any]]:
    """Gives the hooks that run before a module, and those after. None stands for all modules."""
    if module is None:
        return _module._global_forward_pre_hooks, _module._global_forward_hooks
    return module._forward_pre_hooks, module._forward_hooks


def module_tables(module: nn.Module) -> tuple[dict[Any, Any], ...]:
    """Gives the dictionaries of a module's attributes, parameters, buffers, sub-modules and forward hooks."""
    return vars(module), module._parameters, module._buffers, module._modules, *forward_hooks(module)


def _backward_hooks(module: nn.Module | None) -> tuple[dict[int, Any], dict[int, Any]]:
    if module is None:
        return _module._global_backward_pre_hooks, _module._global_backward_hooks
    return module._backward_pre_hooks, module._backward_hooks


def has_hooks(module: nn.Module | None) -> bool:
    return any((*forward_hooks(module), *_backward_hooks(module)))


def all_hooks(module: nn.Module | None) -> list[Any]:
    """Lists a module's forward and backward hooks. None stands for all modules."""
    return [hook for table in (*forward_hooks(module), *_backward_hooks(module)) for hook in table.values()]


def local_part(tensor: Tensor) -> Tensor:
    """Gives a DTensor's own tensor, without autograd, or any other as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def storage_address(tensor: Tensor) -> int:
    return local_part(tensor).untyped_storage().data_ptr()


def collectives_so_far(group: Any) -> int:
    return int(group._get_sequence_number_for_group())


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def before_process_groups_end(method: Callable[[], object]) -> None:
    """Calls a bound method, while its object lives. NCCL does not shut down until its captured graphs are gone."""
    _prepare_before_shutdown()
    _preparations.append(weakref.WeakMethod(method, _preparations.remove))


def prepare_process_groups_to_end() -> None:
    for method in filter(None, [weak() for weak in list(_preparations)]):
        method()


_preparations: list[weakref.WeakMethod[Callable[[], object]]] = []


@cache
def _prepare_before_shutdown() -> None:
    group = torch.distributed.ProcessGroup
    stock = group.shutdown

    def shutdown(self: Any) -> None:
        prepare_process_groups_to_end()
        stock(self)

    override_methods(group, {"shutdown": shutdown})
    atexit.register(prepare_process_groups_to_end)


@contextmanager
def refusing_collectives(error: Callable[[], Exception]) -> Iterator[None]:
    """Has every collective raise, in all threads, before it reaches its back end."""

    def refuse(*_: Any) -> None:
        raise error()

    library = torch.library.Library("c10d", "IMPL")
    try:
        for name in torch._C._dispatch_get_all_op_names():
            if name.startswith("c10d::") and name != "c10d::check_for_nan":
                library.impl(name.removeprefix("c10d::"), refuse, "BackendSelect")
        yield
    finally:
        library._destroy()


def stop_allocating_to_pool(device: torch.device, pool: Any) -> None:
    """Does for the allocator what a graph does when its capture ends and when it is freed.

    Raises RuntimeError if no capture into the pool is under way.
    """
    native, prefix = sys.modules["torch_npu" if device.type == "npu" else "torch"]._C, f"_{device.type}_"
    end = getattr(native, f"{prefix}endAllocateToPool", None)
    (end or getattr(native, f"{prefix}endAllocateCurrentStreamToPool"))(device.index, pool)  # its older name
    getattr(native, f"{prefix}releasePool")(device.index, pool)


def current_backward_pass() -> int:
    return torch._C._current_graph_task_id()


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def cudnn_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
    """Gives attention and each softmax's log-sum, float32 [batch, heads, queries, 1], which no public call gives."""
    attend = torch.ops.aten._scaled_dot_product_cudnn_attention
    out, log_sums, *_ = attend(q, k, v, attn_bias=None, compute_log_sumexp=True, is_causal=causal, scale=scale)
    return out, log_sums.view(*q.shape[:3], 1)


def version_of(x: Tensor) -> int:
    """Counts the changes in place that autograd has seen."""
    return 0 if x.is_inference() else x._version


def is_view(x: Tensor) -> bool:
    """Says whether autograd tracks the tensor as a view of another."""
    return x._base is not None
