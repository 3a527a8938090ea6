"""Run as a script: uses a saved folder as someone would who does not have kimi_hf. Prints what it found as JSON."""

import json
import os
import sys
from pathlib import Path

import torch

sys.modules["kimi_hf"] = None  # importing it now fails
if not torch.cuda.is_available():  # Triton interprets if it is told to at import; the pipeline is quicker without
    os.environ["TRITON_INTERPRET"] = "1"
    import triton  # noqa: F401

    del os.environ["TRITON_INTERPRET"]

from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline  # noqa: E402

folder, picture, saved_again = sys.argv[1:]
pipe = pipeline("image-text-to-text", model=folder, trust_remote_code=True, dtype="float32")
content = [{"type": "image", "path": picture}, {"type": "text", "text": "What is in the picture?"}]
reply = pipe(text=[{"role": "user", "content": content}], max_new_tokens=32)[0]["generated_text"][-1]
pipe.model.save_pretrained(saved_again)
pipe.processor.save_pretrained(saved_again)

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, use_kernels=True, dtype="float32")
builds = (module for name, module in sys.modules.items() if name.startswith("_kimi_kernels") and "." not in name)
(build,) = (module for module in builds if hasattr(module, "residual_mix"))  # the other is the host's
kernel, calls = build.residual_mix, []
build.residual_mix = lambda *arguments: calls.append(None) or kernel(*arguments)
ids = AutoTokenizer.from_pretrained(folder, trust_remote_code=True)("I see", return_tensors="pt").input_ids
model.to(pipe.model.device)(ids.to(pipe.model.device))
print(json.dumps({"reply": reply, "kernels": str(Path(build.__file__).parent), "kernel calls": len(calls)}))
