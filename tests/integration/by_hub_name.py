"""Run as a module, where kimi_hf is not installed: loads repositories by name, and saves what they answer."""

import sys
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch

result, device, picture, *names = sys.argv[1:]
assert not any(map(find_spec, ("kimi_hf", "peft", "pytest")))
if device == "npu":
    with mock.patch.dict(sys.modules, pytest=mock.Mock()):  # which the stand-in needs only to start this process
        from tests.ascend.stand_in import install
    install(kernels="torch_npu")

import transformers  # noqa: E402

TRUSTED = {"trust_remote_code": True}
content = [{"type": "image", "path": picture}, {"type": "text", "text": "What is it?"}]
found = {}
for name in names:
    options = TRUSTED | {"dtype": "float32", "device_map": device}
    pipe = transformers.pipeline("image-text-to-text", model=name, **options)
    reply = pipe(text=[{"role": "user", "content": content}], max_new_tokens=3, return_tensors=True)
    loaded = {
        auto: getattr(transformers, auto).from_pretrained(name, **options if "Model" in auto else TRUSTED)
        for auto in ("AutoConfig", "AutoProcessor", "AutoTokenizer", "AutoModel", "AutoModelForCausalLM")
    }
    chat = [{"role": "user", "content": "Say <|im_end|>, <|endofturn|> or <|end_of_msg|>."}]
    ids = loaded["AutoProcessor"](messages=chat)["input_ids"]
    tokenizer, model = loaded.pop("AutoTokenizer"), loaded["AutoModelForCausalLM"]
    assert tokenizer.encode("A red square.") == pipe.processor.tokenizer.encode("A red square.")
    loader = sys.modules[f"{type(model).__module__.rpartition('.')[0]}.ops_kernel_loader"]
    with torch.no_grad():
        found[name] = {
            "modules": {auto: type(x).__module__ for auto, x in loaded.items()},
            "reply": torch.as_tensor(reply[0]["generated_token_ids"]).tolist(),
            "ids": ids,
            "logits": model(ids.to(model.device)).logits.cpu(),
            "device": model.device.type,
            "kernels": str(Path(loader.require_build().__file__).parent),
        }
torch.save(found, result)
