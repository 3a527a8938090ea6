"""One rank of sixteen at the release's full size, training as `kimi-hf finetune --devices 16` does by default."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from kimi_hf.parallel.hardware import profile_for
from kimi_hf.parallel.host_plan import HostPlan
from kimi_hf.parallel.layout_choice import Purpose, choose_layout
from kimi_hf.parallel.memory import Workload
from kimi_hf.training.step_plan import _HEADROOM
from kimi_hf.training.steps import fastest_tokens

from .measuring import Ceilings, Row, milliseconds
from .rank import Sizes, loaded
from .rank_model import DEVICE_MEMORY, outline, release_config
from .replies import with_default_adapter
from .training import _Trainer

LENGTHS = (500, 50, 30_000)  # of a record. The first has the target.
_TARGET, _LORA_RANK, _HOST_MEMORY = 5000, 8, 2 << 40  # tokens a second, and as in `with_default_adapter`


class _FilledTrainer(_Trainer):
    """Its batch is one row, with records of `length` tokens."""

    def __init__(self, model, length: int) -> None:
        self.base, self.model, self.length = model, with_default_adapter(model).train(), length
        self.model.activation_checkpointing_enable()
        self.adapters = [weight for weight in model.get_decoder().parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.adapters, lr=1e-6, fused=True)

    @torch.enable_grad()
    def backward(self, tokens: Tensor, autocast: bool = True) -> None:
        self.optimizer.zero_grad()
        places = torch.arange(tokens.shape[1], device=tokens.device)[None] % self.length
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
            loss = self.model(tokens, position_ids=places, labels=tokens, skip_logits=True).loss
        loss.backward()


def measure(
    ceilings: Ceilings, config=None, sizes: Sizes | None = None, lengths=LENGTHS, most_tokens=math.inf, **options
) -> Iterator[Row]:
    empty, sizes = outline(config or release_config()), sizes or Sizes()
    settings = choose_layout(empty, sizes.ranks, Purpose(trains=True)).settings

    def plan_of(tokens: int) -> HostPlan:
        workload = Workload(empty, math.ceil(tokens * _HEADROOM), 1, _LORA_RANK)
        return HostPlan(workload, sizes.ranks, DEVICE_MEMORY, _HOST_MEMORY, None, settings)

    def seconds(tokens: int, length: int) -> float | None:
        if tokens > most_tokens or not (plan := plan_of(tokens)).fits:
            return None
        return plan.estimator(profile_for(sizes.ranks)).training(rows := tokens // length, tokens // rows)

    options["reserve_memory"] = plan_of(fastest_tokens(lambda x: seconds(x, lengths[0]), lengths[0])).reserved
    with loaded(ceilings, empty, sizes, distributed_config=settings, **options) as (bench, _):
        trainer = _FilledTrainer(bench.model, lengths[0])
        for length in lengths:
            rows = fastest_tokens(lambda tokens, length=length: seconds(tokens, length), length) // length
            name, thousands = f"Training, 1,000 tokens in records of {length:,}", rows * length / 1000
            if (estimate := seconds(rows * length, length)) is None:
                yield Row(name, math.nan, details={"fits": False})
                continue
            trainer.length = length
            time = milliseconds([lambda shape=(rows, length): trainer.step(bench.texts.new(*shape).reshape(1, -1))], 2)
            row = Row(
                name, time / thousands, peer="estimate with the other ranks", peer_value=1e3 * estimate / thousands
            )
            row.details = {"tokens in a step": rows * length, "tokens a second": 1e6 / row.value}
            if length == lengths[0]:
                row = replace(row, limit=1e6 / _TARGET, target=f"{_TARGET:,} tokens a second")
                row = trainer.check(row, bench.texts.new(rows, length).reshape(1, -1))
            yield row
