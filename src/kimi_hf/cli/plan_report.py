"""The text that `kimi-hf plan` prints: the device map, the speed of each layout, and which to use."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..experts.routed_experts import routed_experts
from ..generation.batch import PREFIX_CACHE_SHARE
from ..layers.kda import DeltaAttention
from ..parallel.device_maps import Device, format_size
from ..parallel.hardware import HOST_NAMES, PROFILES, Hardware
from ..parallel.host_plan import HostPlan
from ..parallel.layout_choice import (
    Host,
    Purpose,
    choose_layout,
    plan_of_step,
    sharing_tokens,
    sliced_layout,
    whole_layout,
)
from ..parallel.memory import Workload
from ..parallel.recommendation import gain_of

_GUESSES = 8  # tokens in a step that checks a draft
_PARTS = (  # in the order of the estimates' `Parts`
    "dense weights",
    "attention",
    "experts on the devices",
    "cold experts",
    "launches and small kernels",
    "collectives",
    "waiting for the busiest rank",
)
_SNAPSHOTS = 4  # of KDA's states, that a conversation keeps when memory is short


def report(plan: HostPlan, inference: Workload, training: Workload, hardware: Hardware) -> str:
    """`plan` is the device map's, for one of the two workloads. Raises ValueError if nothing fits."""
    advice = list(_advice(plan, hardware))
    placed = (_table(plan), _summary(plan)) if plan.fits else ()
    sections = *placed, _speeds(plan, inference, training, hardware), advice
    return "\n\n".join("\n".join(lines) for lines in sections)


def _aligned(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(cell.rjust(width) for cell, width in zip(row, widths, strict=True))


def _table(plan: HostPlan) -> Iterator[str]:
    kept = "training" if plan.workload.trains else "attention"
    heading = "device", "layers", "dense", "experts", "of its experts", kept, "free"
    return _aligned([heading, *(_row(plan, device) for device in plan.layout.blocks)])


def _row(plan: HostPlan, device: Device) -> tuple[str, ...]:
    blocks, layout = plan.layout.blocks[device], plan.layout
    numbers = [number for block in blocks if (number := block.name.rpartition(".")[2]).isdigit()]
    dense, reserved = sum(block.dense for block in blocks), sum(block.reserved for block in blocks)
    experts = layout.caches.get(device, 0) + sum(block.experts for block in blocks if block not in layout.offloaded)
    total, cold = sum(block.experts for block in blocks), sum(plan.cold.get(block, 0) for block in blocks)
    layers, share = "-".join(dict.fromkeys(numbers[:1] + numbers[-1:])), f"{1 - cold / total:.0%}" if total else "-"
    free = plan.workload.usable(plan.memory) - dense - experts - reserved
    return (
        str(device),
        layers or "none",
        *map(format_size, (dense, experts)),
        share,
        *map(format_size, (reserved, free)),
    )


def _summary(plan: HostPlan) -> Iterator[str]:
    workload, config = plan.workload, plan.workload.config
    counts = [module.num_experts for module in routed_experts(workload.model).values()]
    for place, title in ((None, "on the devices"), ("cpu", "in host memory"), ("disk", "on disk")):
        if size := plan.expert_bytes(place):
            read = format_size(size * config.num_experts_per_token * len(counts) / sum(counts))
            yield f"Experts {title}: {format_size(size)}; under even routing a token reads {read}."
    kept = format_size(plan.memory - workload.usable(plan.memory))
    yield f"Each device also keeps {kept} for activations and its runtime."
    if workload.trains:
        trained = sum(map(workload.adapter_parameters, range(config.num_hidden_layers)))
        yield f"Adapters of rank {workload.lora_rank}: {trained:,} parameters."
    elif workload.context > plan.chunk:
        yield f"`generate` reads the prompt in chunks of about {plan.chunk:,} tokens."


def _speeds(plan: HostPlan, inference: Workload, training: Workload, hardware: Hardware) -> Iterator[str]:
    layouts, count = {"device map": plan}, plan.devices
    for name, layout in ((f"tp_size={count}", sliced_layout), (f"ep_size={count}", whole_layout)) if count > 1 else ():
        if (settings := layout(inference.model, count)) is not None:
            layouts[name] = replace(plan, settings=settings)
    columns = [_column(layout, inference, training, hardware) for layout in layouts.values()]
    titles = [f"On {HOST_NAMES[hardware.kind]} host", *_titles(inference)]
    rows = zip(titles, *([name, *column] for name, column in zip(layouts, columns, strict=True)), strict=True)
    yield from _aligned([(title.ljust(max(map(len, titles))), *cells) for title, *cells in rows])
    if any("-" in column for column in columns):
        yield "A dash marks what does not fit the devices."
    yield "These are estimates, for routing like the real K3's. Even routing meets the most cold experts."


def _titles(workload: Workload) -> list[str]:
    return [
        "Dense weights on the fullest device",
        "Routed experts on the devices",
        "  in host memory",
        "  on disk",
        "A decoding step" + f" of {workload.batch:,} texts" * (workload.batch > 1),
        *(f"  {title}" for title in _PARTS),
        "Tokens a second",
        "  with even routing",
        f"Checking {_GUESSES} guessed tokens of one text",
        f"A prompt of {workload.context:,}" + " in each text" * (workload.batch > 1),
        "A LoRA step",
    ]


def _column(plan: HostPlan, inference: Workload, training: Workload, hardware: Hardware) -> list[str]:
    """Gives one layout's cell for each of the titles."""
    batch, context = inference.batch, inference.context
    reading = replace(plan, workload=inference)
    tuning = replace(plan, workload=training, settings=plan.settings and sharing_tokens(plan.settings))
    held, speeds = ["-"] * 4, ["-"] * (len(_PARTS) + 5)
    if (own := tuning if plan.workload.trains else reading).fits:
        sizes = [own.expert_bytes(place) for place in (None, "cpu", "disk")]
        dense = max(sum(block.dense for block in blocks) for blocks in own.layout.blocks.values())
        held = [format_size(size) for size in (dense, *sizes)]
    if reading.fits:
        step = (estimator := reading.estimator(hardware)).step(batch, context)
        worst = replace(estimator, even=True).decoding(batch, context)
        speeds = [
            *map(_milliseconds, (step.total, *step)),
            *(f"{batch / seconds:,.1f}" for seconds in (step.total, worst)),
            _milliseconds(estimator.step(1, context, _GUESSES).total),
            f"{estimator.prompt(batch, context, reading.chunk):,.1f} s",
        ]
    return [*held, *speeds, f"{tuning.estimator(hardware).training(batch, context):,.1f} s" if tuning.fits else "-"]


def _milliseconds(seconds: float) -> str:
    return f"{1e3 * seconds:,.1f} ms"


def _training_steps(step: Workload, ranks: HostPlan, purpose: Purpose, host: Host, rates: Hardware) -> Iterator[str]:
    """Describes a step on the `ranks`, and under FSDP too where the step suits that better."""
    yield _training_step(ranks, step.tokens, rates) if ranks.fits else f"{ranks.shortage}."
    settings, reason = choose_layout(step.model, ranks.devices, replace(purpose, step=step), host)
    if settings.fsdp_size > 1:
        yield f"`--devices {ranks.devices} --ep_size {ranks.devices}` takes {reason}"
        yield _training_step(plan_of_step(step, settings, purpose, host), step.tokens, rates)


def _training_step(ranks: HostPlan, tokens: int, hardware: Hardware) -> str:
    parts = ranks.estimator(hardware).training_parts(ranks.workload.batch, ranks.workload.context)
    return (
        f"A step then takes {parts.total:,.1f} s, of which collectives {parts.collectives:,.1f} s: "
        f"{tokens / parts.total:,.0f} tokens a second. Each device keeps {format_size(ranks.reserved[0])} for it."
    )


def _prefix_cache(plan: HostPlan) -> str:
    """Each rank keeps attention's entries whole, and its own share of a snapshot."""
    row = replace(plan.workload, batch=1)
    copies = (_SNAPSHOTS if isinstance(x.self_attn, DeltaAttention) else plan.split.ranks for x in row.layers)
    each = sum(count * row.kept(index) for index, count in enumerate(copies))
    size = "a quarter of the host's free memory"
    if plan.host_memory < sys.maxsize:
        size = format_size(int(PREFIX_CACHE_SHARE * (plan.host_memory - plan.expert_bytes("cpu"))))
    return f"The server's prefix cache is {size}. A conversation of {row.context:,} tokens takes {format_size(each)}."


def _advice(plan: HostPlan, hardware: Hardware) -> Iterator[str]:
    """Weighs the device map against the layout that `--devices` would take, which goes by the profile's own rates."""
    workload, count = plan.workload, plan.devices
    purpose = Purpose(workload.trains, bool(workload.lora_experts), expert_cache=plan.expert_cache)
    host, faster = Host(PROFILES[hardware.kind], plan.memory, plan.host_memory), False
    if count > 1:
        try:
            settings, reason = choose_layout(workload.model, count, purpose, host)
        except ValueError as error:
            yield f"`--devices {count}` would be refused. {error}."
        else:
            yield f"`--devices {count}` takes {reason}"
            ranks = plan_of_step(workload, settings, purpose, host)
            if workload.trains and not (plan.fits or ranks.fits):
                raise ValueError(ranks.shortage)
            yield from _training_steps(workload, ranks, purpose, host, hardware) if workload.trains else ()
            faster = gain_of(ranks, plan, hardware) > 1
    if not (faster or plan.fits):
        raise ValueError(plan.shortage)
    if not workload.trains:
        yield _prefix_cache(ranks if faster else plan)
    if faster:
        yield f"Recommended: `kimi-hf {'finetune' if workload.trains else 'generate'} --devices {count}`."
    elif workload.trains:
        yield "Recommended: a device map. Run `kimi-hf finetune`, which makes this plan itself."
    else:
        yield 'Recommended: a device map. Load with device_map="auto", or with the map that --json prints.'
