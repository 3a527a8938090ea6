"""Times calls of `generate` token by token, and checks their last steps against the torch path."""

import copy
import statistics
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from itertools import pairwise
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from transformers import DynamicCache

import kimi_hf
from kimi_hf.layers.moe import Router
from kimi_hf.layers.ranks import local
from kimi_hf.ops.dispatch import TORCH_ONLY, WITH_KERNELS
from kimi_hf.ops.moe import choice_weights

from .measuring import Row, backend, device, median_error

CHECKED = 3  # decoded tokens
Reference = Callable[[torch.dtype], AbstractContextManager]


def now() -> float:
    backend().synchronize()
    return 1e3 * time.perf_counter()


@contextmanager
def _widened(modules: Iterable[nn.Module], dtype: torch.dtype) -> Iterator[None]:
    held = [(module, *named) for module in modules for named in module.named_parameters(recurse=False)]
    narrow = {x for _, _, x in held if x.dtype == torch.bfloat16 != dtype}
    copies = {x: nn.Parameter(x.detach().to(dtype), x.requires_grad) for x in narrow}
    try:
        for module, name, parameter in held:
            module.register_parameter(name, copies.get(parameter, parameter))
        yield
    finally:
        for module, name, parameter in held:
            module.register_parameter(name, parameter)


@contextmanager
def torch_path(model, dtype: torch.dtype, by_layer: bool = False) -> Iterator[None]:
    """Runs the model on the torch path, with copies of its bfloat16 weights, so that its graphs stay good.

    `by_layer` saves memory: a layer has its copies only while it runs.
    """
    layers = list(model.get_decoder().layers) if by_layer else []
    with ExitStack() as stack, ExitStack() as running:
        stack.enter_context(_widened({*model.modules()} - {x for layer in layers for x in layer.modules()}, dtype))

        def widen(layer, _) -> None:
            running.enter_context(_widened(layer.modules(), dtype))

        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(widen))
            stack.enter_context(layer.register_forward_hook(lambda *_: running.close()))
        model.use_kernels = False
        stack.callback(setattr, model, "use_kernels", True)
        yield


def with_default_adapter(model):
    """Adds an adapter as `kimi-hf finetune` does. Its second factors are filled, or it would change nothing."""
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    adapted = get_peft_model(model, kimi_hf.prepare_lora(model, config, routed_experts=False)).eval()
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            local(weight).detach().normal_(std=1e-4)
    return adapted


class Choices:
    """Holds on to each router's last choices, which a replay overwrites. A hook would prevent capture."""

    def __init__(self, model) -> None:
        self._biases = [id(x.e_score_correction_bias) for x in model.modules() if isinstance(x, Router)]
        self._latest: dict[tuple[int, int], Tensor] = {}

    @contextmanager
    def kept(self) -> Iterator[None]:
        """Keeps the routers' choices. It must surround every capture whose choices are asked for."""
        route = WITH_KERNELS.route

        def keep(x, weight, bias, *settings):
            _, self._latest[id(bias), len(x)], _ = routing = route(x, weight, bias, *settings)
            return routing

        with patch.object(WITH_KERNELS, "route", keep):
            yield

    def latest(self, tokens: int) -> Tensor:
        """Gives the choices of the last pass over so many tokens, [routers, tokens, top_k]."""
        return torch.stack([self._latest[bias, tokens] for bias in self._biases])

    @contextmanager
    def imposed(self, choices: Tensor) -> Iterator[None]:
        """Has the torch path's routers weigh these experts, since their own choices would flip on near ties."""
        route = TORCH_ONLY.route

        def weigh(x, weight, bias, *settings):
            logits, experts = route(x, weight, bias, *settings)[0], choices[self._biases.index(id(bias))]
            return logits, experts, choice_weights(logits, experts, *settings[-3:])

        with patch.object(TORCH_ONLY, "route", weigh):
            yield


class LastSteps:
    """Keeps the last steps of the first of so many rows, to run them again from the cache before them."""

    def __init__(self, choices: Choices | None, rows: int) -> None:
        self._choices, self._rows, self._logits, self._chosen = choices, rows, [], []

    def note(self, left: int, logits: Tensor, cache: Callable[[], DynamicCache]) -> None:
        """Notes a step. `left` counts the steps after this one, and `cache` gives a copy of the row's cache."""
        if left == CHECKED:
            self._cache = cache()
        elif left < CHECKED:
            self._logits.append(logits.to("cpu", copy=True))
            self._chosen.append(self._choices.latest(self._rows)[:, 0])

    def check(self, row: Row, model, text: Tensor, reference: Reference) -> Row:
        """Compares the last steps with the torch path, which takes the same experts through all layers."""
        ids, references = text[None, -CHECKED - 1 : -1], []
        for dtype in (torch.float32, torch.bfloat16):
            with reference(dtype), self._choices.imposed(torch.stack(self._chosen, 1)):
                references.append(model(ids, cache=_in_type(self._cache, dtype)).logits[0].cpu())
        found = torch.stack(self._logits), references[1]
        row.error, row.torch_error = (median_error(x, references[0]) for x in found)
        return row


class Reply:
    """One call of `generate`, which is made to answer with the rest of `ids`. A random model would repeat itself."""

    def __init__(self, model, ids: Tensor, prompt: int, choices: Choices | None = None, **options) -> None:
        """With `choices`, the completion's last steps can be checked."""
        self.model, self.ids, self.tokens, self._choices = model, ids, ids.shape[1] - prompt, choices
        self.cache = options.pop("cache", DynamicCache(config=model.config) if choices else None)
        options |= {} if self.cache is None else {"cache": self.cache}
        self._hot_sets = {experts.hot.budget.hot_set for experts in model.get_decoder()._offloaded}
        self.last_steps, self.missed, self.times = LastSteps(choices, len(ids)), [], [now()]
        model.generate(ids[:, :prompt], max_new_tokens=self.tokens, logits_processor=[self], **options)
        self.total, self.steps = now() - self.times[0], [after - before for before, after in pairwise(self.times)]

    def __call__(self, ids: Tensor, scores: Tensor) -> Tensor:
        forced = torch.full_like(scores, -torch.inf).scatter_(1, self.ids[:, ids.shape[1], None], 0)
        self.times.append(now())  # it waits for the step, as the check for the reply's end would next
        self.missed.append([sum(x.misses for x in self._hot_sets), sum(x.hits + x.misses for x in self._hot_sets)])
        if self._choices:
            self.last_steps.note(self.tokens - len(self.missed), scores[0], lambda: copy.deepcopy(self.cache))
        return forced

    def mean_step(self, count: int, end: int | None = None) -> tuple[float, float]:
        """Gives the mean milliseconds and the cold share of `count` steps, up to `end` or the checked steps."""
        end = end or self.tokens - CHECKED * bool(self._choices)
        missed, chosen = (b - a for a, b in zip(self.missed[end - count - 1], self.missed[end - 1], strict=True))
        return statistics.mean(self.steps[end - count : end]), missed / max(1, chosen)

    def check(self, row: Row, reference: Reference) -> Row:
        return self.last_steps.check(row, self.model, self.ids[0], reference)


def _in_type(cache, dtype: torch.dtype):
    """Copies a dynamic cache's first row in another type. The copy has forgotten the weights that filled it."""
    cache = copy.deepcopy(cache)
    cache.reorder_cache(torch.arange(1, device=device()))
    vars(cache).pop("_read_with", None)
    for layer in cache.layers:
        if hasattr(layer, "keys"):
            layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)
        else:
            layer.conv_states[0] = layer.conv_states[0].to(dtype)
    return cache


def extra_wait(name: str, model, ids: Tensor) -> Row:
    """Measures what a call of eight steps takes beyond eight times the median of the last ones.

    The detail is for a call that goes on from the caller's cache, which has all of `ids` but the last eight.
    """

    def beyond_steps(*arguments, **options) -> float:
        reply = Reply(model, *arguments, **options)
        return reply.total - 8 * statistics.median(reply.steps[1:])

    plain, cache = [beyond_steps(ids[:, -9:], 1) for _ in range(3)], DynamicCache(config=model.config)
    Reply(model, ids[:, :-8], ids.shape[1] - 10, cache=cache)
    details = {"from a cache": beyond_steps(ids, ids.shape[1] - 8, cache=cache)}
    return Row(name, statistics.median(plain), limit=50, target="50 ms", details=details)


@contextmanager
def _watching(model) -> Iterator[dict]:
    """Keeps what a late layer takes in a pass, and what it gives."""
    layer, seen = model.get_decoder().layers[-3], {}
    fused = layer.fused

    def keep(*states, **options):
        seen.setdefault("call", (layer, states, options, (out := fused(*states, **options))[1]))
        return out

    with patch.object(layer, "fused", keep), layer.self_attn.register_forward_hook(lambda *_: None):  # no graph
        yield seen


def checked_prompt(name: str, model, ids: Tensor, reference: Reference) -> Row:
    """Times the wait for the first token, and checks one late layer, since all would take the torch path minutes."""
    with _watching(model) as seen:
        (wait,) = Reply(model, ids, ids.shape[1] - 1).steps
    row, (layer, states, options, actual), references = Row(name, wait), seen["call"], []
    for dtype in (torch.float32, torch.bfloat16):
        with reference(dtype), _watching(model) as again:
            layer(*(x.to(dtype) for x in states), **options | {"cache": None})
        references.append(again["call"][3][0])
    row.error, row.torch_error = (median_error(x, references[0]) for x in (actual[0], references[1]))
    return row
