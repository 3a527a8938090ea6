"""Checking a block of guessed tokens on the slice, with the rollback that follows it."""

from collections.abc import Iterator

import torch
from transformers import CompileConfig, DynamicCache, StaticCache

from kimi_hf.cache.interface import start_recording

from .measuring import Ceilings, Row, device, kernel_times, milliseconds
from .slice_model import build_slice, decode_bytes
from .whole_slice import _check

TOKENS, ACCEPTED, ROUNDS = 8, 4, 30
_WARM_UP = 4  # steps, for compilation and capture


def check_blocks(model, ceilings: Ceilings, context: int, captured: bool, rounds: int = ROUNDS) -> Row:
    """Each step checks new random tokens, reads two hidden states out as a draft would, and keeps half of the block."""
    room = context + ACCEPTED * (_WARM_UP + rounds + 5) + TOKENS
    tokens = torch.randint(model.config.vocab_size, (1, room), device=device())
    cache = StaticCache(model.config, room) if captured else DynamicCache(config=model.config)
    model(tokens[:, :context], cache=cache, logits_to_keep=1)
    start_recording(cache, TOKENS - 1)
    forward = model.get_compiled_call(CompileConfig(fullgraph=device().type == "cuda")) if captured else model
    past, logits = context, []

    def step(forward=forward, **options):
        nonlocal past
        block = tokens[:, past : past + TOKENS].clone(memory_format=torch.contiguous_format)
        out = forward(block, cache=cache, output_hidden_states=[1, 3], hidden_states_kind="materialized", **options)
        logits.append(out.logits[0, :ACCEPTED].clone())
        cache.crop(ACCEPTED - TOKENS)
        past += ACCEPTED
        return out

    for _ in range(_WARM_UP):
        step()
    time = milliseconds([step], rounds)

    routers, top_k = step(model, output_router_logits=True).router_logits, model.config.num_experts_per_token
    experts_used = sum(len(scores.topk(top_k).indices.unique()) for scores in routers) / len(routers)
    floor = ceilings.floor(decode_bytes(model, 1, context, experts_used))
    row = Row(
        f"Check {TOKENS} tokens, {context // 1024}K context{'' if captured else ', no capture'}", time, floor=floor
    )
    if captured:
        row.limit, row.target = 2.2 * floor, "2.2 x floor"
    row.details = {"experts used": experts_used, "kernels": kernel_times(lambda: step(model))}
    return _check(row, model, tokens[0, :past], torch.cat(logits))


def measure(ceilings: Ceilings) -> Iterator[Row]:
    model = build_slice()
    for context, captured in ((1024, True), (32768, True), (1024, False)):
        torch.compiler.reset()
        yield check_blocks(model, ceilings, context, captured)
