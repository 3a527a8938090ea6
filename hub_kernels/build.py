"""Builds the kernel repo, in the layout that the `kernels` package loads.

    python hub_kernels/build.py [OUT]

A build is the package without the other back ends' folders, and with a copy of kimi-hf's references and self-check.
OUT defaults to the copy that ships inside the package.
"""

from __future__ import annotations

import argparse
import base64
import hashlib
import json
import shutil
import tomllib
from pathlib import Path

SOURCE = Path(__file__).resolve().parent
PACKAGE = SOURCE / "torch-ext" / "kimi_kernels"
KIMI_HF = SOURCE.parent / "src" / "kimi_hf"
SHIPPED = KIMI_HF / "ops" / "kernel_repo"
SETTINGS = tomllib.loads((SOURCE / "build.toml").read_text(encoding="utf-8"))


def files_for(backend: str) -> dict[str, bytes]:
    folders = (".", backend) if backend == "cpu" else (".", "common", backend)
    patterns = [f"{folder}/*.{suffix}" for folder in folders for suffix in SETTINGS["torch-noarch"]["pyext"]]
    own = {path.relative_to(PACKAGE).as_posix(): path for pattern in patterns for path in PACKAGE.glob(pattern)}
    upstream = (f"upstream/{name}.py" for name in ("__init__", "fla_tiles", "patches", "torch_internals"))
    shared = ("ops/*.py", "ops/self_check/*.py", *upstream)
    copied = {f"reference/{x.relative_to(KIMI_HF).as_posix()}": x for pattern in shared for x in KIMI_HF.glob(pattern)}
    return {name: path.read_bytes() for name, path in (own | copied).items()} | {"reference/__init__.py": b""}


def build(out: Path = SHIPPED) -> Path:
    general = SETTINGS["general"]
    for backend in general["backends"]:
        files = files_for(backend)
        digests = {name: base64.b64encode(hashlib.sha256(files[name]).digest()).decode() for name in sorted(files)}
        # `kernels` imports a build under its id, so builds that differ must not share one.
        fingerprint = hashlib.sha256(json.dumps(digests).encode()).hexdigest()[:10]
        metadata = {
            "name": general["name"],
            "id": f"_kimi_kernels_{backend}_{fingerprint}",
            "version": general["version"],
            "license": general["license"],
            "python-depends": [],
            "backend": {"type": backend},
            "digest": {"algorithm": "sha256", "files": digests},
        }
        files["metadata.json"] = (json.dumps(metadata, indent=2) + "\n").encode()
        variant = out / "build" / f"torch-{backend}"
        present = (path for path in variant.rglob("*.*") if "__pycache__" not in path.parts)
        if files == {path.relative_to(variant).as_posix(): path.read_bytes() for path in present}:
            continue  # another process may be reading it
        shutil.rmtree(variant, ignore_errors=True)
        for name, contents in files.items():
            (variant / name).parent.mkdir(parents=True, exist_ok=True)
            (variant / name).write_bytes(contents)
    shutil.copyfile(SOURCE / "CARD.md", out / "build" / "CARD.md")
    return out


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", nargs="?", type=Path, default=SHIPPED)
    print(build(parser.parse_args().out))
