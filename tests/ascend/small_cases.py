"""The self-check's own cases, with their lengths kept and their widths cut to what an interpreter can run."""

from kimi_hf.ops.self_check.cases import CASES

_NARROW = {
    "rms_norm": {"width": 32},
    "gated_rms_norm": {"heads": 1, "dim": 16},
    "residual_mix": {"width": 32, "banked": 1},
    "glu": {"width": 32},
    "route": {"width": 16, "experts": 8, "choice": (2, 1, 1)},
    "mxfp4_experts": {"width": 32, "inner": 32},
    "int4_experts": {"width": 32, "inner": 32},
    "packed_linear": {"inputs": 64, "outputs": 16},
    "quantized_linear": {"inputs": 64, "outputs": 16},
    "sort_rows": {"width": 16, "experts": 20, "top_k": 2},
    "sum_rows": {"width": 16, "experts": 20, "top_k": 2},
    "linear_sum": {"inputs": 16, "outputs": 16},
    "grouped_outer": {"inputs": 16, "outputs": 16},
    "grouped_linear": {"inputs": 16, "outputs": 16},
    "short_conv": {"width": 16},
    "kda_prefill": {"heads": 1, "dim": 16},
    "kda_step": {"heads": 1, "dim": 16},
    "attention": {"heads": 2, "dim": 24, "value_dim": 16},
    "mla_decode": {"heads": 3, "rank": 32, "dim": 16},
    "choose_tokens": {"heads": 3, "dim": 16},
    "sparse_mla": {"heads": 3, "rank": 32, "dim": 16},
}
SMALL_CASES = {
    name: [case | _NARROW[name.removesuffix("_backward")] for case in cases] for name, cases in CASES.items()
}
for case in SMALL_CASES["kda_prefill_backward"]:
    case["heads"] = 3  # with one, the gradient of `a_log` is a single sum, which may cancel
for case in SMALL_CASES["mla_decode"][:2]:
    case["used"] = 40
for name in ("choose_tokens", "sparse_mla", "sparse_mla_backward"):
    for case in SMALL_CASES[name][:2]:
        case |= {"queries": min(case["queries"], 3), "count": 9, "used" if name == "choose_tokens" else "slots": 40}
