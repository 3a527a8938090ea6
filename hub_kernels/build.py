"""Builds the kernel repo, in the layout that the `kernels` package loads.

    python hub_kernels/build.py [OUT]

A Triton build is `common/` together with one target's folder, and the CPU's is `cpu/`.
OUT defaults to the copy that ships inside the package.
"""

from __future__ import annotations

import argparse
import base64
import hashlib
import json
import shutil
from pathlib import Path

SOURCE = Path(__file__).resolve().parent
SHIPPED = SOURCE.parent / "src" / "kimi_hf" / "ops" / "kernel_repo"
BACKENDS = {"cann": ("common", "cann"), "cpu": ("cpu",), "cuda": ("common", "cuda")}
VERSION = 2  # of the operators' signatures. On the Hub, version N is the branch vN.


def build(out: Path = SHIPPED) -> Path:
    for backend, parts in BACKENDS.items():
        sources = (path for part in parts for path in (SOURCE / part).iterdir() if path.suffix in (".py", ".c", ".h"))
        files = {path.name: path.read_bytes() for path in sources}
        digests = {name: base64.b64encode(hashlib.sha256(files[name]).digest()).decode() for name in sorted(files)}
        # `kernels` imports a build under its id, so builds that differ must not share one.
        fingerprint = hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:10]
        metadata = {
            "name": "kimi-kernels",
            "id": f"_kimi_kernels_{backend}_{fingerprint}",
            "version": VERSION,
            "license": "Apache-2.0",
            "python-depends": [],
            "backend": {"type": backend},
            "digest": {"algorithm": "sha256", "files": digests},
        }
        files["metadata.json"] = (json.dumps(metadata, indent=2) + "\n").encode()
        variant = out / "build" / f"torch-{backend}"
        if files == {path.name: path.read_bytes() for path in variant.glob("*.*")}:
            continue  # another process may be reading it
        shutil.rmtree(variant, ignore_errors=True)
        variant.mkdir(parents=True)
        for name, contents in files.items():
            (variant / name).write_bytes(contents)
    return out


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", nargs="?", type=Path, default=SHIPPED)
    print(build(parser.parse_args().out))
