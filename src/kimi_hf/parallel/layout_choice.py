"""Chooses how a process on each of a host's devices shares out a model.

It goes by the sizes of the memories, and never by what is free, so every rank comes to the same answer.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import psutil
import torch
from transformers import DistributedConfig, PreTrainedModel

from ..experts.memory_budget import USABLE
from ..ops.host_limits import memory_limit
from .distribution import check_settings
from .expert import expert_modules
from .hardware import Hardware, first_device, profile_for
from .host_plan import HostPlan
from .memory import PREFILL_CHUNK, Workload
from .tensor import check_tensor_parallel

_MOST_SUGGESTED = 16  # devices
_FSDP_MUST_SAVE = 0.1  # of a step's time, since the estimate does not see ranks wait for the fullest batch


@dataclass(frozen=True)
class Purpose:
    """What a model is loaded for, with the arguments of `from_pretrained` that bear on its layout."""

    trains: bool = False
    adapts_experts: bool = False  # whether routed experts get adapters
    expert_offload: str | None = None
    expert_cache: int | None = None
    step: Workload | None = None  # in training, if ranks may have different batches: the rows of all of them


class Host(NamedTuple):
    hardware: Hardware
    memory: int  # of each device
    host_memory: int  # that experts may take


class Choice(NamedTuple):
    settings: DistributedConfig
    reason: str  # one line, which names the settings


def choose_layout(model: PreTrainedModel, devices: int, purpose: Purpose, host: Host | None = None) -> Choice:
    """Gives the fastest layout for a model on the meta device. The host is this machine, unless another is given.

    Raises ValueError if so many ranks cannot share the model, or if it does not fit them for inference.
    """
    if devices < 2:
        raise ValueError(f"A layout needs 2 devices or more, and not {devices}")
    sliced, whole = sliced_layout(model, devices), whole_layout(model, devices)
    host = None if purpose.trains and purpose.step is None else host or this_host(devices)
    if sliced is None:
        if whole is None:
            raise ValueError(_why_neither(model, devices))
        uncut = "heads or channels" if whole.tp_plan == {} else "experts in their format"
        options = [_described(whole, f"since {devices} ranks cannot slice the {uncut}")]
    elif whole is None:
        options = [_described(sliced, "since their number does not divide" if expert_modules(model) else None)]
    elif why := _why_whole(model, sliced, whole, purpose, host):
        options = [_described(whole, why), _described(sliced, "since whole ones find no room")]
    else:
        options = [_described(sliced, "so that none waits for another")]
    if purpose.trains:
        return _for_training(options[0], model, purpose, host)
    if host is None:
        return options[0]
    for choice in options:  # the shortest text must fit. For a longer one, hot experts give way.
        if (plan := _plan(Workload(model, 1, 1), choice.settings, purpose, host)).fits:
            return choice
    raise ValueError(plan.shortage)


def _for_training(shared: Choice, model: PreTrainedModel, purpose: Purpose, host: Host | None) -> Choice:
    """Chooses between FSDP and `shared`, which has one batch for all ranks.

    Whether a layout fits is left to the run, which plans for its records.
    """
    settings, step, ranks = sharing_tokens(shared.settings), purpose.step, shared.settings.tp_size
    if settings.enable_sequence_parallel:
        sizes, _, has = shared.reason.partition(": each rank has ")
        shared = Choice(settings, f"{sizes}, enable_sequence_parallel: each rank has a share of the tokens and {has}")
    apart = _checked(model, DistributedConfig(fsdp_size=ranks, ep_size=ranks))
    if apart is None or step is None or host is None or step.batch < ranks:
        return shared
    first, second = (plan_of_step(step, x, purpose, host) for x in (settings, apart))
    if not second.fits:
        return shared
    if first.fits and second.seconds(host.hardware) > (1 - _FSDP_MUST_SAVE) * first.seconds(host.hardware):
        return shared
    why = "is estimated to be faster" if first.fits else "fits"
    has = f"whole routed experts and records of its own, which {why} for steps of {step.tokens:,} tokens"
    return Choice(apart, f"fsdp_size={ranks}, ep_size={ranks}: each rank has {has}.")


def sharing_tokens(settings: DistributedConfig) -> DistributedConfig:
    """Adds sequence parallelism to a layout whose ranks divide the heads."""
    return replace(settings, enable_sequence_parallel=settings.tp_size > 1 and settings.tp_plan != {})


def plan_of_step(step: Workload, settings: DistributedConfig, purpose: Purpose, host: Host) -> HostPlan:
    """Plans a step of the whole host, whose rows FSDP deals out to the ranks."""
    return _plan(replace(step, batch=-(-step.batch // settings.fsdp_size)), settings, purpose, host)


def _why_whole(
    model: PreTrainedModel, sliced: DistributedConfig, whole: DistributedConfig, purpose: Purpose, host: Host | None
) -> str | None:
    """Gives the reason to keep experts whole where they could be sliced, if there is one."""
    if purpose.trains:
        return "which suits training"
    if purpose.adapts_experts:
        return "since with slices it would hold the adapters of all"
    if purpose.expert_offload is not None or host is None:
        return "since they stay on disk" if purpose.expert_offload == "disk" else None
    # To cut its slice, a rank reads a whole expert from disk. For a few layers that costs less than the waiting.
    first, second = (_plan(Workload(model, PREFILL_CHUNK, 1), x, purpose, host) for x in (sliced, whole))
    on_disk = first.fits and first.expert_bytes("disk") and second.fits
    faster = on_disk and second.seconds(host.hardware) < first.seconds(host.hardware)
    return "since some stay on disk" if faster else None


def sliced_layout(model: PreTrainedModel, ranks: int) -> DistributedConfig | None:
    """Gives the layout with a slice of every weight and routed expert on each rank, or None if not all can be cut."""
    cuts = all(spec.slice_axes(ranks) is not None for spec in {x.spec for x in expert_modules(model).values()})
    return _checked(model, DistributedConfig(tp_size=ranks)) if cuts else None


def whole_layout(model: PreTrainedModel, ranks: int) -> DistributedConfig | None:
    """Gives the layout with a run of whole experts on each rank, or None if there is none.

    Where the heads do not divide, each rank has all the other weights.
    """
    settings = DistributedConfig(tp_size=ranks, ep_size=ranks)
    try:
        check_tensor_parallel(model, ranks)
    except ValueError:
        settings.tp_plan = {}
    return _checked(model, settings)


def _checked(model: PreTrainedModel, settings: DistributedConfig) -> DistributedConfig | None:
    try:
        check_settings(model, settings)
    except ValueError:
        return None
    return settings


def _described(settings: DistributedConfig, why: str | None) -> Choice:
    """Words a layout and the reason for it. `why` is None for a model without routed experts."""
    has = "whole routed experts" if settings.ep_size > 1 else "a slice of every routed expert"
    whole, plan = f", ep_size={settings.ep_size}" * (settings.ep_size > 1), ", tp_plan={}" * (settings.tp_plan == {})
    share = f"{has}, {why}" if why else "a slice of every layer"
    return Choice(settings, f"tp_size={settings.tp_size}{whole}{plan}: each rank has {share}.")


def _why_neither(model: PreTrainedModel, ranks: int) -> str:
    counts = [x for x in range(2, _MOST_SUGGESTED + 1) if sliced_layout(model, x) or whole_layout(model, x)]
    nor = ", and its routed experts cannot be shared equally," if expert_modules(model) else ""
    others = f", or one of these numbers of devices: {', '.join(map(str, counts))}" * bool(counts)
    return f"The model's layers cannot be sliced{nor} among {ranks} ranks. Use a device map{others}"


def _plan(workload: Workload, settings: DistributedConfig, purpose: Purpose, host: Host) -> HostPlan:
    return HostPlan(
        workload, settings.tp_size * settings.fsdp_size, host.memory, host.host_memory, purpose.expert_cache, settings
    )


def this_host(devices: int) -> Host | None:
    """Describes this machine. It gives None on a CPU, whose ranks offload no experts unless they are told to."""
    if (device := first_device()) is None:
        return None
    memory = torch.get_device_module(device).get_device_properties(device.index).total_memory
    return Host(profile_for(devices), memory, int(USABLE * min(psutil.virtual_memory().total, memory_limit())))
