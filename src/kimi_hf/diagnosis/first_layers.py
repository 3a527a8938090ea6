"""Runs a checkpoint's first layers as the whole model would run, and notes what each of them gives."""

import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from ..cache.pages import MOST_STEP_TOKENS
from ..checkpoint.pretrained import model_class_of
from ..converting.cutting import Cut
from ..experts.memory_budget import USABLE, free_memory, transit_bytes
from ..layers.moe import MixtureOfExperts
from ..parallel.device_maps import Layout, blocks_of
from ..parallel.host_plan import HostPlan
from ..parallel.layout_choice import Purpose
from ..parallel.memory import Workload, available_on_host
from ..parallel.placement import PLACES

PROMPT = MOST_STEP_TOKENS + 1  # so that the prompts' kernels run
STEPS = 8  # the first is captured, and the others replay it
_TIMED_STEPS = 32


def first_layers(config: PreTrainedConfig, count: int) -> PreTrainedConfig:
    """Gives the config with which `from_pretrained` reads only so many layers of the checkpoint."""
    whole, first = config.get_text_config(), type(config).from_dict(Cut(count).settings(config.to_dict()))
    # Loading passes over the layers that are declared to be for multi-token prediction.
    passed_over = whole.num_hidden_layers - count + (getattr(whole, "num_nextn_predict_layers", 0) or 0)
    first.get_text_config().num_nextn_predict_layers = passed_over
    return first


def placement_like_the_whole(
    whole: PreTrainedModel, first: PreTrainedModel, device: torch.device, settings: Any, purpose: Purpose
) -> dict[str, Any]:
    """Gives the arguments of `from_pretrained` that leave the same share of experts cold as the whole model would.

    Both models are on the meta device. Without distributed `settings`, the layers go to all devices of this kind.
    """
    on_cpu, blocks = device.type == "cpu", blocks_of(first)
    if settings is not None:
        devices, placement = settings.tp_size, {"distributed_config": settings}
        own = sum(block.experts for block in blocks) // devices
    else:
        devices = 1 if on_cpu else torch.get_device_module(device).device_count()
        layout = Layout({})
        for at, block in enumerate(blocks):
            layout.blocks.setdefault("cpu" if on_cpu else at * devices // len(blocks), []).append(block)
        placement = {"device_map": layout.device_map()}
        own = max(sum(block.experts for block in held) for held in layout.blocks.values())
    if not own:
        return placement

    host = int(USABLE * available_on_host())
    memory, host = (host // devices, 0) if on_cpu else (free_memory(device) or 0, host)
    plan = HostPlan(Workload(whole, 1, 1), devices, memory, host, purpose.expert_cache, settings)
    total = sum(block.experts for block in blocks_of(whole))
    # Where even the other weights find no room, `device_map="auto"` swaps whole layers in, and keeps no expert.
    hot, place = (plan.expert_bytes(None) / total, max(PLACES, key=plan.expert_bytes)) if plan.fits else (0, "disk")
    if purpose.expert_cache is not None:
        hot = min(hot, purpose.expert_cache * devices / total)
    if plan.fits and not plan.cold and purpose.expert_cache is None and purpose.expert_offload is None:
        return placement
    each, slots = max(block.each for block in blocks) // plan.split.slices, int(hot * own)
    cache = slots and slots + transit_bytes(slots, each)
    return placement | {"expert_offload": purpose.expert_offload or place, "expert_cache": cache}


@dataclass
class Observed:
    """What one process has seen. Its tensors are on the CPU, and have the prompt's tokens and then the steps'."""

    ids: Tensor  # [tokens]
    hidden: list[Tensor]  # the embeddings, and the running sum after each layer: [tokens, hidden]
    choices: dict[int, Tensor]  # of each layer that has routed experts, [tokens, top_k]
    logits: Tensor  # from the prompt's last token on, [steps + 1, vocabulary]
    captured: bool
    tokens_a_second: float
    cold_share: float  # of the choices in the timed steps


class _NotingRouter(nn.Module):
    """Keeps its last choices in a buffer, which a graph fills too. A hook would keep the layer out of the graph."""

    def __init__(self, router: Any) -> None:
        super().__init__()
        self.router = router
        self.choices = torch.zeros(PROMPT, router.choice[0], dtype=torch.int32, device=router.weight.device)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits, weights, experts = self.router(x)
        self.choices[: len(x)].copy_(experts)
        return logits, weights, experts


def observe(name: str, config: PreTrainedConfig, dtype: torch.dtype, placement: dict[str, Any]) -> Observed:
    """Loads the layers that `config` has, and generates with them. Every rank calls it."""
    model = model_class_of(name).from_pretrained(name, config=config, dtype=dtype, **placement)
    decoder, routers = model.get_decoder(), {}
    for index, layer in enumerate(decoder.layers):
        for mixture in [module for module in layer.children() if isinstance(module, MixtureOfExperts)]:
            mixture.gate = routers[index] = _NotingRouter(mixture.gate)  # type: ignore[assignment]
    # A few layers would only repeat one token. Placeholders and other special tokens come last in a vocabulary.
    shape, chance = (2, PROMPT + _TIMED_STEPS + 1), torch.Generator().manual_seed(0)
    checked, timed = torch.randint(decoder.config.vocab_size // 2, shape, generator=chance)

    choices: dict[int, list[Tensor]] = {index: [] for index in routers}

    def note_choices(tokens: int) -> None:
        for index, router in routers.items():
            choices[index].append(router.choices[:tokens].to("cpu", copy=True))

    wanted = {"output_hidden_states": True, "hidden_states_kind": "raw", "output_logits": True}
    out = _reply_to(model, checked[: PROMPT + STEPS + 1], note_choices, return_dict_in_generate=True, **wanted)

    hot_sets = {experts.hot.budget.hot_set for experts in decoder._offloaded}
    marks: list[tuple[float, int, int]] = []

    def note_time(tokens: int) -> None:
        marks.append((time.perf_counter(), sum(x.hits for x in hot_sets), sum(x.misses for x in hot_sets)))

    _reply_to(model, timed, note_time, return_dict_in_generate=False)
    _, hits, misses = (last - first for first, last in zip(marks[1], marks[-1], strict=True))
    return Observed(
        checked[: PROMPT + STEPS],
        [torch.cat([x[0].cpu() for x in passes]) for passes in zip(*out.hidden_states, strict=True)],
        {index: torch.cat(passes) for index, passes in choices.items()},
        torch.cat(out.logits).cpu(),
        captured=bool(decoder._runner and decoder._runner.captures),
        tokens_a_second=1 / statistics.median(after[0] - before[0] for before, after in pairwise(marks)),
        cold_share=misses / max(1, hits + misses),
    )


def _reply_to(model: Any, ids: Tensor, after_pass: Callable[[int], None], **options: Any) -> Any:
    """Takes the first of `ids` as a prompt, and makes `generate` choose the others. `after_pass` is told its tokens."""

    def dictate(so_far: Tensor, scores: Tensor) -> Tensor:
        after_pass(PROMPT if so_far.shape[1] == PROMPT else 1)
        dictated = torch.zeros_like(scores)
        dictated[:, int(ids[so_far.shape[1]])] = 1
        return dictated

    prompt = ids[None, :PROMPT].to(model.device)
    settings = {"do_sample": False, "num_beams": 1, "eos_token_id": None, "max_new_tokens": len(ids) - PROMPT}
    mask = torch.ones_like(prompt)
    return model.generate(prompt, attention_mask=mask, logits_processor=[dictate], **settings, **options)


def observe_as_a_rank(folder: Path, *arguments: Any) -> None:
    """Leaves the result of `observe` in the folder, for `read_ranks`."""
    torch.save(asdict(observe(*arguments)), folder / f"{dist.get_rank()}.pt")


def read_ranks(folder: Path, count: int) -> list[Observed]:
    return [Observed(**torch.load(folder / f"{rank}.pt", weights_only=True)) for rank in range(count)]
