"""Every family and format on the ranks, first as loaded and then with LoRA on all that can take it."""

from contextlib import contextmanager
from functools import partial
from operator import itemgetter
from unittest.mock import patch

import torch
import torch.distributed as dist
from peft import IA3Config, LoraConfig, get_peft_model
from torch.distributed.tensor import DTensor
from transformers import AutoModelForImageTextToText, DynamicCache, Trainer, TrainingArguments

import kimi_hf
from kimi_hf.experts.routed_experts import routed_experts
from kimi_hf.formats.stored_tensors import StoredStack
from kimi_hf.upstream.torch_internals import full_tensor
from tests.distributed import scenarios as k3
from tests.distributed.scenarios import SEQUENCE, batch_of, message
from tests.formats.builders import quantize_checkpoint, read_weights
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
SAVED = {2: ["k25 int4 fsdp ep", "k25 mixed tp", "dots fp8 tp ep"], 4: []}

# Under `tp_size` alone. Two ranks have each checkpoint in each place. Four have it in one. Each has LoRA in one.
WIDE = ("k3-wide mxfp4", "k3-wide plain", "k31-wide eco", "k25-wide int4", "k25-wide w4a8_static", "dots-wide fp8")
PLACES = {"device": None, "host": "cpu", "disk": "disk"}
INNER = 128  # which leaves each of four ranks one block of 32
SLICED, UNADAPTED = [], set()
for index, checkpoint in enumerate(WIDE):
    for turn, (place, offload) in enumerate(PLACES.items(), index):
        for size in (2, 4) if turn % 3 == 0 else (2,):
            SLICED.append((size, name := f"{checkpoint} {place} of {size}"))
            CASES[size][name] = checkpoint, {"tp_size": size}, offload
            SAVED[size].append(name)
            UNADAPTED |= {name} if size == 2 and turn % 3 != 1 else set()


def write_checkpoints(folder):
    kda = {"num_heads": 2, "kda_layers": [1], "full_attn_layers": [2]}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    tiny_model(packed=False, num_hidden_layers=2, num_experts=8, kda=kda, **heads).save_pretrained(folder / "k3")
    pruned = {"num_hidden_layers": 3, "n_routed_experts_per_layer": [0, 6, 8], "top_k": 4}
    kda |= {"full_attn_layers": [2, 3]}
    tiny_model(packed=False, kda=kda, **pruned, **heads).save_pretrained(folder / "k31")
    WRITERS["k25"](folder / "k25")
    WRITERS["dots"](folder / "dots", num_hidden_layers=3)
    _write_wide(folder)
    for name in {case[0] for cases in CASES.values() for case in cases.values()}:
        family, recipe = name.split()
        if recipe == "plain":
            (folder / name).symlink_to(family)
        else:
            quantize_checkpoint(folder / family, folder / name, recipe)


def _write_wide(folder):
    """No number of ranks divides the pruned model's experts, and in one layer a rank of four has none to read."""
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "moe_intermediate_size": INNER}
    kda, k3 = {"num_heads": 4, "kda_layers": [1], "full_attn_layers": [2]}, heads | {"packed": False}
    tiny_model(num_hidden_layers=2, num_experts=8, kda=kda, **k3).save_pretrained(folder / "k3-wide")
    pruned = {"num_hidden_layers": 3, "n_routed_experts_per_layer": [0, 5, 7], "top_k": 4}
    tiny_model(kda=kda | {"full_attn_layers": [2, 3]}, **pruned, **k3).save_pretrained(folder / "k31-wide")
    WRITERS["k25"](folder / "k25-wide", num_hidden_layers=2, **heads)
    sliding = {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 4}
    WRITERS["dots"](folder / "dots-wide", num_hidden_layers=3, **sliding, **heads)


def expert_tensors(checkpoint):
    """The decoder's, as the files have them."""
    return {key: x for key, x in read_weights(checkpoint).items() if ".experts." in key and "model.layers." in key}


def load(folder, settings=None, **options):
    return k3.load(folder, settings, AutoModelForImageTextToText, **options)


def batch(checkpoint, index):
    """Even batches have media, and odd ones have none. They are longer than Dots3-Note's window and top-k."""
    if (family := checkpoint.split()[0].removesuffix("-wide")) in ("k3", "k31"):
        return k3.batch(index)
    return {"input_ids": random_ids(1, 15, seed=index)} if index % 2 else media_inputs(family)


def one_pass(model, inputs, backward=True):
    model.zero_grad()
    output = model(**inputs, use_cache=False, labels=inputs["input_ids"] % 256 if backward else None)
    if backward:
        output.loss.backward()
    gradients = {name: full_tensor(x.grad) for name, x in model.named_parameters() if x.grad is not None}
    return {"logits": output.logits.detach(), "gradients": gradients}


@patch("kimi_hf.layers.sparse_mla.QUERIES_AT_ONCE", 5)
@patch("kimi_hf.parallel.memory.PREFILL_CHUNK", 9)
def behaviour(model, inputs, backward=True):
    """Prompts are read in pieces, and the ranks take turns with the indexer's blocks."""
    generated = model.generate(**inputs, max_new_tokens=2, output_logits=True, return_dict_in_generate=True)
    return one_pass(model, inputs, backward) | {"decoded": torch.stack(generated.logits), "tokens": generated[0]}


def _adapt(model, **options):
    """Each rank starts from other values, and none is zero."""
    torch.manual_seed(dist.get_rank())
    settings = {"r": 2, "lora_alpha": 1, "target_modules": "all-linear", "init_lora_weights": False}
    return get_peft_model(model, kimi_hf.prepare_lora(model, LoraConfig(**settings | options)))


def _held(model):
    return {key: list((x.to_local() if isinstance(x, DTensor) else x).shape) for key, x in model.state_dict().items()}


@contextmanager
def _reading():
    """Yields the names of the decoder's experts' tensors as they are read. An exchange has one expert of each rank."""
    keys, read_expert = [], StoredStack.read_expert

    def read(stack, expert):
        keys.extend(part.key for part in stack.experts[expert] if "model.layers." in part.key)
        return read_expert(stack, expert)

    with patch.object(StoredStack, "read_expert", read), patch("kimi_hf.experts.slices._AT_ONCE", 1):
        yield keys


def _sliced(folder, settings, offload):
    """A rank has room for some of its slices, unless they are resident."""
    room = sum(x.nbytes for x in expert_tensors(folder).values()) * 2 // 3 // settings["tp_size"]
    with _reading() as keys:
        model = load(folder, settings, expert_offload=offload, expert_cache=room if offload else None)
    return model, {"read": list(keys)}


def _places(model):
    """For each layer: its slices' channels, and how many of them are on the device, on the host, and anywhere."""
    return [
        (x.own_spec.inner, *((x.hot.count, len(x.hot.store.buffers)) if x.hot else (len(x.own), 0)), len(x.own))
        for x in routed_experts(model).values()
    ]


def _case(folder, size, name):
    checkpoint, settings, offload = CASES[size][name]
    inputs = batch(checkpoint, batch_of(dist.get_rank(), settings))
    if (size, name) in SLICED:
        model, result = _sliced(folder / checkpoint, settings, offload)
    else:
        model, result = load(folder / checkpoint, settings, expert_offload=offload), {}
    result |= {"held": _held(model), "places": _places(model)}
    result["plain"] = behaviour(model, inputs, "pp_size" not in settings)
    result["hot"] = [x.hot.slot_of.tolist() for x in routed_experts(model).values() if x.hot]
    if name in SAVED[size]:
        model.save_pretrained(folder / f"saved {name}")
    if "pp_size" in settings or name in UNADAPTED:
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


def _two_turns(folder):
    """The first use of an adapter that differs by rank is a `generate` with a cache, which the next turn continues."""
    model, cache, ids = _adapt(load(folder / "k3-wide mxfp4", {"tp_size": 2})).eval(), DynamicCache(), random_ids(1, 6)
    first = model.generate(ids, cache=cache, max_new_tokens=2)
    model.generate(torch.cat([first, ids], 1), cache=cache, max_new_tokens=1)
    return {"cached": cache.cached_tokens}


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
        yield "two turns", partial(_two_turns, folder)
        yield "dropout", partial(_with_dropout, folder)
        yield "refused adapters", partial(_refused, folder)
