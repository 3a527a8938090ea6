"""Says whether this host's devices should all work on each token, by the estimates of `kimi-hf plan`."""

import math
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from .hardware import Hardware
from .host_plan import HostPlan
from .layout_choice import Choice, Purpose, choose_layout, plan_of_step, this_host
from .memory import PREFILL_CHUNK, Workload


class Recommendation(NamedTuple):
    devices: int
    choice: Choice
    gain: float  # how many times as fast as a device map it is estimated to be


def recommend(model: PreTrainedModel, purpose: Purpose) -> Recommendation | None:
    """Recommends ranks for a model on the meta device, or gives None for a device map."""
    count = torch.accelerator.device_count() if torch.accelerator.is_available() else 0
    if count < 2 or (host := this_host(count)) is None:
        return None
    try:
        choice = choose_layout(model, count, purpose, host)
    except ValueError:
        return None
    workload = Workload(model, PREFILL_CHUNK, 1)
    mapped = HostPlan(workload, count, host.memory, host.host_memory, purpose.expert_cache)
    gain = gain_of(plan_of_step(workload, choice.settings, purpose, host), mapped, host.hardware)
    return Recommendation(count, choice, gain) if gain > 1 else None


def gain_of(ranks: HostPlan, mapped: HostPlan, hardware: Hardware) -> float:
    """Says how many times as fast the ranks are. For inference they need a device map to compare with."""
    if not (ranks.fits and mapped.fits):
        return math.inf if ranks.fits and mapped.workload.trains else 0.0
    return mapped.seconds(hardware) / ranks.seconds(hardware)
