"""How the routers spread tokens over the experts."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

_COUNT_KEYS = ("num_experts", "n_routed_experts", "num_local_experts")


class ExpertLoad:
    """Counts the tokens that each routed expert is given, and adds up their routing weights, while `model` runs.

    Padding is left out, and so is what gradient checkpointing runs a second time. Counting never waits for a device.
    A counted layer cannot be captured in a graph. With `training_only`, inference is neither counted nor slowed.
    """

    def __init__(self, model: PreTrainedModel, *, training_only: bool = False) -> None:
        decoder, config = model.get_decoder(), model.config.get_text_config()
        self._experts = modules = [module for name, module in decoder.named_modules() if name.endswith(".experts")]
        experts = next((count for key in _COUNT_KEYS if (count := getattr(config, key, None))), 0)
        self._device, self._training_only = model.device, training_only
        self._sizes = torch.full((len(modules),), experts)
        if getattr(config, "n_routed_experts_per_layer", None):  # shorter rows are filled up with zeros
            self._sizes = torch.tensor([module.num_experts for module in modules])
        self.reset()
        self._in_a_pass = False
        self._mask: Tensor | None = None  # of that pass's new tokens
        self._counters: list[Any] = []
        self._hooks = [
            decoder.register_forward_pre_hook(self._start, with_kwargs=True),
            decoder.register_forward_hook(self._stop, always_call=True),
        ]
        if not training_only:  # they stay, since each new hook would have the other layers captured again
            self._add_counters()

    def counts(self) -> Tensor:
        """Gives each expert's tokens, [layers with experts, experts], in this process since the last reset."""
        return _stacked(self._counts)

    def weights(self) -> Tensor:
        """Gives the sum of each expert's routing weights, [layers with experts, experts], since the last reset."""
        return _stacked(self._weights)

    def reset(self) -> None:
        """Starts counting again."""
        width = max(self._sizes.tolist(), default=0)
        self._counts = [torch.zeros(width, dtype=torch.int64) for _ in self._experts]
        self._weights = [torch.zeros(width, dtype=torch.float32) for _ in self._experts]

    def summary(self) -> dict[str, float]:
        """Gives figures for a log, over all processes, each of which must call it. Counting then starts again.

        `expert_load_max` is the busiest expert's tokens over its layer's mean, and `experts_idle` the share with none.
        """
        counts = self.counts().float()
        self.reset()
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
        for hook in (*self._hooks, *self._counters):
            hook.remove()

    def _add_counters(self) -> None:
        counters = (partial(self._count, index) for index in range(len(self._experts)))
        self._counters += map(nn.Module.register_forward_pre_hook, self._experts, counters)

    def _start(self, decoder: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if self._training_only and not (decoder.training and torch.is_grad_enabled()):
            return
        given = dict(zip(("input_ids", "attention_mask"), args, strict=False)) | kwargs
        tokens = next((x for key in ("input_ids", "inputs_embeds") if (x := given.get(key)) is not None), None)
        mask = given.get("attention_mask")
        known = mask is not None and tokens is not None and min(mask.dim(), tokens.dim()) > 1  # or the decoder refuses
        self._in_a_pass, self._mask = True, mask[:, -tokens.shape[1] :] if known else None  # type: ignore[index, union-attr]
        if self._training_only:
            self._add_counters()

    def _stop(self, *_: Any) -> None:
        self._in_a_pass, self._mask = False, None
        while self._training_only and self._counters:
            self._counters.pop().remove()

    def _count(self, index: int, module: nn.Module, args: tuple[Tensor, ...]) -> None:
        if not self._in_a_pass:
            return
        chosen, weights = args[1].long(), args[2].detach().float()  # [tokens, top_k]
        real = torch.ones_like(chosen)
        for mask in (self._mask, *args[3:]):  # a captured step says which tokens only fill it up
            if mask is not None and mask.numel() == len(chosen):  # a rank may have only some of the tokens
                real *= mask.reshape(-1, 1).to(chosen)
        for totals, added in ((self._counts, real), (self._weights, weights * real)):
            total = totals[index].to(chosen.device)
            totals[index] = total + torch.zeros_like(total).index_add(0, chosen.flatten(), added.flatten())


def _stacked(rows: list[Tensor]) -> Tensor:
    return torch.stack([row.cpu() for row in rows]) if rows else torch.zeros(0, 0)
