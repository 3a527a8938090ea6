"""Damaged and hostile checkpoints, through `from_pretrained` and `kimi-hf verify`."""

import json
import os
import re
import shutil
import sys

import pytest
import torch
from peft import LoraConfig
from transformers import AutoConfig

from kimi_hf import KimiK3ForConditionalGeneration
from kimi_hf.cli.main import main
from tests.converting.commands import refusal as convert_refusal
from tests.formats.builders import DESCRIPTION, INDEX, edit_json, read_weights, write_weights
from tests.formats.running import expected_logits, load, text_logits
from tests.support import OUTPUT_TOLERANCE, error

K3, K25, DOTS = ("k3", "w4a8"), ("k25", "int4"), ("dots", "fp8")
LAYER = "language_model.model.layers.1."
W1, GATE, INDEXER = (
    f"{LAYER}block_sparse_moe.experts.0.w1",
    f"{LAYER}mlp.experts.5.gate_proj",
    "model.layers.0.self_attn.indexer.weights_proj",
)
SHARD = "quant_model_weights-00002-of-00002.safetensors"
LFS = b"version https://git-lfs.github.com/spec/v1\n"


def tensors(change):
    def damage(folder):
        change(held := read_weights(folder))
        write_weights(folder, held, "quant_model_weights" if (folder / DESCRIPTION).exists() else "model")

    return damage


def replaced(name, make):
    return tensors(lambda held: held.update({name: make(held.get(name))}))


def without(start):
    return tensors(lambda held: [held.pop(name) for name in list(held) if name.startswith(start)])


def entries(file, change):
    return lambda folder: edit_json(folder / file, change)


def text_config(**changes):
    return entries("config.json", lambda config: config.get("text_config", config).update(changes))


def int4_weights(**changes):
    return entries(
        "config.json",
        lambda x: x["text_config"]["quantization_config"]["config_groups"]["group_0"]["weights"].update(changes),
    )


def indexed(file):
    return entries(INDEX, lambda index: index["weight_map"].update({f"{W1}.weight": file}))


def written(name, contents):
    return lambda folder: (folder / name).write_bytes(contents)


def pickled(folder):
    torch.save(read_weights(folder), folder / "pytorch_model.bin")
    for file in folder.glob("*.safetensors*"):
        file.unlink()


REFUSED = [
    (K3, lambda folder: (folder / SHARD).unlink(), f"{SHARD} is in the index, but is missing"),
    (K3, lambda folder: (folder / SHARD).write_bytes((folder / SHARD).read_bytes()[:-1]), f"{SHARD} is truncated"),
    (K3, written(SHARD, b""), f"{SHARD} is truncated"),
    *[(K3, written(name, LFS), f"{name} is a Git LFS pointer") for name in (SHARD, INDEX, DESCRIPTION)],
    *[(K3, written(name, b'{"a": '), f"{name} is not valid JSON") for name in (INDEX, "generation_config.json")],
    (K3, written(DESCRIPTION, b"[" * 100_000), f"{DESCRIPTION} is not valid JSON"),
    (K3, written("generation_config.json", b'{"max_new_tokens": -1}'), "generation_config.json: `max_new_tokens`"),
    (K3, written(INDEX, b"{}"), f"{INDEX} is not a weight index"),
    (K3, lambda folder: (folder / DESCRIPTION).unlink(), f"lacks {DESCRIPTION}"),
    *[(K3, indexed(file), f"names {file}, which is not") for file in ("../x.safetensors", "/x.safetensors", "x.bin")],
    (K3, indexed(r"..\x.safetensors"), "inside the checkpoint"),
    (K3, entries(INDEX, lambda index: index["weight_map"].update(x=SHARD)), f"puts x in {SHARD}"),
    (K3, entries(INDEX, lambda index: index["weight_map"].pop(f"{W1}.weight_scale")), f"{W1}.weight_scale is missing"),
    (K3, replaced("lm_head.weight", lambda _: torch.ones(320, 96)), "which are one tensor"),
    (K3, without(f"{W1}."), f"{W1}.weight is missing"),
    (K3, replaced(f"{W1}.weight", lambda x: x.repeat(2, 1)), f"{W1}.weight is [32, 64] in quant_model_weights-0"),
    (K3, replaced(f"{W1}.weight_offset", lambda x: x + 1), f"{W1}.weight_offset is not zero"),
    (K3, entries(DESCRIPTION, lambda tags: tags.pop("version")), "the config calls for [32, 64]"),
    (
        K3,
        entries(DESCRIPTION, lambda tags: tags.update({f"{W1}.weight": "W4A4_SVD"})),
        f"{W1}.weight has the tag 'W4A4_SVD'",
    ),
    (K3, entries(DESCRIPTION, lambda tags: tags.update({f"{W1}.weight": "W8A8_DYNAMIC"})), f"{W1} is W8A8_DYNAMIC"),
    (
        K3,
        entries(DESCRIPTION, lambda tags: tags.update(optional={"quarot": {}})),
        "mm_projector.rot_proj.weight is missing",
    ),
    (
        K3,
        entries(
            DESCRIPTION,
            lambda tags: tags.update(optional={"quarot": {"rotation_map": {"global_rotation": "../q.safetensors"}}}),
        ),
        "names ../q.safetensors",
    ),
    (
        ("k3", "w4a8_two_level"),
        tensors(lambda held: [held.pop(x) for x in list(held) if "scale_second" in x]),
        "weight_scale_second is missing",
    ),
    *[(kind, text_config(dsa_config={"index_topk": 2048}), "`dsa_config`") for kind in (K3, K25, DOTS)],
    (K25, without(f"{GATE}.weight_scale"), f"{GATE}.weight_scale is missing"),
    (K25, replaced(f"{GATE}.weight_zero_point", lambda _: torch.ones(1)), f"{GATE}.weight_zero_point has no place"),
    (K25, replaced("vision_tower.encoder.blocks.0.wqkv.weight", lambda x: x[:, 1:]), "blocks.0.wqkv.weight"),
    (K25, text_config(num_hidden_layers=2), "model.layers.2."),
    (K25, text_config(quantization_config={"quant_method": "awq"}), "`quant_method` in `quantization_config` is 'awq'"),
    (K25, int4_weights(symmetric=False), "`symmetric`"),
    (K25, int4_weights(actorder="group"), "`actorder`"),
    (K25, pickled, "does not unpickle pytorch_model.bin"),
    (DOTS, without(f"{INDEXER}.weight_scale_inv"), f"{INDEXER}.weight_scale_inv is missing"),
    (DOTS, replaced(f"{INDEXER}.weight", lambda x: x.view(torch.uint8)), f"{INDEXER}.weight has the type uint8"),
]


@pytest.fixture
def copy_of(checkpoint, tmp_path):
    return lambda kind: shutil.copytree(checkpoint(*kind)[0], tmp_path / "模 型")


def refusal(capsys, *arguments):
    capsys.readouterr()
    assert main(["verify", *map(str, arguments)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


@pytest.mark.parametrize(("kind", "damage", "message"), REFUSED, ids=[message[-40:] for *_, message in REFUSED])
def test_a_fault_is_named_before_any_weight_is_loaded(copy_of, monkeypatch, capsys, kind, damage, message):
    damage(folder := copy_of(kind))
    monkeypatch.setattr("transformers.modeling_utils.convert_and_load_state_dict_in_model", None)
    monkeypatch.setattr("torch.load", None)
    with pytest.raises((ValueError, OSError), match=re.escape(message)):
        load(folder)
    assert message in refusal(capsys, folder)


@pytest.mark.parametrize(
    ("kind", "name", "value", "formats"),
    [
        (K3, W1.replace(".0.", ".3.") + ".weight_offset", 1, "W4A8_DYNAMIC, W8A8_DYNAMIC"),
        (("k3", "w4a8_mxfp"), f"{W1}.weight_scale", 255, "W4A8_MXFP, W8A8_MXFP8"),
        (("k3", "mixed"), f"{W1}.deq_scale", 0x7FC00000, "W8A8_MIX"),
        (K25, f"{GATE}.weight_scale", torch.nan, "INT4"),
        (DOTS, f"{INDEXER}.weight", torch.nan, "block FP8"),
        (("k25", None), f"{GATE}.weight", torch.inf, "floating point"),
    ],
)
def test_only_a_deep_check_reads_values(copy_of, capsys, kind, name, value, formats):
    folder = copy_of(kind)
    assert main(["verify", str(folder), "--deep"]) == 0
    assert formats in capsys.readouterr().out
    tensors(lambda held: held[name].view(-1)[-1].fill_(value))(folder)
    assert main(["verify", str(folder)]) == 0
    assert f"{name} in " in refusal(capsys, folder, "--deep")


@pytest.mark.parametrize("arguments", [["verify"], ["verify", "/no/such"], ["overlay", "a"], ["nonsense"], []])
def test_a_bad_command_is_one_line(capsys, arguments):
    with pytest.raises(SystemExit, match=r"[12]"):
        sys.exit(main(arguments))
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize(
    "contents", [b"[]", b"\xff", b'{"model_type": "llama"}', b'{"model_type": "kimi_k3", "text_config": 3}']
)
def test_a_bad_config_is_one_line(tmp_path, capsys, contents):
    (tmp_path / "config.json").write_bytes(contents)
    assert refusal(capsys, tmp_path).startswith("kimi-hf: ")


@pytest.mark.parametrize("kind", [K3, K25, DOTS])
def test_a_config_cannot_choose_a_kernel_from_the_hub(copy_of, kind):
    keys = [
        f"{mark}{what}_implementation{end}"
        for what in ("attn", "experts")
        for mark, end in (("", ""), ("_", ""), ("_", "_internal"))
    ]
    choices, folder = dict.fromkeys(keys, "someone/kernel"), copy_of(kind)
    for damage in (text_config(**choices), entries("config.json", lambda config: config.update(choices))):
        damage(folder)
    config = AutoConfig.from_pretrained(folder)
    for section in (config, config.get_text_config()):
        assert (section._attn_implementation, section._experts_implementation) == (None, None)


def test_the_package_runs_no_code_or_kernel_of_a_checkpoint(copy_of, checkpoint, kernels_run, device):
    folder = copy_of(("k3", None))
    for file in folder.rglob("*.py"):
        file.write_text("raise SystemExit('the code of the checkpoint ran')")
    assert len(list(folder.glob("kernel*/**/*.py"))) > 10
    norm = load(folder, use_kernels=True, device_map=device).mm_projector.post_norm
    with torch.no_grad():
        norm(torch.ones(2, 96, device=device))
    assert kernels_run


def test_a_pickled_adapter_beside_the_weights_is_refused(copy_of, monkeypatch):
    folder = copy_of(K25)
    LoraConfig(target_modules=["o_proj"]).save_pretrained(folder)
    torch.save({}, folder / "adapter_model.bin")
    monkeypatch.setattr("torch.load", None)
    with pytest.raises(FileNotFoundError, match="does not unpickle"):
        load(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(copy_of, checkpoint, encoding):
    folder = copy_of(K3)
    (folder / "generation_config.json").write_text('{"eos_token_id": [7, 8]}')
    for path in folder.glob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), encoding, newline="\r\n")
    model = load(folder, KimiK3ForConditionalGeneration)
    assert model.generation_config.eos_token_id == [7, 8]
    assert error(text_logits(model), expected_logits(checkpoint(*K3)[1], "k3")[0]) < OUTPUT_TOLERANCE
    assert main(["verify", str(folder)]) == 0


def test_a_modelslim_repository_loads_through_the_links_of_a_hub_cache(checkpoint, tmp_path):
    folder, twin = checkpoint("k3", "w4a8", rotated=True)
    repository, commit = tmp_path / "models--me--tiny", "0" * 40
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    shutil.copytree(folder, repository / "snapshots" / commit, copy_function=os.symlink)
    model = load("me/tiny", cache_dir=tmp_path, local_files_only=True)
    assert error(text_logits(model), expected_logits(twin, "k3")[0]) < OUTPUT_TOLERANCE


def test_an_offset_in_any_expert_is_refused_by_loading_and_converting(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("k3", "w4a8")[0], tmp_path / "model")
    name, tensors = "language_model.model.layers.1.block_sparse_moe.experts.3.w1.weight_offset", read_weights(folder)
    tensors[name][-1] = 1
    write_weights(folder, tensors, "quant_model_weights")
    with pytest.raises(ValueError, match=f"{name}.* is not zero"):
        load(folder)
    assert name in convert_refusal(folder, tmp_path / "out", "bf16")
