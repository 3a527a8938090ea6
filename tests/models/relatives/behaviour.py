"""What a model makes of fixed inputs. Stock transformers runs this too, so nothing here imports kimi_hf."""

import re
from contextlib import ExitStack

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


def _steer_in_place(_, __, out):
    out[:, -1] += 0.5


def _steer_keyword(_, args, kwargs):
    return args, kwargs | {"hidden_states": kwargs["hidden_states"] * 0.7}


@torch.no_grad()
def probed(model):
    """What hooks that were written for a native model read while others steer it, in a prompt and in decoding."""
    decoder, found = model.get_decoder(), {}
    layers, prompt = decoder.layers, token_ids(2, LENGTH)

    def keep(name, *tensors):
        for index, x in enumerate(tensors):
            found[name, index, len(found)] = x.clone()

    with ExitStack() as hooks:
        for hook in (
            layers[0].register_forward_hook(_steer_in_place),
            layers[1].register_forward_pre_hook(lambda _, args: args[0] * 1.5),
            layers[1].input_layernorm.register_forward_pre_hook(lambda _, args: (args[0].roll(1, -1),)),
            layers[1].self_attn.register_forward_pre_hook(_steer_keyword, with_kwargs=True),
            layers[2].post_attention_layernorm.register_forward_hook(lambda _, __, out: out * 2),
            layers[2].self_attn.register_forward_hook(lambda _, __, out: (-out[0], *out[1:])),
            layers[2].register_forward_hook(lambda _, args, out: (out + args[0]) / 2),
            decoder.norm.register_forward_hook(lambda _, __, out: out.flip(-1)),
        ):
            hooks.enter_context(hook)
        for name, module in decoder.named_modules():
            if re.fullmatch(r"norm|layers\.\d(\.(input_layernorm|post_attention_layernorm|mlp))?", name):
                hook = module.register_forward_hook(lambda _, args, out, name=name: keep(name, *args, out))
                hooks.enter_context(hook)
        gate = layers[1].mlp.gate.register_forward_hook(lambda _, __, out: keep("gate", *(x.sort()[0] for x in out)))
        hooks.enter_context(gate)
        keep("steered", *model.generate(prompt, **GREEDY).logits)
    keep("lens", model.lm_head(decoder.norm(model(prompt, output_hidden_states=True).hidden_states[1])))

    model.set_attn_implementation("eager")
    reply = model.generate(**(padded := padded_prompts()), **GREEDY, output_attentions=True)
    keep("eager", *reply.logits)
    keep("attentions", *(x * padded["attention_mask"][:, None, :, None] for x in reply.attentions[0]))
    keep("attentions of a step", *reply.attentions[-1])
    return found
