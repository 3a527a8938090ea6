"""The `torch-cpu` build against the equations in float64, in each instruction set. NEON runs under qemu-user."""

import ctypes
import functools
import mmap
import os
import platform
import resource
import shutil
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from kimi_hf.ops import host_kernel
from kimi_hf.ops.kernel_loader import cache_folder, load_host_build
from kimi_hf.ops.packed_products import code_values
from tests.support import OUTPUT_TOLERANCE, error, random_ids, tiny_model

SITU, SILU = ("situ", 4.0, 25.0), ("silu", None, None)
TOLERANCE = 2e-6  # float32's rounding
INTEGER_TOLERANCE = 2**-14  # of AVX-512 for 16-bit inputs; a sixty-fourth of bfloat16's step
BYTE, BF16, F16, F32 = torch.uint8, torch.bfloat16, torch.float16, torch.float32
# A coding, the inputs to a scale (0 for all), and the types of its scales and of any row scales.
FORMATS = {
    "mxfp4": ("e2m1", 32, BYTE, None),
    "int4": ("int4", 32, BF16, None),
    "int4 in groups of 96": ("int4", 96, F16, None),
    "w4a8": ("int4_rows", 0, F32, None),
    "w4a8 in two levels": ("int4_rows", 64, F32, BF16),
}


@pytest.fixture(scope="module")
def build():
    return load_host_build()


class Emulated:
    """Stands for the library: copies a call's memory into a file, and runs the kernel on that in another process."""

    def __init__(self, build, command, folder):
        self.call_type, self.command, self.file, self.held = build.cpu.experts.Call, command, folder / "memory", []

    finish_experts = staticmethod(lambda: None)

    def start_experts(self, reference):
        call, image, places = reference._obj, bytearray(ctypes.sizeof(self.call_type)), []
        image[:] = bytes(call)
        pairs, tokens = call.tokens * call.top_k, call.tokens * call.width

        def copy(place, size, odd=0):
            address = int.from_bytes(image[place : place + 8], "little")
            image.extend(bytes(-len(image) % 8 + odd))
            if address:
                image[place : place + 8] = (start := len(image)).to_bytes(8, "little")
                image.extend(ctypes.string_at(address, size))
                places.append(str(place))
                return start

        sizes = {"matrices": 72 * call.count, "x": tokens * (4 if call.input_type == 4 else 2), "out": 4 * tokens}
        sizes |= {
            "experts": 4 * pairs,
            "weights": 4 * pairs,
            "updates": 8 * pairs * call.inner,
            "hidden": 4 * pairs * call.inner,
        }
        starts = {name: copy(getattr(self.call_type, name).offset, size) for name, size in sizes.items()}
        for index, tensor in enumerate(self.held):
            copy(starts["matrices"] + 8 * index, 0 if tensor is None else tensor.nbytes, odd=1)
        self.file.write_bytes(image)
        subprocess.run([*self.command, self.file, *places], check=True)
        image = self.file.read_bytes()
        for name in ("out", "hidden"):
            if starts[name]:
                ctypes.memmove(getattr(call, name), image[starts[name] :], sizes[name])
        return 0


@pytest.fixture(scope="module", params=["avx512", "avx512 without extensions", "avx2", "neon"])
def cores(request, build, tmp_path_factory):
    wanted, native = request.param.split()[0], build.cpu.library.instruction_set()
    if wanted == native or (wanted, native) == ("avx2", "avx512"):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(build.cpu.library, "instruction_set", lambda: wanted)
            if wanted != request.param:
                patch.setattr(build.cpu.library, "_extensions", lambda _: [])
            host = build.Host(cache_folder() / "host")
        assert host.instruction_set == wanted
        return host
    if wanted != "neon":
        pytest.skip(f"needs a processor with {wanted}")
    if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        assert not os.environ.get("CI"), "CI must test NEON"
        pytest.skip("needs gcc-aarch64-linux-gnu and qemu-user")
    folder = tmp_path_factory.mktemp("neon")
    sources = [*build.cpu.library.SOURCE.glob("*.c"), Path(__file__).with_name("host_driver.c")]
    flags = [*build.cpu.library.COMMON_FLAGS, *build.cpu.library.FLAGS["neon"], "-static", "-Wall", "-Werror"]
    subprocess.run(["aarch64-linux-gnu-gcc", *flags, *sources, "-o", folder / "driver"], check=True)
    host = object.__new__(build.Host)
    host.instruction_set = wanted
    host._library = Emulated(build, ["qemu-aarch64", "-cpu", "cortex-a72", folder / "driver"], folder)  # plain ARMv8
    return host


def before_a_hole(tensor):
    """A copy that ends where an unreadable page begins, as a tensor at the end of a mapped file may."""
    size = tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=BYTE)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0)
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def matrix(form, outputs, inputs, exponent):
    """Its codes, scales and row scales, and its values."""
    coding, group, scale_type, row_type = form
    shape = (outputs // 2, inputs) if coding == "int4_rows" else (outputs, inputs // 2)
    codes, group = torch.randint(256, shape, dtype=BYTE), group or inputs
    exponents = (exponent + torch.randint(-1, 2, (outputs, -(-inputs // group)))).clamp(-127, 127)
    if scale_type == BYTE:
        scales, factors = (exponents + 127).to(BYTE), exponents.double().exp2()
    else:
        scales = (exponents.double().exp2() * torch.randn(exponents.shape)).to(scale_type)
        factors = scales.double()
    rows = row_type and torch.rand(outputs, 1).add(0.5).to(row_type)
    values = code_values(codes, coding).double() * factors.repeat_interleave(group, 1)[:, :inputs]
    held = [x if x is None else before_a_hole(x) for x in (codes, scales, rows)]
    return held, values if rows is None else values * rows


def run(
    build,
    cores,
    form,
    width,
    inner,
    *,
    tokens=6,
    dtype=F32,
    activation=SITU,
    exponents=(-5, -5),
    size=1.0,
    adapted=False,
):
    """The kernel's sum and the exact one. Three experts get from one row to all, and some choices are for others."""
    torch.manual_seed(0)
    shapes = (inner, width, exponents[0]), (inner, width, exponents[0]), (width, inner, exponents[1])
    matrices = [[matrix(form, *shape) for shape in shapes] for _ in range(3)]
    cores._library.held = held = [x for expert in matrices for tensors, _ in expert for x in tensors]
    addresses = torch.tensor([0 if x is None else x.data_ptr() for x in held]).view(3, 3, 3)
    x, weights = before_a_hole((size * torch.randn(tokens, width)).to(dtype)), torch.rand(tokens, 3)
    experts = torch.tensor(
        [[2, 0 if token < 3 else -1, 3 if token else 1] for token in range(tokens)], dtype=torch.int32
    )
    updates, hidden = torch.randn(3 * tokens, 2 * inner) * adapted, torch.zeros(3 * tokens, inner)
    formats = [build.Format(form[0], form[1] or inputs, *form[2:]) for inputs in (width, inner)]
    description, more = build.describe(width, inner, formats, *activation), {"updates": updates, "hidden": hidden}
    actual = cores.prepare(description, addresses, x, experts, weights, **more if adapted else {}).start().result()

    exact, exact_hidden = torch.zeros(tokens, width, dtype=torch.float64), hidden.double() * 0
    for pair, expert in enumerate(experts.flatten().tolist()):
        if 0 <= expert < 3:
            w1, w3, w2 = (values for _, values in matrices[expert])
            gate, up = (torch.cat([w1, w3]) @ x[pair // 3].double() + updates[pair]).chunk(2)
            capped = [
                cap * (value / cap).tanh() if cap else value
                for value, cap in zip((gate, up), activation[1:], strict=True)
            ]
            exact_hidden[pair] = capped[0] * gate.sigmoid() * capped[1]
            exact[pair // 3] += weights.flatten()[pair] * (w2 @ exact_hidden[pair])
    assert not adapted or error(hidden, exact_hidden) < TOLERANCE
    return actual, exact


def tolerance(cores, dtype):
    return INTEGER_TOLERANCE if dtype != F32 and cores.instruction_set != "neon" else TOLERANCE


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("width", "inner"), [(32, 32), (160, 96), (352, 544), (200, 72)])
def test_ragged_sizes(build, cores, form, width, inner):
    for dtype in (F32, BF16):
        assert error(*run(build, cores, FORMATS[form], width, inner, dtype=dtype)) < tolerance(cores, dtype)


@pytest.mark.parametrize("dtype", [BF16, F16])
@pytest.mark.parametrize("activation", [SILU, ("situ", 4.0, None)])
def test_other_activations(build, cores, dtype, activation):
    results = run(build, cores, FORMATS["mxfp4"], 160, 96, dtype=dtype, activation=activation)
    assert error(*results) < tolerance(cores, dtype)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_an_input_that_is_not_finite_shows_in_its_tokens_result_alone(build, cores, value):
    sizes = torch.ones(6, 160)
    sizes[2, 77], sizes[4] = value, 0
    actual, exact = run(build, cores, FORMATS["mxfp4"], 160, 96, dtype=BF16, activation=SILU, size=sizes)
    assert actual.isfinite().any(1).tolist() == [token != 2 for token in range(6)]
    assert error(actual[3:], exact[3:]) < tolerance(cores, BF16)


@pytest.mark.parametrize(
    ("form", "exponents", "size"),
    [
        ("mxfp4", (-127, -5), 2.0**118),  # the smallest scale, a subnormal
        ("mxfp4", (126, -5), 2.0**-124),  # up to the largest
        ("mxfp4", (20, 100), 1.0),  # saturated gates
        ("mxfp4", (-40, 60), 1.0),  # where tanh is its argument
        ("int4", (-100, 90), 2.0**95),
        ("int4 in groups of 96", (-20, 12), 2.0**15),  # float16's subnormals, and near its largest
        ("w4a8", (80, -80), 2.0**-85),
    ],
)
@pytest.mark.parametrize("dtype", [F32, BF16])
def test_extreme_scales(build, cores, form, exponents, size, dtype):
    actual, exact = run(build, cores, FORMATS[form], 160, 96, exponents=exponents, size=size, dtype=dtype)
    assert exact.norm() > 1e-30
    assert error(actual, exact) < max(5 * TOLERANCE, tolerance(cores, dtype))


def test_adapters_terms_go_in_and_activations_come_out(build, cores):
    assert error(*run(build, cores, FORMATS["w4a8"], 200, 72, adapted=True)) < TOLERANCE


def test_work_that_is_shared_among_threads(build, cores):
    assert error(*run(build, cores, FORMATS["mxfp4"], 800, 416, tokens=9)) < TOLERANCE


def test_no_bit_depends_on_threads_nodes_or_other_callers(build, monkeypatch, tmp_path):
    def host_with(nodes, threads):
        (folder := tmp_path / str(threads)).mkdir()
        shutil.copy(build.cpu.library.compiled(cache_folder() / "host", build.cpu.library.instruction_set()), folder)
        monkeypatch.setattr(
            build.cpu.library, "own_cores", lambda: ([sorted(os.sched_getaffinity(0))] * nodes, threads)
        )
        host = build.Host(folder)
        assert host.threads == threads
        return host

    stacks = [
        torch.randint(*span, (4, rows, size), dtype=BYTE)
        for rows, span, size in ((2048, (0, 256), 1024), (2048, (120, 123), 64))
    ]
    addresses = torch.tensor([[[stacks[0][e].data_ptr(), stacks[1][e].data_ptr(), 0]] * 3 for e in range(4)])
    description = build.describe(2048, 2048, [build.Format("e2m1", 32, BYTE)] * 2, *SITU)
    calls = [(torch.randn(2, 2048), torch.rand(2, 4).argsort()[:, :2].int(), torch.rand(2, 2)) for _ in range(6)]
    alone, many = host_with(1, 1), host_with(3, 5)

    def multiply_and_copy(host, index):
        job, copy = host.prepare(description, addresses, *calls[index]), torch.empty_like(stacks[0])
        call_back(job) if host is many and index % 2 else job.start()
        host.copy([(copy, stacks[0])])
        assert torch.equal(copy, stacks[0])
        return job.result()

    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(functools.partial(multiply_and_copy, many), range(len(calls))))
    assert all(torch.equal(result, multiply_and_copy(alone, index)) for index, result in enumerate(results))


def call_back(job):
    function, argument = job.callback()
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(argument)


def one_expert(build, width, inner):
    """Its description and addresses, and the tensors that must outlive them."""
    shapes = (inner, width), (inner, width), (width, inner)
    held = [x for shape in shapes for x in matrix(FORMATS["mxfp4"], *shape, -5)[0]]
    addresses = torch.tensor([0 if x is None else x.data_ptr() for x in held]).view(1, 3, 3)
    return (build.describe(width, inner, [build.Format("e2m1", 32, BYTE)] * 2, *SITU), addresses), held


def test_a_callback_works_on_what_the_tensors_hold_then(build):
    host, (expert, _held) = build.Host(cache_folder() / "host"), one_expert(build, 3584, 192)
    inputs = torch.zeros(2, 3584, dtype=BF16), torch.zeros(2, 4, dtype=torch.int32), torch.rand(2, 4)
    job = host.prepare(*expert, *inputs, out=(out := torch.empty(2, 3584)))
    for cold in (4, 0, 1):
        inputs[0].normal_(), inputs[1].fill_(-1)[:, :cold].zero_()
        call_back(job)
        assert bool(out.any()) == bool(cold)
        assert torch.equal(out, host.prepare(*expert, *inputs).start().result())
    host.check()


@pytest.mark.skipif(platform.system() != "Linux", reason="needs Linux's limit on address space")
def test_a_callback_without_memory_gives_nan_and_one_error(build):
    host, (expert, _held) = build.Host(cache_folder() / "host"), one_expert(build, 16384, 32)
    experts = torch.zeros(1, 1 << 22, dtype=torch.int32)  # whose products take 256 GiB
    job = host.prepare(*expert, torch.ones(1, 16384), experts, torch.ones(experts.shape))
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (128 << 30, limits[1]))
    try:
        call_back(job)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)
    assert job.result().isnan().all()
    with pytest.raises(MemoryError, match="no memory left"):
        host.check()
    experts[0, 1:] = -1
    call_back(job)
    host.check()
    assert job.result().isfinite().all()


@pytest.mark.skipif(platform.system() != "Linux", reason="reads Linux's files")
@pytest.mark.parametrize(
    ("allowed", "parents", "rank", "quota", "nodes", "threads"),
    [
        (range(192), range(192), None, "max", [range(n, n + 24) for n in range(0, 192, 24)], 186),
        (range(192), range(192), 5, "max", [range(60, 72)], 12),
        (range(20, 60), range(20, 60), None, "max", [range(20, 24), range(24, 48), range(48, 60)], 39),
        (range(192), range(192), 15, "6400000", [range(180, 192)], 4),
        (range(48, 54), range(192), 5, "max", [range(48, 54)], 6),  # its launcher has bound it
    ],
)
def test_the_cores_that_a_process_takes(build, monkeypatch, tmp_path, allowed, parents, rank, quota, nodes, threads):
    for node in range(8):
        (folder := tmp_path / "node" / f"node{node}").mkdir(parents=True)
        (folder / "cpulist").write_text(f"{24 * node}-{24 * node + 23}\n")
    (tmp_path / "cpu.max").write_text(f"{quota} 100000\n")
    for name in ("_SYSTEM", "_CGROUP"):
        monkeypatch.setattr(build.cpu.topology, name, tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(parents if process else allowed))
    monkeypatch.setenv("LOCAL_RANK", str(rank or 0))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1" if rank is None else "16")
    assert build.cpu.topology.own_cores() == (list(map(list, nodes)), threads)


@pytest.fixture
def host_calls(build, monkeypatch):
    calls, start = [], build.Job.start
    monkeypatch.setattr(build.Job, "start", lambda *call, **options: calls.append(call) or start(*call, **options))
    return calls


@torch.no_grad()
def test_a_model_on_the_cpu_uses_it(host_calls):
    model, ids = tiny_model(), random_ids(2, 9)
    model(ids)
    host_calls.clear()
    logits = model(ids).logits
    assert len(host_calls) == 3
    model.use_kernels = False
    assert error(logits, model(ids).logits) < OUTPUT_TOLERANCE
    assert len(host_calls) == 3


@pytest.mark.parametrize(
    ("compiler", "reason"), [("no-such-compiler", "needs a C compiler"), ("false", "false failed")]
)
@torch.no_grad()
def test_without_a_compiler_there_is_one_warning(host_calls, monkeypatch, tmp_path, compiler, reason):
    model, ids = tiny_model(), random_ids(2, 9)
    expected = model(ids).logits
    host_calls.clear()
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("KIMI_HF_CACHE", str(tmp_path))
    for name in ("_optional", "_checked"):
        monkeypatch.setattr(host_kernel, name, functools.cache(getattr(host_kernel, name).__wrapped__))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert all(error(model(ids).logits, expected) < OUTPUT_TOLERANCE for _ in range(2))
    assert [reason in str(warning.message) for warning in caught] == [True]
    assert not host_calls


def test_a_kernel_that_was_compiled_wrongly_is_not_used(build, monkeypatch):
    monkeypatch.setattr(build.Job, "result", lambda running: running._out * 1.01)
    with pytest.raises(ArithmeticError, match="relative error"):
        host_kernel._checked.__wrapped__(build)
