"""The time, memory and error of `kimi-hf convert` on a CPU, on Linux: python -m benchmarks.converting

The source is one layer of MXFP4 experts at K3's widths, with random normal weights. Its adapter is 2% of their size.
"""

import contextlib
import io
import multiprocessing
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

from kimi_hf import KimiK3ForCausalLM, KimiK3TextConfig
from kimi_hf.checkpoint.json_files import write_json_object
from kimi_hf.cli.main import main as kimi_hf
from kimi_hf.experts.spec import matrix_features, write_matrix
from kimi_hf.formats.mxfp4 import Mxfp4, mxfp4_settings

_EXPERTS, _WIDTH, _INNER, _RANK, _STD, _UPDATE = 16, 3584, 3072, 16, 0.02, 0.02
_SHARD = "256MiB"


def _save_inputs(root: Path) -> None:
    sizes = {"num_hidden_layers": 1, "vocab_size": 256, "hidden_size": _WIDTH, "num_attention_heads": 1}
    experts = {"num_experts": _EXPERTS, "num_experts_per_token": 2, "moe_intermediate_size": _INNER}
    torch.manual_seed(0)
    model = KimiK3ForCausalLM(KimiK3TextConfig(**sizes, **experts, quantization_config=mxfp4_settings())).bfloat16()
    path, factors = "model.layers.0.block_sparse_moe.experts", {}
    module = model.get_submodule(path)
    first, *others = module.writable_entries()
    for matrix in ("w1", "w2", "w3"):
        outputs, inputs = matrix_features(module.spec, matrix)
        write_matrix(module.spec, first, matrix, Mxfp4().quantize(_STD * torch.randn(outputs, inputs)))
        factors[f"{path}.{matrix}.lora_A.weight"] = torch.randn(_EXPERTS, _RANK, inputs) / _RANK**0.5
        factors[f"{path}.{matrix}.lora_B.weight"] = torch.randn(_EXPERTS, outputs, _RANK) * _STD * _UPDATE
    for entries in others:
        for name, tensor in entries.items():
            tensor.copy_(first[name])
    model.save_pretrained(root / "source")
    (root / "adapter").mkdir()
    save_file(factors, root / "adapter" / "adapter_model.safetensors")
    write_json_object(root / "adapter" / "adapter_config.json", {"peft_type": "LORA", "r": _RANK, "lora_alpha": _RANK})


def _convert(root: Path, target: str) -> str:
    options = ["--to", target, "--adapter", str(root / "adapter"), "--max-shard-size", _SHARD, "--overwrite"]
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    with contextlib.redirect_stdout(io.StringIO()) as out:
        if kimi_hf(["convert", str(root / "source"), str(root / "out"), *options]):
            raise RuntimeError(f"The conversion to {target} failed")
    rate = 3 * _EXPERTS * _WIDTH * _INNER / (time.process_time() - start)
    growth = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    report = (line for line in out.getvalue().splitlines() if not line.endswith(".safetensors"))
    return "\n".join([f"{target}: {rate / 1e6:.0f} M weights a CPU second, peak memory +{growth:.0f} MiB", *report, ""])


def main() -> None:
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as fresh:
        fresh.submit(_save_inputs, Path(folder)).result()
        for target in ("bf16", "mxfp4", "w4a8"):
            print(fresh.submit(_convert, Path(folder), target).result(), flush=True)


if __name__ == "__main__":
    main()
