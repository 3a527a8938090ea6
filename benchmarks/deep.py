"""The deep model through default `generate` and a LoRA step, against its floors, the torch path and `plan`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from kimi_hf.experts.spec import expert_bytes
from kimi_hf.layers.mla import LatentAttention
from kimi_hf.parallel.estimates import Estimator

from .deep_model import HostCopy, build_deep, deep_config
from .measuring import Ceilings, Row, device, error
from .replies import CHECKED, Choices, Reply, checked_prompt, extra_wait, now, torch_path, with_default_adapter
from .routing import Texts


@dataclass(frozen=True)
class Sizes:
    prompt: int = 1024
    long_prompt: int = 8192
    timed: int = 24  # tokens
    settling: int = 150  # tokens after a prompt, in which the hot experts are found
    texts: int = 8
    text_length: int = 2048


class _Bench:
    def __init__(self, ceilings: Ceilings, config, sizes: Sizes) -> None:
        self.texts = Texts(config.hidden_size, sizes.texts, sizes.text_length)
        self.ceilings, self.sizes, self.model = ceilings, sizes, build_deep(config, self.texts)
        self.config, self.host, self.choices = self.model.config, HostCopy(self.model), Choices(self.model)
        tensors = [(name, x) for name, x in self.model.state_dict().items() if "embed_tokens" not in name]
        self.dense = [x for _, x in tensors if x.is_floating_point()]
        self.sparse_layers, self.each = len(self.host.resident), expert_bytes(self.host.stacks)
        self.all_experts = self.sparse_layers * self.config.num_experts * self.each

    def estimator(self, cold: float) -> Estimator:
        with torch.device("meta"):
            model = type(self.model)._from_config(self.config, dtype=torch.bfloat16)
        return Estimator(model, self.ceilings, cold, even=True)

    def memory_floor(self, tokens: int, missed: float) -> float:
        """Gives the floor for a pass's reads. It leaves the caches out, and reads each expert that is used once."""
        experts = self.all_experts * (1 - (1 - self.config.num_experts_per_token / self.config.num_experts) ** tokens)
        return self.ceilings.memory_floor(sum(x.nbytes for x in self.dense) + experts * (1 - missed), experts * missed)

    def compute_floor(self, tokens: int) -> float:
        dense = sum(x.numel() for x in self.dense) - self.model.lm_head.weight.numel()
        spec, config = next(iter(self.host.resident.values())).spec, self.config
        routed = self.sparse_layers * config.num_experts_per_token * 3 * spec.width * spec.inner
        latent = sum(isinstance(module, LatentAttention) for module in self.model.modules())
        attention = latent * config.num_attention_heads * (config.qk_head_dim + config.v_head_dim)
        return self.ceilings.floor(operations=2 * tokens * (dense + routed) + tokens**2 * attention)

    @contextmanager
    def reference(self, dtype: torch.dtype) -> Iterator[None]:
        with self.host.all_resident(), torch_path(self.model, dtype):
            yield

    def timed_prompt(self, name: str, length: int, floor: float, ratio: float, estimate: float) -> Row:
        checked = checked_prompt(name, self.model, self.texts.even(1, length + 1), self.reference)
        row = _row(name, checked.value, floor, ratio, estimate)
        row.error, row.torch_error = checked.error, checked.torch_error
        return row

    @contextmanager
    def shallow(self) -> Iterator[None]:
        """Leaves the model only enough layers for every kernel to be compiled."""
        decoder = self.model.get_decoder()
        layers = decoder.layers
        decoder.layers = nn.ModuleList(x for index, x in enumerate(layers) if index < 4 or x.opens_block)
        try:
            yield
        finally:
            decoder.layers = layers

    def warm_up_offloading(self) -> None:
        """Compiles, and pins the host's experts."""
        with self.host.offloading(0.5), self.shallow():
            for length in (self.sizes.prompt, 16, 16, 8, 8, 1, 1):
                self.model(self.texts.even(1, length), logits_to_keep=1)


def _row(name: str, value: float, floor: float, ratio: float, estimate: float | None = None) -> Row:
    row = Row(name, value, floor=floor, limit=ratio * floor, target=f"{ratio} x floor")
    row.details = {"plan's estimate": 1e3 * estimate} if estimate else {}
    return row


def _with_estimates(rows: Iterator[Row]) -> Iterator[Row]:
    errors = []
    for row in rows:
        if estimate := row.details.get("plan's estimate"):
            row.peer, row.peer_value = "plan's estimate", estimate
            errors.append(100 * abs(estimate / row.value - 1))
        yield row
    yield Row("The largest error of `plan`'s estimates", max(errors), "%", limit=30, target="30%")


def _resident(bench: _Bench) -> Iterator[Row]:
    model, sizes, plan = bench.model, bench.sizes, bench.estimator(0)
    reply = Reply(model, bench.texts.new(1, sizes.prompt + sizes.timed + 8), sizes.prompt, bench.choices)
    step, floor = reply.mean_step(sizes.timed)[0], bench.memory_floor(1, 0)
    yield reply.check(_row("Decode, all resident", step, floor, 1.25, plan.decoding(1, sizes.prompt)), bench.reference)
    bench.step = step
    yield extra_wait("Extra wait in a later call of `generate`", model, reply.ids)

    with bench.shallow():
        model(bench.texts.even(1, sizes.long_prompt), logits_to_keep=1)
    floor, estimate = bench.compute_floor(sizes.long_prompt), plan.prompt(1, sizes.long_prompt)
    yield bench.timed_prompt(
        f"Prompt of {sizes.long_prompt:,} tokens, all resident", sizes.long_prompt, floor, 1.35, estimate
    )


def _even(bench: _Bench) -> Iterator[Row]:
    model, sizes, plan = bench.model, bench.sizes, bench.estimator(0.5)
    bench.warm_up_offloading()
    with bench.host.offloading(0.5):
        floor, estimate = bench.ceilings.link_floor(bench.all_experts / 2), plan.prompt(1, sizes.prompt)
        yield bench.timed_prompt(
            f"Prompt of {sizes.prompt:,} tokens, half on the host", sizes.prompt, floor, 1.0, estimate
        )
        Reply(model, bench.texts.even(1, 17), 16)  # for Triton's compilation, and the capture
        (wait,) = Reply(model, bench.texts.even(1, 17), 16).steps
        yield _row("Prompt of 16 tokens, half on the host", wait, bench.memory_floor(16, 0.5), 1.3, plan.prompt(1, 16))

        for name, batch, timed in (("Decode", 1, sizes.timed), ("Decode, batch 8", 8, sizes.timed // 6)):
            reply = Reply(model, bench.texts.even(batch, 1 + timed + 3 + CHECKED), 1, bench.choices)
            step, missed = reply.mean_step(timed)
            floor = bench.memory_floor(batch, min(missed, 0.5))
            row = _row(f"{name}, half on the host, even", step, floor, 1.3, plan.decoding(batch, 16))
            row.details["share of cold choices"] = missed
            yield reply.check(row, bench.reference)


def _like_the_real(bench: _Bench) -> Iterator[Row]:
    sizes = bench.sizes
    text = bench.texts.new(1, sizes.prompt + sizes.settling + 2 * sizes.timed + CHECKED)
    with bench.host.offloading(0.5):
        reply = Reply(bench.model, text, sizes.prompt, bench.choices)
    step, missed = reply.mean_step(2 * sizes.timed)
    row = _row("Decode, half on the host, routed like the real model", step, bench.memory_floor(1, missed), 1.5)
    row.details = {"share of cold choices": missed, "the prompt": reply.steps[0]}
    yield reply.check(row, bench.reference)


def _adapted(bench: _Bench) -> Iterator[Row]:
    sizes, model = bench.sizes, with_default_adapter(bench.model)
    reply = Reply(model, bench.texts.new(1, sizes.prompt + sizes.timed + 8), sizes.prompt, bench.choices)
    row = Row("Decode, all resident, with the default adapter", reply.mean_step(sizes.timed)[0], target="1.1 x")
    row.limit, row.peer, row.peer_value = 1.1 * bench.step, "no adapter", bench.step
    yield reply.check(row, bench.reference)


def measure(ceilings: Ceilings, config=None, sizes: Sizes | None = None) -> Iterator[Row]:
    bench = _Bench(ceilings, config or deep_config(), sizes or Sizes())
    with bench.choices.kept():
        yield from _with_estimates(row for rows in (_resident, _even, _like_the_real, _adapted) for row in rows(bench))


def _training(bench: _Bench) -> Iterator[Row]:
    base, tokens, estimate = (
        bench.model,
        bench.sizes.long_prompt,
        bench.estimator(0.75).training(1, bench.sizes.long_prompt),
    )
    model = with_default_adapter(base).train()
    model.activation_checkpointing_enable()
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=0.0)
    ids = bench.texts.even(1, tokens)

    @torch.enable_grad()
    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast(device().type, torch.bfloat16):
            loss = model(ids, labels=ids, skip_logits=True).loss
        loss.backward()
        optimizer.step()

    # A late layer's mixture of experts is checked. With its attention, the torch path would not fit the device.
    mixture, seen = base.get_decoder().layers[-3].block_sparse_moe, {}

    def keep(_, inputs, out) -> None:
        if not seen:  # checkpointing runs it again
            seen["input"] = inputs[0].detach()
            out.register_hook(lambda grad: seen.update(grad=grad))

    with bench.host.offloading(0.75), bench.shallow():
        step()
    with bench.host.offloading(0.75), mixture.register_forward_hook(keep):
        start = now()
        step()
        time = now() - start
    floor = bench.ceilings.link_floor(2 * 0.75 * bench.all_experts)
    row = _row(f"LoRA step, {tokens:,} tokens, three quarters on the host", time, floor, 1.15, estimate)

    adapters = [weight for name, weight in mixture.named_parameters() if weight.requires_grad and "routed" in name]
    actual, references = [weight.grad for weight in adapters], []
    for dtype in (torch.float32, torch.bfloat16):
        with bench.reference(dtype), torch.enable_grad():
            with torch.autocast(device().type, dtype, enabled=dtype != torch.float32):
                out = mixture(seen["input"].to(dtype))
            references.append(torch.autograd.grad(out, adapters, seen["grad"].to(out.dtype)))
    errors = ([error(*pair) for pair in zip(found, references[0], strict=True)] for found in (actual, references[1]))
    row.error, row.torch_error = map(max, errors)
    yield row


def measure_training(ceilings: Ceilings, config=None, sizes: Sizes | None = None) -> Iterator[Row]:
    return _with_estimates(_training(_Bench(ceilings, config or deep_config(), sizes or Sizes())))
