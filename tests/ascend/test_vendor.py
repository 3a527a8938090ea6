"""The kernels built on torch_npu's operators: their values, their limits, and their calls at K3's sizes."""

import inspect

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from kimi_hf.ops.check_cases import CASES
from kimi_hf.ops.operators import TORCH_ONLY
from kimi_hf.ops.packed_products import packed_linear
from kimi_hf.ops.samples import Samples
from kimi_hf.ops.self_check import check
from tests.ascend.documented import LIMITS, OPERATORS
from tests.ascend.wheel import define_operators
from tests.kernels.launches import import_build
from tests.kernels.test_kernels import compare

SMALL_ATTENTION = {"heads": 2, "dim": 24, "value_dim": 16}
SMALL_ROUTER = {"tokens": 9, "width": 32}
INT8, INT4 = ({"coding": coding, "block": (1, 0), "scales": torch.float32} for coding in ("int8", "int4_rows"))
SMALL_MATRIX = {"inputs": 80, "outputs": 48}
VALUES = [
    ("rms_norm", {"tokens": 5, "width": 96}),
    ("route", {**SMALL_ROUTER}),
    ("route", {**SMALL_ROUTER, "experts": 24, "choice": (3, 4, 2), "weighting": (False, True, 2.5)}),
    ("route", {**SMALL_ROUTER, "experts": 8, "choice": (3, 4, 4), "weighting": (False, False, 1.0)}),
    ("route", {**SMALL_ROUTER, "experts": 12, "choice": (1, 1, 1), "weighting": (True, True, 1.0)}),
    *[("grouped_linear", {"lengths": n, "inputs": 32, "outputs": 48}) for n in ([0, 1, 63, 0, 65, 0], [3])],
    *[
        ("packed_linear", {"lengths": lengths, "transposed": transposed, **kind, **SMALL_MATRIX})
        for lengths in (1, 65, [0, 1, 63, 0, 65, 0], [3])
        for kind in (INT8, INT4)
        for transposed in (False, True)
    ],
    *[  # more rows than one call takes, with a group on either side of the cut
        ("packed_linear", {"lengths": [5, 0, 16400, 7], "transposed": transposed, **INT4, "inputs": 8, "outputs": 4})
        for transposed in (False, True)
    ],
    ("packed_linear", {"lengths": 9, **INT8, **SMALL_MATRIX, "block": (1, 32)}),
    ("packed_linear", {"lengths": [4, 5], **INT8, **SMALL_MATRIX, "scales": torch.float16}),
    *[("attention", {"lengths": [0, 1, 63, 0, 65, 0], **SMALL_ATTENTION, "causal": c}) for c in (True, False)],
    ("attention", {"lengths": [0, 5, 0, 1, 9], "cached": [3, 2100, 4, 7, 0], **SMALL_ATTENTION}),
    ("attention", {"lengths": [5, 5], "heads": 1, "dim": 16, "value_dim": 24}),
    ("attention", {"lengths": [3] + [2] * 2050, **SMALL_ATTENTION}),
    *[("mla_decode", {"batch": 2, "used": n}) for n in (1, 127, 128, 129)],
    *[("mla_decode", {"batch": 2, "used": 131, "padded": True, "heads": 3, "tokens": n}) for n in (1, 8, 16)],
    *[("mla_decode", {"batch": 3, "used": 300, "padded": True, "heads": heads}) for heads in (1, 12, 128)],
]
BEYOND_LIMITS = [
    ("route", {**SMALL_ROUTER, "experts": 2049}),
    ("route", {**SMALL_ROUTER, "experts": 8, "choice": (2, 4, 2)}),
    ("route", {**SMALL_ROUTER, "experts": 65 * 4, "choice": (2, 65, 2)}),
    ("grouped_linear", {"lengths": [1] * 1025, "inputs": 4, "outputs": 4}),
    ("grouped_linear", {"lengths": [1, 1], "inputs": 65536, "outputs": 1}),
    *[
        ("packed_linear", {"lengths": 2, **INT8, **SMALL_MATRIX, **change})
        for change in (
            *({"coding": coding, "block": (1, 32)} for coding in ("e2m1", "int4", "e4m3")),
            {"scales": torch.uint8},
            {"lengths": [1] * 1025},
            {"inputs": 65536, "outputs": 2},
            {"inputs": 2, "outputs": 65536},
            *({"block": block} for block in ((1, 16), (1, 96), (2, 80), (2, 32))),
            *(
                {"block": (1, 32), **other}
                for other in ({"lengths": [2]}, {"transposed": True}, {"coding": "int4_rows"})
            ),
            *({**INT4, **size} for size in ({"inputs": 32768}, {"inputs": 10}, {"inputs": 4}, {"outputs": 2})),
        )
    ],
    ("attention", {"lengths": [2], "heads": 257}),
    ("attention", {"lengths": [2], "heads": 1, "dim": 776}),
    ("attention", {"lengths": [2], "cached": [2**20], "heads": 1, "dim": 1, "value_dim": 1}),
    ("mla_decode", {"batch": 1, "used": 5, "heads": 129}),
    ("mla_decode", {"batch": 1, "used": 50, "tokens": 17}),
    ("mla_decode", {"batch": 1, "used": 5, "rank": 256}),
    ("mla_decode", {"batch": 1, "used": 5, "dim": 32}),
    ("mla_decode", {"batch": 1, "used": 5, "slots": 8}),
    ("mla_decode", {"batch": 1, "used": 2**18 + 1}),
    ("mla_decode", {"batch": 32, "used": 2**17}),
]
K3 = [
    *[("rms_norm", {"tokens": 8192, "width": width}) for width in (512, 1024, 1536, 3584, 7168)],
    *[("route", {"tokens": tokens}) for tokens in (1, 256)],
    *[("grouped_linear", {"lengths": [2] * 896, "inputs": i, "outputs": o}) for i, o in ((3584, 6144), (3072, 3584))],
    *[
        ("packed_linear", {"lengths": lengths, **kind, "inputs": inputs, "outputs": outputs, "transposed": transposed})
        for lengths, kind, inputs, outputs in (
            ([2] * 896, INT4, 3584, 6144),
            ([2] * 896, INT4, 3072, 3584),
            ([2] * 896, INT8, 3584, 6144),
            (1, INT4, 7168, 6144),
            (8192, INT4, 6144, 7168),
            (1, INT8, 7168, 33792),
            (8192, INT8, 33792, 7168),
            (1, INT8, 1536, 18432),
        )
        for transposed in (False, True)
    ],
    ("packed_linear", {"lengths": 1, **INT8, "block": (1, 128), "inputs": 7168, "outputs": 12288}),
    ("attention", {"lengths": [2000, 48]}),
    ("attention", {"lengths": [512], "cached": [2048]}),
    ("attention", {"lengths": [4096, 1024], "heads": 12, "dim": 128, "causal": False}),
    ("mla_decode", {"batch": 1, "used": 32768}),
    ("mla_decode", {"batch": 32, "used": 1025, "padded": True}),
]


class Shapes(Samples):
    """Arguments that take no memory."""

    def _normal(self, *shape, wide=False, **_):
        return torch.zeros((), dtype=torch.float32 if wide else self.dtype).expand(shape)

    def _quantized(self, *arguments):
        return Samples("meta", self.dtype)._quantized(*arguments)


def cases(table):
    return [pytest.param(*case, id=f"{case[0]}-{index}") for index, case in enumerate(table)]


def on_meta(tree):
    return tree_map_only(torch.Tensor, lambda x: x.to("meta"), tree)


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
    dtype = {"mla_decode": torch.float16, "packed_linear": torch.bfloat16}.get(name, torch.float32)
    compare(name, sizes, vendor, "cpu", dtype)


@pytest.mark.parametrize("kind", [INT8, INT4])
@pytest.mark.parametrize("transposed", [False, True])
def test_integer_weights_are_read_where_they_lie(kind, transposed, vendor, as_documented, monkeypatch):
    arguments = Samples("cpu", torch.bfloat16).packed_linear([3, 4], transposed=transposed, **kind, **SMALL_MATRIX)
    places = []

    def watched(x, weight, **options):
        places.append(weight[0].data_ptr())
        return OPERATORS["npu_grouped_matmul"](x, weight, **options)

    monkeypatch.setattr(torch.ops.npu, "npu_grouped_matmul", watched)
    vendor.packed_linear(*arguments)
    assert places == [arguments[1].data_ptr()]


def test_packed_products_pass_their_self_check(vendor, as_documented, monkeypatch):
    narrowed = [case | {"inputs": 384, "outputs": 320} for case in CASES["packed_linear"]]
    monkeypatch.setitem(CASES, "packed_linear", narrowed)
    verdict, _ = check(packed_linear, {"torch_npu": vendor.packed_linear}, torch.device("cpu"), torch.bfloat16)
    assert verdict.status == "passed", verdict.reason


def test_decoding_skips_hidden_slots_wherever_they_are(vendor, as_documented):
    *tensors, _, _, scale = Samples("cpu", torch.float16).mla_decode(batch=2, used=200, heads=3)
    visible = torch.arange(200) % torch.tensor([[2], [7]]) == 1
    expected = TORCH_ONLY.mla_decode(*tensors, None, visible, scale)
    tensors[2][~visible] = torch.nan
    torch.testing.assert_close(vendor.mla_decode(*tensors, None, visible, scale), expected)
    visible[1] = False
    with pytest.raises(NotImplementedError, match="a visible slot"):
        vendor.mla_decode(*tensors, None, visible, scale)


@pytest.mark.parametrize(("name", "sizes"), cases(BEYOND_LIMITS))
def test_calls_beyond_the_documented_limits_are_declined(name, sizes, vendor, as_documented):
    with pytest.raises(NotImplementedError, match="the kernel needs"):
        getattr(vendor, name)(*getattr(Shapes("cpu", torch.bfloat16), name)(**sizes))


def test_types_beyond_the_documented_limits_are_declined(vendor, as_documented):
    with pytest.raises(NotImplementedError, match="one type"):
        vendor.rms_norm(torch.ones(2, 8, dtype=torch.bfloat16), torch.ones(8), 1e-5)
    with pytest.raises(NotImplementedError, match="one type"):
        vendor.mla_decode(*Shapes("cpu", torch.float32).mla_decode(batch=1, used=5))
    for dtype in (torch.float16, torch.float32):
        with pytest.raises(NotImplementedError, match="bfloat16"):
            vendor.packed_linear(*Shapes("cpu", dtype).packed_linear(2, **INT8))


def test_signatures_are_the_references_and_every_kernel_is_tested(vendor):
    for name in vendor.__all__:
        kernel, reference = (list(inspect.signature(getattr(ops, name)).parameters) for ops in (vendor, TORCH_ONLY))
        assert kernel == reference
    assert set(vendor.__all__) == {name for name, _ in VALUES} == {name for name, _ in K3}


@pytest.fixture(scope="module")
def real_operators(vendor):
    libraries = define_operators()
    yield {name: getattr(torch.ops.npu, name) for name in OPERATORS}
    del libraries


@pytest.mark.parametrize(("name", "sizes"), cases(K3))
def test_calls_at_k3s_sizes_meet_the_wheels_schemas_and_limits(name, sizes, vendor, real_operators, monkeypatch):
    called, device = [], "meta" if name == "packed_linear" else "cpu"

    def checked(operator):
        def call(*args, **kwargs):
            called.append(operator)
            LIMITS[operator](*args, **kwargs)
            outputs = real_operators[operator](*on_meta(args), **on_meta(kwargs))
            return tree_map_only(torch.Tensor, lambda x: torch.zeros(x.shape, dtype=x.dtype, device=device), outputs)

        return call

    for operator in real_operators:
        monkeypatch.setattr(torch.ops.npu, operator, checked(operator))
    arguments = getattr(Shapes("cpu", torch.bfloat16), name)(**sizes)
    if name == "grouped_linear":  # the weights would take 39 GB
        arguments = *on_meta(arguments[:2]), arguments[2]
        outputs, expected = vendor.grouped_linear.__wrapped__(*arguments), TORCH_ONLY.grouped_linear(*arguments)
    elif name == "packed_linear":
        outputs = vendor.packed_linear.__wrapped__(*on_meta(arguments))
        expected = TORCH_ONLY.packed_linear(*on_meta(arguments[:3]), None, *arguments[4:])
    else:
        outputs, expected = getattr(vendor, name)(*arguments), getattr(TORCH_ONLY, name)(*on_meta(arguments))
    assert len(called) == 1
    assert [(x.shape, x.dtype) for x in tree_leaves(outputs)] == [(x.shape, x.dtype) for x in tree_leaves(expected)]


def test_the_documented_operators_take_the_wheels_arguments(real_operators):
    for name, operator in real_operators.items():
        real = {argument.name: (place, argument) for place, argument in enumerate(operator.default._schema.arguments)}
        for place, parameter in enumerate(inspect.signature(LIMITS[name]).parameters.values()):
            real_place, argument = real[parameter.name]
            assert parameter.kind is parameter.KEYWORD_ONLY or place == real_place
            assert parameter.default is parameter.empty or parameter.default == argument.default_value
