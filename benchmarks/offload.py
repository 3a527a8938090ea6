"""The slice with its experts in host memory, against the link to the host and against accelerate's offload."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from accelerate import dispatch_model
from torch import Tensor

from kimi_hf.layers.moe import expert_shape
from kimi_hf.ops.packed_products import mxfp4_experts
from kimi_hf.placement.device_planning import cache_bytes_of
from kimi_hf.placement.expert_cache import ExpertCache
from kimi_hf.placement.expert_store import copy_to_host, expert_bytes
from kimi_hf.placement.expert_transfers import has_streams
from kimi_hf.placement.offloaded_experts import OffloadedExperts, routed_experts, stacks_of
from kimi_hf.quantization.packed_experts import PackedExperts

from .measuring import Ceilings, Row, device, error, mark, median_error, median_gap, milliseconds
from .slice_model import build_slice

_CONTEXT, _NEW_TOKENS, _WARM_UP, _PEER_TOKENS, _PROMPT_TOKENS = 1024, 40, 4, 3, 512


def _link_bandwidth() -> float:
    """Bytes per second from pinned memory, in one large copy."""
    source = torch.zeros(2**29, dtype=torch.uint8, pin_memory=has_streams(device()))
    target = torch.empty_like(source, device=device())
    return 1e3 * source.nbytes / milliseconds([lambda: target.copy_(source, non_blocking=True)], 9)


def offloaded_copies(model) -> dict[str, OffloadedExperts]:
    """What `expert_offload="cpu", expert_cache=0` builds, without the trip through a checkpoint."""
    config, modules = model.config, routed_experts(model)
    cache = ExpertCache(cache_bytes_of(model, 0), keeps=False)
    offloaded = {}
    for name, module in modules.items():
        stacks = stacks_of(module)
        store = copy_to_host(
            lambda expert, stacks=stacks: {key: [stack[expert]] for key, stack in stacks.items()},
            range(config.num_experts),
            stacks,
            pin=has_streams(device()),
        )
        with torch.device("meta"):
            empty = PackedExperts(expert_shape(config), module.activation, *module.formats.values())
        offloaded[name] = OffloadedExperts(empty, store, cache)
    return offloaded


@contextmanager
def _using(model, modules: dict[str, OffloadedExperts]) -> Iterator[None]:
    resident = routed_experts(model)
    for name, module in modules.items():
        model.set_submodule(name, module)
    yield
    for name, module in resident.items():
        model.set_submodule(name, module)


def _offload_whole_layers(model) -> None:
    decoder = model.model
    decoder.layers.to("cpu")
    places = {f"model.{name}": device() for name, _ in decoder.named_children()} | {"lm_head": device()}
    dispatch_model(model, places | {"model.layers": "cpu"}, skip_keys=model._skip_keys_device_placement)


def _decode(model, prompt: Tensor, cache, tokens: int) -> tuple[list, Tensor]:
    """A mark in time after each step, and the steps' logits."""
    marks, logits = [], []

    def stopwatch(input_ids: Tensor, scores: Tensor) -> Tensor:
        marks.append(mark())
        logits.append(scores[0])
        return scores

    model.generate(prompt, cache=cache, max_new_tokens=tokens, logits_processor=[stopwatch])
    return marks, torch.stack(logits)


def measure(ceilings: Ceilings) -> Iterator[Row]:
    bandwidth = _link_bandwidth()
    yield Row("Copies from pinned host memory", bandwidth / 1e9, "GB/s")

    model = build_slice()
    prompt = torch.randint(model.config.vocab_size, (1, _CONTEXT), device=device())
    caches = [model(prompt[:, :-1], logits_to_keep=1).cache for _ in range(3)]  # one for each run
    _, expected = _decode(model, prompt, caches.pop(), _NEW_TOKENS)

    modules = offloaded_copies(model)
    with _using(model, modules):
        marks, logits = _decode(model, prompt, caches.pop(), _NEW_TOKENS)
    name, layer = next(iter(modules.items()))
    (slots,), each = layer.cache.slots.values(), expert_bytes(layer.like)
    time = median_gap(marks[_WARM_UP:])
    floor = 1e3 * len(modules) * model.config.num_experts_per_token * each / bandwidth
    row = Row(
        "Decode, experts on the host, no hot cache", time, floor=floor, limit=floor / 0.7, target="70% of the link"
    )
    # The same kernels read the same bytes, so every step must give the resident model's logits.
    row.error, row.torch_error = error(logits, expected), 0.0
    row.details = {"share of the link": floor / time, "experts moved per token": slots.misses / _NEW_TOKENS}
    row.details |= {"hits": slots.hits, "pinned": all(module.store.pinned for module in modules.values())}
    yield row

    # More tokens than the slots can serve at once. Their references need the resident experts, so they come first.
    resident, moe = model.get_submodule(name), model.get_submodule(name.removesuffix(".experts"))
    x = torch.randn(_PROMPT_TOKENS, model.config.hidden_size, device=device(), dtype=model.dtype)
    x, (_, experts, weights) = moe.routed_expert_down_proj(x), moe.gate(x)
    rest = experts, weights, *stacks_of(resident).values(), *resident.activation
    exact, narrow = mxfp4_experts(x.float(), *rest), mxfp4_experts(x, *rest)

    _offload_whole_layers(model)
    marks, peer_logits = _decode(model, prompt, caches.pop(), _PEER_TOKENS)
    peer = median_gap(marks)
    row = Row("The same against whole-layer offload", time, limit=peer / 5, target="5 x accelerate")
    row.peer, row.peer_value = "accelerate", peer
    row.details = {"accelerate's error in the first step": median_error(peer_logits[:1], expected[:1])}
    yield row

    time = milliseconds([lambda: layer(x, experts, weights)], 5)
    row = Row(f"A layer's experts on the host, {_PROMPT_TOKENS} tokens", time)
    row.floor = 1e3 * len(experts.unique()) * each / bandwidth
    row.error, row.torch_error = error(layer(x, experts, weights), exact), error(narrow, exact)
    yield row
