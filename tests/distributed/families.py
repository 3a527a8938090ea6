"""Every family and format on the ranks, first as loaded and then with LoRA on all that can take it."""

from functools import partial
from operator import itemgetter
from unittest.mock import patch

import torch
import torch.distributed as dist
from peft import IA3Config, LoraConfig, get_peft_model
from torch.distributed.tensor import DTensor
from transformers import AutoModelForImageTextToText, Trainer, TrainingArguments

import kimi_hf
from tests.distributed import scenarios as k3
from tests.distributed.scenarios import SEQUENCE, batch_of, message, whole
from tests.formats.builders import quantize_checkpoint
from tests.models.relatives.tiny import WRITERS, media_inputs
from tests.support import random_ids, tiny_model
from tests.training.samples import GradientLog

_TP_EP, _FSDP_EP = {"tp_size": 2, "ep_size": 2}, {"fsdp_size": 2, "ep_size": 2}

# By the number of ranks and a name: the family and its format, the `DistributedConfig`, and `expert_offload`.
CASES = {
    2: {
        "k3 w4a8 sequence": ("k3 w4a8", _TP_EP | SEQUENCE, None),
        "k31 eco sequence": ("k31 eco", _TP_EP | SEQUENCE, "cpu"),
        "k31 eco fsdp ep": ("k31 eco", _FSDP_EP, None),
        "k31 eco pp": ("k31 eco", {"pp_size": 2}, None),
        "k25 int4 sequence": ("k25 int4", _TP_EP | SEQUENCE, None),
        "k25 int4 fsdp ep": ("k25 int4", _FSDP_EP, None),
        "k25 w4a8 tp ep": ("k25 w4a8_static", _TP_EP, "cpu"),
        "k25 mixed tp": ("k25 mixed", {"tp_size": 2}, None),
        "k25 mixed fsdp": ("k25 mixed", {"fsdp_size": 2}, None),
        "dots fp8 tp ep": ("dots fp8", _TP_EP, None),
        "dots fp8 fsdp ep offloaded": ("dots fp8", _FSDP_EP, "disk"),
        "dots fp8 pp": ("dots fp8", {"pp_size": 2}, None),
    },
    # Two groups hold each expert.
    4: {"k3 w4a8 fsdp tp ep": ("k3 w4a8", {"fsdp_size": 2, "tp_size": 2, "ep_size": 2}, None)},
}
SAVED = ["k25 int4 fsdp ep", "k25 mixed tp", "dots fp8 tp ep"]


def write_checkpoints(folder):
    kda = {"num_heads": 2, "kda_layers": [1], "full_attn_layers": [2]}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    tiny_model(packed=False, num_hidden_layers=2, num_experts=8, kda=kda, **heads).save_pretrained(folder / "k3")
    pruned = {"num_hidden_layers": 3, "n_routed_experts_per_layer": [0, 6, 8], "top_k": 4}
    kda |= {"full_attn_layers": [2, 3]}
    tiny_model(packed=False, kda=kda, **pruned, **heads).save_pretrained(folder / "k31")
    WRITERS["k25"](folder / "k25")
    WRITERS["dots"](folder / "dots", num_hidden_layers=3)
    for name in {case[0] for cases in CASES.values() for case in cases.values()}:
        family, recipe = name.split()
        quantize_checkpoint(folder / family, folder / name, recipe)


def load(folder, settings=None, **options):
    return k3.load(folder, settings, AutoModelForImageTextToText, **options)


def batch(checkpoint, index):
    """Even batches have media, and odd ones have none. They are longer than Dots3-Note's window and top-k."""
    if (family := checkpoint.split()[0]) in ("k3", "k31"):
        return k3.batch(index)
    return {"input_ids": random_ids(1, 15, seed=index)} if index % 2 else media_inputs(family)


def one_pass(model, inputs, backward=True):
    model.zero_grad()
    output = model(**inputs, use_cache=False, labels=inputs["input_ids"] % 256 if backward else None)
    if backward:
        output.loss.backward()
    gradients = {name: whole(x.grad) for name, x in model.named_parameters() if x.grad is not None}
    return {"logits": output.logits.detach(), "gradients": gradients}


@patch("kimi_hf.layers.sparse_mla.QUERIES_AT_ONCE", 5)
@patch("kimi_hf.parallel.memory.PROMPT_PIECE", 9)
def behaviour(model, inputs, backward=True):
    """Prompts are read in pieces, and the ranks take turns with the indexer's blocks."""
    generated = model.generate(**inputs, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    return one_pass(model, inputs, backward) | {"decoded": torch.stack(generated.logits)}


def _adapt(model, **options):
    """Each rank starts from other values, and none is zero."""
    torch.manual_seed(dist.get_rank())
    settings = {"r": 2, "lora_alpha": 1, "target_modules": "all-linear", "init_lora_weights": False}
    return get_peft_model(model, kimi_hf.prepare_lora(model, LoraConfig(**settings | options)))


def _held(model):
    return {key: list((x.to_local() if isinstance(x, DTensor) else x).shape) for key, x in model.state_dict().items()}


def _case(folder, size, name):
    checkpoint, settings, offload = CASES[size][name]
    inputs = batch(checkpoint, batch_of(dist.get_rank(), settings))
    model = load(folder / checkpoint, settings, expert_offload=offload)
    result = {"held": _held(model), "plain": behaviour(model, inputs, "pp_size" not in settings)}
    if name in SAVED:
        model.save_pretrained(folder / f"saved {name}")
    if "pp_size" in settings:
        return result
    model = _adapt(model).eval()
    result |= {"adapted": behaviour(model, inputs), "held adapted": _held(model)}
    model.save_pretrained(folder / f"adapter {name}", is_main_process=dist.get_rank() == 0)
    return result


def _reloaded(folder):
    """An adapter that other ranks saved, in another split."""
    dist.barrier()
    model = kimi_hf.load_adapter(load(folder / "k25 int4", _TP_EP), folder / "adapter k25 int4 fsdp ep")
    with torch.no_grad():
        logits = model(**batch("k25", 0)).logits
    experts = model.get_decoder().layers[1].mlp.experts
    return {"logits": logits, "merging": message(experts.w1.merge)}


def trained_with_images_only(folder):
    """By plain Trainer, with adapters that the rank without images never reaches."""
    model = load(folder / "k3 w4a8", _FSDP_EP if dist.is_initialized() else None)
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(r=2, target_modules=["wqkv", "fc0"], init_lora_weights=False))
    options = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1 if dist.is_initialized() else 2}
    options |= {"max_steps": 1, "save_strategy": "no", "use_cpu": True, "remove_unused_columns": False}
    arguments = TrainingArguments(folder / "plain", activation_checkpointing=True, max_grad_norm=0, **options)
    batches = [inputs | {"labels": inputs["input_ids"]} for inputs in map(k3.batch, (0, 1))]
    Trainer(model, arguments, itemgetter(0), batches, callbacks=[log := GradientLog()]).train()
    return log.steps[0]


def _with_dropout(folder):
    model = _adapt(load(folder / "k3 w4a8", {"tp_size": 2}), lora_dropout=0.5).train()
    return [model(**batch("k3", 1), output_hidden_states=True).hidden_states[-1].detach() for _ in range(2)]


def _refused(folder):
    model, ids = load(folder / "k25 int4", {"tp_size": 2}), random_ids(1, 4)
    refusals = {
        "`use_dora`": message(_adapt, model, use_dora=True),
        "`modules_to_save`": message(_adapt, model, modules_to_save=["lm_head"]),
        "`init_lora_weights`": message(_adapt, model, init_lora_weights="pissa"),
    }
    embedding = get_peft_model(model, LoraConfig(target_modules=["embed_tokens"]))
    refusals["embed_tokens is split by `tp_size`"] = message(embedding, ids)
    other = get_peft_model(embedding.unload(), IA3Config(target_modules=["q_a_proj"], feedforward_modules=[]))
    refusals["must be LoRA"] = message(other, ids)
    (model := other.unload()).add_adapter(LoraConfig(target_modules=["q_a_proj"]))
    return refusals | {"trained": message(model.train(), ids), "saved": message(model.save_pretrained, folder / "no")}


def scenarios(size, folder):
    for name in CASES[size]:
        yield name, partial(_case, folder, size, name)
    if size == 2:
        yield "reloaded", partial(_reloaded, folder)
        yield "images only", partial(trained_with_images_only, folder)
        yield "dropout", partial(_with_dropout, folder)
        yield "refused adapters", partial(_refused, folder)
