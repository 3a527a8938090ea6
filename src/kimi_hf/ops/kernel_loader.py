"""Finds the kernel repo and loads this host's build of it, through the `kernels` package."""

import json
import os
import re
import sys
import threading
import warnings
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from ..upstream.patches import patch_during
from .ascend_host import known_cann_version

KERNEL_FOLDER = "kernel_repo"  # beside this file in the wheel, and in a saved checkpoint
_SETTING = "KIMI_HF_KERNELS"
_VERSION = 3  # of the operators, as in hub_kernels/build.toml
_HUB_NAME = re.compile(r"(?P<repo>[\w.-]+/[\w.-]+)@(?:v(?P<version>\d+)|(?P<revision>.+))")

_own_repo = Path(__file__).parent / KERNEL_FOLDER
_builds: dict[str, ModuleType | None] = {}  # by setting; None after a failure that has had its warning
_lock = threading.Lock()


def own_kernel_repo() -> Path:
    """Gives the folder of the kernel repo that came with this code, which may be missing."""
    return _own_repo


def adopt_kernel_repo(folder: Path) -> None:
    """Says where a checkpoint's kernels are. Remote code runs from transformers' module cache, and cannot tell."""
    global _own_repo
    _own_repo = folder
    _builds.pop("", None)


def adopt_build(build: ModuleType) -> None:
    """Tells the copy of this module that is part of a build to use that build."""
    _builds[""] = build


def cache_folder() -> Path:
    """Gives the folder for what is worked out once on a machine."""
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(os.environ.get("KIMI_HF_CACHE") or Path(user_cache, "kimi-hf"))


def interpreting() -> bool:
    """Says whether Triton runs kernels on the CPU, in its interpreter."""
    return os.environ.get("TRITON_INTERPRET") == "1"


def switched_off() -> bool:
    return os.environ.get(_SETTING) == "off"


def require_build() -> ModuleType:
    """Gives the build to use, or raises RuntimeError, saying why, if there is none."""
    setting = os.environ.get(_SETTING, "")
    if (build := _builds.get(setting)) is None:
        try:
            build = _builds[setting] = _load(setting)
        except Exception as error:  # the Hub, the digest check and the build's own imports each fail in their own way
            source = f"{_SETTING}={setting}" if setting else _own_repo
            raise RuntimeError(f"Cannot load the kimi-hf kernels ({source}): {error}") from error
    return build


def optional_build() -> ModuleType | None:
    """Gives the build to use, or None. Unless kernels are switched off, a missing build gives one warning."""
    setting = os.environ.get(_SETTING, "")
    if setting not in _builds and setting != "off":
        with _lock:
            try:
                if setting not in _builds:
                    require_build()
            except RuntimeError as error:
                _builds[setting] = None
                warnings.warn(f"{error}\nThe slower torch operators run instead.", RuntimeWarning, stacklevel=2)
    return _builds.get(setting)


def trusted_build(x: Tensor) -> ModuleType | None:
    """Gives the build if its kernels run on `x` without a self-check: on a GPU, or in the interpreter."""
    return optional_build() if x.is_cuda or (x.is_cpu and interpreting()) else None


def load_host_build() -> ModuleType:
    """Loads the `torch-cpu` build, from the same repo as the device's."""
    return _load(os.environ.get(_SETTING, ""), "cpu")


def _load(setting: str, backend: str | None = None) -> ModuleType:
    # `kernels` asks torch_npu again and again, and fails where that cannot tell.
    cann, source = known_cann_version(), sys.modules.get("torch_npu.utils.collect_env")
    with patch_during(source, "get_cann_version", lambda *_, **__: cann) if source else nullcontext():
        build = _fetch(setting, backend)
    version = json.loads(Path(str(build.__file__)).with_name("metadata.json").read_bytes())["version"]
    if version != _VERSION:
        raise ValueError(f"they are of version {version}, not {_VERSION}; `kimi-hf publish-kernels` uploads that")
    return build


def _fetch(setting: str, backend: str | None) -> ModuleType:
    if setting == "off":
        raise ValueError("they are switched off")
    try:
        import kernels
    except ImportError as error:
        raise ImportError("the `kernels` package is missing; run `pip install kernels`") from error
    if backend is None and torch.cuda.is_available() and not interpreting():
        _check_cuda_host()

    folder = Path(setting).expanduser() if setting else _own_repo
    if folder.is_dir():
        if backend and (folder / "metadata.json").is_file():  # one build, for the device; the CPU's lies beside it
            folder = folder.with_name(f"torch-{backend}")
        elif interpreting() and not backend and (folder / "build" / "torch-cuda").is_dir():
            folder = folder / "build" / "torch-cuda"
        return kernels.get_local_kernel(folder, backend=backend)
    if not setting:
        raise FileNotFoundError("the folder is missing; in a source checkout, run `python hub_kernels/build.py`")
    if not (name := _HUB_NAME.fullmatch(setting)):
        raise ValueError("expected `off`, an existing folder, `org/repo@vN` or `org/repo@revision`")
    version = int(name["version"]) if name["version"] else None
    # Naming the repo in the environment is the user's statement of trust in it.
    return kernels.get_kernel(
        name["repo"], version=version, revision=name["revision"], backend=backend, trust_remote_code=[name["repo"]]
    )


def _check_cuda_host() -> None:
    """Finds what would otherwise stop the first forward pass with a compiler's error."""
    for index in range(torch.cuda.device_count()):
        if torch.cuda.get_device_capability(index) < (8, 0):
            raise RuntimeError(f"they need Ampere or later, and GPU {index} is a {torch.cuda.get_device_name(index)}")
    try:
        from triton.runtime import driver

        driver.active.get_current_target()  # compiles Triton's own link to CUDA
    except Exception as error:
        raise RuntimeError(f"they need Triton, a C compiler and Python's headers ({error})") from error
