"""What a step of one rank costs at K3's depth, on a stand-in NPU. torch's fake process group stands for the others."""

import os
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, DistributedConfig

import kimi_hf
from kimi_hf.experts.routed_experts import routed_experts
from tests.ascend import stand_in_acl, stand_in_graphs
from tests.ascend.stand_in import run_on_stand_ins
from tests.experts.test_routes_on_npus import quick_kernels
from tests.support import random_ids, tiny_model

LAYERS, RANKS = 93, 2
CASES = ("resident", "cold, with an adapter")


def counted_step(model):
    """The counts from the second new token to the third, between which is the first step that only replays."""
    marks, reductions = [], patch.object(dist, "all_reduce", wraps=dist.all_reduce)

    def mark(ids, scores):
        marks.append(stand_in_graphs.counts | {"sums from Python": summed.call_count, "layers run": len(calls)})
        return scores

    layer = type(model.get_decoder().layers[0])
    with reductions as summed, patch.object(layer, "forward", autospec=True, side_effect=layer.forward) as forward:
        calls = forward.call_args_list
        # Two rows, so that the prompt is not captured too.
        model.generate(random_ids(2, 2).to(model.device), max_new_tokens=3, logits_processor=[mark])
    (capture,) = model.get_decoder()._runner.captures.values()
    return {name: count - marks[1][name] for name, count in marks[2].items()} | {"calls": capture.graphs.calls}


def count_steps(folder):
    from torch._C._distributed_c10d import FakeProcessGroup

    def create(options, _):
        return FakeProcessGroup._create_internal(options.group_rank, options.group_size)

    quick_kernels()
    stand_in_acl.lacks.add("pinning")  # which leaves cold experts to the callback
    patch("kimi_hf.checkpoint.pretrained.wait_for_ranks").start()  # they do not exist
    dist.Backend.register_backend("hccl", create, extended_api=True, devices=["npu"])
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(RANKS))
    dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=RANKS)
    # The fake group would leave what it receives unwritten.
    dist.all_to_all_single = lambda received, sent, group: received.copy_(sent)
    options = {"dtype": torch.float32, "distributed_config": DistributedConfig(tp_size=RANKS)}
    found = {"resident": counted_step(AutoModelForCausalLM.from_pretrained(folder, **options))}

    model = AutoModelForCausalLM.from_pretrained(folder, **options, expert_offload="cpu", expert_cache="400KB")
    assert all(x.slices == RANKS and 0 < x.hot.count < x.num_experts for x in routed_experts(model).values())
    config = kimi_hf.prepare_lora(model, LoraConfig(r=2, target_modules="all-linear"), routed_experts=False)
    return found | {"cold, with an adapter": counted_step(get_peft_model(model, config).eval())}


def deep_model():
    full = [*range(4, LAYERS, 4), LAYERS]
    kda = {"num_heads": 2, "full_attn_layers": full, "kda_layers": sorted({*range(1, LAYERS)} - {*full})}
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": 64, "num_experts": 4}
    sizes |= {"num_hidden_layers": LAYERS, "attn_res_block_size": 12, "routed_expert_hidden_size": 32}
    return tiny_model(vision=False, kda=kda, num_experts_per_token=2, **sizes)


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    deep_model().save_pretrained(folder := tmp_path_factory.mktemp("deep"))
    return run_on_stand_ins(count_steps, folder, kernels=True)


@pytest.mark.parametrize("name", CASES)
def test_a_step_keeps_to_its_graphs_python_calls_and_collectives(counts, name):
    step = counts[name]
    assert 1 <= step["replays"] <= 2
    assert step["calls"] <= 2
    assert (step["captures"], step["layers run"]) == (0, 0)
    assert 2 * LAYERS <= step["collectives"] <= 4 * LAYERS
    assert step["callbacks"] == (LAYERS - 1 if "cold" in name else 0)
    assert step["sums from Python"] <= 1 + step["replays"]  # a vote, and the stand-in's own for each graph
