"""Whether this host's devices should all work on each token, by the estimates of `kimi-hf plan`."""

from dataclasses import replace
from typing import NamedTuple

import torch
from transformers import PreTrainedModel

from .host_plan import HostPlan
from .layout_choice import Choice, Purpose, _this_host, choose_layout
from .memory import PROMPT_PIECE, Workload


class Recommendation(NamedTuple):
    devices: int
    choice: Choice
    gain: float  # how many times as fast as a device map it is estimated to be


def recommend(model: PreTrainedModel, purpose: Purpose) -> Recommendation | None:
    """Takes a model on the meta device. None stands for a device map."""
    count = torch.accelerator.device_count() if torch.accelerator.is_available() else 0
    if count < 2 or (host := _this_host(count)) is None:
        return None
    try:
        choice = choose_layout(model, count, purpose, host)
    except ValueError:
        return None
    mapped = HostPlan(Workload(model, PROMPT_PIECE, 1), count, host.memory, host.host_memory, purpose.expert_cache)
    if not (mapped.fits and (ranks := replace(mapped, settings=choice.settings)).fits):
        return None
    gain = mapped.seconds(host.hardware) / ranks.seconds(host.hardware)
    return Recommendation(count, choice, gain) if gain > 1 else None
