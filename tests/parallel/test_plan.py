"""Layouts, and `kimi-hf plan`."""

import json
import re
import shutil
from collections import Counter

import pytest
import torch
from peft import LoraConfig, get_peft_model

from kimi_hf import KimiK3Config, KimiK3ForConditionalGeneration
from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.layers.loss import loss_in_pieces
from kimi_hf.parallel.device_maps import Block, blocks_of, format_size, lay_out, parse_size
from kimi_hf.parallel.memory import Workload
from tests.formats.builders import quantize_checkpoint
from tests.hub_cache import put_in_cache
from tests.models.relatives.tiny import WRITERS
from tests.parallel.scenarios import load, offloaded
from tests.support import OUTPUT_TOLERANCE, error, random_ids, release_folder, tiny_model
from tests.tensor_memory import NewTensors

GIB, K3_EXPERTS = 1 << 30, 896 * 17_547_264
BLOCKS = [Block(str(index), 10, 100, f"{index}.experts") for index in range(8)]


def plan(capsys, folder, options):
    status = main(["plan", str(folder), *options.split()])
    return status, *capsys.readouterr()


def counts(layout):
    return [len(blocks) for blocks in layout.blocks.values()]


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("auto", [2, 2, 2, 2]),
        ("balanced", [2, 2, 2, 2]),
        ("sequential", [4, 4, 0, 0]),
        ("balanced_low_0", [0, 3, 3, 2]),
    ],
)
def test_strategies(strategy, expected):
    layout = lay_out(BLOCKS, dict.fromkeys(range(4), 450), 30, strategy)
    assert (counts(layout), len(layout.offloaded)) == (expected, 0)


@pytest.mark.parametrize(("room", "cache"), [(440, None), (439, 399), (70, 30)])
def test_a_device_that_cannot_hold_its_experts_gives_them_all_that_is_spare(room, cache):
    layout = lay_out(BLOCKS, {0: room, 1: room}, 30)
    assert (layout.offloaded, layout.caches) == ((set(BLOCKS), {0: cache, 1: cache}) if cache else (set(), {}))


@pytest.mark.parametrize(("room", "offloaded"), [(440, 0), (439, 2), (370, 2), (369, 4), (70, 8)])
def test_beside_a_cache_of_a_given_size_whole_layers_stay(room, offloaded):
    layout = lay_out(BLOCKS, {0: room, 1: room}, 30, fixed=True)
    assert (len(layout.offloaded), layout.overflow) == (offloaded, [])
    assert [block for blocks in layout.blocks.values() for block in blocks] == BLOCKS


def test_what_finds_no_room_is_named():
    assert lay_out(BLOCKS, {0: 69, 1: 69}, 30).overflow == BLOCKS[6:]


@pytest.mark.parametrize(
    ("text", "size"), [("64GiB", 64 * GIB), ("1.5 TB", 1.5e12), ("2mib", 2 << 20), (7, 7), ("0", 0)]
)
def test_sizes(text, size):
    assert parse_size(text, "size") == size


def test_the_room_for_attention_is_what_the_cache_takes(checkpoints):
    model = load(checkpoints["packed"], dtype=torch.bfloat16)
    cache = model(random_ids(3, 20)).cache
    tensors = [
        (x.keys, x.values) if hasattr(x, "keys") else (x.conv_states[0], x.recurrent_states[0]) for x in cache.layers
    ]
    reserved = [
        block.reserved for block in Workload(model, 20, 3).reserve(blocks_of(model)) if ".layers." in block.name
    ]
    assert reserved == [first.nbytes + second.nbytes for first, second in tensors]


def test_the_room_for_the_loss_is_what_it_takes(monkeypatch):
    for module in ("layers.loss", "parallel.memory"):
        monkeypatch.setattr(f"kimi_hf.{module}.LOSS_PIECE", 64)
    model = tiny_model(vocab_size=2000).to(torch.bfloat16).requires_grad_(False)
    hidden, labels = torch.randn(1, 256, 96, dtype=torch.bfloat16, requires_grad=True), random_ids(1, 256)
    with NewTensors() as made:
        loss_in_pieces(hidden, model.get_output_embeddings(), model.loss_function, labels).backward()
    head = Workload(model, 256, 1, lora_rank=8).reserve(blocks_of(model))[-1]
    assert head.name.endswith("lm_head")
    assert 0.9 * head.reserved < made.peak <= head.reserved


def test_the_room_for_a_layer_in_training_is_its_adapters_and_what_checkpointing_keeps(tmp_path):
    tiny_model(attn_res_block_size=None).save_pretrained(tmp_path)
    model, ids, kept = load(tmp_path, expert_offload="cpu").train(), random_ids(1, 32), []
    model(ids)  # makes the expert cache
    reserved = [x.reserved for x in Workload(model, 32, 1, 4).reserve(blocks_of(model)) if ".layers." in x.name]
    get_peft_model(model, LoraConfig(r=4, target_modules="all-linear")).activation_checkpointing_enable()
    for layer in (layers := model.get_decoder().layers):
        layer.self_attn.register_forward_pre_hook(lambda *_: kept.append(sum(made.alive.values())))
    with NewTensors() as made:
        model(ids)
    for index in (1, 2):
        adapters = sum(weight.nbytes for weight in layers[index].parameters() if weight.requires_grad)
        assert reserved[index] == 4 * adapters + kept[index + 1] - kept[index]


def test_a_plan_needs_the_config_alone_and_loads(checkpoints, tmp_path, capsys):
    shutil.copy(checkpoints["float"] / "config.json", tmp_path)
    status, out, _ = plan(capsys, tmp_path, "--devices 1 --memory 2.25MB --host-memory 300KB --context 4 --json")
    assert status == 0
    device_map = json.loads(out)
    assert Counter(device_map.values()) == {0: 11, "cpu": 1, "disk": 2}

    model = load(checkpoints["float"], device_map={name: x or "cpu" for name, x in device_map.items()})
    assert [module.hot.store.place for module in offloaded(model)] == ["cpu", "disk", "disk"]
    assert error(model(ids := random_ids(1, 5)).logits, load(checkpoints["float"])(ids).logits) < OUTPUT_TOLERANCE


def test_a_modelslim_folder_is_planned_as_it_is_stored(checkpoints, tmp_path, capsys):
    quantize_checkpoint(checkpoints["float"], folder := tmp_path / "w4a8", "w4a8")
    options = "--devices 1 --memory 1GiB --train"
    floats, packed = (plan(capsys, path, options)[1].splitlines() for path in (checkpoints["float"], folder))
    experts = sum(x.nbytes for name, x in load(folder, dtype="auto").named_parameters() if ".experts." in name)
    assert any(
        line.startswith(f"Experts on the devices: {format_size(experts)};") for line in set(packed) - set(floats)
    )
    assert any(
        line.startswith("Adapters") for line in set(packed) & set(floats)
    )  # quantised linear layers have them too


def test_a_modelslim_checkpoint_is_never_planned_as_floats(checkpoints, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    quantize_checkpoint(checkpoints["float"], folder := tmp_path / "w4a8", "w4a8")
    snapshot, options = put_in_cache(tmp_path / "hub", "someone/w4a8", folder), "--devices 1 --memory 1GiB"
    assert plan(capsys, "someone/w4a8", options)[:2] == plan(capsys, folder, options)[:2]
    for shard in snapshot.glob("*.safetensors"):
        shard.unlink()
    assert "Download them first" in plan(capsys, "someone/w4a8", options)[2]


def test_what_is_lacking_is_exactly_enough(checkpoints, capsys):
    options = "--devices 2 --context 4 --memory"
    status, out, message = plan(capsys, checkpoints["packed"], f"{options} 500KiB")
    assert (status, out) == (1, "")
    needed = 500 + float(re.search(r"lacks ([\d.]+) KiB", message)[1])
    assert [plan(capsys, checkpoints["packed"], f"{options} {needed + x}KiB")[0] for x in (-0.1, 0.1)] == [1, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--devices 0", "--devices must be positive"),
        ("--devices 100000", "must not exceed"),
        ("--memory 64G", "--memory is '64G'"),
        ("--memory 1MB --expert-cache 0", "Each device lacks"),  # the activations alone do not fit
        ("--devices 2 --memory 1MB --train", "Each device lacks"),
        ("--batch -1", "--batch must be positive"),
        ("--expert-cache 1", "must hold two experts"),
        ("--link-bandwidth 23", "give a unit"),
        ("--host-bandwidth fast", "--host-bandwidth is 'fast'"),
        ("--tflops nan", "--tflops must be positive"),
        ("--cores 0", "--cores must be positive"),
        ("--cores 99999999999", "--cores must not exceed"),
        ("--context 99999999999999999999", "--context times --batch must not exceed"),
        ("--tflops 1e-320", "--tflops must lie between"),
        ("--measure --profile a2", "leave --profile out"),
        ("--lora-rank 4", "need --train"),
        ("--train --lora-experts some", 'must be "all"'),
        ("--train --lora-experts 0", "has 0"),
        ("--train --lora-experts 1,9", "has 9"),
    ],
)
def test_bad_options_get_one_line(checkpoints, capsys, options, message):
    status, _, said = plan(capsys, checkpoints["packed"], f"--devices 2 --memory 64GiB {options}")
    assert (status, said.count("\n")) == (1, 1)
    assert message in said


def test_generate_takes_the_offload_options(tmp_path, capsys):
    command = ["generate", str(MODEL_FOLDER), "Hello", "--max-new-tokens", "6", "--thinking", "off"]
    (file := tmp_path / "plan.json").write_text('{"": "cpu"}')
    offload = ["--device-map", str(file), "--expert-offload", "disk", "--expert-cache"]
    outcomes = [(main(command + more), capsys.readouterr()) for more in ([], [*offload, "0"], [*offload, "1"])]
    assert [status for status, _ in outcomes] == [0, 0, 1]
    assert outcomes[1][1].out == outcomes[0][1].out != ""
    assert "must hold two experts" in outcomes[2][1].err

    file.write_text("[0]")
    assert main([*command, "--device-map", str(file)]) == 1
    assert "does not map" in capsys.readouterr().err


@pytest.fixture(scope="module")
def release_blocks():
    with torch.device("meta"):
        config = KimiK3Config.from_pretrained(release_folder())
        return blocks_of(KimiK3ForConditionalGeneration._from_config(config, dtype=torch.bfloat16))


def test_the_release_is_counted_as_packed(release_blocks):
    assert Counter(block.experts for block in release_blocks)[K3_EXPERTS] == 92
    padding = 69 * (128 - 96) * 4  # of `A_log`, on disk only
    assert sum(block.dense + block.experts for block in release_blocks) == 1_560_860_324_864 - padding


@pytest.mark.parametrize(("devices", "share"), [(4, 0.09), (8, 0.26), (16, 0.6), (32, 1)])
def test_the_release_fills_devices_of_64_gib_alike(release_blocks, devices, share):
    room = int(0.9 * 64 * GIB)
    layout = lay_out(release_blocks, dict.fromkeys(range(devices), room), K3_EXPERTS // 28)
    assert not layout.overflow
    assert 1 - sum(layout.cold_bytes().values()) / (92 * K3_EXPERTS) == pytest.approx(share, abs=0.03)
    for device, blocks in layout.blocks.items():
        weights = sum(block.dense + block.experts * (block not in layout.offloaded) for block in blocks)
        assert weights + layout.caches[device] == room if device in layout.caches else weights <= room


def speeds(capsys, folder, options):
    """Each layout's figures by the titles of their rows, with None for a dash. Then all that was printed."""
    status, out, message = plan(capsys, folder, options)
    assert status == 0, message
    table = [line for line in out.replace(",", "").split("\n\n")[2].splitlines() if not line.endswith(".")]
    (_, *layouts), *rows = (re.split(r" {2,}", line.strip()) for line in table)
    figures = {title: [None if x == "-" else float(x.split()[0]) for x in cells] for title, *cells in rows}
    return {name: {title: row[at] for title, row in figures.items()} for at, name in enumerate(layouts)}, out


def test_a_token_is_shown_part_by_part_for_each_layout(capsys):
    found, out = speeds(capsys, release_folder(), "--devices 16 --memory 64GiB")
    assert list(found) == ["device map", "tp_size=16", "ep_size=16"]
    for figures in found.values():
        step, *parts = list(figures.values())[4:12]
        assert step == pytest.approx(sum(parts), abs=0.4)
        assert figures["Tokens a second"] == pytest.approx(1e3 / step, abs=0.06)
        assert step < figures["Checking 8 guessed tokens of one text"] < 8 * step
    assert [x["waiting for the busiest rank"] > 0 for x in found.values()] == [False, False, True]
    assert [x["collectives"] > 0 for x in found.values()] == [False, True, True]
    assert found["tp_size=16"]["with even routing"] < found["tp_size=16"]["Tokens a second"]
    assert "`--devices 16` takes tp_size=16: " in out
    assert re.search(r"The server's prefix cache is .+\. A conversation of 8,192 tokens takes [\d.]+ GiB", out)
    assert out.endswith("Recommended: `kimi-hf generate --devices 16`.\n")


def test_options_override_single_rates_of_a_profile(capsys):
    options = "--devices 32 --memory 64GiB --profile Hopper --device-bandwidth 1.5TB/s --peer-bandwidth 10MB"
    found, out = speeds(capsys, release_folder(), options)
    assert 1 < found["device map"]["dense weights"] / (111e9 / 1.5e9) < 1.2  # a token reads 111 GB of them
    assert "On a Hopper host" in out
    assert 'device_map="auto"' in out.splitlines()[-1]


def test_training_is_advised_its_own_layout(capsys):
    found, out = speeds(
        capsys, release_folder(), "--devices 16 --memory 64GiB --train --lora-experts all --context 2048"
    )
    assert found["ep_size=16"]["A LoRA step"] < found["device map"]["A LoRA step"] / 2  # every link works
    assert found["tp_size=16"]["A LoRA step"] is None  # each rank would train all 13 billion parameters
    assert "takes tp_size=16, ep_size=16, enable_sequence_parallel: " in out
    assert "kimi-hf finetune --devices 16" in out.splitlines()[-1]


def test_a_record_of_128k_tokens_fits_16_ranks_and_no_device_map(capsys):
    status, out, _ = plan(capsys, release_folder(), "--devices 16 --memory 64GiB --train --context 131072")
    assert status == 0
    assert re.search(r"^A LoRA step +- .* [\d.]+ s$", out, re.MULTILINE)
    assert out.endswith("Recommended: `kimi-hf finetune --devices 16`.\n")


def test_a_count_that_no_ranks_can_share_is_planned_as_a_device_map(checkpoints, capsys):
    found, out = speeds(capsys, checkpoints["packed"], "--devices 5 --memory 1GiB --train")
    assert list(found) == ["device map"]
    assert "`--devices 5` would be refused" in out
    assert "kimi-hf finetune`" in out.splitlines()[-1]


@pytest.mark.parametrize(("devices", "host"), [(8, "Ascend A2"), (16, "Ascend A3")])
def test_without_an_accelerator_the_count_of_devices_gives_the_profile(checkpoints, capsys, monkeypatch, devices, host):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: None)
    assert f"On an {host} host" in plan(capsys, checkpoints["packed"], f"--devices {devices} --memory 1GiB")[1]
    status, _, message = plan(capsys, checkpoints["packed"], f"--devices {devices} --memory 1GiB --measure")
    assert (status, "no accelerator" in message) == (1, True)


@pytest.mark.parametrize("family", WRITERS)
def test_the_other_families_are_planned(family, tmp_path, capsys):
    WRITERS[family](tmp_path)
    options = "--devices 2 --memory 1GiB --context 512 --profile hopper --device-bandwidth"
    slow, fast = (speeds(capsys, tmp_path, f"{options} {rate}")[0] for rate in ("2MB", "4MB"))
    assert "ep_size=2" in slow
    for layout, figures in slow.items():
        assert figures["A decoding step"] / fast[layout]["A decoding step"] == pytest.approx(2, abs=0.2)


def test_the_releases_plans(capsys):
    _, out, _ = plan(capsys, release_folder(), "--devices 16 --memory 64GiB")
    sizes = [parse_size(size, "") for size in re.findall(r"^Experts .*: (.*);", out, re.MULTILINE)]
    assert (len(sizes), sum(sizes)) == (2, pytest.approx(92 * K3_EXPERTS, rel=1e-3))
    assert sizes[0] > 50 * K3_EXPERTS  # whole layers and a cache for the others leave room for 47
    trained = []
    for more in ("", "--lora-experts all"):
        _, out, _ = plan(capsys, release_folder(), f"--devices 16 --memory 64GiB --train --lora-rank 8 {more}")
        trained.append(int(re.search(r"([\d,]+) parameters", out)[1].replace(",", "")))
    assert trained[1] - trained[0] == 92 * 896 * 3 * 8 * (3584 + 3072)
