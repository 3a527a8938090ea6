"""Chooses the routed experts that a conversion keeps: the best in a profile, by a count or to fit some devices."""

import math
import sys
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from ..checkpoint.adapter_base import router_sample, same_experts
from ..checkpoint.files import Checkpoint
from ..experts.routed_experts import Experts
from ..formats.packed_linear import PackedLinear
from ..layers.moe import MixtureOfExperts, Router
from ..parallel.device_maps import format_size
from ..parallel.host_plan import HostPlan
from ..parallel.layout_choice import sliced_layout, whole_layout
from ..parallel.memory import Workload
from ..training.expert_profile import ExpertProfile
from .rewriting import Rewrite


@dataclass(frozen=True)
class Devices:
    """The host on whose devices all experts should find room, beside the cache of one row of `context` tokens."""

    count: int
    memory: int
    context: int


@dataclass(frozen=True)
class Pruning:
    profile: ExpertProfile
    size: int | Devices  # the experts that each layer keeps, or where they must fit

    def choose(
        self, model: PreTrainedModel, checkpoint: Checkpoint, layers: int, rewrites: Sequence[Rewrite]
    ) -> dict[int, list[int]]:
        """Gives the experts to keep in each of the first `layers`. The model, on the meta device, is changed."""
        config, measured = model.config.get_text_config(), self.profile.layers
        sizes = {index: mixture.experts.num_experts for index, mixture in mixtures_of(model).items()}
        alike = same_experts(router_sample(checkpoint), self.profile.router)
        if not alike or sizes != {index: len(layer.weights) for index, layer in measured.items()}:
            raise ValueError(f"The profile was measured on another model: {self.profile.model}")
        if not (sizes := {index: size for index, size in sizes.items() if index < layers}):
            raise ValueError(f"The first {layers} layer(s) have no routed experts to prune")

        groups, most = config.num_expert_group or 1, max(sizes.values())
        # A token must find its experts within the groups that it may use, each of which is ranked by its best two.
        each = math.ceil(config.num_experts_per_token / min(groups, config.topk_group or groups))
        counts = range(groups * max(each, min(groups, 2)), most + 1, groups)
        count = _fitting(model, layers, rewrites, counts, self.size) if isinstance(self.size, Devices) else self.size
        if count not in counts:
            steps = f", in steps of {groups} for the router's groups" * (groups > 1)
            raise ValueError(f"--keep-experts is {count}; it must be from {counts.start} to {most}{steps}")
        return {index: measured[index].best(min(count, size), groups) for index, size in sizes.items()}


def mixtures_of(model: PreTrainedModel) -> dict[int, Any]:
    """Gives the decoder's mixtures of experts, by their layers' indices."""
    layers = enumerate(model.get_decoder().layers)
    return {index: x for index, layer in layers for x in layer.children() if isinstance(x, MixtureOfExperts)}


def _fitting(model: PreTrainedModel, layers: int, rewrites: Sequence[Rewrite], counts: range, devices: Devices) -> int:
    """Gives the largest count that leaves no expert offloaded, under a device map and with a rank on each device."""
    config, decoder = model.config.get_text_config(), model.get_decoder()
    _give_formats(model.to(torch.bfloat16) if any(x.rounds_floats for x in rewrites) else model, rewrites)
    decoder.layers = decoder.layers[:layers]
    sizes = {mixture: mixture.experts.num_experts for mixture in mixtures_of(model).values()}

    def fits(count: int) -> bool:
        with torch.device("meta"):
            for mixture, size in sizes.items():
                mixture.experts = Experts(min(count, size), mixture.experts.spec).to(model.dtype)
                mixture.gate = Router(config, min(count, size)).to(model.dtype)
        workload, number = Workload(model, devices.context, 1), devices.count
        ranks = (sliced_layout(model, number) or whole_layout(model, number)) if number > 1 else None
        plans = (HostPlan(workload, number, devices.memory, sys.maxsize, None, layout) for layout in (None, ranks))
        return all(plan.fits and not plan.layout.offloaded for plan in plans)

    # Fine-tuning gives each rank a run of whole experts, so a count that the devices divide comes first.
    for options in ([count for count in counts if not count % devices.count], counts):
        if fitting := bisect(options, False, key=lambda count: not fits(count)):
            return counts[-1] if fitting == len(options) and fits(counts[-1]) else options[fitting - 1]
    raise ValueError(
        f"Even with {counts.start} experts a layer, the model does not fit {devices.count} device(s) of "
        f"{format_size(devices.memory)}. Use more devices, a smaller --context, or a smaller format"
    )


def _give_formats(model: PreTrainedModel, rewrites: Sequence[Rewrite]) -> None:
    """Swaps in the modules that the output will load as."""
    forms = {x.weight.own_name.removesuffix(".weight"): x.format for x in rewrites}
    with torch.device("meta"):
        for path, module in list(model.named_modules()):
            if isinstance(module, Experts):
                spec = replace(module.spec, gate_up=forms[f"{path}.w1"], down=forms[f"{path}.w2"])
                model.set_submodule(path, Experts(module.num_experts, spec).to(model.dtype))
            elif isinstance(module, nn.Linear | PackedLinear) and path in forms:
                if form := forms[path]:
                    model.set_submodule(path, PackedLinear(module.in_features, module.out_features, form))
                elif isinstance(module, PackedLinear):
                    floats = nn.Linear(module.in_features, module.out_features, bias=False, dtype=model.dtype)
                    model.set_submodule(path, floats)
