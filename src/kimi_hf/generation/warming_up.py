"""Meets every form of every kernel once, and captures the usual steps, before the first request does."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel
from transformers.utils import logging

from ..experts.device_products import Products
from ..experts.routed_experts import Experts, routed_experts
from ..experts.spec import empty_stacks, layout_of
from ..ops.graph_cuts import GRAPH_CLASSES
from .scheduler import MOST_ROWS, Request, Scheduler
from .token_choice import Sampler

# Prompts on either side of each length at which a kernel other than the experts' takes other tiles.
_PROMPTS = (2, 33, 65, 200, 2200)
_ROWS = (1, 3, 8, 20, 40, 80, 128, 170, 256)  # of the average expert, one for each of the experts' tables of tiles


def warm_up(model: PreTrainedModel, draft: Any, batched: bool) -> None:
    if not any(x.device.type in GRAPH_CLASSES for x in model.parameters()):
        return
    context = model.config.get_text_config().max_position_embeddings
    kinds = {(x.own_spec, layout_of(x.stacks), _device_of(x)): x for x in routed_experts(model).values()}
    steps: list[Callable[[], object]] = [partial(_multiply, x, model, rows) for x in kinds.values() for rows in _ROWS]
    # The longest goes first and the batch last, since a pool that grows drops all graphs.
    replies = [partial(_reply, model, length, None) for length in reversed(_PROMPTS) if 2 * length + 32 < context]
    steps += [*replies, *(partial(_reply, model, length, draft) for length in _PROMPTS[:4] if draft is not None)]
    steps += [partial(_batch, model, draft)] * batched
    with _rehearsing(model), torch.no_grad():
        for step in logging.tqdm(steps, desc="Warming up"):
            step()
    gc.collect()  # loading has made millions of objects, and a full collection would hold a reply up for a second


def _device_of(module: Experts) -> torch.device:
    return module.hot.budget.device if module.hot else next(iter(module.stacks.values())).device


def _reply(model: PreTrainedModel, length: int, draft: Any) -> None:
    """Runs a prompt, and a second turn of the same length, whose kernels start from the cache."""
    cache = DynamicCache(config=model.config)
    ids = torch.ones(1, 2 * length + 1, dtype=torch.int64, device=model.device)  # one token meets few cold experts
    options = {"do_sample": False, "num_beams": 1, "eos_token_id": None, "return_dict_in_generate": False}
    out = model.generate(ids[:, :length], cache=cache, max_new_tokens=12, assistant_model=draft, **options)
    model.generate(
        torch.cat([out, ids[:, length + 1 :]], 1), cache=cache, max_new_tokens=2, assistant_model=draft, **options
    )


def _batch(model: PreTrainedModel, draft: Any) -> None:
    """Runs a batch in which a row ends at every step, so that each number of rows has its turn."""
    scheduler, ids = Scheduler(model, draft, cache_size=0), torch.ones(1, 2, dtype=torch.int64)
    for row in range(MOST_ROWS):
        scheduler.submit(Request({"input_ids": ids}, 2 + row, sampler=Sampler(1.0, top_p=0.95)))
    try:
        while scheduler.busy:
            scheduler.turn()
    finally:
        scheduler.close()


def _multiply(module: Experts, model: PreTrainedModel, rows: int) -> None:
    """Runs a few experts with so many rows each: for tokens, and pair by pair as offloaded experts run."""
    spec, device, top_k = module.own_spec, _device_of(module), model.config.get_text_config().num_experts_per_token
    if device.type not in GRAPH_CLASSES:
        return
    stacks = {name: x.zero_() for name, x in empty_stacks(module.stacks, 2 * top_k, device).items()}
    for choices, tokens in ((top_k, 2 * rows), (1, 2 * top_k * rows)):
        x = torch.zeros(tokens, spec.width, dtype=model.dtype, device=device)
        experts = (torch.arange(tokens * choices, device=device) % (2 * top_k)).int().view(tokens, choices)
        Products(spec, module.kernels_enabled).multiply(stacks, x, experts, torch.ones_like(experts).float())


@contextmanager
def _rehearsing(model: PreTrainedModel) -> Iterator[None]:
    """Marks the passes within it as a rehearsal: they say nothing of which experts are hot, and need no results."""
    hot_sets = {experts.hot.budget.hot_set for experts in model.get_decoder()._offloaded}
    try:
        for hot_set in hot_sets:
            hot_set.rehearsing = True
        yield
    finally:
        for hot_set in hot_sets:
            hot_set.rehearsing = False
