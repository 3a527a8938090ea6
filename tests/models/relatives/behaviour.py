"""What a model makes of fixed inputs. Stock transformers runs this too, so nothing here imports kimi_hf."""

import torch

from tests.models.relatives.tiny import TOP_K, WINDOW, media_inputs

LENGTH = 3 * max(TOP_K, WINDOW) + 1
GREEDY = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def token_ids(*shape, seed=0):
    return torch.randint(0, 256, shape, generator=torch.Generator().manual_seed(seed))


def padded_prompts():
    """The second row is shorter than the window and the top-k, and outgrows the first while decoding."""
    mask = torch.arange(LENGTH) >= torch.tensor([[0], [LENGTH - WINDOW + 2]])
    return {"input_ids": token_ids(2, LENGTH), "attention_mask": mask.long()}


def on(device, inputs):
    return {name: x.to(device) for name, x in inputs.items()}


def behaviour(model, family=None, backward=True, device="cpu"):
    """Logits, tokens and gradients, on the CPU. With `family`, also for images, video and sound."""
    reply = model.generate(**on(device, padded_prompts()), **GREEDY)
    found = {"tokens": reply.sequences, "decoded": torch.stack(reply.logits)}
    inputs = {"input_ids": token_ids(1, LENGTH, seed=1).to(device)}
    if family:
        media = on(device, media_inputs(family))
        found["media decoded"] = torch.stack(model.generate(**media, **GREEDY).logits)
        inputs = media | {"input_ids": torch.cat([media["input_ids"], inputs["input_ids"]], 1)}
    with torch.set_grad_enabled(backward):
        out = model(**inputs, labels=inputs["input_ids"] % 256, use_cache=False)
    if backward:
        out.loss.backward()
        found |= {f"gradient of {name}": x.grad for name, x in model.named_parameters() if x.grad is not None}
        model.zero_grad()
    return {name: x.detach().cpu() for name, x in (found | {"logits": out.logits}).items()}
