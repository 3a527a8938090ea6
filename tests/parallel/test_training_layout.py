"""What a training step costs one rank, and which layout it takes. torch's fake process group stands for the others."""

import os
from argparse import Namespace
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.testing._internal.distributed.fake_pg import FakeStore

import kimi_hf
from kimi_hf.checkpoint.pretrained import empty_model
from kimi_hf.cli.finetune_trainer import _layout
from kimi_hf.cli.layout import EmptyModel
from kimi_hf.experts.hot_experts import HotExperts
from kimi_hf.parallel.host_plan import HostPlan
from kimi_hf.parallel.layout_choice import Purpose, choose_layout
from kimi_hf.parallel.memory import Workload
from tests.ascend.stand_in import run_on_stand_ins
from tests.distributed.collectives import Collectives
from tests.models.relatives.tiny import WRITERS
from tests.parallel.scenarios import load, offloaded
from tests.parallel.test_estimates import FOUR_HEADS
from tests.parallel.test_step_counts import deep_model
from tests.releases.stored import unpack_full_runs
from tests.support import random_ids, tiny_model
from tests.tensor_memory import NewTensors


@pytest.fixture
def first_rank():
    """Gives a function that loads and adapts a folder's model as the first of so many ranks, in training's layout."""

    def loaded(folder, ranks, dtype=torch.float32):
        os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(ranks))
        dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
        settings = choose_layout(empty := empty_model(folder), ranks, Purpose(trains=True)).settings
        options = {"dtype": dtype, "distributed_config": settings, "expert_offload": "cpu"}
        return adapted(type(empty).from_pretrained(folder, **options)), settings

    with patch.dict(os.environ):
        yield loaded
    dist.destroy_process_group()


def adapted(model):
    config = LoraConfig(r=2, target_modules="all-linear")
    model = get_peft_model(model, kimi_hf.prepare_lora(model, config, routed_experts=False)).train()
    model.activation_checkpointing_enable()
    return model


def step(model, ids):
    model(ids, labels=ids, skip_logits=True).loss.backward()


@pytest.mark.slow
def test_a_step_at_93_layers_has_at_most_1500_collectives(first_rank, tmp_path):
    deep_model().save_pretrained(tmp_path)
    model, _ = first_rank(tmp_path, 2)
    with Collectives() as collectives:
        step(model, random_ids(1, 8))
    assert all(x.grad is not None for x in model.parameters() if x.requires_grad)
    assert 93 * 4 < collectives.counts.total() <= 1500


@pytest.mark.parametrize("family", ["k3", "k25"])
def test_a_rank_keeps_only_its_share_for_backward_and_the_plan_counts_that(first_rank, tmp_path, family):
    if family == "k3":
        tiny_model(attn_res_block_size=None, **FOUR_HEADS).save_pretrained(tmp_path)
    else:
        WRITERS[family](tmp_path, num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=4)
    (model, settings), tokens, kept = first_rank(tmp_path, 4), 32, []
    model(ids := random_ids(1, tokens))  # makes the expert cache
    for layer in model.get_decoder().layers:
        layer.register_forward_pre_hook(lambda *_: kept.append(sum(made.alive.values())))
    with NewTensors() as made:
        model(ids)

    empty = empty_model(tmp_path).float()
    plan = HostPlan(Workload(empty, tokens, 1, 0), 4, 1 << 30, 1 << 30, None, settings)
    reserved = [block.reserved for block in plan.blocks if ".layers." in block.name]
    values = plan.workload.config.hidden_size + offloaded(model)[0].spec.width
    assert reserved[2] == 4 * values * tokens // 4
    assert kept[3] - kept[2] == pytest.approx(reserved[2], abs=4)  # and one zero, for the experts' part


@pytest.mark.slow
def test_the_room_planned_for_a_long_record_is_about_a_steps_peak(first_rank, tmp_path, monkeypatch):
    """The model has a sixteenth of K3's widths, and the pairs come in as many pieces as for 128K tokens."""
    monkeypatch.setattr("kimi_hf.experts.split_products.PAIRS_AT_ONCE", 2048)
    for name in ("parallel.memory", "layers.loss"):
        monkeypatch.setattr(f"kimi_hf.{name}.LOSS_PIECE", 128)
    sizes = {"hidden_size": 448, "routed_expert_hidden_size": 224, "moe_intermediate_size": 192}
    sizes |= {"intermediate_size": 2112, "num_experts": 32, "num_experts_per_token": 16, "num_shared_experts": 2}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 16, "qk_nope_head_dim": 48, "v_head_dim": 48}
    kda = {"num_heads": 16, "head_dim": 48, "kda_layers": [1], "full_attn_layers": [2]}
    tiny_model(vision=False, num_hidden_layers=2, kda=kda, **sizes).to(torch.bfloat16).save_pretrained(tmp_path)
    (model, settings), ids = first_rank(tmp_path, 16, torch.bfloat16), random_ids(1, 1024)
    model(ids[:, :64])  # makes the expert cache
    with torch.autocast("cpu", torch.bfloat16), NewTensors() as made:
        step(model, ids)
    plan = HostPlan(Workload(empty_model(tmp_path), 1024, 1, 2), 16, 1 << 30, 1 << 30, None, settings)
    planned = replace(plan._own, offloads=True).activations + sum(block.reserved for block in plan.blocks)
    assert 0.7 * planned < made.peak <= planned


def experts_moved(folder):
    """Gives the experts in slots after the load, and those that a step then moves, without and with planned room."""
    found, tokens, memory = [], 160, 12 << 20
    plan = HostPlan(Workload(empty_model(folder).float(), tokens, 1, 2), 1, memory, 1 << 30, None)
    torch.npu.mem_get_info = lambda *_: (memory, memory)
    for options in ({}, {"reserve_memory": plan.reserved}):
        model = load(folder, device_map={"": 0}, expert_offload="cpu", **options)
        before = [x.hot.count for x in offloaded(model)]
        with patch.object(HotExperts, "_reallocate", autospec=True, side_effect=HotExperts._reallocate) as moves:
            step(adapted(model), random_ids(1, tokens).to(model.device))
        found.append((sum(before), moves.call_count))
    return found


@pytest.mark.slow
def test_with_planned_room_the_first_step_evicts_no_expert(tmp_path):
    tiny_model(packed=False, num_experts=96).save_pretrained(tmp_path)
    (placed, moved), (placed_by_plan, moved_by_plan) = run_on_stand_ins(experts_moved, tmp_path)
    assert moved > 0 == moved_by_plan
    assert 0 < placed_by_plan < placed


def test_a_run_of_an_earlier_release_goes_on_in_its_own_layout(tmp_path):
    stopped = unpack_full_runs(tmp_path) / "2 ranks resumed"
    options = {"resume_from_checkpoint": None, "sequence_parallel": None, "devices": 2}
    tiny_model(**FOUR_HEADS).save_pretrained(model := tmp_path / "four heads")
    empty = EmptyModel(str(model))
    old, new = (_layout(Namespace(output_dir=x, **options), empty) for x in (stopped, tmp_path / "new"))
    assert old == {"tp_size": 2, "ep_size": 2, "sequence_parallel": False}
    assert new == {"tp_size": 2, "ep_size": 2, "sequence_parallel": True}


@pytest.mark.parametrize("value", ["8GiB", {"cpu": 1}, {0: "much"}], ids=str)
def test_room_that_is_no_map_of_sizes_is_refused(checkpoints, value):
    with pytest.raises(ValueError, match="`reserve_memory"):
        load(checkpoints["packed"], reserve_memory=value)
