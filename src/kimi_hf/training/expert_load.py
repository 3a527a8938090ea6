"""How evenly the routers spread tokens over the experts."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

_COUNT_KEYS = ("num_experts", "n_routed_experts", "num_local_experts")


class ExpertLoad:
    """Counts the tokens that each routed expert is given while `model` trains.

    Padding is left out, and so is what gradient checkpointing runs a second time. Counting never waits for a device.
    """

    def __init__(self, model: PreTrainedModel) -> None:
        decoder, config = model.get_decoder(), model.config.get_text_config()
        self._experts = modules = [module for name, module in decoder.named_modules() if name.endswith(".experts")]
        experts = next((count for key in _COUNT_KEYS if (count := getattr(config, key, None))), 0)
        self._device = model.device
        self._counts = [torch.zeros(experts, dtype=torch.int64) for _ in modules]
        self._sizes = torch.full((len(modules),), experts)
        if getattr(config, "n_routed_experts_per_layer", None):  # shorter rows are filled up with zeros
            self._sizes = torch.tensor([module.num_experts for module in modules])
            self._counts = [torch.zeros(int(self._sizes.max()), dtype=torch.int64) for _ in modules]
        self._counting: list[Any] = []  # hooks, for one pass at a time, since a hooked layer cannot be captured
        self._hooks = [
            decoder.register_forward_pre_hook(self._start, with_kwargs=True),
            decoder.register_forward_hook(self._stop, always_call=True),
        ]

    def counts(self) -> Tensor:
        """[layers with experts, experts], of this process since the last `summary`."""
        return torch.stack([count.cpu() for count in self._counts]) if self._counts else torch.zeros(0, 0)

    def summary(self) -> dict[str, float]:
        """Figures for a log, over all processes, each of which must call it. Counting then starts again.

        `expert_load_max` is the busiest expert's tokens over its layer's mean, and `experts_idle` the share with none.
        """
        counts = self.counts().float()
        for count in self._counts:
            count.zero_()
        if dist.is_initialized() and len(counts):
            dist.all_reduce(counts := counts.to(self._device))
        if not counts.any():
            return {}
        counts = counts.cpu()
        busiest = counts.amax(1) * self._sizes / counts.sum(1).clamp_min(1e-9)
        return {
            "expert_load_max": float(busiest.max()),
            "experts_idle": 1 - int((counts > 0).sum()) / int(self._sizes.sum()),
        }

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _start(self, decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if decoder.training and torch.is_grad_enabled():
            counters = (partial(self._count, index, kwargs.get("attention_mask")) for index in range(len(self._counts)))
            self._counting += map(nn.Module.register_forward_pre_hook, self._experts, counters)

    def _stop(self, *_: Any) -> None:
        while self._counting:
            self._counting.pop().remove()

    def _count(self, index: int, mask: Tensor | None, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        chosen = args[1].long()  # [tokens, top_k]
        real = torch.ones_like(chosen)
        if mask is not None and mask.numel() == len(chosen):  # under sequence parallelism a rank has only some tokens
            real *= mask.reshape(-1, 1).to(chosen)
        self._counts[index] = self._counts[index].to(chosen.device).index_add(0, chosen.flatten(), real.flatten())
