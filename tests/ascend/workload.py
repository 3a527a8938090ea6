"""One pass through all that the model does, on whichever device it is."""

import torch
from safetensors.torch import load_file

from tests.support import GOLDEN, random_ids


def run_workload(model, extras=False):
    """Logits, tokens and gradients, on the CPU. `extras` also runs what is random, or differs only in its cache."""
    device, golden = model.device, load_file(GOLDEN / "k3-mxfp4" / "expected.safetensors")
    images = {key: golden[f"image.{key}"].to(device) for key in ("input_ids", "pixel_values", "grid_thws")}
    ids, mask = random_ids(2, 7).to(device), (torch.arange(7) >= torch.tensor([[0], [2]])).long().to(device)
    prompt = {"input_ids": ids, "attention_mask": mask, "max_new_tokens": 2}

    generated = model.generate(**prompt, prefill_chunk_size=4, output_logits=True, return_dict_in_generate=True)
    results = {"tokens": generated.sequences, "decoded": torch.stack(generated.logits)}
    with torch.no_grad():
        results["packed"] = model(ids[:1], position_ids=torch.tensor([[0, 1, 2, 0, 0, 1, 2]], device=device)).logits
    output = model(**images, labels=images["input_ids"], use_cache=False)
    output.loss.backward()
    results |= {"images": output.logits} | {
        f"gradient of {name}": weight.grad for name, weight in model.named_parameters() if weight.grad is not None
    }
    if extras:
        model.generate(**prompt, do_sample=True, temperature=0.7, top_k=20, top_p=0.9, cache_implementation="static")
        model.generate(**prompt, num_beams=2)
    return {name: x.detach().cpu() for name, x in results.items()}
