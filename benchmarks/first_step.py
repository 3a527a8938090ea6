"""`kimi-hf finetune` on a machine that has compiled nothing yet."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import kimi_hf

from .measuring import Ceilings, Row, release_memory
from .slice_model import VOCABULARY, build_slice, k3_config

_CACHES = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "CUDA_CACHE_PATH", "KIMI_HF_CACHE", "HF_HOME")


def measure(_: Ceilings, config=None, tokens: int = 8192) -> Iterator[Row]:
    """Times eight layers that each open a residual block, with cold experts. They compile the release's kernels."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        build_slice(config or k3_config(8, 32, VOCABULARY, 1)).save_pretrained(folder / "model")
        release_memory()
        kimi_hf.KimiK3Tokenizer.from_pretrained(kimi_hf.toy.MODEL_FOLDER).save_pretrained(folder / "model")
        (folder / "data.jsonl").write_text(json.dumps({"prompt": "Count.", "completion": str([*range(tokens)])}))

        options = {"model": "model", "train_file": "data.jsonl", "output_dir": "out", "max_length": tokens}
        options |= {"max_steps": 1, "logging_steps": 1, "expert_offload": "cpu", "expert_cache": "2GiB"}
        command = [sys.executable, "-um", "kimi_hf", "finetune", *(f"--{key}={x}" for key, x in options.items())]
        environment, start = os.environ | {key: str(folder / key) for key in _CACHES}, time.perf_counter()
        with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE, text=True) as run:
            lines = [(line, time.perf_counter() - start) for line in run.stdout]
        if run.returncode:
            raise subprocess.CalledProcessError(run.returncode, command)
    loaded, stepped = (next(at for line, at in lines if mark in line) for mark in ("Training ", "'loss'"))
    yield Row("`finetune`'s first step, after the load", stepped - loaded, "s", limit=180, target="3 minutes")
    yield Row("The same, from the command's start", stepped, "s")
