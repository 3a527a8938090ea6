"""The calls whose kernels are lowered for Ascend, and those whose instructions are counted."""

from functools import partial

import torch

from tests.ops.launches import BY_CHANNEL, CALLS, FEW, import_build

# Each chip's name to the compiler, and its cube cores. It has twice as many vector cores.
CHIPS = {"A2": ("Ascend910B3", 20), "A3": ("Ascend910_9382", 24), "950": ("Ascend950PR_9579", 28)}
SLICES = (1, 8, 16)


def build_for(chip):
    build, cores = import_build("cann"), CHIPS[chip][1]
    build.backend.target._core_counts = lambda device: {"num_aicore": cores, "num_vectorcore": 2 * cores}
    return build


def _in_place(build, x, experts, weights, *rest):
    table = torch.ones(len(rest[0]) + 1, 4, dtype=torch.int64)
    return build.experts_at(x, experts, weights, table, rest[:4], "e2m1", *rest[4:])


def _one_held(build, x, experts, *rest):
    return build.mxfp4_experts(x, experts.masked_fill(experts > 0, len(rest[1])), *rest)


def _gathered(build, x, experts, weights, gate_up, *_):
    return build.gather_entries(torch.ones(len(gate_up), dtype=torch.int64), gate_up)


def _expanded(which, build, x, experts, weights, *stacks):
    codes, scales = stacks[which : which + 2]
    return build.cann.four_bit.expanded(torch.arange(len(codes)).int(), codes, scales, "e2m1", x.dtype)


def _added_up(build, rows, places, weights):
    return build.cann.experts._add_up(rows, places.long(), weights)


def lowered_calls(build):
    return [
        *CALLS,
        *[("mxfp4_experts", {"tokens": n, "inner": inner}) for n in (1, 8192) for inner in (192, 384)],
        *[("int4_experts", {"tokens": n, "inner": 128}) for n in (1, 8192)],
        ("mxfp4_experts", {"tokens": 1, "width": 8192, "inner": 4096}),  # the widest that a step's kernels take
        ("mxfp4_experts", {"tokens": 1, "inner": 192}, partial(_in_place, build)),
        ("mxfp4_experts", {"tokens": 1, "experts": 16, "inner": 192}, partial(_gathered, build)),
        ("packed_linear", {"lengths": FEW}),
        ("residual_mix", {"tokens": 1, "update": False}),
        *[
            ("glu", {"tokens": 1, "width": 384, "activation": x})
            for x in (("situ", 4.0, 25.0), ("sigmoid", None, None))
        ],
        ("kda_prefill_backward", {"lengths": [800, 192]}),
    ]


def _of_a_rank(ranks):
    """A K3 step's calls on one of so many ranks, and the parts of a prompt's experts."""
    experts, heads = {"experts": 16, "inner": 3072 // ranks}, 96 // ranks
    calls = {
        **{f"experts, {n} rows": ("mxfp4_experts", {"tokens": n, **experts}) for n in (1, 8, 16)},
        "expanding 16 gates and ups": ("mxfp4_experts", {"tokens": 1, **experts}, partial(_expanded, 0)),
        "expanding 16 downs": ("mxfp4_experts", {"tokens": 1, **experts}, partial(_expanded, 2)),
        "glu, 8192 pairs": ("glu", {"tokens": 8192, "width": experts["inner"]}),
    }
    for n in (1, 16):
        calls[f"glu, {n} rows"] = "glu", {"tokens": n, "width": 6144 // ranks}
        calls[f"kda_step, {n} rows"] = "kda_step", {"batch": n, "heads": heads, "pooled": True}
    calls["mla_decode, 1 rows"] = "mla_decode", {"batch": 1, "used": 4096, "paged": True, "heads": heads}
    return {f"{name}, 1/{ranks}": call for name, call in calls.items()}


# What the estimates rest on. These are counted for the A2 and the A3.
ESTIMATED = {name: call for ranks in SLICES for name, call in _of_a_rank(ranks).items()} | {
    **{f"residual_mix, {n} rows": ("residual_mix", {"tokens": n, "banked": 4}) for n in (1, 16)},  # the usual depth
    **{f"{name}, {n} rows": (name, {"tokens": n}) for name in ("route", "rms_norm") for n in (1, 16)},
    "summing 512 tokens": ("sum_rows", {"tokens": 512}, _added_up),
}
# The other kernels, for the A2 alone.
OTHERS = {
    "expanding a gate and up": ("mxfp4_experts", {"tokens": 1, "experts": 1, "top_k": 1}, partial(_expanded, 0)),
    "one whole expert of 16 held": ("mxfp4_experts", {"tokens": 1, "experts": 16}, _one_held),
    "experts in place": ("mxfp4_experts", {"tokens": 1, "experts": 16, "inner": 192}, _in_place),
    "gathering": ("mxfp4_experts", {"tokens": 1, "experts": 16, "inner": 192}, _gathered),
    **{f"INT4 experts, 1/{n}": ("int4_experts", {"tokens": 1, "experts": 8, "inner": 2048 // n}) for n in SLICES},
    "residual_mix, 8 banked": ("residual_mix", {"tokens": 1}),
    "INT8": ("packed_linear", {"lengths": 1, "coding": "int8", **BY_CHANNEL}),
    "MXFP8": ("packed_linear", {"lengths": 1, "coding": "e4m3"}),
    "grouped_outer": ("grouped_outer", {"lengths": [146] * 8}),
    **{name: (name, {"tokens": 640}) for name in ("gated_rms_norm", "rms_norm_backward", "glu_backward")},
    "residual_mix_backward": ("residual_mix_backward", {"tokens": 640}),
    **{name: (name, {"lengths": [512]}) for name in ("short_conv", "short_conv_backward")},
    **{name: (name, {"lengths": [256], "heads": 10}) for name in ("kda_prefill", "kda_prefill_backward")},
    "choose_tokens": ("choose_tokens", {"batch": 1, "queries": 1, "used": 30000, "paged": True}),
    **{
        name: (name, {"batch": 1, "queries": 1, "slots": 4096, "count": 2048, "heads": 96})
        for name in ("sparse_mla", "sparse_mla_backward")
    },
}
