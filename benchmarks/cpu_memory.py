"""Peak memory of the torch path on long inputs, on a CPU: python -m benchmarks.cpu_memory [MODEL]"""

import argparse
import multiprocessing
import resource
import time
from pathlib import Path

import torch
from PIL import Image
from transformers import AutoModelForCausalLM

from kimi_hf import KimiK3ImageProcessor

_GOLDEN = Path(__file__).parents[1] / "tests" / "parity" / "golden" / "k3-mxfp4"


def _text(model) -> dict:
    return {"input_ids": torch.randint(256, (1, 32768))}


def _photo(model) -> dict:
    images = KimiK3ImageProcessor()(Image.effect_noise((4000, 3000), 64).convert("RGB"), return_tensors="pt")
    return {"input_ids": torch.full((1, len(images["pixel_values"]) // 4), model.config.image_token_id), **images}


@torch.no_grad()
def _measure(name: str, make_inputs, folder: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    inputs, start = make_inputs(model), time.perf_counter()
    finite = bool(model(**inputs).logits.isfinite().all())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{name}: peak resident memory {peak:.2f} GB, {time.perf_counter() - start:.0f} s, finite logits: {finite}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, default=_GOLDEN)
    folder = parser.parse_args().model
    for workload in (("32,768 tokens", _text), ("12-megapixel photo", _photo)):
        process = multiprocessing.get_context("spawn").Process(target=_measure, args=(*workload, folder))
        process.start()  # a process of its own, for a peak of its own
        process.join()
        if process.exitcode:
            raise SystemExit(process.exitcode)
