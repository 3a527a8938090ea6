"""A file for each rank, with its shards of the trained weights and of the optimiser's state."""

from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from ..placement.local_tensors import local

_VERSION = 1


def save_rank_state(folder: str, model: nn.Module, optimizer: Any, scheduler: Any) -> None:
    state = {"weights": _trained(model), "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    Path(folder).mkdir(parents=True, exist_ok=True)
    state = tree_map_only(Tensor, _local, state)
    torch.save({"version": _VERSION, "layout": _layout(model), **state}, _file(folder))


def load_rank_weights(folder: str, model: nn.Module) -> None:
    saved, trained = _read(folder, model)["weights"], _trained(model)
    for name in saved.keys() | trained.keys():
        if name not in saved or name not in trained or saved[name].shape != _local(trained[name]).shape:
            raise ValueError(f"{folder} comes from a run that trained other weights: they differ in {name}")
    for name, weight in trained.items():
        _local(weight).copy_(saved[name])


def load_rank_optimizer(folder: str, model: nn.Module, optimizer: Any, scheduler: Any) -> None:
    saved = _read(folder, model)
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    for index, moments in saved["optimizer"]["state"].items():
        moments.update({name: _sharded_like(weights[index], moment) for name, moment in moments.items()})
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])


def _file(folder: str) -> Path:
    return Path(folder, f"rank_{dist.get_rank()}.pt")


def _layout(model: Any) -> dict[str, int]:
    settings = model.config.distributed_config
    return {name: getattr(settings, name) for name in ("dp_replicate_size", "fsdp_size", "tp_size", "ep_size")}


def _read(folder: str, model: nn.Module) -> dict[str, Any]:
    if not (file := _file(folder)).is_file():
        raise ValueError(f"{file} is missing. A run resumes with the `distributed_config` that it was saved with")
    saved = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    if saved["version"] > _VERSION:
        raise ValueError(f"{file} was written by a later release of kimi-hf")
    if saved["layout"] != _layout(model):
        raise ValueError(f"{folder} was saved with {saved['layout']}, and cannot resume with {_layout(model)}")
    return saved


def _trained(model: nn.Module) -> dict[str, Tensor]:
    for module in model.modules():
        if hasattr(module, "reshard"):  # FSDP may still hold whole weights, after an evaluation
            module.reshard()  # type: ignore[operator]
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def _local(tensor: Tensor) -> Tensor:
    return local(tensor.detach())


def _sharded_like(weight: Tensor, moment: Any) -> Any:
    if not (isinstance(weight, DTensor) and isinstance(moment, Tensor) and moment.shape == _local(weight).shape):
        return moment.clone() if isinstance(moment, Tensor) else moment  # or it would stay mapped to its file
    shard = moment.to(weight.device, copy=True)
    return DTensor.from_local(shard, weight.device_mesh, weight.placements, shape=weight.shape, stride=weight.stride())
