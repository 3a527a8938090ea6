"""Four stand-in `npu` devices on a CPU build of torch.

They show where tensors are placed and which code is chosen. They say nothing about what an Ascend computes.
Installing them cannot be undone, so tests hand a function to `run_on_stand_ins`, which gives it a process of its own.
"""

import ctypes
import hashlib
import importlib.machinery
import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.ascend import stand_in_acl, stand_in_graphs
from tests.ascend.documented import OPERATORS, bmm_to_float32
from tests.interpreter import set_up_once_a_launch

DEVICES = 4
ROOT = Path(__file__).parents[2]
_registrations = []  # a library's kernels last only as long as it does


def install(bytes_per_device=64 << 30, cann="9.0.0", kernels=False, host_kernel=False, chip="Stand-in", lacks=()):
    """Call this before importing transformers or accelerate, which look for devices once.

    With `kernels`, the Ascend build runs: its Triton kernels in the interpreter, and torch_npu's operators as they
    are documented, or for "torch_npu" only those. Otherwise the devices have no kernels, and neither has the host
    without `host_kernel`. CANN's runtime `lacks` the abilities that `stand_in_acl.py` names.
    """
    torch.ops.load_library(library := str(build_library()))
    torch.utils.rename_privateuse1_backend("npu")
    torch._register_device_module("npu", _device_module(bytes_per_device, chip))
    torch.utils.generate_methods_for_privateuse1_backend()
    stand_in_acl.install(lacks)

    # transformers hands integers to histc on any accelerator; the CPU's kernel takes floats only.
    _registrations.append(aten := torch.library.Library("aten", "IMPL"))
    aten.impl("bmm.dtype", bmm_to_float32, "PrivateUse1")
    aten.impl("histc", lambda x, *rest: torch.histc(x.cpu().float(), *rest).to(x.device, x.dtype), "PrivateUse1")
    aten.impl("multinomial", _multinomial, "PrivateUse1")
    aten.impl("exponential_", lambda x, *rest, **named: x.copy_(x.cpu().exponential_(*rest, **named)), "PrivateUse1")
    torch.Generator = _HostGenerator
    # `torch.save` copies a storage to the host through this.
    aten.impl("set_.source_Storage", lambda x, s: x.set_(s, 0, [s.nbytes() // x.element_size()]), "PrivateUse1")

    version, pool = torch.__version__.partition("+")[0], stand_in_graphs.Pool
    native = types.SimpleNamespace(_npu_endAllocateCurrentStreamToPool=pool.end, _npu_releasePool=pool.release)
    for module in (
        _module("torch_npu", __version__=version, __path__=[], npu=torch.npu, npu_fusion_attention=None, _C=native),
        _module("torch_npu.utils", __path__=[]),
        _module("torch_npu.utils.collect_env", get_cann_version=lambda: cann),
    ):
        sys.modules[module.__name__] = module
    if kernels:
        if kernels == "torch_npu":
            sys.modules["triton"] = None
        else:
            _interpret_triton(ctypes.CDLL(library))
        for name, operator in OPERATORS.items():
            setattr(torch.ops.npu, name, operator)
    elif host_kernel:
        importlib.import_module("kimi_hf.ops.kernel_loader")._builds[""] = None
    else:
        os.environ["KIMI_HF_KERNELS"] = "off"


def run_on_stand_ins(scenario, *arguments, environment=None, dies=False, **options):
    """`scenario(*arguments)` in a fresh process, after `install(**options)`. Returns what it returns, or if it
    `dies`, the exit status.

    `scenario` is a top-level function. Its arguments and result are pickled, so their tensors must be on the CPU.
    """
    build_library()
    with tempfile.TemporaryDirectory() as folder:
        torch.save((scenario.__code__.co_filename, scenario.__name__, arguments, options), Path(folder, "call"))
        process = subprocess.run(
            [sys.executable, "-c", f"from tests.ascend.stand_in import _serve; _serve({folder!r})"],
            cwd=ROOT,
            env=os.environ | {"KIMI_HF_CACHE": folder} | (environment or {}),
            capture_output=True,
            text=True,
        )
        if dies:
            return process.returncode
        if process.returncode:
            pytest.fail(f"{scenario.__name__} exited with {process.returncode}:\n{process.stdout}{process.stderr}")
        return torch.load(Path(folder, "result"), weights_only=False)


def build_library():
    """The devices' C++ half, compiled once for each version of it and of torch."""
    if torch.version.cuda or torch.accelerator.is_available():
        pytest.skip("the stand-in NPUs need a CPU build of torch")
    source, torch_root = Path(__file__).with_suffix(".cpp"), Path(torch.__file__).parent
    tag = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:12]
    library = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "kimi-hf-tests", f"stand_in_{tag}.so")
    if not library.exists():
        if not shutil.which("g++"):
            pytest.skip("the stand-in NPUs need g++")
        library.parent.mkdir(parents=True, exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")  # other processes may be building it too
        flags = ["-std=c++20", "-O0", "-shared", "-fPIC", f"-I{torch_root}/include", f"-L{torch_root}/lib"]
        flags += [f"-I{sys.base_prefix}/include", f"-L{sys.base_prefix}/lib"]  # where conda's torch has them
        subprocess.run(["g++", source, *flags, "-lc10", "-ltorch_cpu", "-o", partial], check=True)
        partial.replace(library)
    return library


def _serve(folder):
    file, name, arguments, options = torch.load(Path(folder, "call"), weights_only=False)
    install(**options)
    torch.save(runpy.run_path(file)[name](*arguments), Path(folder, "result"))


class _HostGenerator(torch.Generator):
    """torch_npu has generators of its own, which a stand-in cannot register."""

    def __new__(cls, device="cpu"):
        return super().__new__(cls, "cpu")


def _multinomial(weights, *arguments, **options):
    if torch.npu.default_generators[weights.device.index].marked:
        raise RuntimeError("Offset increment outside graph capture encountered unexpectedly")
    return torch.multinomial(weights.cpu(), *arguments, **options).to(weights.device)


def _module(name, **members):
    module = types.ModuleType(name)
    vars(module).update(members, __spec__=importlib.machinery.ModuleSpec(name, None))
    return module


def _device_module(bytes_per_device, chip):
    def returning(value):
        return lambda *args, **kwargs: value

    def index(device):
        return device if isinstance(device, int) else torch.device(device).index

    # Random numbers come from the CPU's generator.
    random_state = {
        "get_rng_state": lambda device=None: torch.get_rng_state(),
        "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
    }
    return _module(
        "torch.npu",
        is_available=returning(True),
        is_initialized=returning(True),
        is_bf16_supported=returning(True),
        _is_in_bad_fork=returning(False),
        get_amp_supported_dtype=returning([torch.float16, torch.bfloat16]),
        device_count=returning(DEVICES),
        get_device_name=returning(chip),
        get_device_properties=returning(types.SimpleNamespace(total_memory=bytes_per_device)),
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        device=lambda device: torch.accelerator.device_index(index(device)),
        synchronize=stand_in_graphs.refuse_during_capture(returning(None)),
        Stream=lambda device="npu": stand_in_graphs.Stream(device),
        Event=lambda **options: torch.Event("npu", **options),
        current_stream=stand_in_graphs.current_stream,
        stream=stand_in_graphs.stream,
        NPUGraph=stand_in_graphs.Graph,
        graph_pool_handle=stand_in_graphs.Pool,
        default_generators=[stand_in_graphs.Generator() for _ in range(DEVICES)],
        manual_seed_all=returning(None),
        random=_module("torch.npu.random", **random_state),
        **random_state,
        empty_cache=stand_in_graphs.empty_cache,
        memory_allocated=returning(0),
        memory_reserved=returning(0),
        mem_get_info=returning((bytes_per_device, bytes_per_device)),
    )


def _interpret_triton(library):
    """Like triton-ascend, the stand-in launches on the current device. A tensor elsewhere is an error."""
    os.environ["TRITON_INTERPRET"] = "1"
    import triton
    from triton.runtime.interpreter import GridExecutor

    # The variable would also make kimi_hf choose the CUDA build, and run it on CPU tensors.
    triton.knobs.runtime.interpret = True
    del os.environ["TRITON_INTERPRET"]
    set_up_once_a_launch()
    by_address = stand_in_acl.check_loads(library.is_device_memory)
    interpret, cores = GridExecutor.__call__, {"num_aicore": 20, "num_vectorcore": 40}
    utils = types.SimpleNamespace(get_device_properties=lambda index: cores)
    triton.runtime.driver.set_active(types.SimpleNamespace(utils=utils))

    def launch(executor, *arguments, **constants):
        current = torch.device("npu", torch.accelerator.current_device_index())
        if strays := {x.device for x in tree_leaves(arguments) if torch.is_tensor(x)} - {current}:
            raise RuntimeError(f"{executor.fn.__name__} was launched on {current} with tensors on {strays}")

        def run():
            by_address.clear()
            interpret(executor, *tree_map_only(torch.Tensor, _host_view, arguments), **constants)

        return graph.launch(run, arguments) if (graph := getattr(stand_in_graphs.state, "graph", None)) else run()

    GridExecutor.__call__ = launch


def as_kernel(reference):
    """A kernel that computes what an operator's reference does, far sooner than the interpreter would."""

    def kernel(*arguments):
        def run():
            with _disable_current_modes():
                return reference(*arguments)

        out = run()
        if graph := stand_in_graphs.capturing():
            graph.made.append(out)
            graph.work.append(lambda: out.copy_(run()))
        return out

    return kernel


def _host_view(x):
    """The same memory, as a CPU tensor."""
    if not (size := (storage := x.untyped_storage()).nbytes()):
        return x.cpu()
    memory = torch.frombuffer((ctypes.c_char * size).from_address(storage.data_ptr()), dtype=x.dtype)
    return memory.as_strided(x.shape, x.stride(), x.storage_offset())
