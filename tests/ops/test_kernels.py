"""Each kernel against its reference. They are called directly, so nothing can fall back."""

import cProfile
import inspect

import pytest
import torch
from torch.utils._pytree import tree_map_only

from kimi_hf.ops.dispatch import TORCH_ONLY, WITH_KERNELS
from kimi_hf.ops.kernel_loader import own_kernel_repo, require_build
from kimi_hf.ops.self_check.compare import fenced, results, widened
from kimi_hf.ops.self_check.samples import Samples
from tests.support import error

FLOAT32_TOLERANCE = 2e-5
LENGTHS = [1, 63, 64, 65]
RAGGED = [1, 63, 0, 65, 2]
SMALL_KDA = {"heads": 3, "dim": 32}
SMALL_EXPERTS = {"experts": 6, "top_k": 3, "width": 96, "inner": 64}
SMALL_MLA = {"heads": 3, "rank": 48, "dim": 16}
CODINGS = [
    {},
    {"coding": "int4", "scales": torch.float16},
    {"coding": "int4_rows", "block": (1, 0), "scales": torch.float32},
    {"coding": "int4_rows", "block": (1, 16), "scales": torch.float32},
    {"coding": "int8", "block": (1, 0), "scales": torch.float32},
    {"coding": "e4m3"},
    {"coding": "e4m3", "block": (64, 64), "scales": torch.float32},
]
CUDA_ONLY = {"linear_sum"}
SMALL_MATRIX = {"inputs": 160, "outputs": 72}

SMALL = [
    *[("rms_norm", {"tokens": n, "width": 96}) for n in LENGTHS],
    *[("gated_rms_norm", {"tokens": n, "heads": 3, "dim": 24}) for n in LENGTHS],
    *[("residual_mix", {"tokens": n, "banked": 2, "width": 96}) for n in LENGTHS],
    *[("residual_mix", {"tokens": 3, "banked": n, "update": n % 2 == 0, "width": 100}) for n in (0, 1, 5, 8)],
    *[("glu", {"tokens": n, "width": 96}) for n in LENGTHS],
    *[("glu", {"tokens": 2, "width": 2100, "activation": a}) for a in (("situ", 4.0, None), ("silu", None, None))],
    *[(name, {"tokens": 3, "width": 40, "activation": ("sigmoid", None, None)}) for name in ("glu", "glu_backward")],
    *[("route", {"tokens": n, "experts": 12, "width": 32, "choice": (3, 1, 1)}) for n in LENGTHS],
    ("route", {"tokens": 3, "width": 64}),
    ("route", {"tokens": 9, "experts": 24, "width": 32, "choice": (3, 4, 2), "weighting": (False, True, 2.5)}),
    ("route", {"tokens": 9, "experts": 12, "width": 32, "choice": (1, 1, 1), "weighting": (True, True, 1.0)}),
    *[("mxfp4_experts", {"tokens": n, **SMALL_EXPERTS}) for n in LENGTHS],
    ("mxfp4_experts", {"tokens": 5, **SMALL_EXPERTS, "experts": 40, "activation": ("silu", None, None)}),
    ("mxfp4_experts", {"tokens": 150, **SMALL_EXPERTS, "top_k": 1, "among": 1}),
    ("mxfp4_experts", {"tokens": 2, "experts": 2, "top_k": 1, "width": 512, "inner": 256}),
    *[("int4_experts", {"tokens": n, **SMALL_EXPERTS}) for n in (1, 65)],
    *[
        ("packed_linear", {"lengths": lengths, "transposed": transposed, **SMALL_MATRIX, **coding})
        for coding in CODINGS
        for lengths, transposed in (([1, 0, 65], False), ([0, 17], True), (3, False))
    ],
    *[("grouped_linear", {"lengths": n, "inputs": 40, "outputs": 4}) for n in (RAGGED, [0, 300, 0], [0] * 9 + [1])],
    ("grouped_linear", {"lengths": RAGGED, "inputs": 4, "outputs": 72}),
    *[("grouped_outer", {"lengths": RAGGED, "inputs": i, "outputs": o}) for i, o in ((4, 136), (136, 24))],
    *[("short_conv", {"lengths": [n], "width": 96, "resumed": n > 63}) for n in LENGTHS],
    *[("short_conv", {"lengths": [*RAGGED, 130], "width": 40, "resumed": resumed}) for resumed in (False, True)],
    *[("kda_prefill", {"lengths": [n], **SMALL_KDA, "resumed": n > 63}) for n in LENGTHS],
    ("kda_prefill", {"lengths": RAGGED, **SMALL_KDA}),
    ("kda_prefill", {"lengths": RAGGED, **SMALL_KDA, "saturated": True}),
    ("kda_prefill", {"lengths": [35, 2], "heads": 1, "dim": 24, "lower_bound": None}),
    ("kda_prefill", {"lengths": [35], "heads": 1, "dim": 32, "lower_bound": -9.0, "saturated": True}),
    ("kda_prefill", {"lengths": [40], "heads": 1}),
    ("kda_step", {"batch": 1, "heads": 2}),
    ("kda_step", {"batch": 2, "heads": 2, "dim": 16, "pooled": True}),
    ("kda_step", {"batch": 2, "heads": 1, "dim": 16, "tokens": 3, "padded": True, "pooled": True}),
    ("mla_decode", {"batch": 1, "used": 130, "paged": True, **SMALL_MLA}),
    ("mla_decode", {"batch": 3, "used": 300, "paged": True, **SMALL_MLA}),
    ("mla_decode", {"batch": 2, "used": 131, "paged": True, "padded": True, "tokens": 12, **SMALL_MLA}),
    ("choose_tokens", {"batch": 2, "queries": 3, "used": 200, "count": 16, "heads": 2, "dim": 16, "paged": True}),
    ("mxfp4_experts", {"tokens": 1, "experts": 3, "top_k": 2, "width": 544, "inner": 192}),  # a slice
    ("mxfp4_experts", {"tokens": 3, "experts": 3, "top_k": 2, "width": 128, "inner": 192}),
    ("mxfp4_experts", {"tokens": 1, "experts": 2, "top_k": 1, "width": 32, "inner": 544}),  # too wide for one
    *[("packed_linear", {"lengths": n, **SMALL_MATRIX, **CODINGS[index]}) for index in (2, 4) for n in (1, 17)],
    ("route", {"tokens": 1, "experts": 40, "width": 300, "choice": (5, 1, 1)}),
    *[
        ("linear_sum", {"rows": n, "outputs": 70, "inputs": 300, "more": more})
        for n in (1, 3)
        for more in ((), (24, 8))
    ],
    ("kda_step", {"batch": 1, "heads": 1, "dim": 40, "tokens": 6}),
    ("kda_step", {"batch": 2, "heads": 2, "dim": 16, "tokens": 3, "padded": True}),
    ("mla_decode", {"batch": 1, "used": 35, "tokens": 8, **SMALL_MLA}),  # the block straddles two runs
    ("mla_decode", {"batch": 2, "used": 5, "slots": 40, "padded": True, "tokens": 4, **SMALL_MLA}),
    ("kda_step", {"batch": 3, **SMALL_KDA, "padded": True, "saturated": True}),
    ("kda_step", {"batch": 2, "heads": 3, "dim": 40, "lower_bound": None}),
    *[("mla_decode", {"batch": 2, "used": n, **SMALL_MLA}) for n in LENGTHS],
    ("mla_decode", {"batch": 3, "used": 200, "slots": 333, "padded": True, **SMALL_MLA, "heads": 35}),
    ("mla_decode", {"batch": 2, "used": 70, "heads": 3, "rank": 22, "dim": 6}),  # rows of no multiple of 16 bytes
    ("mla_decode", {"batch": 1, "used": 2100, "heads": 1, "rank": 16, "dim": 16}),  # several tiles to a run
    ("mla_decode", {"batch": 7, "used": 100, "slots": 120, **SMALL_MLA, "heads": 97}),  # runs that cross rows
    ("choose_tokens", {"batch": 2, "queries": 3, "used": 65, "count": 9, "heads": 5, "dim": 24}),
    ("choose_tokens", {"batch": 3, "queries": 2, "used": 65, "count": 40, "padded": True, "heads": 5, "dim": 24}),
    ("choose_tokens", {"batch": 2, "queries": 1, "used": 530, "slots": 700, "count": 200, "heads": 35, "dim": 16}),
    ("choose_tokens", {"batch": 2, "queries": 6, "used": 2051, "count": 3, "padded": True, "heads": 32, "dim": 16}),
    ("sparse_mla", {"batch": 2, "queries": 2, "slots": 90, "count": 65, **SMALL_MLA, "heads": 35}),
    ("sparse_mla", {"batch": 1, "queries": 1, "slots": 9, "count": 5, **SMALL_MLA, "rank": 136}),
    ("sparse_mla_backward", {"batch": 2, "queries": 2, "slots": 20, "count": 65, **SMALL_MLA, "heads": 35}),
    ("sparse_mla_backward", {"batch": 1, "queries": 3, "slots": 9, "count": 5, **SMALL_MLA, "rank": 136}),
    *[("rms_norm_backward", {"tokens": n, "width": 300}) for n in (1, 65)],
    *[("gated_rms_norm_backward", {"tokens": n, "heads": 3, "dim": 24}) for n in (1, 65)],
    *[("residual_mix_backward", {"tokens": 17, "banked": n, "update": n % 2 == 0, "width": 300}) for n in (0, 1, 8)],
    *[
        ("glu_backward", {"tokens": 2, "width": 2100, "activation": a})
        for a in (("situ", 4.0, 25.0), ("silu", None, None))
    ],
    *[("short_conv_backward", {"lengths": n, "width": 40}) for n in ([*RAGGED, 130], [1], [64])],
]
K3 = [
    *[
        ("int4_experts", {"tokens": n, "experts": 32, "scales": s})
        for n in (1, 65, 700)
        for s in (torch.float16, torch.bfloat16)
    ],
    *[
        ("packed_linear", {"lengths": lengths, "transposed": transposed, **coding})
        for coding in CODINGS
        for lengths, transposed in (([1, 0, 3], False), ([700, 0, 65], False), ([700, 0, 65], True), (65, False))
    ],
    *[(name, {"lengths": [700, 0, 65], "outputs": 16}) for name in ("grouped_linear", "grouped_outer")],
    *[(f"{name}_backward", {"tokens": 65}) for name in ("rms_norm", "gated_rms_norm", "residual_mix", "glu")],
    ("short_conv_backward", {"lengths": [*RAGGED, 700]}),
    *[("choose_tokens", {"batch": 2, "queries": n, "used": 9000, "slots": 9999}) for n in (1, 65)],
    ("choose_tokens", {"batch": 1, "queries": 5, "used": 140_001, "padded": True}),
    *[("sparse_mla", {"batch": 2, "queries": n, "slots": 9000, "count": 2048}) for n in (1, 65)],
    ("sparse_mla", {"batch": 3, "queries": 1, "slots": 513, "count": 513, "heads": 64, "rank": 1024}),
    *[("sparse_mla_backward", {"batch": 2, "queries": n, "slots": 9000, "count": 2048, "heads": 96}) for n in (1, 65)],
    ("rms_norm", {"tokens": 65}),
    ("gated_rms_norm", {"tokens": 65}),
    *[("residual_mix", {"tokens": n}) for n in (1, 650)],
    ("glu", {"tokens": 65}),
    ("route", {"tokens": 65}),
    *[("mxfp4_experts", {"tokens": n, "experts": 32}) for n in (1, 5, 40, 63, 64, 65, 700)],
    *[("mxfp4_experts", {"tokens": n, "experts": 32, "among": 16}) for n in (257, 300, 350, 700)],  # each last tile
    ("short_conv", {"lengths": [*RAGGED, 700]}),
    *[("kda_prefill", {"lengths": [*RAGGED, 64, 700], "saturated": saturated}) for saturated in (False, True)],
    ("kda_prefill", {"lengths": RAGGED, "lower_bound": None}),
    *[("kda_step", {"batch": n, "padded": n > 1}) for n in (1, 5)],
    ("kda_step", {"batch": 1, "tokens": 8}),
    ("mla_decode", {"batch": 1, "used": 1027, "slots": 4000, "tokens": 8}),
    *[("mla_decode", {"batch": 1, "used": 9000, "heads": heads}) for heads in (6, 64, 96)],
    ("mla_decode", {"batch": 32, "used": 4097}),
    ("mla_decode", {"batch": 5, "used": 1025, "slots": 4000, "padded": True}),
]


def cases(table):
    return [
        pytest.param(*case, id=f"{case[0]}-{'-'.join(map(str, case[1].values()))}".replace(" ", "")) for case in table
    ]


def compare(name, sizes, build, device, dtype):
    torch.manual_seed(0)
    arguments = getattr(Samples(device, dtype), name)(**sizes)
    reference = getattr(TORCH_ONLY, name)
    wide = tree_map_only(torch.Tensor, widened, arguments)
    runs = (getattr(build, name), arguments), (reference, arguments), (reference, wide)
    outputs = [
        results(name, run, tree_map_only(torch.Tensor, lambda x: fenced(x, device), given)) for run, given in runs
    ]
    for actual, same_dtype, exact in zip(*outputs, strict=True):
        assert actual.dtype == same_dtype.dtype
        if name == "kda_prefill" and actual.dtype != dtype:  # the state: as good as an output in the inputs' type
            assert error(actual, exact) <= 2 * error(exact.to(dtype), exact)
        else:
            assert error(actual, exact) <= max(FLOAT32_TOLERANCE, 2 * error(same_dtype, exact))


@pytest.fixture(params=["cuda", "cann"])
def build(request, device, monkeypatch):
    """In the interpreter, both builds: their tiles and primitives differ."""
    if device == "cuda" and request.param == "cann":
        pytest.skip("the Ascend build runs in the interpreter only")
    monkeypatch.setenv("KIMI_HF_KERNELS", str(own_kernel_repo() / "build" / f"torch-{request.param}"))
    return require_build()


@pytest.mark.parametrize(("name", "sizes"), cases(SMALL))
def test_float32(name, sizes, build, device):
    if name in CUDA_ONLY and name not in build.__all__:
        pytest.skip("Ascend has the vendor's product for this")
    compare(name, sizes, build, device, torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "sizes"), cases(SMALL + K3))
def test_bfloat16_error_is_at_most_twice_the_torch_paths(name, sizes):
    compare(name, sizes, require_build(), "cuda", torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("mla_decode", {"batch": 1, "used": 9000}),
        ("mxfp4_experts", {"tokens": 700, "experts": 32}),
        ("packed_linear", {"lengths": [700, 0, 65], "transposed": True}),
    ],
)
def test_the_tiles_for_other_gpus_than_hopper(name, sizes, monkeypatch):
    monkeypatch.setattr(require_build().backend.target, "_is_hopper", lambda: False)
    compare(name, sizes, require_build(), "cuda", torch.bfloat16)


@pytest.mark.gpu
def test_a_pipeline_too_long_for_shared_memory_is_shortened(monkeypatch):
    build, stages = require_build(), []
    tiles, launch = build.backend.target.grouped_tiles, build.common.launch.launch

    def again(*arguments, **constants):
        stages.append(constants["STAGES"])
        launch(*arguments, **constants)

    monkeypatch.setattr(
        build.backend.target, "grouped_tiles", lambda *sizes: tiles(*sizes) | {"STAGES": 14}
    )  # of 20 KB
    monkeypatch.setattr(build.common.launch, "launch", again)
    compare("grouped_linear", {"lengths": [700, 0, 65], "outputs": 16}, build, "cuda", torch.bfloat16)
    assert stages[0] == 13


@pytest.mark.parametrize("weighting", [(False, True, 2.5), (True, False, 1.0)])
def test_gradients_pass_through_the_routing_kernel(weighting, device, kernels_run):
    x, weight, *rest = Samples(device, torch.float32).route(9, 12, 32, (3, 4, 2), weighting)
    leaves, shares = (x.requires_grad_(), weight.requires_grad_()), torch.randn(2, 9, 12, device=device)

    def gradients(operators):
        logits, experts, weights = operators.route(x, weight, *rest)
        loss = (logits * shares[0]).mean() + (weights * shares[1].gather(1, experts.long())).sum()
        return torch.autograd.grad(loss, leaves)

    for actual, exact in zip(gradients(WITH_KERNELS), gradients(TORCH_ONLY), strict=True):
        assert error(actual, exact) < FLOAT32_TOLERANCE
    assert kernels_run == {"route"}


def test_dispatch_does_no_work_for_each_document(device, monkeypatch):
    build = require_build()
    monkeypatch.setattr(build, "short_conv", lambda x, *_: x.clone())
    monkeypatch.setattr(build, "short_conv_backward", lambda grad, x, weight, *_: [grad, weight])

    def python_calls(documents):
        x, *rest = Samples(device, torch.float32).short_conv([1] * documents, 8)
        with cProfile.Profile() as profile:
            WITH_KERNELS.short_conv(x.requires_grad_(), *rest).sum().backward()
        assert x.grad.eq(1).all()
        return sum(entry.callcount for entry in profile.getstats())

    _, few, many = map(python_calls, (2, 2, 500))
    assert many < few + 100


def test_signatures_are_the_references(build):
    for name in build.__all__:
        kernel, reference = (list(inspect.signature(getattr(ops, name)).parameters) for ops in (build, TORCH_ONLY))
        assert kernel == reference
    assert {name for name, _ in SMALL} - set(build.__all__) == (CUDA_ONLY if "cann" in build.__file__ else set())
    assert set(build.__all__) <= {name for name, _ in SMALL} | {"kda_prefill_backward"}  # which tests/ascend has


@pytest.mark.parametrize("tokens", [1, 5, 150])
def test_a_choice_beyond_the_experts_adds_nothing(tokens, device):
    torch.manual_seed(0)
    x, experts, weights, *rest = Samples(device, torch.float32).mxfp4_experts(tokens, 3, 3, 256, 128)
    absent = experts == 1
    actual = require_build().mxfp4_experts(x, experts.masked_fill(absent, 3), weights, *rest)
    assert error(actual, TORCH_ONLY.mxfp4_experts(x, experts, weights * ~absent, *rest)) < FLOAT32_TOLERANCE


@pytest.mark.parametrize("slots", [3, 30, 500])
def test_of_equal_scores_the_first_slots_are_chosen(slots, build, device):
    q, weights = torch.ones(1, 1, 1, 16, device=device), torch.ones(1, 1, 1, device=device)
    keys = torch.zeros(1, slots, 16, device=device)
    keys[0, -1] = 1
    for operators in (build, TORCH_ONLY):
        chosen = operators.choose_tokens(q, weights, keys, None, None, 4, None)
        assert sorted(chosen.flatten().tolist()) == [0, 1, 2, slots - 1][:slots]
