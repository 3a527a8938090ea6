"""The deep model through default `generate` and a LoRA step, against its floors, the torch path and `plan`."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import DynamicCache

import kimi_hf
from kimi_hf.experts.spec import expert_bytes
from kimi_hf.layers.mla import LatentAttention
from kimi_hf.parallel.estimates import Estimator

from .deep_model import HostCopy, build_deep, choosing, deep_config, in_type, keeping_choices, set_routing
from .measuring import Ceilings, Row, backend, device, error, median_error
from .whole_slice import torch_path

SKEW = 0.055
_BEST_MISSES = 0.07  # under that skew, of the choices that go to the less used half of the experts
_CHECKED = 3  # decoded tokens


@dataclass(frozen=True)
class Sizes:
    prompt: int = 1024
    long_prompt: int = 8192
    timed: int = 24  # tokens
    settling: int = 150  # tokens after a prompt, in which the hot experts are found
    shifting: int = 200  # the same after the ranking has changed
    skew: float = SKEW


def now() -> float:
    backend().synchronize()
    return 1e3 * time.perf_counter()


class Reply:
    """One call of `generate`. Its tokens are random, since a random model would repeat itself and so its experts."""

    def __init__(self, model, batch: int, prompt: int, tokens: int, at: dict[int, Callable] | None = None) -> None:
        self.ids = torch.randint(model.config.vocab_size, (batch, prompt + tokens), device=device())
        self.prompt, self.tokens, self.at = prompt, tokens, at or {}
        self.cache, self.logits, self.times, self.missed = DynamicCache(config=model.config), [], [now()], []
        self.layers = [module.hot for module in model.get_decoder()._offloaded]
        self.choices = []  # of the checked steps
        with keeping_choices(model) as self.last_choices:
            model.generate(self.ids[:, :prompt], max_new_tokens=tokens, cache=self.cache, logits_processor=[self])
        self.steps = [after - before for before, after in pairwise(self.times)]

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        self.logits.append(scores[0].cpu())  # waits for the step, as the check for the reply's end would next
        self.times.append(1e3 * time.perf_counter())
        self.missed.append((sum(x.misses for x in self.layers), sum(x.hits + x.misses for x in self.layers)))
        self.at.get(len(self.logits), lambda: None)()
        if len(self.logits) == self.tokens - _CHECKED:
            self.before_checked = copy.deepcopy(self.cache)
        elif len(self.logits) > self.tokens - _CHECKED:
            self.choices.append(self.last_choices.clone())
        return torch.full_like(scores, -torch.inf).scatter_(1, self.ids[:, ids.shape[1], None], 0)

    def mean_step(self, count: int, end: int | None = None) -> tuple[float, float]:
        """Over `count` steps up to `end`, or before the checked ones: milliseconds, and the share of cold choices."""
        end = end or self.tokens - _CHECKED
        missed, chosen = (
            after - before for before, after in zip(self.missed[end - count - 1], self.missed[end - 1], strict=True)
        )
        return statistics.mean(self.steps[end - count : end]), missed / max(1, chosen)


class _Bench:
    def __init__(self, ceilings: Ceilings, config, sizes: Sizes) -> None:
        self.ceilings, self.sizes, self.model = ceilings, sizes, build_deep(config)
        self.config, self.host = self.model.config, HostCopy(self.model)
        tensors = [(name, x) for name, x in self.model.state_dict().items() if "embed_tokens" not in name]
        self.dense = [x for _, x in tensors if x.is_floating_point()]
        self.sparse_layers, self.each = len(self.host.resident), expert_bytes(self.host.stacks)
        self.all_experts = self.sparse_layers * self.config.num_experts * self.each

    def estimator(self, cold: float) -> Estimator:
        with torch.device("meta"):
            model = type(self.model)._from_config(self.config, dtype=torch.bfloat16)
        return Estimator(model, self.ceilings, cold, even=True)

    def memory_floor(self, tokens: int, missed: float) -> float:
        """The caches are left out, and each expert that the tokens use is read once."""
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

    def check_steps(self, row: Row, reply: Reply) -> Row:
        """The last steps of the first row, through all layers, from the cache before them and with their experts."""
        ids, references = reply.ids[:1, -_CHECKED - 1 : -1], []
        for dtype in (torch.float32, torch.bfloat16):
            with self.reference(dtype), choosing(self.model, torch.stack(reply.choices, 1)):
                references.append(self.model(ids, cache=in_type(reply.before_checked, dtype)).logits[0].cpu())
        row.error, row.torch_error = (
            median_error(x, references[0]) for x in (torch.stack(reply.logits[-_CHECKED:]), references[1])
        )
        return row

    @contextmanager
    def watching(self) -> Iterator[dict]:
        """Keeps what a late layer takes in a pass, and what it gives. All layers would take the torch path minutes."""
        layer, seen = self.model.get_decoder().layers[-3], {}

        def keep(_, states, options, out) -> None:
            seen.setdefault("call", (layer, states, options["layout"], out[1]))

        with layer.register_forward_hook(keep, with_kwargs=True):
            yield seen

    def timed_prompt(self, name: str, length: int, floor: float, ratio: float, estimate: float) -> Row:
        with self.watching() as seen:
            (wait,) = Reply(self.model, 1, length, 1).steps
        row = _row(name, wait, floor, ratio, estimate)
        (layer, states, layout, actual), references = seen["call"], []
        for dtype in (torch.float32, torch.bfloat16):
            with self.reference(dtype):
                references.append(layer(*(x.to(dtype) for x in states), layout=layout, cache=None)[1][0])
        row.error, row.torch_error = (median_error(x, references[0]) for x in (actual[0], references[1]))
        return row

    @contextmanager
    def shallow(self) -> Iterator[None]:
        """Enough layers for every kernel to be compiled."""
        decoder = self.model.get_decoder()
        layers = decoder.layers
        decoder.layers = nn.ModuleList(x for index, x in enumerate(layers) if index < 4 or x.opens_block)
        try:
            yield
        finally:
            decoder.layers = layers

    def warm_up_offloading(self) -> None:
        """Compiles, and pins the host's experts as a model's first long prompt does."""
        with self.host.offloading(0.5), self.shallow():
            for length in (self.sizes.prompt, 16, 16, 8, 8, 1, 1):
                self.model(torch.randint(self.config.vocab_size, (1, length), device=device()), logits_to_keep=1)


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
    Reply(model, 1, sizes.prompt, 8)  # for Triton's compilation
    reply = Reply(model, 1, sizes.prompt, sizes.timed + 8)
    step, floor = reply.mean_step(sizes.timed)[0], bench.memory_floor(1, 0)
    yield bench.check_steps(_row("Decode, all resident", step, floor, 1.4, plan.decoding(1, sizes.prompt)), reply)
    extra = sum(reply.steps[1:4]) - 3 * step
    yield Row("Extra wait for the first captured token", extra, limit=3000, target="3 s")

    with bench.shallow():
        model(reply.ids.new_zeros(1, sizes.long_prompt).random_(model.config.vocab_size), logits_to_keep=1)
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
        Reply(model, 1, 16, 1)  # for Triton's compilation
        yield bench.timed_prompt(
            "Prompt of 16 tokens, half on the host", 16, bench.memory_floor(16, 0.5), 1.3, plan.prompt(1, 16)
        )

        for name, batch, timed in (("Decode", 1, sizes.timed), ("Decode, batch 8", 8, sizes.timed // 6)):
            reply = Reply(model, batch, 16 // batch, timed + 6)
            step, missed = reply.mean_step(timed)
            floor = bench.memory_floor(batch, min(missed, 0.5))
            row = _row(f"{name}, half on the host, even", step, floor, 1.3, plan.decoding(batch, 16))
            row.details |= {"share of cold choices": missed, "extra wait": sum(reply.steps[1:3]) - 2 * step}
            yield bench.check_steps(row, reply)


def _skewed(bench: _Bench) -> Iterator[Row]:
    model, sizes = bench.model, bench.sizes
    set_routing(model, sizes.skew)
    bench.warm_up_offloading()
    shift = sizes.settling + 2 * sizes.timed
    with bench.host.offloading(0.5):
        at = {shift: lambda: set_routing(model, sizes.skew)}
        reply = Reply(model, 1, sizes.prompt, shift + sizes.shifting + _CHECKED, at)
    step, missed = reply.mean_step(2 * sizes.timed, shift)
    row = _row("Decode, half on the host, skewed", step, bench.memory_floor(1, min(missed, _BEST_MISSES)), 1.5)
    row.details = {
        "share of cold choices": missed,
        "the prompt": reply.steps[0],
        "the first steps": reply.mean_step(sizes.timed, sizes.timed + 3),
    }
    yield bench.check_steps(row, reply)
    for name, end in (("just after", shift + sizes.timed + 1), (f"{sizes.shifting} tokens after", None)):
        step, missed = reply.mean_step(sizes.timed, end)
        yield Row(
            f"The same, {name} the ranking changes", step, floor=row.floor, details={"share of cold choices": missed}
        )
    set_routing(model, 0)


def measure(ceilings: Ceilings, config=None, sizes: Sizes | None = None) -> Iterator[Row]:
    bench = _Bench(ceilings, config or deep_config(), sizes or Sizes())
    return _with_estimates(row for rows in (_resident, _even, _skewed) for row in rows(bench))


def _training(bench: _Bench) -> Iterator[Row]:
    base, tokens, estimate = (
        bench.model,
        bench.sizes.long_prompt,
        bench.estimator(0.75).training(1, bench.sizes.long_prompt),
    )
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = get_peft_model(base, kimi_hf.prepare_lora(base, config, routed_experts=False)).train()
    model.activation_checkpointing_enable()
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.data.normal_(std=1e-3)  # or the other half of each adapter would have no gradient to check
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=0.0)
    ids = torch.randint(base.config.vocab_size, (1, tokens), device=device())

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
