"""Runs a launch's device IR on this CPU, with Huawei's library linked in and a counter in place of each instruction.

Control flow is real, and so are the scalars that a kernel reads from its arguments. Vector values are not computed, and
nothing is timed. It covers the A2 and the A3, and needs gcc and LLVM 19's tools in $KIMI_HF_MLIR.
"""

import ctypes
import functools
import os
import re
import subprocess
import tempfile
from pathlib import Path

import torch

from tests.ascend.device_ir import BACKEND, device_ir

FIELDS = (
    *("instructions", "repeats", "narrow", "cycles", "barriers"),  # narrow repeats use an eighth of the lanes or less
    *("bytes", "scalars", "waits", "multiply_adds", "traps"),
)
# For a repeat, from the cost model in Huawei's pto-isa. All others take 2, as an add or a multiply does.
CYCLES = {"VCADD": 7, "VCMAX": 7, "VCMIN": 7, "VDIV": 8, "VEXP": 4, "VREDUCEv2": 14}
# By the start of an instruction's name. Its arguments are a0, a1 and so on.
EFFECTS = {
    "GET_CTRL": "return control",
    "SET_CTRL": "control = a0",
    "SBITSET0": "return a0 & ~(1ul << a1)",
    "SBITSET1": "return a0 | 1ul << a1",
    "MOVEMASK": "mask[a0] = a1",
    "GET_BLOCK_IDX": "return block",
    "GET_SUBBLOCKID": "return half",
    "GET_SUBBLOCKDIM": "return 2",
    "GET_(ACC_VAL|MAX_MIN_CNT|RSVD_CNT)": "counts.scalars++; return 0",
    "ST_DEV": "counts.scalars++",
    "BARRIER": "counts.barriers++",
    "WAIT_FLAG_DEV": "counts.waits++",
    "TRAP": "counts.traps++",
    "MOV_(OUT_TO_UB|UB_TO_OUT)_ALIGN": "counts.bytes += field(a2, 4, 12) * field(a2, 16, 21)",
    "MOV_OUT_TO_L1_MULTI_ND2NZ": "counts.bytes += field(a2, 4, 12) * field(a2, 16, 16) * field(a2, 32, 16) * WIDTH",
    "FIX_L0C_TO_OUT": "counts.bytes += field(a2, 4, 12) * field(a2, 16, 16) * LAST_WIDTH",
    "MAD": "counts.multiply_adds += field(a3, 0, 12) * field(a3, 12, 12) * field(a3, 24, 12)",
    "MOV_UB_TO_UB": "unmasked((field(a2, 4, 12) * field(a2, 16, 16) + 7) / 8, CYCLES)",
    "S_VNCHWCONV": "unmasked(2 * (a2 >> 56), CYCLES)",  # 16 blocks, where a repeat has 8
    "VBRCB|VCMPV": "unmasked(LAST >> 56, CYCLES)",
    "V(SHR|CADD|CMAX|CMIN)": "masked(BEFORE_LAST >> 56, WIDTH, CYCLES)",
    "V(?!BS32|MRGSORT)|MOVEV_": "masked(LAST >> 56, WIDTH, CYCLES)",
    "(SET|WAIT)_|MOVEVA|LOAD_L1|CREATE_CBUF|DCCI": "",
}


def count(launch, target, programs):
    """The counts of each core. A program has one vector core, or a cube core and up to two of those."""
    workspace = torch.empty(1 << 28, dtype=torch.uint8)
    words = [ctypes.c_uint64(workspace.data_ptr())] * 3  # it stands for the cores' flags and their lock too
    for name, kind in launch.signature.items():
        value, scalar = launch.values[name], ctypes.c_float if kind == "fp32" else ctypes.c_int32
        words.append(ctypes.c_uint64(value.data_ptr()) if torch.is_tensor(value) else scalar(value))
    cores = []
    for name, text in device_ir(launch, target).items():
        library, entry = _compiled(text)
        totals = (ctypes.c_uint64 * len(FIELDS)).in_dll(library, "counts")
        for program in range(programs):
            for half in range(2 if name.endswith("_mix_aiv") else 1):
                library.start(ctypes.c_uint64(program), ctypes.c_uint64(half))
                entry(*words, *map(ctypes.c_int32, (programs, 1, 1)))
                cores.append(dict(zip(FIELDS, totals, strict=True)))
    return cores


@functools.cache
def _compiled(text):
    tools, name = Path(os.environ["KIMI_HF_MLIR"]), re.search(r"^define dso_local void @(\w+)", text, re.MULTILINE)[1]
    core = "aic" if re.search(r"addrspace\(2\)", text) else "aiv"  # only the cube has an L1 buffer
    libraries = BACKEND / f"bishengir/lib/meta_op.{core}.c220.O2.bc", BACKEND / "lib/libdevice.220.bc"
    # The library's shifts take a scratch buffer that the compiler does not pass, and look at it.
    text = (
        re.sub(r"(call void @_mlir_ciface_vsh[lr]s_.*)\)", r"\1, ptr @spare)", text)
        + "@spare = global [8 x i64] zeroinitializer"
    )
    text = _for_this_cpu(_run(text, tools / "llvm-link", "--only-needed", "--suppress-warnings", "-S", "-", *libraries))
    declared = re.findall(r"^declare (\S+) @hivm_(\w+)\((.*)\)", text, re.MULTILINE)
    source = "\n".join([Path(__file__).with_suffix(".h").read_text(), *(_counter(*x) for x in declared)])
    with tempfile.TemporaryDirectory() as folder:
        code, library = Path(folder, "kernel.o"), Path(folder, "kernel.so")
        _run(text, tools / "llc", "-O0", "-mcpu=native", "-relocation-model=pic", "-filetype=obj", "-o", code)
        _run(source, "gcc", "-O1", "-shared", "-fPIC", "-Wl,-Bsymbolic", code, "-xc", "-", "-lm", "-o", library)
        loaded = ctypes.CDLL(library)
    return loaded, getattr(loaded, name)


def _for_this_cpu(text):
    text = re.sub(r"^target .*\n", "", text, flags=re.MULTILINE)
    text = re.sub(r"^(attributes #\d+ = )\{.*\}", r"\1{ nounwind }", text, flags=re.MULTILINE)
    text = re.sub(r"@llvm\.hivm\.([\w.]+)", lambda found: "@hivm_" + found[1].replace(".", "_"), text)
    text = re.sub(r" immarg", "", text)
    places = iter(range(len(text)))

    def redirected(access):  # addresses in the on-chip buffer start at zero
        place = f"%on_chip.{next(places)}"
        return f"  {place} = call ptr @scalar_access({access[2]})\n{access[1]}ptr {place}{access[3]}"

    access = r"^(  (?:%\S+ = load|store) [^\n]*?, )(ptr addrspace\(6\) [^\n]*?)(, align .*)$"
    return re.sub(access, redirected, text, flags=re.MULTILINE) + "declare ptr @scalar_access(ptr addrspace(6))\n"


def _counter(result, name, parameters):
    """An instruction as a C function. One that is not known is an error, since it would count as free."""
    effect = next((effect for start, effect in EFFECTS.items() if re.match(start, name)), None)
    if effect is None:
        raise NotImplementedError(f"nothing counts the instruction {name}")
    kinds = ["float" if re.match("float|half|bfloat", x) else "u64" for x in parameters.split(", ") if x]
    widths = [int(bits) // 8 for bits in re.findall(r"[fsub](8|16|32|64)", name)] or [4]
    values = {"WIDTH": max(widths), "LAST_WIDTH": widths[-1], "CYCLES": CYCLES.get(name.partition("_")[0], 2)}
    values |= {"LAST": f"a{len(kinds) - 1}", "BEFORE_LAST": f"a{len(kinds) - 2}"}
    effect = re.sub(r"[A-Z_]{4,}", lambda word: str(values.get(word[0], word[0])), effect)
    listed = ", ".join(f"{kind} a{index}" for index, kind in enumerate(kinds))
    return f"{'void' if result == 'void' else 'u64'} hivm_{name}({listed}) {{ {effect}; }}"


def _run(text, *command):
    run = subprocess.run(command, input=text, capture_output=True, text=True)
    if run.returncode:
        raise RuntimeError(f"{Path(command[0]).name}: {run.stderr[:1000]}")
    return run.stdout
