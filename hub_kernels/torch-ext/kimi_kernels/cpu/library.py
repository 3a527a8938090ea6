"""Compiles the C source for this host's instruction set, once, and starts its threads."""

from __future__ import annotations

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import torch

from .topology import own_cores

SOURCE = Path(__file__).parent
FLAGS = {
    "avx512": ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mfma"],
    "avx2": ["-mavx2", "-mfma"],
    "neon": ["-fno-schedule-insns"],  # which would load inputs so early that registers run out
}
# What Linux calls a processor's features, and the flags that use them. Kunpeng 920 has sdot, and its successors i8mm.
EXTENSIONS = {
    "avx512": [
        (["avx512_vnni", "avx512vbmi"], ["-mavx512vnni", "-mavx512vbmi"]),
        (["avx512_vnni"], ["-mavx512vnni"]),
    ],
    "avx2": [(["avx_vnni"], ["-mavxvnni"])],
    "neon": [
        (["asimddp", "i8mm"], ["-march=armv8.2-a+dotprod+i8mm"]),
        (["asimddp"], ["-march=armv8.2-a+dotprod"]),
    ],
}
COMMON_FLAGS = ["-O3", "-std=gnu11", "-ffp-contract=fast", "-pthread"]
_CPUINFO = Path("/proc/cpuinfo")


def instruction_set() -> str:
    """Chooses the instruction set as torch chooses its own, so ATEN_CPU_CAPABILITY applies."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "neon"
    if (name := torch.backends.cpu.get_cpu_capability().lower()) not in FLAGS:
        raise RuntimeError("it needs a processor with AVX-512, AVX2 or NEON")
    return name


def _extensions(instructions: str) -> list[list[str]]:
    """Lists flags for the processor's extensions, best first. An older compiler may know only the later ones."""
    features = _CPUINFO.read_text().split() if _CPUINFO.exists() else []
    choices = [flags for needs, flags in EXTENSIONS.get(instructions, []) if all(name in features for name in needs)]
    return [*choices, []]


def compiled(folder: Path, instructions: str) -> Path:
    """Gives the library in `folder`, and compiles it unless it is there and whole."""
    *better, plain = _extensions(instructions)
    for extensions in better:
        with suppress(RuntimeError):
            return _compiled(folder, instructions, extensions)
    return _compiled(folder, instructions, plain)


def _compiled(folder: Path, instructions: str, extensions: list[str]) -> Path:
    flags = [*COMMON_FLAGS, *FLAGS[instructions], *extensions, "-shared", "-fPIC"]
    sources = sorted(SOURCE.glob("*.[ch]"))
    digest = hashlib.sha256(repr((flags, platform.libc_ver(), [path.read_bytes() for path in sources])).encode())
    stem = f"experts-{instructions}-{digest.hexdigest()[:16]}"
    for library in folder.glob(f"{stem}-*.so"):
        if library.name == _name_of(library, stem):  # loading a truncated one would kill the process
            return library
    found = next(filter(shutil.which, ("cc", "gcc", "clang")), None)
    if not (compiler := shlex.split(os.environ.get("CC") or found or "")) or not shutil.which(compiler[0]):
        raise RuntimeError("it needs a C compiler: install gcc, or name one in CC")
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:  # other ranks may be compiling it too
        command = [*compiler, *flags, *(str(path) for path in sources if path.suffix == ".c"), "-o", f"{scratch}/new"]
        if (run := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise RuntimeError(f"{compiler[0]} failed: {run.stderr.strip()[-400:]}")
        library = folder / _name_of(Path(scratch, "new"), stem)
        os.replace(f"{scratch}/new", library)
    return library


def _name_of(library: Path, stem: str) -> str:
    """Gives a library's name, which holds the digest of its own bytes."""
    return f"{stem}-{hashlib.sha256(library.read_bytes()).hexdigest()[:16]}.so"


def load(folder: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(compiled(folder, instruction_set())))
    except OSError:  # a home that is read-only, or from which nothing may run
        with tempfile.TemporaryDirectory() as scratch:
            return ctypes.CDLL(str(compiled(Path(scratch), instruction_set())))


def start_workers(library: ctypes.CDLL) -> int:
    """Starts the workers, and returns the number of threads, of which the caller is one."""
    if (running := library.thread_count()) > 1:  # a checkpoint's copy of the kernels shares the library
        return running
    nodes, threads = own_cores()
    total, before = sum(map(len, nodes)), 0
    for node, cores in enumerate(nodes):
        workers = (threads - 1) * (before + len(cores)) // total - (threads - 1) * before // total
        running = library.add_node(node, (ctypes.c_int32 * len(cores))(*cores), len(cores), workers)
        before += len(cores)
    return running
