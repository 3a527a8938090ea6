"""Checkpointed LoRA steps in the layouts that training takes. Without settings, they give one process's answers."""

import warnings
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model

import kimi_hf
from kimi_hf.layers.projections import _Update
from kimi_hf.upstream.torch_internals import full_tensor
from tests.distributed import families
from tests.distributed.collectives import Collectives
from tests.distributed.scenarios import SEQUENCE, batch_of

_WHOLE = {"tp_size": 2, "ep_size": 2} | SEQUENCE
# By the number of ranks and a name: the checkpoint, the `DistributedConfig`, `expert_offload`, and `use_reentrant`.
CASES = {
    2: {
        "whole": ("k3-wide mxfp4", _WHOLE, "cpu", False),
        "reentrant": ("k3-wide mxfp4", _WHOLE, "cpu", True),
        "resident": ("k3-wide mxfp4", _WHOLE, None, False),
        "no latent": ("k25-wide int4", _WHOLE, "cpu", False),
        "no latent, reentrant": ("k25-wide int4", _WHOLE, "cpu", True),
        "pairs sent": ("k3-wide mxfp4", _WHOLE | {"ep_implementation": "all_to_all"}, "cpu", False),
        "fsdp": ("k3-wide mxfp4", {"fsdp_size": 2, "ep_size": 2}, "cpu", False),
    },
    4: {
        "whole": ("k3-wide mxfp4", {"tp_size": 4, "ep_size": 4} | SEQUENCE, "cpu", False),
        "slices": ("k31-wide eco", {"tp_size": 4} | SEQUENCE, "cpu", False),
    },
}
STEERED = ("k3-wide mxfp4", "k25-wide int4", "dots-wide fp8")


def adapted(folder, checkpoint, settings=None, offload=None, reentrant=False):
    model = families.load(folder / checkpoint, settings, expert_offload=offload)
    torch.manual_seed(0)
    config = LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(model, kimi_hf.prepare_lora(model, config)).train()
    model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": reentrant})
    # Its backward needs the layer's output, which the second pass must therefore get right.
    model.get_decoder().layers[-1].register_forward_hook(lambda _, __, out: out.tanh())
    return model


def loss_of(model, checkpoint, index):
    inputs = families.batch(checkpoint, index)
    return model(**inputs, labels=inputs["input_ids"] % 256, skip_logits=True).loss


def accumulated(model, checkpoint, batches):
    for index in batches:
        loss_of(model, checkpoint, index).backward()
    return {name: full_tensor(x.grad) for name, x in model.named_parameters() if x.grad is not None}


@patch("kimi_hf.parallel.adapters._BUCKET", 3000)  # a few layers' factors
def _case(folder, size, name):
    checkpoint, settings, offload, reentrant = CASES[size][name]
    model = adapted(folder, checkpoint, settings, offload, reentrant)
    batches = [batch_of(dist.get_rank(), settings)] if "fsdp_size" in settings else [0, 1]
    with patch.object(_Update, "apply", wraps=_Update.apply) as fused:
        return {"gradients": accumulated(model, checkpoint, batches), "fused": fused.call_count}


def by_autograd(folder, settings=None):
    model = adapted(folder, checkpoint := "k3-wide mxfp4", settings)
    trained = {name: x for name, x in model.named_parameters() if x.requires_grad and "self_attn" in name}
    return dict(zip(trained, torch.autograd.grad(loss_of(model, checkpoint, 1), list(trained.values())), strict=True))


def _add_in_place(_, __, out):
    (out[0] if isinstance(out, tuple) else out).add_(0.5)


def steered(folder, checkpoint, settings=None):
    """The gradients with hooks that change the outputs of FSDP's units in place, and the warnings of a plain step."""
    model = adapted(folder, checkpoint, settings)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("always", UserWarning)
        loss_of(model, checkpoint, 0).backward()
    model.zero_grad()
    model.activation_checkpointing_disable()  # whose second pass would gather the weights anyway
    first = (decoder := model.get_decoder()).layers[0]
    for module in (first.self_attn, first, decoder.norm):
        module.register_forward_hook(_add_in_place)
    batches = [batch_of(dist.get_rank(), settings)] if settings else [0, 1]
    return accumulated(model, checkpoint, batches), [str(x.message) for x in shown]


def router_logits(folder, settings=None):
    model = families.load(folder / "k3-wide mxfp4", settings)
    return torch.stack(model(**families.batch("k3", 1), output_router_logits=True).router_logits).detach()


def _fsdp_collectives(folder):
    """Counts those of a second step, with 2 layers and with 4."""
    counts = []
    for checkpoint in ("k3-wide mxfp4", "packed"):
        model = adapted(folder, checkpoint, {"fsdp_size": 2, "ep_size": 2}, "cpu")
        loss_of(model, "k3", 1).backward()
        with Collectives() as step:
            loss_of(model, "k3", 1).backward()
        counts.append(step.counts.total())
    return counts


def scenarios(size, folder):
    for name in CASES[size]:
        yield f"step {name}", partial(_case, folder, size, name)
    if size == 2:
        yield "by autograd", partial(by_autograd, folder, _WHOLE)
        for checkpoint in STEERED:
            yield f"steered {checkpoint}", partial(steered, folder, checkpoint, CASES[2]["fsdp"][1])
        yield "router logits", partial(router_logits, folder, _WHOLE)
        yield "fsdp collectives", partial(_fsdp_collectives, folder)
