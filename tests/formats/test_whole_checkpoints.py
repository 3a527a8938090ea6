"""Whole tiny checkpoints of each family and format, against the same weights in floating point."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from kimi_hf import KimiK3ForCausalLM, prepare_lora
from kimi_hf.cli.main import main
from kimi_hf.formats.packed_linear import PackedLinear
from tests.formats.builders import DESCRIPTION, edit_json, read_weights, write_weights
from tests.formats.running import IDS, expected_logits, image_logits, load, text_logits
from tests.support import OUTPUT_TOLERANCE, error

CASES = [
    *[("k3", recipe) for recipe in ("w4a8", "w4a8_mxfp", "w4a8_two_level", "w4a8_unpacked", "mixed")],
    *[("k25", recipe) for recipe in ("int4", "int4_fp16", "w4a8_static", "mixed")],
    *[("dots", recipe) for recipe in ("fp8", "w4a8")],
]


def assert_logits(model, twin, family):
    text, images = expected_logits(twin, family)
    assert error(text_logits(model), text) < OUTPUT_TOLERANCE
    assert error(image_logits(model, family), images) < OUTPUT_TOLERANCE


def assert_same_bytes(folder, original):
    saved, expected = read_weights(folder), read_weights(original)
    assert saved.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (saved[name].dtype, saved[name].shape) == (tensor.dtype, tensor.shape), name
        assert torch.equal(saved[name].view(torch.uint8), tensor.view(torch.uint8)), name


def packed_tensors(model):
    modules = [(path, module) for path, module in model.named_modules() if getattr(module, "packed_names", None)]
    return {(path, name): getattr(module, name) for path, module in modules for name in module.packed_names}


@pytest.mark.parametrize(("family", "recipe"), CASES)
def test_it_stays_quantised_gives_the_expanded_logits_and_saves_the_same_bytes(checkpoint, tmp_path, family, recipe):
    folder, twin = checkpoint(family, recipe)
    model, report = load(folder, output_loading_info=True)
    assert not any(report.values())
    assert_logits(model, twin, family)
    stored = read_weights(folder)
    assert sum(x.nbytes for x in model.state_dict().values()) <= sum(x.nbytes for x in stored.values())
    assert not any(x.dtype == torch.float8_e4m3fn for x in model.state_dict().values())
    assert not any(x.requires_grad for x in packed_tensors(model).values())

    model.save_pretrained(tmp_path, max_shard_size="300KB")
    assert_same_bytes(tmp_path, folder)
    if (folder / DESCRIPTION).exists():
        ours, theirs = (json.loads((place / DESCRIPTION).read_text()) for place in (tmp_path, folder))
        assert all(ours.get(key) == theirs.get(key) for key in (*stored, "version"))
        assert not list(tmp_path.glob("model*.safetensors*"))
    again = load(tmp_path)
    for tensor in (*model.parameters(), *again.parameters()):
        tensor.data = tensor.clone()  # BLAS rounds by alignment, which differs from file to file
    assert torch.equal(text_logits(again), text_logits(model))


@pytest.mark.parametrize(("family", "recipe"), [("k3", "mixed"), ("k25", "int4_fp16"), ("dots", "fp8")])
def test_neither_dtype_nor_initialisation_changes_a_code_or_a_scale(checkpoint, family, recipe):
    folder, _ = checkpoint(family, recipe)
    model, expected = load(folder, dtype=torch.bfloat16), packed_tensors(load(folder))
    assert {x.dtype for x in expected.values()} & {torch.float32, torch.float16}
    for dtype in (torch.bfloat16, torch.float64, torch.float16):
        torch.testing.assert_close(packed_tensors(model.to(dtype)), expected, rtol=0, atol=0)
        assert model.dtype == dtype
    assert text_logits(model).isfinite().all()
    model.apply(model._init_weights)
    torch.testing.assert_close(packed_tensors(model), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("family", "recipe"), [("k3", "mixed"), ("k25", "int4_fp16"), ("dots", "fp8")])
def test_experts_on_disk_are_mapped_from_the_shards_and_saved_from_there(checkpoint, tmp_path, family, recipe):
    folder, twin = checkpoint(family, recipe)
    model = load(folder, expert_offload="disk")
    assert not [name for name in model.get_decoder().state_dict() if ".experts." in name]
    assert_logits(model, twin, family)
    model.save_pretrained(tmp_path)
    assert_same_bytes(tmp_path, folder)


def test_whole_layers_of_8_bit_floats_can_be_offloaded_to_disk(checkpoint, tmp_path):
    folder, twin = checkpoint("dots", "fp8")
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    places |= {f"model.layers.{layer}": "disk" if layer % 2 else "cpu" for layer in range(4)}
    model = load(folder, AutoModelForCausalLM, device_map=places, offload_folder=tmp_path / "offload")
    assert error(text_logits(model), expected_logits(twin, "dots")[0]) < OUTPUT_TOLERANCE
    model.save_pretrained(tmp_path / "saved")
    assert error(text_logits(load(tmp_path / "saved", AutoModelForCausalLM)), text_logits(model)) < OUTPUT_TOLERANCE


def test_kda_has_quantised_projections_beside_float_gates(checkpoint):
    attention = load(checkpoint("k3", "w4a8")[0]).get_decoder().layers[0].self_attn
    packed = {name for name, module in attention.named_children() if isinstance(module, PackedLinear)}
    assert packed == {"q_proj", "k_proj", "v_proj"}


@pytest.mark.parametrize("family", ["k3", "k25"])
def test_a_rotated_checkpoint_gives_the_unrotated_logits_for_text_and_images(checkpoint, family):
    model = load(checkpoint(family, "float", rotated=True)[0])
    assert_logits(model, checkpoint(family)[0], family)
    assert model.config.get_text_config().quarot
    assert not load(checkpoint(family)[0]).config.get_text_config().quarot


def test_a_rotated_checkpoint_is_saved_as_one(checkpoint, tmp_path):
    folder, twin = checkpoint("k3", "w4a8", rotated=True)
    load(folder).save_pretrained(tmp_path)
    assert_same_bytes(tmp_path, folder)
    assert_same_bytes(tmp_path / "optional", folder / "optional")
    assert len({json.dumps(json.loads((x / DESCRIPTION).read_text())["optional"]) for x in (tmp_path, folder)}) == 1
    assert_logits(load(tmp_path), twin, "k3")
    assert load(folder, KimiK3ForCausalLM).config.quarot


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.", "model.language_model."])
def test_the_description_may_have_another_prefix_and_the_text_loads_alone(checkpoint, tmp_path, prefix):
    folder, twin = checkpoint("k3", "w4a8")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    path = tmp_path / DESCRIPTION
    path.write_text(path.read_text().replace("language_model.model.", prefix))
    for model_class in (AutoModelForCausalLM, KimiK3ForCausalLM):
        assert error(text_logits(load(tmp_path, model_class)), expected_logits(twin, "k3")[0]) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("name", ["quant_model_weights.safetensors", "quant_model_weight_w4a8_dynamic.safetensors"])
def test_one_file_under_either_savers_name_with_scales_for_a_quantised_cache(checkpoint, tmp_path, name):
    folder, twin = checkpoint("k25", "w4a8_static")
    attention = "language_model.model.layers.0.self_attn"
    cache = {f"{attention}.fa_{part}.{leaf}": torch.ones(4, 1) for part in "qkv" for leaf in ("scale", "offset")}
    shutil.copytree(folder, tmp_path, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    save_file(read_weights(folder) | cache, tmp_path / name)
    entries = dict.fromkeys(cache, "FAQuant") | {"fa_quant_type": "FAKQuant", f"{attention}.quant_type": "INT8"}
    edit_json(tmp_path / DESCRIPTION, lambda description: description.update(entries))
    assert error(text_logits(load(tmp_path)), expected_logits(twin, "k25")[0]) < OUTPUT_TOLERANCE


@pytest.mark.parametrize(
    ("family", "recipe", "own"),
    [("k3", "w4a8", "layers.4.eh_proj"), ("k25", "int4", "layers.3.eh_proj"), ("dots", "fp8", "mtp.embed_tokens")],
)
def test_layers_for_multi_token_prediction_are_skipped(checkpoint, tmp_path, family, recipe, own):
    folder, twin = checkpoint(family, recipe)
    tensors, beyond = read_weights(folder), 3 if family == "k25" else 4
    extra = {
        name.replace("layers.1.", f"layers.{beyond}."): x for name, x in tensors.items() if "model.layers.1." in name
    }
    extra[f"{'' if family == 'dots' else 'language_model.'}model.{own}.weight"] = torch.ones(2, 2)
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    write_weights(tmp_path, tensors | extra)
    assert error(text_logits(load(tmp_path)), expected_logits(twin, family)[0]) < OUTPUT_TOLERANCE


def test_the_files_and_not_the_config_say_which_layers_are_packed(checkpoint, tmp_path):
    folder, twin = checkpoint("k25", "int4")
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    packed, floats = read_weights(folder), read_weights(twin)
    write_weights(
        tmp_path,
        {k: x for one, kept in ((packed, False), (floats, True)) for k, x in one.items() if (".1." in k[:31]) == kept},
    )
    model = load(tmp_path)
    assert [layer.mlp.experts.spec.packed for layer in model.get_decoder().layers[1:]] == [False, True]
    assert_logits(model, twin, "k25")


@pytest.mark.parametrize(("family", "recipe"), [("k3", "mixed"), ("k25", "int4"), ("dots", "fp8")])
def test_load_state_dict_takes_the_shards_one_by_one_as_trainer_resumes(checkpoint, family, recipe):
    folder, twin = checkpoint(family, recipe)
    model = load(folder)
    for tensor in model.state_dict().values():
        tensor.zero_()
    for file in folder.glob("*.safetensors"):
        assert not model.load_state_dict(load_file(file), strict=False).unexpected_keys
    assert_logits(model, twin, family)


def test_an_injected_adapter_is_saved_alone_and_its_folder_loads_the_modelslim_base(checkpoint, tmp_path):
    model = load(checkpoint("k3", "w4a8")[0])
    plain = text_logits(model)
    model.add_adapter(LoraConfig(target_modules=["o_proj"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    assert [path.name for path in tmp_path.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert error(text_logits(model), plain) > 0.01
    for model_class in (AutoModelForCausalLM, type(model)):
        assert error(text_logits(load(tmp_path, model_class)), text_logits(model)) < OUTPUT_TOLERANCE


def test_a_text_only_modelslim_folder_loads_and_can_be_overlaid(checkpoint, tmp_path):
    (folder, twin), flat = checkpoint("k3", "w4a8"), tmp_path / "flat"
    shutil.copytree(folder, flat)
    text = {key.removeprefix("language_model."): x for key, x in read_weights(folder).items() if key.startswith("lang")}
    write_weights(flat, text, "quant_model_weights")
    (flat / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text())["text_config"]))
    assert main(["overlay", str(flat), str(tmp_path / "overlay")]) == 0
    for model in (load(flat, KimiK3ForCausalLM), load(tmp_path / "overlay", AutoModelForCausalLM)):
        assert error(text_logits(model), expected_logits(twin, "k3")[0]) < OUTPUT_TOLERANCE


def test_an_adapter_merges_into_8_bit_layers_of_each_kind_and_is_saved_with_them(checkpoint, tmp_path):
    model = load(checkpoint("k25", "mixed")[0])
    plain, targets = text_logits(model), r".*(layers\.1\.mlp\.experts\.w\d|shared_experts\.\w+|kv_b_proj)"
    torch.manual_seed(0)
    config = LoraConfig(target_modules=targets, init_lora_weights=False)
    adapted = get_peft_model(model, prepare_lora(model, config, routed_experts=False))
    wanted = text_logits(adapted)
    adapted.merge_and_unload().save_pretrained(tmp_path)
    merged = text_logits(load(tmp_path))
    # By the median token, since rounding flips a near tie in routing.
    left, update = ((logits - wanted).norm(dim=-1).median() for logits in (merged, plain))
    assert left < 0.1 * update


def test_tensors_in_memory_load_as_their_files_do(checkpoint):
    folder, twin = checkpoint("k25", "int4")
    model = load(folder)
    given = load(None, type(model), config=model.config, state_dict=read_weights(folder))
    assert_logits(given, twin, "k25")


def test_gradients_pass_through_packed_layers(checkpoint):
    models = [load(folder) for folder in checkpoint("k3", "w4a8")]
    for model in models:
        model(IDS, labels=IDS).loss.backward()
    assert error(*(model.get_input_embeddings().weight.grad for model in models)) < OUTPUT_TOLERANCE
