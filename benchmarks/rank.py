"""One rank of sixteen at the release's full size, through default `generate`."""

import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import Tensor

from kimi_hf.experts.routed_experts import routed_experts
from kimi_hf.experts.spec import expert_bytes
from kimi_hf.layers import ranks
from kimi_hf.layers.ranks import local
from kimi_hf.parallel.estimates import with_other_ranks

from . import rank_batches
from .measuring import Ceilings, Row, device, kernel_times
from .rank_model import (
    RANKS,
    as_first_of_devices,
    as_one_rank,
    fill_rank,
    load_rank,
    outline,
    release_config,
    sparse_checkpoint,
    with_all_memory,
)
from .replies import CHECKED, Choices, Reply, checked_prompt, extra_wait, now, torch_path, with_default_adapter
from .routing import Texts

BLOCK, ACCEPTED = 8, 4  # tokens that a step checks, and that stay


@dataclass(frozen=True)
class Sizes:
    ranks: int = RANKS
    texts: int = 32
    text_length: int = 2048
    context: int = 1024
    settling: int = 64  # steps after a prompt, which are not timed
    timed: int = 128
    batches: tuple[tuple[int, float], ...] = ((1, 15), (8, 45), (16, 75))  # texts, with their targets
    few_prompts: int = 32  # for `generate_batch`, and then ten times as many
    streams: int = 8
    picture: int = 896  # pixels of its side
    prompts: tuple[tuple[int, float], ...] = ((64, 250), (1024, 1000), (8192, 1500))  # with their targets


class _Oracle:
    """A draft that costs nothing. It guesses the text, of which only the first tokens of each block are let stay."""

    block_size, prefill_arguments = BLOCK - 1, {}

    def __init__(self, text: Tensor, config) -> None:
        self.text, self.times = text, []
        self.config = SimpleNamespace(check_target=lambda _: None, get_text_config=config.get_text_config)
        self.config.is_encoder_decoder = False
        read = [config.get_text_config().num_hidden_layers * n // 5 for n in range(5)]
        self.forward_arguments = {"output_hidden_states": read, "hidden_states_kind": "materialized"}

    def _proposer(self, *_):
        return self

    def propose(self, ids: Tensor, mask) -> tuple[Tensor, None]:
        self.times.append(now())
        start = ids.shape[1] + torch.arange(self.block_size, device=ids.device)
        return self.text[:, start + (start >= start[ACCEPTED - 1])], None

    def observe(self, *_) -> None:
        pass

    finish = observe


@contextmanager
def _compilations() -> Iterator[list[str]]:
    """Yields a list that collects the kernels of which Triton compiles a new form."""
    names = []
    with ExitStack() as stack:
        if device().type == "cuda":
            from triton import knobs

            stack.enter_context(knobs.runtime.scope())
            knobs.runtime.jit_post_compile_hook = lambda fn, **_: names.append(fn.name)
        yield names


class Bench:
    def __init__(self, ceilings: Ceilings, model, empty, texts: Texts, sizes: Sizes) -> None:
        self.empty = empty  # the whole model, on the meta device
        self.ceilings, self.model, self.texts, self.sizes, self.choices = ceilings, model, texts, sizes, Choices(model)
        experts = routed_experts(model).values()
        read = {*model.get_decoder().parameters(), model.get_output_embeddings().weight}
        read -= {model.get_input_embeddings().weight, *(x for module in experts for x in module.parameters())}
        self.dense = sum(local(x).nbytes for x in read)
        top_k = model.config.get_text_config().num_experts_per_token
        self.routed = top_k * sum(expert_bytes(module.stacks) for module in experts)

    @contextmanager
    def reference(self, dtype: torch.dtype) -> Iterator[None]:
        with with_all_memory(), torch_path(self.model, dtype, by_layer=True):
            yield

    def decoding(self, name: str, ids, model=None, checked: bool = True) -> Row:
        """Times decoding steps. `ids` makes the text, given its rows and its length."""
        sizes = self.sizes
        text = ids(1, sizes.context + sizes.settling + sizes.timed + CHECKED)
        reply = Reply(model or self.model, text, sizes.context, self.choices)
        step, missed = reply.mean_step(sizes.timed)
        floor = self.ceilings.floor(self.dense + self.routed * (1 - missed))
        row = Row(name, step, floor=floor + self.ceilings.link_floor(self.routed * missed))
        row.details = {
            "share of cold choices": missed,
            "the first steps": reply.mean_step(sizes.settling // 2, sizes.settling // 2 + 1),
        }
        self.text = text
        return reply.check(row, self.reference) if checked else row

    def with_others(self, row: Row, **workload) -> Row:
        """Adds to a row `plan`'s estimate of the same work on a whole host."""
        layers = [module.hot for module in self.model.get_decoder()._offloaded]
        cold = 1 - sum(hot.count for hot in layers) / sum(hot.store.count for hot in layers)
        seconds = with_other_ranks(row.value / 1e3, self.empty, self.model.config.distributed_config, cold, **workload)
        row.details["hot experts in a layer"] = statistics.mean(hot.count for hot in layers)
        return replace(row, peer="estimate with the other ranks", peer_value=1e3 * seconds)

    def step_kernels(self) -> dict[str, list[float]]:
        """Gives each kernel's launches and milliseconds in a step: those by which two completions differ."""
        few, more = (kernel_times(partial(Reply, self.model, self.text[:, -length - 1 :], 1)) for length in (2, 6))
        return {name: [(b - a) / 4 for a, b in zip(few.get(name, (0, 0)), x, strict=True)] for name, x in more.items()}

    def counts(self) -> Iterator[Row]:
        """Counts a step's bytes, graphs and launches. Collectives and the copies of swaps are left out."""
        runner, step = self.model.get_decoder()._runner, self.step_kernels()
        graphs = next(reversed(runner.captures.values())).graphs
        yield Row("Dense bytes that a token reads", self.dense / 1e9, "GB", limit=9, target="9 GB")
        yield Row("Graphs in a step", len(graphs), "", limit=2, target="2")
        yield Row("Python calls between them", graphs.calls, "", limit=2, target="2")
        stand_ins = len(routed_experts(self.model)) + 2  # for the gathers of each latent, the embedding and the logits
        launches = sum(count for name, (count, _) in step.items() if "Pinned" not in name) - stand_ins * bool(step)
        yield Row("Launches in a step", launches, "", limit=1600, target="1,600", details={"kernels": step})

    def collectives(self) -> Row:
        layer, counted = self.model.get_decoder().layers[-1], []
        with (
            patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
            patch.object(ranks, "all_gather", wraps=ranks.all_gather) as gathers,
            layer.register_forward_pre_hook(lambda *_: counted.append(-sums.call_count - gathers.call_count)),
            layer.register_forward_hook(lambda *_: counted.append(sums.call_count + gathers.call_count)),
        ):
            Reply(self.model, self.text[:, :2], 1, capture=False)
        return Row("Collectives in a layer", sum(counted), "", limit=4, target="4")

    def guesses(self) -> Row:
        sizes = self.sizes
        text = self.texts.new(1, sizes.context + ACCEPTED * (sizes.settling + sizes.timed // 2) + BLOCK)
        draft = _Oracle(text, self.model.config)
        reply = Reply(self.model, text[:, :-BLOCK], sizes.context, assistant_model=draft)
        steps = [after - before for before, after in pairwise(draft.times[sizes.settling : -2])]
        row = Row(f"Checking {BLOCK} guessed tokens", statistics.mean(steps), limit=30, target="30 ms")
        again = text[:, -4 * ACCEPTED - 2 - BLOCK :]  # its last four steps
        options = {"assistant_model": _Oracle(again, self.model.config)}
        row.details["share of cold choices"] = reply.mean_step(2 * sizes.timed)[1]
        row.details["kernels"] = kernel_times(partial(Reply, self.model, again[:, :-BLOCK], 1, **options))
        return row

    def through_devices(self) -> Row:
        """Times a step with and without `devices=`, on one text that the hot experts have already followed."""
        sizes = self.sizes
        text = self.texts.new(1, sizes.settling + 2 * sizes.timed)

        def step() -> float:
            return Reply(self.model, text, 2).mean_step(2 * sizes.timed)[0]

        _, plain = step(), step()
        with as_first_of_devices(self.model):
            row = Row("A step through `devices=`", step(), limit=1.05 * plain, target="5%")
        return replace(row, peer="under torchrun", peer_value=plain)

    def prompt(self, length: int, limit: float) -> Row:
        """Times prefill. Each prompt is a new text, whose subject has other popular experts."""
        times = [Reply(self.model, self.texts.new(1, length + 1), length).steps[0] for _ in range(3)]
        name, target = f"Prompt of {length:,} tokens", f"{limit} ms"
        return Row(name, statistics.median(times), limit=limit, target=target, details={"each": times})

    def check_prompt(self, row: Row, length: int) -> Row:
        """Checks prefill in a pass of its own, since the check's hook keeps a short prompt from its graph."""
        with with_all_memory():
            checked = checked_prompt(row.name, self.model, self.texts.new(1, length + 1), self.reference)
        return replace(row, error=checked.error, torch_error=checked.torch_error)

    def one_text(self) -> Iterator[Row]:
        start = now()
        self.model.warm_up()
        yield Row("Warming up", (now() - start) / 1e3, "s")
        with _compilations() as compiled:
            self.plain = replace(self.decoding("A step", self.texts.new), limit=15, target="15 ms")
            yield self.with_others(self.plain)
            yield extra_wait("Extra wait in a later call of `generate`", self.model, self.text)
            yield from self.counts()
            prompts = {length: self.prompt(length, limit) for length, limit in self.sizes.prompts}
        names = sorted(set(compiled))
        yield Row(
            "Kernels compiled after the warm-up", len(names), "", limit=0, target="none", details={"names": names}
        )
        yield from (self.with_others(self.check_prompt(row, length), tokens=length) for length, row in prompts.items())

    def other_steps(self) -> Iterator[Row]:
        yield self.with_others(self.guesses(), tokens=BLOCK)
        even = replace(self.decoding("A step, even routing", self.texts.even), limit=28, target="28 ms")
        yield self.with_others(even, even=True)
        yield self.collectives()
        yield rank_batches.through_the_pipeline(self)

    def adapted(self) -> Iterator[Row]:
        adapted, plain = with_default_adapter(self.model), self.plain.value
        try:
            adapted.warm_up()
            row = self.decoding("A step, with the default adapter", self.texts.new, adapted)
            yield replace(row, limit=1.25 * plain, target="1.25 x", peer="no adapter", peer_value=plain)
            yield replace(extra_wait("Extra wait, with that adapter", adapted, self.text), limit=None, target="")
        finally:
            adapted.unload()

    def many_texts(self) -> Iterator[Row]:
        yield from (self.with_others(rank_batches.steps(self, *x), texts=x[0]) for x in self.sizes.batches)
        yield rank_batches.through_the_server(self)
        yield from rank_batches.many_prompts(self)

    def rows(self) -> Iterator[Row]:
        for rows in (self.one_text, self.other_steps, self.adapted, self.many_texts):
            yield from rows()
        yield self.through_devices()


@contextmanager
def loaded(ceilings: Ceilings, empty, sizes: Sizes, reads: bool = True, **options) -> Iterator[tuple[Bench, float]]:
    """Loads the rank, and yields its bench with the seconds that the load took."""
    texts = Texts(empty.config.get_text_config().hidden_size, sizes.texts, sizes.text_length)
    with as_one_rank(sizes.ranks), sparse_checkpoint(empty, original=reads) as folder:
        start = now()
        model = load_rank(folder, reads, **options)
        seconds = (now() - start) / 1e3
        fill_rank(model)
        texts.plant(model)
        with (bench := Bench(ceilings, model, empty, texts, sizes)).choices.kept():
            yield bench, seconds


def measure(ceilings: Ceilings, config=None, sizes: Sizes | None = None, **options) -> Iterator[Row]:
    with loaded(ceilings, outline(config or release_config()), sizes or Sizes(), **options) as (bench, seconds):
        hot = [module.hot.count for module in bench.model.get_decoder()._offloaded]
        yield Row(
            "One rank of sixteen: loading", seconds, "s", details={"hot experts in a layer": statistics.mean(hot)}
        )
        yield from bench.rows()
