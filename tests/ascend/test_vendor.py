"""The kernels built on torch_npu's operators: their values, their limits, and their calls at K3's sizes."""

import inspect
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from kimi_hf.ops.dispatch import TORCH_ONLY
from kimi_hf.ops.self_check.compare import check
from kimi_hf.ops.self_check.samples import Samples
from tests.ascend.documented import LIMITS, OPERATORS, bmm_to_float32
from tests.ascend.wheel import define_operators
from tests.ops.launches import import_build
from tests.ops.test_kernels import compare
from tests.support import error

SMALL_ATTENTION = {"heads": 2, "dim": 24, "value_dim": 16}
SMALL_ROUTER = {"tokens": 9, "width": 32}
INT8, INT4 = ({"coding": coding, "block": (1, 0), "scales": torch.float32} for coding in ("int8", "int4_rows"))
W4A8 = {**INT4, "repacked": True}
K25 = {"coding": "int4_rows", "scales": torch.bfloat16, "repacked": True}
FP8 = {"coding": "e4m3", "block": (16, 32), "scales": torch.float32}
SMALL_MATRIX = {"inputs": 128, "outputs": 48}
SMALL_EXPERTS = {"experts": 6, "top_k": 3, "width": 96, "inner": 64}
VALUES = [
    ("rms_norm", {"tokens": 5, "width": 96}),
    ("route", {**SMALL_ROUTER}),
    ("route", {**SMALL_ROUTER, "experts": 24, "choice": (3, 4, 2), "weighting": (False, True, 2.5)}),
    ("route", {**SMALL_ROUTER, "experts": 8, "choice": (3, 4, 4), "weighting": (False, False, 1.0)}),
    ("route", {**SMALL_ROUTER, "experts": 12, "choice": (1, 1, 1), "weighting": (True, True, 1.0)}),
    *[(name, {"tokens": n, "width": 16}) for name in ("sort_rows", "sum_rows") for n in (1, 65)],
    *[(name, {"tokens": n, **SMALL_EXPERTS}) for name in ("mxfp4_experts", "int4_experts") for n in (1, 65)],
    *[("grouped_linear", {"lengths": n, "inputs": 32, "outputs": 48}) for n in ([0, 1, 63, 0, 65, 0], [3])],
    *[
        ("packed_linear", {"lengths": lengths, "transposed": transposed, **kind, **SMALL_MATRIX})
        for lengths in (1, 65, [0, 1, 63, 0, 65, 0], [3])
        for kind in (INT8, INT4, W4A8, K25, FP8, {}, {"coding": "e4m3"}, {"coding": "int4", "scales": torch.float16})
        for transposed in (False, True)
    ],
    *[("packed_linear", {"lengths": n, **INT8, **SMALL_MATRIX, "block": (1, 32)}) for n in (9, [4, 5])],
    ("packed_linear", {"lengths": [4, 5], **INT8, **SMALL_MATRIX, "scales": torch.float16}),
    *[("attention", {"lengths": [0, 1, 63, 0, 65, 0], **SMALL_ATTENTION, "causal": c}) for c in (True, False)],
    ("attention", {"lengths": [0, 5, 0, 1, 9], "cached": [3, 2100, 4, 7, 0], **SMALL_ATTENTION}),
    ("attention", {"lengths": [5, 5], "heads": 1, "dim": 16, "value_dim": 24}),
    ("attention", {"lengths": [3] + [2] * 2050, **SMALL_ATTENTION}),
    *[("mla_decode", {"batch": 2, "used": n}) for n in (1, 127, 128, 129)],
    *[("mla_decode", {"batch": 2, "used": 131, "heads": 3, "tokens": n}) for n in (1, 8, 16)],
    *[("mla_decode", {"batch": 3, "used": 300, "heads": heads}) for heads in (1, 12, 128)],
    ("choose_tokens", {"batch": 2, "queries": 9, "used": 9, "count": 5}),
    ("choose_tokens", {"batch": 2, "queries": 3, "used": 40, "slots": 70, "count": 50, "heads": 64}),
]
BEYOND_LIMITS = [
    ("route", {**SMALL_ROUTER, "experts": 2049}),
    ("route", {**SMALL_ROUTER, "experts": 8, "choice": (2, 4, 2)}),
    ("route", {**SMALL_ROUTER, "experts": 65 * 4, "choice": (2, 65, 2)}),
    ("sort_rows", {"tokens": 1, "experts": 10241}),
    ("sum_rows", {"tokens": 1, "top_k": 513}),
    ("grouped_linear", {"lengths": [1] * 1025, "inputs": 4, "outputs": 4}),
    ("grouped_linear", {"lengths": [1, 1], "inputs": 65536, "outputs": 1}),
    ("packed_linear", {"lengths": 2, **INT8, **SMALL_MATRIX, "block": (32, 48)}),
    *[
        ("quantized_linear", {"lengths": [2], **SMALL_MATRIX, **change})
        for change in ({"lengths": [1] * 1025}, {"inputs": 18464}, {"outputs": 4}, {"coding": "e2m1"})
    ],
    ("attention", {"lengths": [2], "heads": 257}),
    ("attention", {"lengths": [2], "heads": 1, "dim": 776}),
    ("attention", {"lengths": [2], "cached": [2**20], "heads": 1, "dim": 1, "value_dim": 1}),
    *[
        ("mla_decode", {"batch": 1, "used": 50, **change})
        for change in ({"heads": 129}, {"tokens": 17}, {"rank": 256}, {"dim": 32}, {"slots": 128}, {"padded": True})
    ],
    ("mla_decode", {"batch": 1, "used": 2**18 + 1}),
    ("mla_decode", {"batch": 32, "used": 2**17}),
    *[
        ("choose_tokens", {"batch": 1, "queries": 1, "used": 5000, **change})
        for change in ({"heads": 65}, {"dim": 64}, {"count": 2049}, {"padded": True})
    ],
]
STEP, GMM, MATMUL = [1] * 16 + [0] * 880, "npu_grouped_matmul", "npu_weight_quant_batchmatmul"
# With the operators that each must call.
K3 = [
    *[("rms_norm", {"tokens": 8192, "width": width}, {"npu_rms_norm"}) for width in (512, 1024, 1536, 3584, 7168)],
    *[("route", {"tokens": tokens}, {"npu_moe_gating_top_k"}) for tokens in (1, 256)],
    *[("sort_rows", {"tokens": tokens}, {"npu_moe_init_routing_v2"}) for tokens in (1, 8192)],
    *[("sum_rows", {"tokens": tokens}, {"npu_moe_token_unpermute"}) for tokens in (1, 8192)],
    *[(name, {"tokens": 1}, {GMM}) for name in ("mxfp4_experts", "int4_experts")],
    ("grouped_linear", {"lengths": [2] * 896, "inputs": 3584, "outputs": 6144}, {GMM}),
    *[
        ("packed_linear", {"lengths": lengths, **kind, "inputs": inputs, "outputs": outputs}, {operator})
        for lengths, kind, inputs, outputs, operator in (
            ([2] * 896, W4A8, 3584, 6144, GMM),
            ([2] * 896, W4A8, 3072, 3584, GMM),
            ([2] * 384, K25, 7168, 4096, GMM),
            ([2] * 896, INT8, 3584, 6144, GMM),
            (1, W4A8, 7168, 6144, MATMUL),
            (8192, W4A8, 6144, 7168, MATMUL),
            (1, INT8, 7168, 33792, MATMUL),
            (8192, INT8, 33792, 7168, MATMUL),
            (1, {**INT8, "block": (1, 128)}, 7168, 12288, MATMUL),
        )
    ],
    ("packed_linear", {"lengths": STEP, **W4A8, "transposed": True}, {GMM}),
    ("quantized_linear", {"lengths": STEP, "repacked": True}, {"npu_dynamic_quant", "npu_format_cast", GMM}),
    ("quantized_linear", {"lengths": STEP, "coding": "e2m1"}, {"npu_dynamic_mx_quant", "npu_format_cast", GMM}),
    ("quantized_linear", {"lengths": STEP, "coding": "int8"}, {"npu_dynamic_quant", GMM}),
    ("quantized_linear", {"lengths": 1, "coding": "int8"}, {"npu_dynamic_quant", "npu_quant_matmul"}),
    *[
        ("attention", sizes, {"npu_fusion_attention"})
        for sizes in (
            {"lengths": [2000, 48]},
            {"lengths": [512], "cached": [2048]},
            {"lengths": [4096, 1024], "heads": 12, "dim": 128, "causal": False},
        )
    ],
    *[("mla_decode", {"batch": n, "used": 32769 // n}, {"npu_fused_infer_attention_score_v2"}) for n in (1, 32)],
    *[("choose_tokens", {"batch": 1, "queries": n, "used": 32768}, {"npu_lightning_indexer"}) for n in (1, 256)],
]


def cases(table):
    return [pytest.param(*case, id=f"{case[0]}-{index}") for index, case in enumerate(table)]


def shapes(name, sizes, dtype=torch.bfloat16):
    """Arguments that take no memory."""
    return getattr(Samples("meta", dtype), name)(**sizes)


def on_chip(monkeypatch, chip):
    monkeypatch.setattr(torch, "npu", SimpleNamespace(get_device_name=lambda device: chip), raising=False)


@pytest.fixture(scope="module")
def vendor():
    if hasattr(torch, "npu"):
        pytest.skip("torch_npu's real operators are loaded; `pytest -m npu` tests those")
    return import_build("cann").vendor


@pytest.fixture
def as_documented(monkeypatch):
    for name, operator in OPERATORS.items():
        monkeypatch.setattr(torch.ops.npu, name, operator, raising=False)


@pytest.mark.parametrize(("name", "sizes"), cases(VALUES))
def test_values(name, sizes, vendor, as_documented):
    halves = dict.fromkeys(("mla_decode", "choose_tokens"), torch.float16)
    halves |= dict.fromkeys(("packed_linear", "sum_rows"), torch.bfloat16)
    compare(name, sizes, vendor, "cpu", halves.get(name, torch.float32))


def test_a_prompts_experts_are_expanded_once_each_in_bounded_waves(vendor, as_documented, monkeypatch):
    products, waves = sys.modules[vendor.packed_linear.__module__], []
    expanded = products._expanded
    monkeypatch.setattr(products, "WEIGHTS_AT_ONCE", 2 * 4 * 128 * 48)
    monkeypatch.setattr(products, "_expanded", lambda codes, *rest: waves.append(len(codes)) or expanded(codes, *rest))
    compare("packed_linear", {"lengths": [30, 0, 1, 40, 0, 0, 5, 9], **SMALL_MATRIX}, vendor, "cpu", torch.float32)
    assert waves == [2, 2, 1]


def weights_passed(vendor, arguments, monkeypatch):
    passed = []

    def watched(x, weight, **options):
        passed.append((len(x[0]), weight[0].data_ptr()))
        return OPERATORS[GMM](x, weight, **options)

    monkeypatch.setattr(torch.ops.npu, GMM, watched)
    vendor.packed_linear(*arguments)
    return passed


@pytest.mark.parametrize("kind", [INT8, W4A8, K25])
def test_integer_weights_are_read_where_they_lie_with_each_row_once(kind, vendor, as_documented, monkeypatch):
    arguments = Samples("cpu", torch.bfloat16).packed_linear([3, 4], **kind, **SMALL_MATRIX)
    assert weights_passed(vendor, arguments, monkeypatch) == [(7, arguments[1].data_ptr())]


def verdict_on(name, form, vendor):
    reference = inspect.unwrap(getattr(TORCH_ONLY, name))
    return check(reference, {"torch_npu": getattr(vendor, name)}, torch.device("cpu"), torch.bfloat16, form)[0]


@pytest.mark.parametrize("form", [W4A8, K25, {**W4A8, "grouped": False}])
def test_the_self_check_catches_a_slice_of_int4_weights(form, vendor, as_documented, monkeypatch):
    assert verdict_on("packed_linear", form | SMALL_MATRIX, vendor).status == "passed"
    products = sys.modules[vendor.packed_linear.__module__]
    monkeypatch.setattr(products, "_as_words", lambda codes: codes.mT.view(torch.int32))
    verdict = verdict_on("packed_linear", form | SMALL_MATRIX, vendor)
    assert (verdict.status, verdict.reason[:18]) == ("failed", "its relative error")


@pytest.mark.parametrize(
    ("chip", "form"),
    [
        *[
            ("Ascend910B3", {"coding": x, "grouped": grouped})
            for x in ("int8", "int4_rows")
            for grouped in (True, False)
        ],
        ("Ascend910B3", {"repacked": True}),
        ("Ascend950PR", {"coding": "e2m1"}),
    ],
)
def test_products_of_rounded_inputs_match_their_own_reference(chip, form, vendor, as_documented, monkeypatch):
    on_chip(monkeypatch, chip)
    verdict = verdict_on("quantized_linear", form | SMALL_MATRIX, vendor)
    assert verdict.status == "passed", verdict.reason
    x, codes, scales, _, ends, coding = arguments = Samples("cpu", torch.bfloat16).quantized_linear([9, 9], **form)
    exact = TORCH_ONLY.packed_linear(
        x.float(), codes, scales, ends, coding, [1, 32 if coding == "e2m1" else 3072], False
    )
    out = vendor.quantized_linear(*arguments)
    assert 2 * error(out, TORCH_ONLY.quantized_linear(x.float(), *arguments[1:])) < error(out, exact) < 0.05


def test_decoding_reads_the_cache_where_it_lies_or_not_at_all(vendor, as_documented, monkeypatch):
    arguments, places = Samples("cpu", torch.float16).mla_decode(batch=2, used=200, heads=3), []
    name = "npu_fused_infer_attention_score_v2"

    def watched(q, key, value, **options):
        places.extend(x.data_ptr() for x in (key, options["key_rope"]))
        return OPERATORS[name](q, key, value, **options)

    monkeypatch.setattr(torch.ops.npu, name, watched)
    vendor.mla_decode(*arguments)
    assert places == [x.data_ptr() for x in arguments[2:4]]
    with pytest.raises(NotImplementedError, match="whole pages"):
        vendor.mla_decode(*arguments[:2], arguments[2].contiguous(), *arguments[3:])


@pytest.mark.parametrize(
    "sizes",
    [
        {"batch": 1, "used": 17},
        {"batch": 3, "used": 130, "padded": True},
        {"batch": 2, "used": 65, "slots": 333, "padded": True, "tokens": 3},
        {"batch": 1, "used": 9, "slots": 40, "tokens": 8},
    ],
)
def test_padded_and_static_caches_are_read_in_place_by_products(sizes, vendor):
    with torch.library._scoped_library("aten", "IMPL") as aten:
        aten.impl("bmm.dtype", bmm_to_float32, "CPU")
        sizes = sizes | {"heads": 3, "rank": 48, "dim": 16}
        compare("mla_decode", sizes, SimpleNamespace(**vendor.fallbacks), "cpu", torch.bfloat16)


@pytest.mark.parametrize(("name", "sizes"), cases(BEYOND_LIMITS))
def test_calls_beyond_the_documented_limits_are_declined(name, sizes, vendor, as_documented, monkeypatch):
    on_chip(monkeypatch, "Ascend910B3")
    with pytest.raises(NotImplementedError, match="the kernel needs"):
        getattr(vendor, name)(*shapes(name, sizes))


def test_types_beyond_the_documented_limits_are_declined(vendor, as_documented):
    with pytest.raises(NotImplementedError, match="one type"):
        vendor.rms_norm(torch.ones(2, 8, dtype=torch.bfloat16), torch.ones(8), 1e-5)
    with pytest.raises(NotImplementedError, match="one type"):
        vendor.mla_decode(*shapes("mla_decode", {"batch": 1, "used": 5}, torch.float32))
    for name, sizes in (("sum_rows", {"tokens": 1}), ("quantized_linear", {"lengths": [2]})):
        with pytest.raises(NotImplementedError, match="bfloat16"):
            getattr(vendor, name)(*shapes(name, sizes, torch.float16))


def test_signatures_are_the_references_and_every_call_is_tested(vendor):
    for name in vendor.__all__:
        kernel, reference = (list(inspect.signature(getattr(ops, name)).parameters) for ops in (vendor, TORCH_ONLY))
        assert kernel == reference
    assert set(vendor.__all__) == {name for name, _ in VALUES} | {"quantized_linear"} == {name for name, *_ in K3}
    source = "".join(path.read_text() for path in Path(vendor.__file__).parent.glob("*.py"))
    assert set(re.findall(r"ops\.npu\.(\w+)", source)) == set(OPERATORS) == set().union(*(row[2] for row in K3))


@pytest.fixture(scope="module")
def real_operators(vendor):
    libraries = define_operators()
    yield {name: getattr(torch.ops.npu, name) for name in OPERATORS}
    del libraries


@pytest.mark.parametrize(("name", "sizes", "operators"), cases(K3))
def test_calls_at_real_sizes_meet_the_wheels_schemas_and_limits(
    name, sizes, operators, vendor, real_operators, monkeypatch
):
    called = set()

    def checked(operator):
        def call(*args, **kwargs):
            called.add(operator)
            LIMITS[operator](*args, **kwargs)
            if operator == "npu_format_cast":  # the wheel has its schema, but no shape function
                torch._C._check_schema_allow_fake_script_object(
                    real_operators[operator].default._schema, *args, **kwargs
                )
                return args[0]
            return real_operators[operator](*args, **kwargs)

        return call

    for operator in real_operators:
        monkeypatch.setattr(torch.ops.npu, operator, checked(operator))
    on_chip(monkeypatch, "Ascend950PR" if sizes.get("coding") == "e2m1" else "Ascend910B3")
    arguments = shapes(name, sizes)
    outputs = getattr(vendor, name)(*arguments)
    if name.endswith("_linear"):  # their references read the groups' ends
        width = sizes.get("inputs", 3072) if sizes.get("transposed") else sizes.get("outputs", 3584)
        expected = arguments[0].new_empty(len(arguments[0]), width)
    else:
        expected = arguments[0] if name.endswith("_experts") else getattr(TORCH_ONLY, name)(*arguments)
    assert called == operators
    assert [(x.shape, x.dtype) for x in tree_leaves(outputs)] == [(x.shape, x.dtype) for x in tree_leaves(expected)]


def test_the_documented_operators_take_the_wheels_arguments(real_operators):
    for name, operator in real_operators.items():
        real = {argument.name: (place, argument) for place, argument in enumerate(operator.default._schema.arguments)}
        for place, parameter in enumerate(inspect.signature(LIMITS[name]).parameters.values()):
            real_place, argument = real[parameter.name]
            assert parameter.kind is parameter.KEYWORD_ONLY or place == real_place
            assert parameter.default is parameter.empty or parameter.default == argument.default_value
