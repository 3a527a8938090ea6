"""Each rank's file in a training checkpoint: its part of the trained weights and of the optimiser's state."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection
from itertools import chain, count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard
from transformers import PreTrainedModel
from transformers.distributed.sharding_utils import DtensorShardOperation

from ..layers.ranks import local
from ..upstream.torch_internals import tree_map_only

_VERSION = 2
# When files of version 1 were written, `tp_size` left these whole.
_ONCE_WHOLE = re.compile(r".*\.(routed_expert_(down|up)_proj\.weight|experts\.(gate_up|down)_proj)")


def save_rank_state(folder: str, model: PreTrainedModel, optimizer: Any, scheduler: Any) -> None:
    state = {
        "weights": trained_weights(model),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    state = tree_map_only(Tensor, _local, state)
    # Sequence parallelism moves no weight, so only the sizes must be the same to resume.
    layout = _layout(model) | {"enable_sequence_parallel": model.config.distributed_config.enable_sequence_parallel}
    torch.save({"version": _VERSION, "layout": layout, **state}, _file(folder))


def load_rank_weights(folder: str, model: nn.Module) -> None:
    state, trained = _read(folder, model), trained_weights(model)
    saved = state["weights"]
    for name in _split_since(state, trained):
        saved[name] = _own_slice(trained[name], saved[name])
    for name in saved.keys() | trained.keys():
        if name not in saved or name not in trained or saved[name].shape != _local(trained[name]).shape:
            raise ValueError(f"{folder} comes from a run that trained other weights: they differ in {name}")
    for name, weight in trained.items():
        _local(weight).copy_(saved[name])


def load_rank_optimizer(
    folder: str, model: nn.Module, optimizer: Any, scheduler: Any, decayed: Collection[str]
) -> None:
    """`decayed` names the weights to which Trainer gives weight decay."""
    saved = _read(folder, model)
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    if saved["version"] == 1:
        _upgrade_optimizer(saved, trained_weights(model), optimizer, set(decayed))
    for index, moments in saved["optimizer"]["state"].items():
        moments.update({name: _sharded_like(weights[index], moment) for name, moment in moments.items()})
    optimizer.load_state_dict(saved["optimizer"])
    scheduler.load_state_dict(saved["scheduler"])


def _split_since(saved: dict[str, Any], trained: dict[str, Tensor]) -> list[str]:
    """Lists the weights that `tp_size` splits now, and did not when the file was written."""
    names = filter(_ONCE_WHOLE.fullmatch, trained) if saved["version"] == 1 else ()
    sliced = (name for name in names if ".experts." not in name or saved["layout"]["ep_size"] == 1)
    return [name for name in sliced if name in saved["weights"] and "tp" in _mesh_of(trained[name])]


def _mesh_of(weight: Tensor) -> tuple[str, ...]:
    return (weight.device_mesh.mesh_dim_names or ()) if isinstance(weight, DTensor) else ()


def _own_slice(weight: Any, saved: Tensor) -> Tensor:
    """Gives this rank's slice of `saved`.

    That is the whole tensor, or under FSDP a share of its rows, in which case all ranks must call this.
    """
    if "fsdp" in _mesh_of(weight):
        mesh, whole = weight.device_mesh["fsdp"], {"shape": weight.shape, "stride": weight.stride()}
        saved = DTensor.from_local(saved.to(weight.device), mesh, [Shard(0)], **whole).full_tensor()
    if saved.shape != weight.shape:
        return saved  # which the caller refuses
    return DtensorShardOperation(weight).shard_tensor(saved, device="cpu").contiguous()


def _upgrade_optimizer(saved: dict[str, Any], trained: dict[str, Tensor], optimizer: Any, decayed: set[str]) -> None:
    """Brings a version 1 optimiser's state to the present layout, in place.

    Trainer makes a group of each mesh's weights, and they are numbered through the groups. Some have changed mesh.
    """
    split, names = _split_since(saved, trained), {weight: name for name, weight in trained.items()}

    def grouped(mesh_of: Callable[[str], object]) -> list[list[str]]:
        groups = defaultdict(list)
        for name in sorted(trained, key=lambda name: name not in decayed):
            groups[name in decayed, mesh_of(name)].append(name)
        return list(groups.values())

    def earlier_mesh(name: str) -> object:
        if ".experts." in name and saved["layout"]["ep_size"] > 1:
            return "ep"
        return tuple(axis for axis in _mesh_of(trained[name]) if axis != "tp" or name not in split)

    now = [[names.get(weight, "") for weight in group["params"]] for group in optimizer.param_groups]
    before = grouped(earlier_mesh) if now == grouped(lambda name: _mesh_of(trained[name])) else now  # or the user's
    state, numbers = saved["optimizer"]["state"], dict(zip(chain(*before), count()))
    for moments, name in ((state.get(numbers[name], {}), name) for name in split if name in numbers):
        moments |= {key: _own_slice(trained[name], x) for key, x in moments.items() if torch.is_tensor(x) and x.dim()}
    if before == now:
        return
    origins, fresh = [next(at for at, group in enumerate(before) if new[0] in group) for new in now], count()
    groups = zip((saved["optimizer"]["param_groups"][at] for at in origins), now, strict=True)
    saved["optimizer"] = {
        "state": {at: state[numbers[name]] for at, name in enumerate(chain(*now)) if numbers[name] in state},
        "param_groups": [settings | {"params": [next(fresh) for _ in group]} for settings, group in groups],
    }
    by_group = {key: x for key, x in saved["scheduler"].items() if isinstance(x, list) and len(x) == len(before)}
    saved["scheduler"] |= {key: [values[at] for at in origins] for key, values in by_group.items()}


def _file(folder: str) -> Path:
    return Path(folder, f"rank_{dist.get_rank()}.pt")


def _layout(model: PreTrainedModel) -> dict[str, int]:
    settings = model.config.distributed_config
    return {name: getattr(settings, name) for name in ("dp_replicate_size", "fsdp_size", "tp_size", "ep_size")}


def _read(folder: str, model: nn.Module) -> dict[str, Any]:
    if not (file := _file(folder)).is_file():
        raise ValueError(f"{file} is missing. A run resumes with the `distributed_config` that it was saved with")
    saved = torch.load(file, map_location="cpu", weights_only=True, mmap=True)
    if saved["version"] > _VERSION:
        raise ValueError(f"{file} was written by a later release of kimi-hf")
    if (sizes := {name: saved["layout"][name] for name in _layout(model)}) != _layout(model):
        raise ValueError(f"{folder} was saved with {sizes}, and cannot resume with {_layout(model)}")
    return saved


def trained_weights(model: nn.Module) -> dict[str, Tensor]:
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
