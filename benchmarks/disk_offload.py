"""The anonymous memory of generating from disk on a CPU, on Linux: python -m benchmarks.disk_offload

Mapped pages of the checkpoint are not anonymous: the system drops them when it needs the room.
"""

import multiprocessing
import re
import sys
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

from kimi_hf import KimiK3ForCausalLM, KimiK3TextConfig
from kimi_hf.formats.mxfp4 import mxfp4_settings

_MIB, _CACHE, _NEW_TOKENS = 2**20, 256 * 2**20, 24


def _save_checkpoint(folder: str) -> None:
    """Saves eight layers of 96 experts of 1.6 MiB, and little else."""
    config = KimiK3TextConfig(
        num_hidden_layers=8,
        vocab_size=256,
        hidden_size=1024,
        num_attention_heads=1,
        kv_lora_rank=64,
        num_experts=96,
        num_experts_per_token=4,
        moe_intermediate_size=1024,
        quantization_config=mxfp4_settings(),
    )
    torch.manual_seed(0)
    model = KimiK3ForCausalLM(config)
    for name, tensor in model.state_dict().items():
        if name.endswith(("_packed", "_scale")):
            tensor.random_(*((0, 256) if name.endswith("_packed") else (119, 122)))
    model.save_pretrained(folder)


def _anonymous() -> int:
    sizes = re.findall(r"^Anonymous: +(\d+) kB", Path("/proc/self/smaps_rollup").read_text(), re.MULTILINE)
    return 1024 * sum(map(int, sizes))


def _generate(folder: str, options: dict) -> tuple[int, float, list[int]]:
    """Gives the peak growth of anonymous memory from before loading, the seconds of generating, and the tokens."""
    samples, done = [_anonymous()], threading.Event()

    def watch() -> None:
        while not done.wait(0.02):
            samples.append(_anonymous())

    threading.Thread(target=watch, daemon=True).start()
    model, start = KimiK3ForCausalLM.from_pretrained(folder, **options), time.perf_counter()
    tokens = model.generate(torch.arange(16)[None], max_new_tokens=_NEW_TOKENS)
    done.set()
    return max(*samples, _anonymous()) - samples[0], time.perf_counter() - start, tokens[0].tolist()


def main() -> None:
    runs = {
        "Resident": {},
        "From disk, no hot cache": {"expert_offload": "disk", "expert_cache": 0},
        f"From disk, a cache of {_CACHE // _MIB} MiB": {"expert_offload": "disk", "expert_cache": _CACHE},
    }
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        fresh.submit(_save_checkpoint, folder).result()
        size = sum(path.stat().st_size for path in Path(folder).glob("*.safetensors"))
        results = [fresh.submit(_generate, folder, options).result() for options in runs.values()]

    print(f"A checkpoint of {size / _MIB:,.0f} MiB, {size / _CACHE:.1f} times the cache; {_NEW_TOKENS} new tokens")
    for name, (growth, seconds, _) in zip(runs, results, strict=True):
        print(f"{name:<32}{growth / _MIB:8,.0f} MiB anonymous{seconds:8.1f} s")
    if any(tokens != results[0][2] for _, _, tokens in results):
        sys.exit("The runs gave different tokens.")


if __name__ == "__main__":
    main()
