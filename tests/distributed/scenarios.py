"""What each rank does. The same calls, without settings, give one process's answers."""

from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from transformers import DistributedConfig

from kimi_hf import KimiK3ForCausalLM, KimiK3ForConditionalGeneration
from kimi_hf.generation.step_graphs import Graphs
from kimi_hf.ops.host_kernel import host_kernel
from kimi_hf.upstream.torch_internals import full_tensor
from tests.ascend.stand_in_graphs import graphs_on_cpu
from tests.parallel.scenarios import EXPERT_BYTES, offloaded
from tests.support import random_ids, tiny_model

_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4}
CHECKPOINTS = {
    "packed": _HEADS | {"kda": {"num_heads": 4}},
    # The other side of each switch that changes what is split.
    "float": _HEADS
    | {"packed": False, "kda": {"num_heads": 4, "use_full_rank_gate": False}, "q_lora_rank": None}
    | {"mla_use_output_gate": False, "routed_expert_hidden_size": None, "attn_res_block_size": None},
    "tied": _HEADS | {"kda": {"num_heads": 4}, "tie_word_embeddings": True},
    "uneven": {"num_experts": 9},  # and three heads
}
SEQUENCE = {"enable_sequence_parallel": True}

# By the number of ranks and a name: the checkpoint, the `DistributedConfig`, and `expert_offload`.
CASES = {
    2: {
        "tp": ("packed", {"tp_size": 2}, None),  # half of an expert would be half a block, so they stay whole
        "tp float": ("float", {"tp_size": 2}, None),
        "tp offloaded": ("packed", {"tp_size": 2}, "cpu"),
        "slices alone": ("float", {"tp_size": 2, "tp_plan": {}}, None),
        "sequence slices": ("float", {"tp_size": 2} | SEQUENCE, None),
        "ep": ("packed", {"tp_size": 2, "ep_size": 2, "tp_plan": {}}, None),
        "ep all-reduce": ("packed", {"tp_size": 2, "ep_size": 2, "ep_implementation": "all_reduce"}, None),
        "ep offloaded": ("packed", {"tp_size": 2, "ep_size": 2}, "disk"),
        "sequence": ("packed", {"tp_size": 2, "ep_size": 2} | SEQUENCE, None),
        "sequence float": ("float", {"tp_size": 2, "ep_size": 2} | SEQUENCE, None),
        "sequence tied": ("tied", {"tp_size": 2, "ep_size": 2} | SEQUENCE, None),
        "fsdp": ("packed", {"fsdp_size": 2}, None),
        "fsdp offloaded": ("packed", {"fsdp_size": 2}, "disk"),
        "fsdp ep": ("packed", {"fsdp_size": 2, "ep_size": 2}, None),
        "fsdp ep float": ("float", {"fsdp_size": 2, "ep_size": 2}, None),
        "pp": ("packed", {"pp_size": 2}, None),
        "pp float offloaded": ("float", {"pp_size": 2}, "cpu"),
    },
    4: {
        "tp ep": ("packed", {"tp_size": 4, "ep_size": 4}, None),
        "sequence offloaded": ("packed", {"tp_size": 4, "ep_size": 4} | SEQUENCE, "cpu"),
        "fsdp ep offloaded": ("packed", {"fsdp_size": 4, "ep_size": 4}, "disk"),
        "fsdp half ep": ("packed", {"fsdp_size": 4, "ep_size": 2}, None),
        "fsdp half ep float": ("float", {"fsdp_size": 4, "ep_size": 2}, None),
        "fsdp sequence": ("packed", {"fsdp_size": 2, "tp_size": 2, "ep_size": 4} | SEQUENCE, None),
        "replicas ep float": ("float", {"dp_replicate_size": 2, "fsdp_size": 2, "ep_size": 2}, None),
        "fsdp tp": ("packed", {"fsdp_size": 2, "tp_size": 2}, None),
        "fsdp tp float": ("float", {"fsdp_size": 2, "tp_size": 2}, None),
        "pp tp float offloaded": ("float", {"pp_size": 2, "tp_size": 2}, "cpu"),
        "pp offloaded": ("packed", {"pp_size": 4}, "disk"),
        "pp sequence": ("packed", {"pp_size": 2, "tp_size": 2, "ep_size": 2} | SEQUENCE, None),
    },
}
SAVED = {2: ["tp", "ep offloaded", "fsdp", "fsdp offloaded", "sequence tied"], 4: ["fsdp sequence", "fsdp tp float"]}

# What is refused, and words from the message.
REFUSALS = {
    "uneven heads": ("uneven", {"tp_size": 2}, {}, "must divide the 3 heads of KDA"),
    "uneven experts": ("uneven", {"fsdp_size": 2, "ep_size": 2}, {}, "9 routed experts cannot be shared equally"),
    "fsdp tied": ("tied", {"fsdp_size": 2}, {}, "`tie_word_embeddings`"),
    "own plan": ("packed", {"tp_size": 2, "tp_plan": {"lm_head": "colwise"}}, {}, "`tp_plan` cannot be changed"),
    "mixed precision": ("packed", {"fsdp_size": 2, "fsdp_mixed_precision": True}, {}, "is not implemented"),
    "sequence alone": ("packed", {"fsdp_size": 2} | SEQUENCE, {}, "`tp_size`"),
    "device map": ("packed", {"pp_size": 2}, {"device_map": "auto"}, "leave `device_map` out"),
}


def write_checkpoints(folder):
    for name, changes in CHECKPOINTS.items():
        tiny_model(**changes).save_pretrained(folder / name)


def load(folder, settings=None, model_class=KimiK3ForConditionalGeneration, **options):
    distributed = {"distributed_config": DistributedConfig(**settings)} if settings else {}
    return model_class.from_pretrained(folder, **{"dtype": torch.float32} | distributed | options)


def batch(index):
    """Even batches have three images of different sizes; odd ones have none. No rank count divides their tokens."""
    ids = random_ids(3, 9, seed=index)
    inputs = {"input_ids": ids, "attention_mask": (torch.arange(9) >= torch.tensor([[0], [3], [0]])).long()}
    if index % 2:
        return inputs
    ids[0, 1:4] = ids[2, 2:6] = 277
    pixels = torch.randn(28, 3, 14, 14, generator=torch.Generator().manual_seed(index))
    return inputs | {"pixel_values": pixels, "grid_thws": torch.tensor([[1, 2, 2], [1, 2, 4], [1, 4, 4]])}


def batch_of(rank, settings):
    config = DistributedConfig(**settings)
    return rank // config.tp_size % config.dp_size


def behaviour(model, index, backward=True):
    inputs = batch(index)
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    generated = model.generate(**inputs, **options)
    output = model(**inputs, use_cache=False, labels=inputs["input_ids"] if backward else None)
    if backward:
        output.loss.backward()
    return {
        "logits": output.logits.detach(),
        "tokens": generated.sequences,
        "decoded": torch.stack(generated.logits),
        "gradients": {name: full_tensor(x.grad) for name, x in model.named_parameters() if x.grad is not None},
    }


def _case(folder, size, name):
    checkpoint, settings, offload = CASES[size][name]
    model = load(folder / checkpoint, settings, expert_offload=offload)
    seen = {"streams": [], "patches": []}
    model.get_decoder().norm.register_forward_pre_hook(
        lambda _, args: seen["streams"].append(args[0].shape[:2].numel())
    )
    if name in ("sequence", "fsdp ep", "pp"):  # a hooked layer passes its states on in another form
        for layer in model.get_decoder().layers[1:3]:
            layer.register_forward_hook(lambda *_: None)
    model.vision_tower.patch_embed.register_forward_pre_hook(lambda _, args: seen["patches"].append(len(args[0])))
    held = {key: list((x.to_local() if isinstance(x, DTensor) else x).shape) for key, x in model.state_dict().items()}
    served = [list(module.own) for module in offloaded(model)]
    result = behaviour(model, batch_of(dist.get_rank(), settings), backward="pp_size" not in settings)
    if name in SAVED[size]:
        model.save_pretrained(folder / f"saved {size} {name}")
    return result | seen | {"held": held, "served": served}


# By a name: the options of `from_pretrained` for expert-parallel ranks. `max_memory` is too little for all experts.
PLACED = {
    "host": {"expert_offload": "cpu", "expert_cache": 6 * EXPERT_BYTES["packed"]},
    "disk": {"expert_offload": "disk", "expert_cache": 6 * EXPERT_BYTES["packed"]},
    "by itself": {"max_memory": {"cpu": "400KB"}, "expert_cache": 6 * EXPERT_BYTES["packed"]},
    "resident": {},
}


def long_reply(model):
    options = {"max_new_tokens": 9, "min_new_tokens": 9, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**batch(1), **options).logits)


def _placed(folder, size, name):
    """Each rank's experts are split between its slots and the host, and its decoding is captured."""
    model = load(folder / "packed", {"tp_size": size, "ep_size": size}, **PLACED[name])
    with graphs_on_cpu(), patch.object(Graphs, "replay", autospec=True, side_effect=Graphs.replay) as replay:
        captured = {"captured": long_reply(model), "replays": replay.call_count}
    layers = [module.hot for module in offloaded(model)]
    hot_sets = {layer.budget.hot_set for layer in layers}
    counts = [sum(x.count for x in layers), sum(x.hits for x in hot_sets), sum(x.misses for x in hot_sets)]
    return behaviour(model, 0) | captured | {"counts": counts, "threads": host_kernel().cores.threads}


def training_steps(folder, settings=None, batches=(0, 1), reentrant=False):
    """Gradients accumulated over two passes under checkpointing, then the logits after a step."""
    model = load(folder / "packed", settings).train()
    model.activation_checkpointing_enable(activation_checkpointing_kwargs={"use_reentrant": reentrant})
    losses = [model(**batch(index), labels=batch(index)["input_ids"]).loss for index in batches]
    for loss in losses:
        loss.backward()
    torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.05, foreach=False).step()
    with torch.no_grad():
        return model(**batch(0)).logits


def in_bfloat16(folder, settings=None):
    model = load(folder / "packed", settings, dtype=torch.bfloat16)
    result = behaviour(model, 0)
    return result | {"types": {name: str(x.dtype) for name, x in model.state_dict().items()}}


def other_decodings(folder, settings=None):
    model, inputs = load(folder / "packed", settings, KimiK3ForCausalLM), batch(1)
    ways = {"cache_implementation": "static"}, {"num_beams": 2}, {"prefill_chunk_size": 5}
    return [model.generate(**inputs, max_new_tokens=3, **way).tolist() for way in ways]


def _sampled(folder, settings):
    model = load(folder / "packed", settings)
    torch.manual_seed(dist.get_rank())
    return model.generate(**batch(1), max_new_tokens=3, do_sample=True, top_k=0).tolist()


def message(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except (ValueError, NotImplementedError) as refusal:
        return {"message": str(refusal)}
    return {"message": ""}


def _refused_calls(folder):
    model, ids = load(folder / "packed", {"pp_size": 2}), random_ids(1, 4)
    split = load(folder / "packed", {"tp_size": 2})
    return {
        "distributed_checkpoint": message(split.save_pretrained, folder / "never", distributed_checkpoint=True),
        "labels": message(model, ids, labels=ids),
        "output_hidden_states": message(model, ids, output_hidden_states=True),
        "cannot be saved": message(model.save_pretrained, folder / "never"),
    }


def scenarios(size, folder):
    for name in CASES[size]:
        yield name, partial(_case, folder, size, name)
    for name in PLACED:
        yield f"placed {name}", partial(_placed, folder, size, name)
    if size == 4:
        yield "sampled", partial(_sampled, folder, {"pp_size": 2, "tp_size": 2})
        return
    sequence = {"tp_size": 2, "ep_size": 2} | SEQUENCE
    yield "training sequence", partial(training_steps, folder, sequence)
    yield "training reentrant", partial(training_steps, folder, sequence, reentrant=True)
    yield "training fsdp", partial(training_steps, folder, {"fsdp_size": 2, "ep_size": 2})
    yield "bfloat16 fsdp", partial(in_bfloat16, folder, {"fsdp_size": 2})
    yield "bfloat16 sequence", partial(in_bfloat16, folder, sequence)
    yield "decodings pp", partial(other_decodings, folder, {"pp_size": 2})
    yield "decodings sequence", partial(other_decodings, folder, sequence)
    yield "refused calls", partial(_refused_calls, folder)
    for name, (checkpoint, settings, options, _) in REFUSALS.items():
        yield name, partial(message, load, folder / checkpoint, settings, **options)
