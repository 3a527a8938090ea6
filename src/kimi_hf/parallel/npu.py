"""Does what a load needs on an NPU.

It checks the model's operators before any weight is read, and afterwards repacks 4-bit integers into the order that
torch_npu's products take.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.utils import logging

from ..experts.route_checks import working_routes
from ..experts.routed_experts import Experts
from ..formats.int4 import Int4, RepackedInt4
from ..formats.packed_linear import PackedModule
from ..layers.ranks import local
from ..ops.dispatch import OperatorModule, backends_of
from ..ops.self_check.cases import Form
from ..upstream.torch_internals import own_parameters, with_parameters
from ..upstream.transformers_internals import meshes_of

Call = tuple[str, Form]

_AT_ONCE = 1 << 26  # bytes that are repacked in a step


def check_operators(model: PreTrainedModel, device: torch.device, offloaded: Collection[Experts] = ()) -> None:
    """Checks an NPU's operators before the load.

    The model is on the meta device, and its offloaded experts are still its own.
    """
    # torch_npu reads integers in place only for bfloat16, and FSDP takes only contiguous tensors.
    sharded = meshes_of(model) is not None and model.config.distributed_config.dp_size > 1
    modules = [module for module in model.modules() if isinstance(module, OperatorModule)]
    candidates = modules if model.dtype == torch.bfloat16 and not sharded else []
    twins: dict[Any, Any] = {x: twin for x in candidates if (twin := _repacked_twin(x, x in offloaded))}

    def check(calls: list[Call]) -> None:
        for name, form in (
            (progress := logging.tqdm(calls, desc="Checking kernels", unit=" operators")) if calls else ()
        ):
            progress.set_postfix_str(name)
            backends_of(name, form, device, model.dtype)

    check(first := _distinct(call for twin in twins.values() for call in twin.calls() if "repacked" in call[1]))
    for module, twin in twins.items():
        module.repacks = all(
            form["block"][1] % 32 == 0 and "torch_npu" in backends_of(name, form, device, model.dtype)
            for name, form in twin.calls()
            if name == "packed_linear"
        )
    running = [twins[x] if getattr(x, "repacks", False) else x for x in modules]
    running += [x for x in twins if isinstance(x, Experts) and _may_round(x.spec.down)]  # only their values tell
    running += [x for x in twins if x in offloaded]  # gathered cold experts lie as their files have them
    check([call for call in _distinct(call for x in running for call in x.calls()) if call not in first])
    if offloaded:
        working_routes(device)
    for module in offloaded:  # their slots take the order of these
        if module.repacks:
            _repack(module)
    torch.get_device_module(device).empty_cache()


def calls_of(model: nn.Module) -> list[Call]:
    """Gives the calls that `check_operators` may check, of a meta model whose experts are on the device."""
    modules = [module for module in model.modules() if isinstance(module, OperatorModule)]
    return _distinct(call for x in modules for call in (_repacked_twin(x, False) or x).calls())


def repack_weights(model: nn.Module) -> None:
    """Repacks the weights in place, since a device may have no room for a second copy of a layer's experts."""
    chosen = [x for x in model.modules() if isinstance(x, PackedModule) and x.repacks and not getattr(x, "hot", None)]
    for module in logging.tqdm(chosen, desc="Repacking weights") if chosen else ():
        if next(module.parameters(recurse=False)).device.type == "npu":  # accelerate may keep a layer elsewhere
            _repack(module)


def _may_round(form: object) -> bool:
    return isinstance(form, Int4) and form.scale_type != torch.bfloat16


def _distinct(calls: Iterator[Call]) -> list[Call]:
    return list({(name, frozenset(form.items())): (name, form) for name, form in calls}.values())


def _on_one_rank(module: Any) -> Any:
    """Gives a packed module with the tensors that it computes with."""
    if not isinstance(module, PackedModule):
        return module
    return with_parameters(module, {name: local(tensor) for name, tensor in own_parameters(module).items()})


def _repacked_twin(module: Any, offloaded: bool) -> Any:
    """Gives the module as it would be after repacking, or None if that leaves it as it is."""
    if not isinstance(module, PackedModule) or (offloaded and isinstance(module.spec.down, Int4)):  # type: ignore[union-attr]
        return None  # the host reads cold experts as their files have them, so a slot may differ only in its strides
    return twin if _repack(twin := _on_one_rank(module)) else None


@torch.no_grad()
def _repack(module: Any) -> bool:
    if not isinstance(module, Experts):
        codes = ["weight"] if module.format.coding == "int4_rows" else []
    elif type(form := module.spec.down) is Int4:
        return _repack_int4(module, RepackedInt4(form.group, form.scale_type))
    else:
        forms = {which: module.spec.format_of(which) for which in ("gate_up", "down")}
        codes = [
            module.spec.stack_names(x)["weight"] for x, form in forms.items() if form and form.coding == "int4_rows"
        ]
    for name in codes:
        _transpose_in_place(module, name, lambda x: x)
    return bool(codes)


def _repack_int4(module: Experts, form: RepackedInt4) -> bool:
    """Repacks INT4 experts, but only if bfloat16 holds their scales exactly, and in as many bytes."""
    names = [(leaf, name) for which in ("gate_up", "down") for leaf, name in module.spec.stack_names(which).items()]
    scales = [local(getattr(module, name)) for leaf, name in names if leaf == "weight_scale"]
    exact = all(x.is_meta or all(torch.equal(part.bfloat16().to(x.dtype), part) for part in x.split(8)) for x in scales)
    if form.scale_type.itemsize != 2 or module.spec.gate_up != module.spec.down or not exact:
        return False
    for leaf, name in names:
        _transpose_in_place(module, name, lambda x, leaf=leaf: form.as_read(leaf, x))  # type: ignore[misc]
    module.spec = replace(module.spec, gate_up=form, down=form)
    return True


def _transpose_in_place(module: nn.Module, name: str, convert: Callable[[Tensor], Tensor]) -> None:
    """Converts each matrix of a parameter, within its own bytes, and puts its rows last in memory."""
    parameter = getattr(module, name)
    held = local(parameter).detach().contiguous()
    stack = held.view(-1, *held.shape[-2:])
    like = convert(stack[:0].to("meta"))
    turned = stack.view(like.dtype).view(len(stack), like.shape[2], like.shape[1])
    step = max(1, _AT_ONCE // stack[0].nbytes)
    for source, target in () if stack.is_meta else zip(stack.split(step), turned.split(step), strict=True):
        target.copy_(convert(source).mT.clone())
    turned = turned.mT if held.dim() == 3 else turned[0].T
    if isinstance(parameter, DTensor):
        turned = DTensor.from_local(turned, parameter.device_mesh, parameter.placements)
    own_parameters(module)[name] = nn.Parameter(turned, requires_grad=False)
