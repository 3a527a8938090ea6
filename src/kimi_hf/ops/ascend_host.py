"""Finds what is installed on this host, and what an Ascend host still lacks.

A broken torch_npu makes `import torch` itself fail, so nothing here needs torch.
"""

import functools
import importlib
import importlib.metadata
import importlib.util
import os
import re
import runpy
import shutil
import sys
import sysconfig
from pathlib import Path

_PACKAGES = ("torch", "torch-npu", "triton", "triton-ascend", "fla-core")
_OPERATOR_MODULES = ("fla_npu", "cann_ops_transformer", "cann_ops_nn")  # their wheels' names vary with the chip
# Each release compiles a link to CANN at first use, and that fails with any other.
_CANNS_OF_TRITON = {"3.2.0": ["8.5"], "3.2.1": ["9.0"], "3.2.2": ["9.1"], "3.6.0": ["9.1", "9.2", "9.3"]}
_DEVICE_FILE = Path("/dev/davinci_manager")
_DRIVER_FILE = Path("/usr/local/Ascend/driver/version.info")


def package_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def software_versions() -> dict[str, str | None]:
    """Gives the version of everything beneath the kernels that can change their results, or None if it is missing."""
    packages = (*_PACKAGES, *(name for module in _OPERATOR_MODULES for name in _providers(module)))
    return {name: package_version(name) for name in packages} | {"CANN": _cann(), "Ascend driver": _driver()}


def has_ascend_driver() -> bool:
    return _DEVICE_FILE.exists()


def installation_problems() -> list[str]:
    """Lists what keeps this host's NPUs from working, each with its remedy. It lists nothing without Ascend."""
    torch, torch_npu = (_release(package_version(name)) for name in ("torch", "torch-npu"))
    if not torch_npu and not has_ascend_driver():
        return []
    problems = []
    if _torch_is_for_cuda():
        problems.append(
            "This is a CUDA build of torch, under which the NPUs are ignored. Install the CPU build: "
            f"`pip install --force-reinstall torch=={torch} --index-url https://download.pytorch.org/whl/cpu`."
        )
    if not torch_npu:
        problems.append(f"torch_npu is missing. Run `pip install 'torch-npu=={torch}.*'`.")
    elif torch_npu != torch:
        problems.append(
            f"torch_npu {torch_npu} does not match torch {torch}. Run `pip install 'torch-npu=={torch}.*'`, "
            f"or install the CPU build of torch {torch_npu}."
        )
    if not os.path.isdir(os.environ.get("ASCEND_HOME_PATH", "")) or _cann() == "not known":
        problems.append(
            "CANN is missing, or not set up in this shell. Install the CANN toolkit and its operator package from "
            "https://www.hiascend.com/cann, then run `source /usr/local/Ascend/ascend-toolkit/set_env.sh`."
        )
    return problems


def speed_problems() -> list[str]:
    """Lists what leaves the NPUs working, but slowly."""
    try:
        import resource
    except ImportError:  # Windows, which has no NPUs
        return []

    if (limit := resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]) == resource.RLIM_INFINITY or limit >= 1 << 30:
        return triton_problems()
    return [
        *triton_problems(),
        f"Only {limit >> 10} KiB of memory may be locked, so copies of experts cannot run beside other work. "
        "Run `ulimit -l unlimited`, or start the container with `--ulimit memlock=-1`.",
    ]


def triton_problems() -> list[str]:
    """Lists what keeps Huawei's Triton from launching a kernel, each with its remedy."""
    cann = (match := re.match(r"\d+\.\d+", _cann() or "")) and match[0]
    suited = next((triton for triton, made_for in _CANNS_OF_TRITON.items() if cann in made_for), None)
    advice = f"Install {f'triton-ascend {suited}' if suited else 'the triton-ascend for your CANN'} (docs/ascend.md)."
    if not (triton := _release(package_version("triton-ascend"))):
        return [f"triton-ascend is missing. {advice}"]
    problems = []
    if suited and cann not in (canns := _CANNS_OF_TRITON.get(triton, [cann])):  # later releases are left to run
        problems.append(f"triton-ascend {triton} is made for CANN {' or '.join(map(str, canns))}, not {cann}. {advice}")
    if not _has_module("pybind11"):
        problems.append("triton-ascend needs pybind11. Run `pip install pybind11`.")
    if (named := os.environ.get("CC")) and not shutil.which(named):
        problems.append(
            f"triton-ascend compiles with CC={named}, which is not found. Unset it, or name a C++ compiler."
        )
    elif not (named or shutil.which("clang++") or shutil.which("g++")):
        problems.append("triton-ascend needs a C++ compiler. Install g++.")
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        problems.append("triton-ascend needs Python's headers. Install python3-dev or python3-devel.")
    return problems


def import_torch() -> None:
    """Imports torch. If the Ascend installation keeps it from loading, the error says what to install."""
    try:
        importlib.import_module("torch")
    except (ImportError, OSError, RuntimeError) as error:
        if not (problems := installation_problems()):
            raise
        message = f"torch does not load. {' '.join(problems)}"
        if Path(sys.argv[0]).name == "kimi-hf" or sys.orig_argv[1:3] == ["-m", "kimi_hf"]:
            raise SystemExit(f"kimi-hf: {message}") from error
        raise ImportError(message) from error


def known_cann_version() -> str:
    """Gives CANN's version, or a stand-in where torch_npu cannot tell. Our builds suit every version."""
    return version if (version := _cann()) and re.match(r"\d\.\d", version) else "9.0"


def _release(version: str | None) -> str | None:
    """Gives 2.13.0 for 2.13.0+cpu, 2.13.0rc1 and 2.13.0.post2."""
    return (match := re.match(r"\d+(\.\d+){0,2}", version or "")) and match[0]


@functools.cache
def _providers(module: str) -> list[str]:
    return importlib.metadata.packages_distributions().get(module, []) if _has_module(module) else []


def _has_module(name: str) -> bool:
    return importlib.util.find_spec(name) is not None


def _torch_is_for_cuda() -> bool:
    spec = importlib.util.find_spec("torch")
    return bool(spec and spec.origin and runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda"))


@functools.cache
def _cann() -> str | None:
    if "torch_npu" not in sys.modules:
        return None
    try:
        from torch_npu.utils.collect_env import get_cann_version

        return str(get_cann_version())  # walks the whole toolkit
    except (ImportError, OSError, RuntimeError):
        return None


def _driver() -> str | None:
    try:
        return (match := re.search(r"^Version=(\S+)", _DRIVER_FILE.read_text(), re.MULTILINE)) and match[1]
    except OSError:
        return None
