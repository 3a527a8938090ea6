"""The estimates of speed, the hosts' profiles, and the layout that `--devices` takes."""

import argparse
import math
from dataclasses import replace
from types import SimpleNamespace

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import DistributedConfig

import kimi_hf
from kimi_hf import KimiK3Config, KimiK3ForConditionalGeneration
from kimi_hf.checkpoint.pretrained import empty_model
from kimi_hf.cli.layout import EmptyModel, placement_of
from kimi_hf.experts.host_products import LINKS
from kimi_hf.ops import host_limits
from kimi_hf.parallel.estimates import Estimator, Split, with_other_ranks
from kimi_hf.parallel.hardware import HOST_NAMES, PROFILES, Hardware, profile_for
from kimi_hf.parallel.host_plan import HostPlan
from kimi_hf.parallel.layout_choice import Host, Purpose, choose_layout
from kimi_hf.parallel.memory import Workload
from tests.ascend.stand_in import run_on_stand_ins
from tests.parallel.scenarios import load
from tests.support import release_folder, tiny_model

GIB, COLD = 1 << 30, 396 / 896
SLICED, WHOLE = Split(16, 16, 16), Split(16, 16, 1)
FOUR_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 4, "kda": {"num_heads": 4}}
# The hosts of the benchmarks: one H100 with 16 cores, which as a rank of sixteen has its link to itself.
H100 = replace(PROFILES["hopper"], link_bandwidth=46e9, host_bandwidth=94e9, cores=16)
ALONE = replace(PROFILES["hopper"], link_bandwidth=55e9, host_bandwidth=16 * 135e9, calls_back=False)


@pytest.fixture(scope="module")
def k3():
    with torch.device("meta"):
        config = KimiK3Config.from_pretrained(release_folder())
        return KimiK3ForConditionalGeneration._from_config(config, dtype=torch.bfloat16)


def alone(parts):
    return parts.total - parts.collectives - parts.waiting


def test_a_device_map_is_estimated_as_it_was_measured(k3):
    resident, half, most = (Estimator(k3, H100, cold, even=True) for cold in (0, 0.5, 0.75))
    found = resident.decoding(1, 1024), resident.prompt(1, 8192), half.decoding(1, 16), half.decoding(8, 16)
    found += half.prompt(1, 16), half.prompt(1, 1024), most.training(1, 8192)
    assert found == pytest.approx((0.0634, 3.63, 0.206, 0.97, 2.25, 14.0, 50.5), rel=0.3)  # the benchmarks' target


def test_a_rank_is_estimated_as_it_was_measured(k3):
    real, even = (Estimator(k3, ALONE, 403 / 896, SLICED, even=x) for x in (False, True))
    found = real.step(1, 1024), even.step(1, 1024), real.prompt_parts(1, 1024), real.prompt_parts(1, 8192)
    assert list(map(alone, found)) == pytest.approx((0.0135, 0.0252, 0.849, 1.098), rel=0.1)
    assert alone(real.step(1, 1024, 8)) == pytest.approx(0.0377, rel=0.3)


def test_ranks_with_whole_experts_wait_for_the_one_with_a_cold_expert(k3):
    sliced, whole = (Estimator(k3, PROFILES["hopper"], COLD, split).step(1, 1024) for split in (SLICED, WHOLE))
    assert sliced.waiting == 0
    assert whole.waiting + whole.cold_experts == pytest.approx(92 * 0.6 * 17.5e6 / 25e9, rel=0.25)
    assert sliced.cold_experts == pytest.approx(92 * 0.9 * 17.5e6 / 400e9, rel=0.25)


@pytest.mark.parametrize(("split", "count"), [(SLICED, 2 + 4 * 92 + 2), (Split(7, 1, 1), 92), (Split(), 0)])
def test_collectives_are_counted(k3, split, count):
    hardware = replace(PROFILES["a3"], collective=1.0)
    assert Estimator(k3, hardware, 0, split).step(1, 1).collectives == pytest.approx(count, abs=0.01)


@pytest.mark.parametrize("kind", PROFILES)
def test_slices_are_the_faster_on_every_host(k3, kind):
    for batch, tokens in ((1, 1), (1, 8), (16, 1)):
        steps = (Estimator(k3, PROFILES[kind], COLD, split).step(batch, 4096, tokens) for split in (SLICED, WHOLE))
        assert next(steps).total < next(steps).total


def test_an_ascends_vector_cores_limit_mxfp4_but_not_w4a8(k3, checkpoints):
    def gain(model, kind):
        twice = replace(PROFILES[kind], device_bandwidth=2 * PROFILES[kind].device_bandwidth)
        slow, fast = (Estimator(model, hardware, 0).step(1, 1).experts for hardware in (PROFILES[kind], twice))
        return slow / fast

    found = gain(k3, "a2"), gain(k3, "hopper"), gain(empty_model(checkpoints["modelslim"]), "a2")
    assert found == pytest.approx((1, 2, 2), abs=0.01)


def test_a_host_that_allows_neither_route_is_slower(k3):
    neither = replace(PROFILES["a3"], pins=False, calls_back=False)
    fast, slow = (Estimator(k3, hardware, COLD, SLICED).decoding(1, 1) for hardware in (PROFILES["a3"], neither))
    assert slow > fast + 0.005


def test_each_piece_of_a_prompt_fetches_the_cold_experts_and_attends_to_all_before_it(k3):
    estimator, length = Estimator(k3, PROFILES["hopper"], COLD, SLICED), 100 * 8192 + 4096
    one, whole, pieces = (estimator.prompt_parts(1, *x) for x in ([8192], [length], [length, 8192]))
    assert pieces.attention == pytest.approx(whole.attention, rel=0.001)
    assert pieces.launches == pytest.approx(101 * one.launches, rel=0.001)
    assert whole.cold_experts < 100 * COLD * 1347 * GIB / 400e9 / 2 < pieces.cold_experts  # some is hidden


@pytest.mark.parametrize("shape", [{}, {"tokens": 8}, {"texts": 8}, {"tokens": 1024}])
def test_other_ranks_add_to_a_measured_time(k3, shape):
    sliced, whole = DistributedConfig(tp_size=16), DistributedConfig(tp_size=16, ep_size=16)
    resident = with_other_ranks(1.0, k3, sliced, 0, **shape)
    assert 1 + 370 * PROFILES["hopper"].collective < resident <= with_other_ranks(1.0, k3, sliced, COLD, **shape)
    assert with_other_ranks(3.0, k3, sliced, 0, **shape) == pytest.approx(resident + 2)
    assert with_other_ranks(1.0, k3, whole, COLD, **shape) > with_other_ranks(1.0, k3, sliced, COLD, **shape)


def test_a_rank_holds_a_share_of_kdas_states_and_offloads_every_layer(k3):
    plan = HostPlan(Workload(k3, 1, 16), 16, 64 * GIB, 1 << 50, 4 * GIB, DistributedConfig(tp_size=16))
    assert sum(block.reserved for block in plan.blocks) == pytest.approx(69 * 6.3 * 2**20, rel=0.05)
    assert len(plan.cold) == 92
    assert 3 * GIB < plan.expert_bytes(None) / 16 <= 4 * GIB


def test_in_full_tuning_a_rank_has_the_moments_of_its_own_weights():
    model, settings = tiny_model(packed=False, **FOUR_HEADS), DistributedConfig(tp_size=4, ep_size=4)
    full, frozen = (HostPlan(Workload(model, 8, 1, 0, full=x), 4, GIB, GIB, None, settings) for x in (True, False))
    layers = [(a, b) for a, b in zip(full.blocks, frozen.blocks, strict=True) if ".layers." in a.name]
    buffers = 4 * 12  # the router's bias
    assert [a.reserved - b.reserved for a, b in layers] == pytest.approx(
        [3 * (a.dense + a.experts) for a, _ in layers], abs=3 * buffers
    )


def test_every_kind_of_link_has_a_profile():
    assert {kind: x.link_bandwidth for kind, x in PROFILES.items()} == {kind: x[0] for kind, x in LINKS.items()}
    assert [x.kind for x in PROFILES.values()] == list(PROFILES) == list(HOST_NAMES)


def sizes(choice):
    settings = getattr(choice, "settings", choice)
    return settings.tp_size, settings.ep_size, settings.tp_plan != {}


@pytest.mark.parametrize(
    ("devices", "purpose", "host_memory", "expected", "reason"),
    [
        (16, Purpose(), 1500, (16, 1, True), "none waits"),
        (16, Purpose(expert_offload="cpu"), 100, (16, 1, True), "none waits"),
        (16, Purpose(expert_cache=4 << 20), 1500, (16, 1, True), "none waits"),  # two slices fit, but no whole expert
        (16, Purpose(), 590, (16, 1, True), "none waits"),  # three layers are on disk
        (16, Purpose(), 200, (16, 16, True), "on disk"),
        (16, Purpose(expert_offload="disk"), 1500, (16, 16, True), "on disk"),
        (16, Purpose(adapts_experts=True), 1500, (16, 16, True), "adapters"),
        (16, Purpose(trains=True), 1500, (16, 16, True), "training"),
        (12, Purpose(trains=True), 1500, (12, 1, True), "number does not divide"),
    ],
)
def test_the_layout_follows_the_purpose_and_the_host(k3, devices, purpose, host_memory, expected, reason):
    choice = choose_layout(k3, devices, purpose, Host(PROFILES["a3"], 64 * GIB, host_memory * GIB))
    assert sizes(choice) == expected
    assert reason in choice.reason
    assert "\n" not in choice.reason


@pytest.mark.parametrize(
    ("length", "rows", "between_devices", "fsdp"),
    [
        (512, 64, 50e9, True),
        (512, 64, 1e12, False),  # the traffic is what decides
        (512, 16, 50e9, False),  # the weights are more to send than these tokens
        (32768, 1, 50e9, False),  # one record cannot be dealt out
        (8192, 16, 50e9, False),  # a rank would keep the result of each of its pairs
    ],
)
def test_training_shares_tokens_unless_fsdp_is_faster(k3, length, rows, between_devices, fsdp):
    host = Host(replace(PROFILES["a3"], peer_bandwidth=between_devices), 64 * GIB, 1 << 50)
    settings = choose_layout(k3, 16, Purpose(trains=True, step=Workload(k3, length, rows, 8)), host).settings
    found = settings.fsdp_size, settings.tp_size, settings.ep_size, settings.enable_sequence_parallel
    assert found == ((16, 1, 16, False) if fsdp else (1, 16, 16, True))


def test_what_cannot_be_sliced_stays_whole(k3):
    assert sizes(choose_layout(k3, 7, Purpose(), Host(PROFILES["a2"], 128 * GIB, 1 << 50))) == (7, 7, False)
    floats, packed = (choose_layout(tiny_model(packed=x, **FOUR_HEADS), 4, Purpose()) for x in (False, True))
    assert (sizes(floats), sizes(packed)) == ((4, 1, True), (4, 4, True))
    assert "in their format" in packed.reason


def test_a_pruned_model_is_sliced_even_for_training():
    pruned = tiny_model(n_routed_experts_per_layer=[0, 7, 5, 8], packed=False, **FOUR_HEADS)
    assert sizes(choose_layout(pruned, 2, Purpose(trains=True))) == (2, 1, True)


@pytest.mark.parametrize(
    ("devices", "memory", "message"),
    [(1, 64, "2 devices or more"), (5, 64, "2, 3, 4, 6, 7, 8, 12, 14, 16$"), (7, 64, "lacks"), (16, 8, "lacks")],
)
def test_what_cannot_work_is_refused_before_the_load(k3, devices, memory, message):
    with pytest.raises(ValueError, match=message):
        choose_layout(k3, devices, Purpose(), Host(PROFILES["a2"], memory * GIB, 1 << 50))


def test_the_choice_goes_by_limits_and_not_by_what_is_free(k3, tmp_path, monkeypatch):
    device = SimpleNamespace(get_device_properties=lambda _: SimpleNamespace(total_memory=64 * GIB))
    monkeypatch.setattr("kimi_hf.parallel.layout_choice.first_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(torch, "get_device_module", lambda _: device)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=1024 * GIB, available=GIB))
    monkeypatch.setattr(host_limits, "_MOUNT", tmp_path)
    (tmp_path / "memory.stat").write_text(f"anon {1000 * GIB}\n")
    found = []
    for limit in ("max", 1001 * GIB, 256 * GIB):
        (tmp_path / "memory.max").write_text(f"{limit}\n")
        found.append(choose_layout(k3, 16, Purpose()).settings.ep_size)
    assert found == [1, 1, 16]


@pytest.mark.parametrize(("routed", "ep_size"), [(False, 1), (True, 2)])
def test_commands_see_whether_an_adapter_reaches_the_experts(tmp_path, capsys, routed, ep_size):
    tiny_model(packed=False, **FOUR_HEADS).save_pretrained(folder := tmp_path / "model")
    model = load(folder)
    config = kimi_hf.prepare_lora(model, LoraConfig(r=2, target_modules="all-linear"), routed_experts=routed)
    (adapted := get_peft_model(model, config)).save_pretrained(tmp_path / "saved")
    kimi_hf.export_adapter(adapted, tmp_path / "exported")
    options = {"model": folder, "devices": 2, "device_map": None, "expert_offload": None, "expert_cache": None}
    for name in ("saved", "exported"):
        placement = placement_of(argparse.Namespace(adapter=tmp_path / name, **options), EmptyModel(folder))
        assert sizes(placement["distributed_config"]) == (2, ep_size, True)
        assert "each rank has" in capsys.readouterr().err


def on_an_a3(folder):
    with pytest.raises(ValueError, match="lacks"):  # of the stand-in's memory
        choose_layout(empty_model(folder), 2, Purpose())
    return profile_for(2).kind, Hardware(disk_bandwidth=7.0).measured(1 << 16)


@pytest.mark.slow
def test_an_npu_is_known_by_its_name_and_can_be_measured(checkpoints):
    options = {"chip": "Ascend910_9392", "bytes_per_device": 1 << 16, "kernels": True}
    kind, found = run_on_stand_ins(on_an_a3, checkpoints["packed"], **options)
    assert (kind, found.kind, found.mesh, found.disk_bandwidth) == ("a3", "a3", 16, 7.0)
    assert (found.pins, found.calls_back) == (True, True)
    for name in ("device_bandwidth", "device_flops", "link_bandwidth", "host_bandwidth", "peer_bandwidth"):
        assert 0 < getattr(found, name) < math.inf
        assert getattr(found, name) != getattr(PROFILES["a3"], name)
