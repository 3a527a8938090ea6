"""The `torch-cpu` build against the equations in float64, in each instruction set. ARM runs under qemu-user."""

import collections
import ctypes
import functools
import mmap
import os
import platform
import re
import resource
import shutil
import subprocess
import time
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
# A processor that qemu plays, and what Linux says that it has. Each runs nothing newer.
ARM = {
    "neon": ("cortex-a72", "fp asimd"),
    "neon with sdot": ("neoverse-n1", "fp asimd asimdhp asimddp asimdfhm"),
    "neon with i8mm": ("max", "fp asimd asimddp sve svei8mm i8mm bf16"),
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


@pytest.fixture(scope="module")
def host_for(build, tmp_path_factory):
    library = build.cpu.library

    @functools.cache
    def host_for(name):
        wanted, native = name.split()[0], library.instruction_set()
        with pytest.MonkeyPatch.context() as patch:
            if name in ARM:
                folder = tmp_path_factory.mktemp("arm")
                (folder / "cpuinfo").write_text(f"processor\t: 0\nFeatures\t: {ARM[name][1]}\n")
                patch.setattr(library, "_CPUINFO", folder / "cpuinfo")
                return emulated(ARM[name][0], library._extensions(wanted)[0], folder)
            if wanted != native and (wanted, native) != ("avx2", "avx512"):
                pytest.skip(f"needs a processor with {wanted}")
            patch.setattr(library, "instruction_set", lambda: wanted)
            if wanted != name:
                patch.setattr(library, "EXTENSIONS", {})
            host = build.Host(cache_folder() / "host")
        assert host.instruction_set == wanted
        return host

    def emulated(processor, extensions, folder):
        if not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
            assert not os.environ.get("CI") or platform.machine() == "aarch64", "CI must test ARM"
            pytest.skip("needs gcc-aarch64-linux-gnu and qemu-user")
        sources = [*library.SOURCE.glob("*.c"), Path(__file__).with_name("host_driver.c")]
        flags = [*library.COMMON_FLAGS, *library.FLAGS["neon"], *extensions, "-static", "-Wall", "-Werror"]
        subprocess.run(["aarch64-linux-gnu-gcc", *flags, *sources, "-o", folder / "driver"], check=True)
        host = object.__new__(build.Host)
        host.instruction_set = "neon"
        host._library = Emulated(build, ["qemu-aarch64", "-cpu", processor, folder / "driver", "1"], folder)
        return host

    return lambda name: build.Host(cache_folder() / "host") if name == "native" else host_for(name)


X86 = ["avx512", "avx512 without extensions", "avx2", "avx2 without extensions"]


@pytest.fixture(scope="module", params=[*X86, *ARM] if platform.machine() != "aarch64" else ["native", *ARM])
def cores(request, host_for):
    return host_for(request.param)


@pytest.fixture
def host_with(build, monkeypatch, tmp_path):
    """Gives hosts with threads of their own, on so many pretended nodes."""

    def host_with(nodes, threads):
        library = build.cpu.library
        (folder := tmp_path / f"{nodes}-{threads}").mkdir()
        shutil.copy(library.compiled(cache_folder() / "host", library.instruction_set()), folder)
        monkeypatch.setattr(library, "own_cores", lambda: ([sorted(os.sched_getaffinity(0))] * nodes, threads))
        host = build.Host(folder)
        assert host.threads == threads
        return host

    return host_with


def before_a_hole(tensor):
    """A copy that ends where an unreadable page begins, as a tensor at the end of a mapped file may."""
    size = tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
    memory = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=BYTE)
    assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + size), mmap.PAGESIZE, 0)
    return memory[size - tensor.nbytes : size].view(tensor.dtype).view(tensor.shape).copy_(tensor)


def matrix(form, outputs, inputs, exponent, byte=None):
    """Its codes, scales and row scales, and its values."""
    coding, group, scale_type, row_type = form
    shape = (outputs // 2, inputs) if coding == "int4_rows" else (outputs, inputs // 2)
    codes, group = torch.randint(256, shape, dtype=BYTE), group or inputs
    codes = codes if byte is None else codes.fill_(byte)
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
    alike=None,  # one byte for all codes, and one value for all inputs
    choices=None,  # [tokens, 3]
):
    """The kernel's sum and the exact one. Three experts get from one row to all, and some choices are for others."""
    torch.manual_seed(0)
    shapes = (inner, width, exponents[0]), (inner, width, exponents[0]), (width, inner, exponents[1])
    matrices = [[matrix(form, *shape, alike and alike[0]) for shape in shapes] for _ in range(3)]
    cores._library.held = held = [x for expert in matrices for tensors, _ in expert for x in tensors]
    addresses = torch.tensor([0 if x is None else x.data_ptr() for x in held]).view(3, 3, 3)
    x, weights = before_a_hole((size * torch.randn(tokens, width)).to(dtype)), torch.rand(tokens, 3)
    x = x.fill_(alike[1]) if alike else x
    choices = choices or [[2, 0 if token < 3 else -1, 3 if token else 1] for token in range(tokens)]
    experts = torch.tensor(choices, dtype=torch.int32)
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
    return INTEGER_TOLERANCE if dtype != F32 and cores.instruction_set == "avx512" else TOLERANCE


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("width", "inner"), [(32, 32), (160, 96), (352, 544), (200, 72), (448, 192)])
def test_ragged_sizes(build, cores, form, width, inner):
    for dtype in (F32, BF16):
        assert error(*run(build, cores, FORMATS[form], width, inner, dtype=dtype)) < tolerance(cores, dtype)


@pytest.mark.parametrize("form", FORMATS)
def test_rows_in_eights_fours_twos_and_ones(build, cores, form):
    assert error(*run(build, cores, FORMATS[form], 448, 384, tokens=15, dtype=BF16)) < tolerance(cores, BF16)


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


@pytest.mark.parametrize(("form", "byte"), [("mxfp4", 0x77), ("int4", 0x00), ("w4a8", 0x88)])
def test_the_largest_integers_do_not_overflow(build, cores, form, byte):
    for value in (2 - 2**-10, 2**-10 - 2):
        results = run(build, cores, FORMATS[form], 256, 128, dtype=F16, exponents=(-12, -5), alike=(byte, value))
        assert error(*results) < tolerance(cores, F16)


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("names", [X86[:2], X86[2:], list(ARM)[1:]], ids=["avx512", "avx2", "i8mm"])
def test_an_extension_changes_no_bit(build, host_for, form, names):
    results = (run(build, host_for(name), FORMATS[form], 448, 384, tokens=15, dtype=BF16)[0] for name in names)
    assert torch.equal(*results)


@pytest.mark.parametrize("form", ["mxfp4", "w4a8"])
def test_a_row_alone_has_the_bits_that_it_has_among_eight(build, cores, form):
    def last_of(choices):
        return run(build, cores, FORMATS[form], 384, 192, tokens=8, dtype=BF16, choices=choices)[0][-1]

    assert torch.equal(last_of([[0, -1, -1]] * 8), last_of([[-1, -1, -1]] * 7 + [[0, -1, -1]]))


# Instructions for each weight of a slice, for one token and for eight, that commit c4019d8 took with its floats.
RELEASED_COUNTS = {
    ("mxfp4", 3584, 192): {1: 1.70, 8: 6.87},
    ("int4", 7168, 128): {1: 1.71, 8: 6.53},
    ("w4a8", 3584, 192): {1: 1.83, 8: 6.85},
    ("w4a8 in two levels", 3584, 192): {1: 2.19, 8: 7.55},
}


@pytest.mark.parametrize("tokens", [1, pytest.param(8, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("form", "width", "inner"), RELEASED_COUNTS)
@pytest.mark.parametrize("name", list(ARM)[1:])
def test_a_slice_takes_half_the_instructions_of_floats(
    build, host_for, monkeypatch, tmp_path, name, form, width, inner, tokens
):
    host, log = host_for(name), tmp_path / "log"
    *qemu, driver, _ = host._library.command
    monkeypatch.setattr(host._library, "command", [*qemu, "-d", "in_asm,exec,nochain", "-D", log, driver, "0"])
    options = {"tokens": tokens, "dtype": BF16, "choices": [[0, -1, -1]] * tokens}
    assert error(*run(build, host, FORMATS[form], width, inner, **options)) < TOLERANCE

    text = log.read_text()  # has each block of instructions once, and a line for each time that one ran
    blocks = {int(x[:18].split(":")[0], 16): x.count("\n") for x in re.findall(r"^IN:.*\n((?:0x.*\n)+)", text, re.M)}
    runs = collections.Counter(re.findall(r"^Trace.*?/(\w+)/", text, re.M))
    each = sum(blocks[int(address, 16)] * count for address, count in runs.items()) / (3 * width * inner)
    assert tokens * 3 / 32 < each <= RELEASED_COUNTS[form, width, inner][tokens] / 2  # three smmla take 32 weights


def test_a_compiler_that_lacks_an_extension_builds_without_it(build, monkeypatch):
    library = build.cpu.library
    arguments = cache_folder() / "host", library.instruction_set()
    best = library._extensions(arguments[1])[0]
    expected = library.compiled(*arguments)
    monkeypatch.setattr(library, "EXTENSIONS", {arguments[1]: [([], ["-mof-the-future"]), ([], best)]})
    assert library.compiled(*arguments) == expected


def test_a_caller_that_flushes_subnormals_gets_the_same_bits(build, host_with):
    arguments, options = (
        (build, host_with(1, 1), FORMATS["mxfp4"], 160, 96),
        {"exponents": (-127, -5), "size": 2.0**118},
    )
    expected = run(*arguments, **options)[0]
    torch.set_flush_denormal(True)
    try:
        assert torch.equal(run(*arguments, **options)[0], expected)
        assert not torch.tensor(2.0**-126) / 2  # and its own mode is as it was
    finally:
        torch.set_flush_denormal(False)


def test_no_bit_depends_on_threads_nodes_or_other_callers(build, host_with):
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


@pytest.mark.parametrize("awake", [0, 3000])
def test_no_bit_of_a_slice_depends_on_threads_or_other_tokens(build, host_with, awake):
    alone, many, (expert, _held) = host_with(1, 1), host_with(2, 12), one_expert(build, 3584, 192)
    x, experts, weights = torch.randn(7, 3584).bfloat16(), torch.zeros(7, 1, dtype=torch.int32), torch.rand(7, 1)
    singly = [alone.prepare(*expert, x[[i]], experts[[i]], weights[[i]]).start().result() for i in range(7)]
    expected, job = torch.cat(singly), many.prepare(*expert, x, experts, weights, awake=awake)
    for turn in range(128):  # each set of tokens
        cold = torch.tensor([[turn >> token & 1] for token in range(7)])
        experts.copy_(cold - 1)
        call_back(job)
        assert torch.equal(job.result(), expected * cold)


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


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="needs Linux's huge pages")
@pytest.mark.parametrize(
    ("nodes", "huge_page", "flag"), [(3, 2 << 20, "hg"), (3, 512 << 20, "nh"), (1, 512 << 20, "hg")]
)
def test_new_memory_is_first_touched_by_the_workers(build, host_with, monkeypatch, tmp_path, nodes, huge_page, flag):
    (folder := tmp_path / "kernel/mm/transparent_hugepage").mkdir(parents=True)
    (folder / "hpage_pmd_size").write_text(f"{huge_page}\n")
    monkeypatch.setattr(build.cpu.topology, "_SYS", tmp_path)
    host, size = host_with(nodes, 4), (64 << 20) + 5
    faults = []
    for _ in range(3):  # Python's own code and heap may be new to this thread too
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        memory = host.allocate(size)
        faults.append(resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before)
    assert min(faults) < 4

    start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    present = (ctypes.c_uint8 * -(-size // mmap.PAGESIZE))()
    assert not ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(size), present)
    assert all(present)
    mappings = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
    assert [flag in flags.split() for a, b, flags in mappings if int(a, 16) <= start < int(b, 16)] == [True]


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


@pytest.mark.parametrize("dtype", [F32, BF16])
def test_a_kernel_that_was_compiled_wrongly_is_not_used(build, monkeypatch, dtype):
    result = build.Job.result
    monkeypatch.setattr(build.Job, "result", lambda job: result(job) * (1.001 if job._held[1].dtype == dtype else 1))
    with pytest.raises(ArithmeticError, match="relative error"):
        host_kernel._checked.__wrapped__(build)


def test_a_doorbell_is_answered_however_long_it_has_been_quiet():
    cores, heard = host_kernel.require_host_kernel().cores, []
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(heard.append)
    word = ctypes.c_uint64.from_address(cores.doorbell(ctypes.cast(function, ctypes.c_void_p).value, 4096))
    for argument, pause in ((7, 0), (8, 0), (9, 0.05)):
        time.sleep(pause)
        word.value = argument
        while word.value:
            time.sleep(0.001)
    assert heard == [7, 8, 9]
