"""Against stock transformers, run in a process that cannot import kimi_hf."""

import os
import subprocess
import sys

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForImageTextToText

import kimi_hf  # noqa: F401
from tests.models.relatives.behaviour import behaviour, probed, token_ids
from tests.models.relatives.comparison import assert_same
from tests.models.relatives.tiny import WRITERS, k25_settings
from tests.support import OUTPUT_TOLERANCE, ROOT, error, read_tensors

VARIANTS = {
    "k25": {},
    "k25 options": {"q_lora_rank": None, "rope_interleave": False, "n_group": 4, "topk_group": 2, "rope_scaling": None},
    "dots": {},
    "dots options": {"use_dsa": False, "norm_topk_prob": False, "routed_scaling_factor": 1.5},
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("stock")
    for name, changes in VARIANTS.items():
        WRITERS[name.split()[0]](root / "written" / name, **changes)
    for family in WRITERS:
        AutoModelForCausalLM.from_pretrained(root / "written" / family).save_pretrained(root / "saved" / family)
    whole = AutoModelForImageTextToText.from_pretrained(root / "written" / "dots")
    whole.save_pretrained(root / "saved" / "dots whole")
    command = [sys.executable, "-m", "tests.models.relatives.without_kimi_hf", root]
    run = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, env=os.environ | {"HF_MODULES_CACHE": str(root / "code")}
    )
    assert run.returncode == 0, run.stderr
    return root


@pytest.fixture(scope="module")
def stock(root):
    return torch.load(root / "found")


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_tokens_and_gradients_are_stocks(root, stock, name):
    model = AutoModelForImageTextToText.from_pretrained(root / "written" / name)
    assert type(model).__module__.startswith("kimi_hf.")
    found = behaviour(model, name if name in WRITERS else None)
    assert any("gradient" in key for key in found)
    assert_same(found, stock[name])


@pytest.mark.parametrize("name", VARIANTS)
def test_hooks_read_and_steer_as_on_stocks_classes(root, stock, name):
    found = probed(AutoModelForImageTextToText.from_pretrained(root / "written" / name))
    assert list(found) == list(expected := stock[name, "probed"])
    assert [key for key in expected if not error(found[key], expected[key]) < OUTPUT_TOLERANCE] == []


@pytest.mark.parametrize(
    ("name", "remote"), [("k25", False), ("dots", False), ("dots whole", False), ("k25", True), ("dots whole", True)]
)
def test_a_saved_folder_loads_in_stock_transformers_and_as_remote_code(root, stock, name, remote):
    module, logits = stock[name, remote]
    assert module.startswith("transformers_modules." if remote else "transformers.")
    expected = AutoModelForCausalLM.from_pretrained(root / "written" / name.split()[0])(token_ids(1, 30)).logits
    assert error(logits, expected) < OUTPUT_TOLERANCE
    assert torch.equal(AutoModelForCausalLM.from_pretrained(root / "saved" / name)(token_ids(1, 30)).logits, expected)


@pytest.mark.parametrize("name", ["k25", "dots whole"])
def test_saving_keeps_the_releases_names_and_values(root, name):
    written, saved = read_tensors(root / "written" / name.split()[0]), read_tensors(root / "saved" / name)
    assert saved.keys() == written.keys()
    assert all(torch.equal(saved[key], written[key]) for key in written)


def test_the_names_that_stock_transformers_saves_are_read_and_put_right(root, tmp_path):
    assert any("language_model.model.blocks." in name for name in read_tensors(root / "k25 saved by stock"))
    AutoModelForCausalLM.from_pretrained(root / "k25 saved by stock").save_pretrained(tmp_path)
    written, saved = read_tensors(root / "written" / "k25"), read_tensors(tmp_path)
    assert saved.keys() == written.keys()
    assert all(torch.equal(saved[key], written[key]) for key in written)


def test_a_model_built_from_its_config_is_saved_under_the_releases_names(root, family, tmp_path):
    config = AutoConfig.from_pretrained(root / "written" / family)
    AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    assert read_tensors(tmp_path).keys() == read_tensors(root / "written" / family).keys()


def test_the_model_without_a_head(model, folders, family):
    ids = token_ids(1, 20)
    assert torch.equal(AutoModel.from_pretrained(folders[family])(ids).last_hidden_state, model.model(ids)[0])


def test_no_other_model_changes():
    settings = k25_settings()["text_config"]
    del settings["model_type"]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("deepseek_v3", **settings))
    assert {type(module).__module__.split(".")[0] for module in model.modules()} == {"transformers", "torch"}
    ours = {config.model_type for config in transformers.CONFIG_MAPPING._extra_content.values()}
    native = ours & set(transformers.models.auto.configuration_auto.CONFIG_MAPPING_NAMES)
    assert native == {"kimi_k25", "dots3_note", "dots3_note_text"}
    with torch.device("meta"):  # the native classes, asked for by name, stay native
        model = transformers.Kimi_K25ForConditionalGeneration(transformers.Kimi_K25Config(**k25_settings()))
    assert type(model.model.language_model) is transformers.DeepseekV3Model
