"""A rank's first layers in each format and through each interface, at sizes that nothing is tuned for."""

import copy
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from transformers import pipeline

from kimi_hf.converting.recipes import target_format
from kimi_hf.converting.source_weights import SourceWeight
from kimi_hf.experts.routed_experts import Experts, routed_experts
from kimi_hf.experts.spec import expert_bytes, matrix_features
from kimi_hf.formats.packed_linear import PackedLinear

from . import k25_slice, long_context
from .measuring import Ceilings, Row, device, release_memory
from .overheads import served
from .rank import Bench, Sizes, loaded
from .rank_batches import timed_reply
from .rank_model import outline, processor_for, release_config

LAYERS = 13  # the dense one, and twelve with experts
WORKLOADS = ((1, 300), (1, 20_000), (3, 3000))  # texts, and the tokens of each prompt
_HOT = 0.6  # of the bytes of K3's experts, which the device has room for
_SIZES = Sizes(settling=16, timed=48)
_K25 = k25_slice.SIZES | {"num_hidden_layers": LAYERS, "first_k_dense_replace": 1}
_K25 |= {"n_routed_experts": 384, "vocab_size": 163840}


def in_w4a8(model: nn.Module) -> nn.Module:
    """Gives a model on the meta device the formats of `kimi-hf convert --to w4a8`."""

    def form(name: str, shape: Sequence[int]):
        return target_format("w4a8", model, SourceWeight(f"{name}.weight", "", tuple(shape), {}))

    with torch.device("meta"):
        for path, module in list(model.named_modules()):
            if isinstance(module, Experts):
                gate_up, down = (form(f"{path}.0.{x}", matrix_features(module.spec, x)) for x in ("w1", "w2"))
                model.set_submodule(path, Experts(module.num_experts, replace(module.spec, gate_up=gate_up, down=down)))
            elif isinstance(module, nn.Linear) and (found := form(path, module.weight.shape)):
                model.set_submodule(path, PackedLinear(module.in_features, module.out_features, found))
    return model


def _outlines(config, indexers: dict, k25: dict) -> Iterator[tuple[str, nn.Module]]:
    yield "K3", outline(copy.deepcopy(config))
    yield "W4A8", in_w4a8(outline(copy.deepcopy(config)))
    config.text_config = long_context.with_indexers(config.text_config, indexers)
    yield "K3.1", outline(config)
    yield "K2.5", outline(k25_slice.k25_config(k25))


def _interfaces(model, tokenizer, post, text: str, rows: int, tokens: int) -> dict[str, Callable[[], object]]:
    """Gives a call of each interface, which continues so many copies of the text greedily."""
    complete = pipeline("text-generation", model=model, tokenizer=tokenizer)

    def generate() -> None:
        ids = tokenizer([text] * rows, return_tensors="pt")["input_ids"]
        model.generate(ids.to(device()), max_new_tokens=tokens)

    def ask(row: int) -> None:  # each with a start of its own, or the server would read the prompt once
        post("/v1/completions", {"prompt": f"{row}{text}", "max_tokens": tokens, "temperature": 0})

    def serve() -> None:
        with ThreadPoolExecutor(rows) as clients:
            list(clients.map(ask, range(rows)))

    by_pipeline = partial(complete, [text] * rows, batch_size=rows, max_new_tokens=tokens, do_sample=False)
    return {"`generate`": generate, "the pipeline": by_pipeline, "the server": serve}


def _rows(name: str, bench: Bench, workloads: Sequence[tuple[int, int]]) -> Iterator[Row]:
    model, sizes, tokenizer = bench.model, bench.sizes, processor_for(bench.model.config).tokenizer
    row = bench.decoding(f"{name}: the device's work in a step", bench.texts.new)
    row.details["kernels"] = kernels = bench.step_kernels()
    yield replace(row, value=sum(time for kernel, (_, time) in kernels.items() if "Pinned" not in kernel), floor=None)
    with served(model, tokenizer) as post:
        for rows, length in workloads:
            tokens = sizes.settling + sizes.timed + 2 + (rows - 1) * (2 + length // 200)  # it decodes between prompts
            for interface, answer in _interfaces(model, tokenizer, post, " ab" * length, rows, tokens).items():
                _, (wait, step) = (timed_reply(bench, rows, tokens, answer) for _ in range(2))  # the first compiles
                yield Row(f"{name}: {rows} x {length:,} tokens, {interface}", step, details={"the wait": wait})


def measure(
    ceilings: Ceilings,
    config=None,
    sizes: Sizes = _SIZES,
    indexers: dict = long_context.INDEXERS,
    k25: dict = _K25,
    workloads: Sequence[tuple[int, int]] = WORKLOADS,
) -> Iterator[Row]:
    """Yields steps, with the wait before the first as a detail. As on the whole rank, only K2.5 has no cold experts."""
    room = 0
    for name, empty in _outlines(config or release_config(LAYERS), indexers, k25):
        room = room or sum(x.num_experts * expert_bytes(x.stacks) for x in routed_experts(empty).values())
        offload = {} if name == "K2.5" else {"expert_offload": "cpu", "expert_cache": int(_HOT * room / sizes.ranks)}
        with loaded(ceilings, empty, sizes, **offload) as (bench, _):
            yield from _rows(name, bench, workloads)
        del bench
        release_memory()
