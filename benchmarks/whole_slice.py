"""The slice through `generate` and `forward`, checked against the torch path."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, CompileConfig, LogitsProcessor

from kimi_hf.layers.documents import describe_documents

from .measuring import (
    Ceilings,
    Row,
    backend,
    device,
    kernel_times,
    mark,
    median_error,
    median_gap,
    milliseconds,
    peak_gigabytes,
)
from .replies import torch_path
from .slice_model import VOCABULARY, build_slice, decode_bytes, prefill_operations

_NEW_TOKENS, _WARM_UP = 72, 8


class _Stopwatch(LogitsProcessor):
    def __init__(self) -> None:
        self.marks, self.logits = [], []

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.marks.append(mark())
        self.logits.append(scores)
        return scores


def _prompt(batch: int, tokens: int) -> Tensor:
    return torch.randint(VOCABULARY, (batch, tokens), device=device())


def _check(row: Row, model, tokens: Tensor, logits: Tensor) -> Row:
    """Compares `logits`, which are those of the last of `tokens`, with the torch path's."""
    references = []
    for dtype in (torch.float32, torch.bfloat16):
        with torch_path(model, dtype):
            references.append(model(tokens[None], use_cache=False, logits_to_keep=len(logits)).logits[0])
    exact, narrow = references
    row.error, row.torch_error = median_error(logits, exact), median_error(narrow, exact)
    return row


def _decode(model, ceilings: Ceilings, name: str, batch: int, context: int, ratio: float, **options) -> Row:
    torch.compiler.reset()
    model._previous_max_cache_length = -1  # or each static cache would be as long as the longest before it
    if options.get("cache_implementation") == "static" and device().type == "cuda":
        options["compile_config"] = CompileConfig(fullgraph=True)
    stopwatch = _Stopwatch()
    tokens = model.generate(
        _prompt(batch, context), max_new_tokens=_NEW_TOKENS, logits_processor=[stopwatch], **options
    )
    time = median_gap(stopwatch.marks[_WARM_UP:])

    cache = model(tokens[:, :-1], logits_to_keep=1).cache
    routers = model(tokens[:, -1:], cache=cache, output_router_logits=True).router_logits
    experts_used = sum(len(logits.topk(16).indices.unique()) for logits in routers) / len(routers)
    floor = ceilings.floor(decode_bytes(model, batch, context, experts_used))
    row = Row(name, time, floor=floor, limit=ratio * floor, target=f"{ratio} x floor")
    row.details = {"experts used": experts_used, "kernels": kernel_times(lambda: model(tokens[:, -1:], cache=cache))}
    return _check(row, model, tokens[0, :-1], torch.stack(stopwatch.logits)[:, 0])


def _prefill(model, ceilings: Ceilings) -> Iterator[Row]:
    prompt, floor = _prompt(1, 8192), ceilings.floor(operations=prefill_operations(model, 8192))
    time = milliseconds([lambda: model(prompt, logits_to_keep=1)], 7)
    row = Row("Prefill, 8,192 tokens", time, floor=floor, limit=1.6 * floor, target="1.6 x floor")
    row.details = {"kernels": kernel_times(lambda: model(prompt, logits_to_keep=1))}
    yield _check(row, model, prompt[0], model(prompt, logits_to_keep=256).logits[0])

    peak = peak_gigabytes(lambda: model(prompt, logits_to_keep=1))
    yield Row("Prefill's peak memory beyond the weights", peak, "GB", limit=4, target="4 GB")


def _long_prompt(model) -> Iterator[Row]:
    prompt = _prompt(1, 131072)
    if not model(prompt, logits_to_keep=1).logits.isfinite().all():
        raise ArithmeticError("The logits of a 128K-token prompt are not finite")
    yield Row("Prefill, 131,072 tokens", milliseconds([lambda: model(prompt, logits_to_keep=1)], 1))

    layer, times = model.model.layers[0], {"KDA": [], "MoE": []}
    for tokens in (13107, 131070):
        x = torch.randn(1, tokens, model.config.hidden_size, device=device(), dtype=torch.bfloat16)
        layout = describe_documents(1, tokens, 0, None, None, None)
        times["KDA"].append(milliseconds([lambda x=x, layout=layout: layer.self_attn(x, layout, None)], 3))
        times["MoE"].append(milliseconds([lambda x=x: layer.block_sparse_moe(x)], 3))
    for name, (short, long) in times.items():
        yield Row(
            f"{name} layer, ten times the tokens",
            long / short,
            "x",
            limit=12,
            target="12 x",
            details={"ms": [short, long]},
        )


def measure_loading(ceilings: Ceilings) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:
        build_slice().save_pretrained(folder)
        files = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors")) / 1e9
        before = backend().memory_allocated()
        model = AutoModelForCausalLM.from_pretrained(folder, device_map={"": device()})
        model.generate(_prompt(1, 64), max_new_tokens=2)  # anything that is made on first use counts
        held = (backend().memory_allocated() - before) / 1e9
    yield Row("Weights in memory", held, "GB", floor=files, limit=1.02 * files, target="1.02 x the files")


def measure_compiled(ceilings: Ceilings) -> Iterator[Row]:
    model, static = build_slice(), {"cache_implementation": "static"}
    yield _decode(model, ceilings, "Decode, batch 1, 1K context", 1, 1024, 2.0, **static)
    yield _decode(model, ceilings, "The same in a cache of 128K slots", 1, 1024, 2.0, max_cache_len=131072, **static)
    yield _decode(model, ceilings, "Decode, batch 32, 1K context", 32, 1024, 2.2, **static)
    yield _decode(model, ceilings, "Decode, batch 1, 32K context", 1, 32768, 2.2, **static)


def measure_default(ceilings: Ceilings) -> Iterator[Row]:
    model = build_slice()
    yield _decode(model, ceilings, "Decode, batch 1, 1K context, default settings", 1, 1024, 6)
    yield (row := _decode(model, ceilings, "The same with no capture", 1, 1024, 6, capture=False))
    if launches := sum(count for count, _ in row.details["kernels"].values()):
        yield Row("Launches in that step's forward pass", launches, "")
    yield from _prefill(model, ceilings)
    yield from _long_prompt(model)
