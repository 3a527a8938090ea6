"""Adapters with NaNs, adapters that are already merged, and adapters of other models, through every loader."""

import copy
import math
import shutil

import pytest
import torch
from peft import AutoPeftModelForCausalLM, IA3Config, LoraConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from peft.utils import hotswap
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, pipeline

import kimi_hf
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.converting.commands import convert, refusal
from tests.formats.builders import edit_json
from tests.formats.conftest import checkpoint  # noqa: F401 - a fixture
from tests.formats.running import load
from tests.support import tiny_model

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"

pytestmark = pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")


def adapt(model, seed=0, routed_experts=True, **settings):
    torch.manual_seed(seed)
    config = LoraConfig(r=2, lora_alpha=1, init_lora_weights=False, **{"target_modules": ["o_proj"]} | settings)
    return get_peft_model(model, kimi_hf.prepare_lora(model, config, routed_experts))


def check_first(model, folder):
    from kimi_hf.training.adapters import check_adapter

    check_adapter(kimi_hf.empty_model(model), folder)


def from_state(model, folder):
    model.load_adapter(peft_config=LoraConfig.from_pretrained(folder), adapter_state_dict=load_file(folder / WEIGHTS))


LOADERS = {
    "kimi_hf": lambda model, folder: kimi_hf.load_adapter(load(model), folder),
    "check_adapter": check_first,
    "PeftModel": lambda model, folder: PeftModel.from_pretrained(load(model), folder),
    "a second adapter": lambda model, folder: adapt(load(model), 1).load_adapter(folder, "second"),
    "transformers": lambda model, folder: load(model).load_adapter(str(folder)),
}
FOR_SAVED_ONES = {
    "hotswap": lambda model, folder: hotswap.hotswap_adapter(adapt(load(model), 1), folder, "default"),
    "a state dict": lambda model, folder: from_state(load(model), folder),
}
BY_FOLDER = {
    "AutoPeftModel": AutoPeftModelForCausalLM.from_pretrained,
    "from_pretrained": AutoModelForCausalLM.from_pretrained,
    "pipeline": lambda folder: pipeline("text-generation", model=str(folder), tokenizer=str(MODEL_FOLDER)),
}
CASES = [*((x, kind) for x in LOADERS for kind in ("saved", "exported")), *((x, "saved") for x in FOR_SAVED_ONES)]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """Holds an adapter, its export, and the toy with it merged."""
    root, model = tmp_path_factory.mktemp("toy"), adapt(load(MODEL_FOLDER), task_type="CAUSAL_LM")
    model.save_pretrained(root / "saved")
    kimi_hf.export_adapter(model, root / "exported")
    model.merge_and_unload().save_pretrained(root / "merged")
    return root


def spoilt(folder, target, value=math.nan, part="w2.lora_A"):
    tensors = load_file(folder / WEIGHTS)
    tensors[max(key for key in tensors if part in key)].view(-1)[-1] = value
    save_file(tensors, shutil.copytree(folder, target) / WEIGHTS)
    return target


@pytest.mark.parametrize(("loader", "kind"), CASES)
def test_nans(toy, tmp_path, loader, kind):
    folder = spoilt(toy / kind, tmp_path / "bad", math.nan if kind == "saved" else -math.inf)
    with pytest.raises(ValueError, match=r"w2\.weight has NaN or infinite values"):
        (LOADERS | FOR_SAVED_ONES)[loader](MODEL_FOLDER, folder)


def test_an_adapter_of_another_base_is_not_swapped_in(toy, tmp_path):
    edit_json(shutil.copytree(toy / "saved", tmp_path / "bad") / "adapter_base.json", lambda x: x.update(rotated=True))
    with pytest.raises(ValueError, match="QuaRot"):
        FOR_SAVED_ONES["hotswap"](MODEL_FOLDER, tmp_path / "bad")


@pytest.mark.parametrize("loader", BY_FOLDER)
def test_nans_are_found_before_the_base_model_is_read(toy, tmp_path, monkeypatch, loader):
    folder = spoilt(toy / "saved", tmp_path / "bad")
    if loader != "AutoPeftModel":  # which loads the base model by itself first
        monkeypatch.setattr("kimi_hf.formats.stored_tensors.StoredTensor.__getitem__", None)
    with pytest.raises(ValueError, match="NaN or infinite"):
        BY_FOLDER[loader](folder)


def test_nans_are_not_set_exported_merged_or_converted(toy, tmp_path):
    folder, model = spoilt(toy / "saved", tmp_path / "bad", part="o_proj.lora_B"), adapt(load(MODEL_FOLDER))
    with pytest.raises(ValueError, match="NaN"):
        set_peft_model_state_dict(model, load_file(folder / WEIGHTS))
    assert "NaN" in refusal(MODEL_FOLDER, tmp_path / "out", "mxfp4", "--adapter", folder)
    assert not (tmp_path / "out").exists()

    model = adapt(load(MODEL_FOLDER), routed_experts=False)
    next(x for name, x in model.named_parameters() if "lora_B" in name).data[0, 0] = math.inf
    for use in (model.merge_and_unload, lambda: kimi_hf.export_adapter(model, tmp_path / "out")):
        with pytest.raises(ValueError, match="NaN"):
            use()


@pytest.mark.parametrize("loader", ["kimi_hf", "check_adapter", "PeftModel", "transformers"])
def test_an_alpha_that_is_nan(toy, tmp_path, loader):
    edit_json(shutil.copytree(toy / "saved", tmp_path / "bad") / CONFIG, lambda x: x.update(lora_alpha=math.nan))
    with pytest.raises(ValueError, match="`lora_alpha` is nan"):
        LOADERS[loader](MODEL_FOLDER, tmp_path / "bad")


@pytest.mark.parametrize(("loader", "kind"), CASES)
def test_an_adapter_does_not_go_onto_the_model_that_it_was_merged_into(toy, loader, kind):
    with pytest.raises(ValueError, match="already been merged"):
        (LOADERS | FOR_SAVED_ONES)[loader](toy / "merged", toy / kind)


@pytest.mark.parametrize(("family", "recipe"), [("k3", "w4a8"), ("k25", "int4"), ("dots", "fp8")])
def test_every_kind_of_merge_is_remembered(checkpoint, tmp_path, family, recipe):  # noqa: F811
    source, saved, exported = checkpoint(family, recipe)[0], tmp_path / "saved", tmp_path / "exported"
    model = adapt(load(source), target_modules=["q_b_proj", "embed_tokens"], rank_pattern={"w2": 1})
    model.save_pretrained(saved)
    kimi_hf.export_adapter(model, exported)
    check_first(source, saved)
    check_first(source, exported)

    model.merge_adapter()
    with pytest.raises(ValueError, match="already been merged"):
        model.load_adapter(saved, "again")
    with pytest.raises(ValueError, match="already been merged"):
        kimi_hf.load_adapter(model := model.unload(), exported)
    model.save_pretrained(tmp_path / "in memory")
    convert(source, tmp_path / "converted", "bf16", "--adapter", exported)
    convert(tmp_path / "in memory", tmp_path / "converted later", "mxfp4")
    for name in ("in memory", "converted", "converted later"):
        assert "already been merged" in refusal(tmp_path / name, tmp_path / "out", "bf16", "--adapter", saved)


def test_other_adapters_go_onto_a_merged_model_and_unloading_is_no_merge(toy, tmp_path):
    model = load(toy / "merged")
    adapt(copy.deepcopy(model)).save_pretrained(tmp_path / "second round")  # the same values, but trained on this one
    adapt(load(MODEL_FOLDER), 1).save_pretrained(tmp_path / "other")
    for name in ("second round", "other"):
        model = kimi_hf.load_adapter(model, tmp_path / name).unload()
    assert len(model.config.text_config.merged_adapters) == 1
    kimi_hf.load_adapter(model, tmp_path / "other")


def test_another_models_adapter_is_found_without_a_load(checkpoint, toy, tmp_path):  # noqa: F811
    adapt(tiny_model()).save_pretrained(tmp_path / "other widths")  # with no record of its base
    adapt(load(checkpoint("k25")[0])).save_pretrained(tmp_path / "other family")
    (tmp_path / "other family" / "adapter_base.json").unlink()
    model = load(MODEL_FOLDER)
    model.get_input_embeddings().weight.data.neg_()
    model.save_pretrained(tmp_path / "other model")
    adapt(load(tmp_path / "other model")).save_pretrained(tmp_path / "other weights")
    get_peft_model(model, IA3Config(target_modules=["o_proj"], feedforward_modules=[])).save_pretrained(
        tmp_path / "ia3"
    )
    (tmp_path / "ia3" / "adapter_base.json").unlink()
    edit_json(shutil.copytree(toy / "saved", tmp_path / "other rank") / CONFIG, lambda x: x.update(r=3))
    tensors = load_file(toy / "saved" / WEIGHTS)
    del tensors[max(tensors)]
    save_file(tensors, shutil.copytree(toy / "saved", tmp_path / "partial") / WEIGHTS)
    for name, message in [
        ("other widths", "the model calls for|no place"),
        ("other family", "no place"),
        ("other weights", "another checkpoint"),
        ("other rank", r"calls for \[.*3"),
        ("ia3", "not a LoRA"),
        ("partial", "is missing"),
        ("other model", "has no adapter_model"),
    ]:
        with pytest.raises(ValueError, match=message):
            check_first(MODEL_FOLDER, tmp_path / name)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear", "modules_to_save": ["lm_head", "norm"]},
        {"use_dora": True, "routed_experts": False},
        {"trainable_token_indices": [1, 2], "routed_experts": False},
    ],
)
def test_the_check_passes_what_loads_and_leaves_the_empty_model_as_it_was(tmp_path, settings):
    from kimi_hf.training.adapters import check_adapter

    adapt(load(MODEL_FOLDER), **settings).save_pretrained(tmp_path, save_embedding_layers="use_dora" in settings)
    kimi_hf.load_adapter(load(MODEL_FOLDER), tmp_path)
    names = list((empty := kimi_hf.empty_model(MODEL_FOLDER)).state_dict())
    check_adapter(empty, tmp_path)
    assert list(empty.state_dict()) == names
