"""Saving, and loading through the Auto classes."""

import json
import os
import subprocess
import sys

import pytest
from transformers import AutoConfig, AutoImageProcessor, AutoProcessor, AutoTokenizer
from transformers.models.auto.video_processing_auto import AutoVideoProcessor

from kimi_hf.auto import register_processing
from kimi_hf.models.kimi_k3.configuration_kimi_k3 import KimiK3Config, KimiK3TextConfig
from kimi_hf.models.kimi_k3.image_processing_kimi_k3 import KimiK3ImageProcessor
from kimi_hf.models.kimi_k3.processing_kimi_k3 import KimiK3Processor
from kimi_hf.models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer
from tests.processing.samples import HOSTILE, ask, check_that_saving_replaces_links, picture

WITHOUT_THE_PACKAGE = """
import json, sys
sys.modules["kimi_hf"] = None
from transformers import AutoImageProcessor, AutoProcessor, AutoTokenizer
source, copy, messages = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
AutoProcessor.from_pretrained(source, trust_remote_code=True).save_pretrained(copy)
for auto_class in (AutoTokenizer, AutoImageProcessor):
    auto_class.from_pretrained(copy, trust_remote_code=True).save_pretrained(copy)
print(AutoProcessor.from_pretrained(copy, trust_remote_code=True)(messages=messages)["input_ids"].tolist())
"""


@pytest.fixture(autouse=True)
def registered():
    """Before every test, since registration must be safe to repeat."""
    AutoConfig.register(KimiK3Config.model_type, KimiK3Config, exist_ok=True)
    register_processing([KimiK3Config, KimiK3TextConfig])


def read_json(path):
    return json.loads(path.read_text(encoding="utf-8"))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_ids_survive_load_save_and_reload(processor, tmp_path):
    tokenizer = processor.tokenizer
    tokenizer.add_tokens(["<new>"])
    text = "".join(tokenizer.convert_ids_to_tokens(list(range(tokenizer.bos_token_id, len(tokenizer)))))
    processor.save_pretrained(tmp_path / "first")
    KimiK3Processor.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    reloaded = KimiK3Tokenizer.from_pretrained(tmp_path / "second")
    assert reloaded.encode(text) == list(range(tokenizer.bos_token_id, len(tokenizer)))
    assert reloaded.get_vocab() == tokenizer.get_vocab()
    assert reloaded.all_special_ids == tokenizer.all_special_ids
    assert contents(tmp_path / "first") == contents(tmp_path / "second")


def test_settings_are_saved_and_deployment_switches_are_not(tokenizer, tmp_path):
    image_processor = KimiK3ImageProcessor(patch_size=4, allow_urls=False)
    image_processor.in_patch_limit = 16
    KimiK3Processor(image_processor, tokenizer).save_pretrained(tmp_path)
    loaded = AutoProcessor.from_pretrained(tmp_path, patch_limit_on_one_side=8, padding_side="right")
    assert loaded.image_processor.media_proc_cfg == image_processor.media_proc_cfg | {"patch_limit_on_one_side": 8}
    assert (loaded.image_processor.allow_urls, loaded.tokenizer.padding_side) == (True, "right")


def test_saving_keeps_the_releases_form(release_folder, release_processor, tmp_path):
    release_processor.save_pretrained(tmp_path)
    assert (tmp_path / "tiktoken.model").read_bytes() == (release_folder / "tiktoken.model").read_bytes()
    for name in ("tokenizer_config.json", "preprocessor_config.json"):
        saved, original = read_json(tmp_path / name), read_json(release_folder / name)
        for key in original.keys() - {"auto_map", "tokenizer_class", "extra_special_tokens", "eos_token"}:
            assert saved[key] == ([*original[key], "[EOS]"] if key == "additional_special_tokens" else original[key])


def test_saving_replaces_links(processor, tmp_path):
    check_that_saving_replaces_links(processor, tmp_path)


def test_saved_folder_loads_and_saves_without_the_package(processor, tmp_path):
    picture().save(tmp_path / "a.png")
    messages = ask(str(tmp_path / "a.png"), text=HOSTILE)
    processor.save_pretrained(tmp_path / "saved")
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_PACKAGE, tmp_path / "saved", tmp_path / "copy", json.dumps(messages)],
        env=os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == processor(messages=messages)["input_ids"].tolist()
    assert contents(tmp_path / "copy") == contents(tmp_path / "saved")


@pytest.fixture(params=["small", "release"])
def moonshot_folder(request, processor, tmp_path):
    """A folder whose settings name Moonshot's classes. Their code is absent, so any attempt to run it fails."""
    if request.param == "release":
        return request.getfixturevalue("release_folder")
    KimiK3Config().save_pretrained(tmp_path)
    processor.tokenizer.save_vocabulary(tmp_path)
    tokens = {index: token.__getstate__() for index, token in processor.tokenizer.added_tokens_decoder.items()}
    write_tokenizer_config(tmp_path, tokens)
    auto_map = {"AutoProcessor": "absent.KimiK3Processor", "AutoImageProcessor": "absent.KimiK3VisionProcessor"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"media_proc_cfg": {}, "auto_map": auto_map}))
    return tmp_path


def write_tokenizer_config(folder, tokens):
    auto_map = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    settings = {"tokenizer_class": "TikTokenTokenizer", "auto_map": auto_map, "added_tokens_decoder": tokens}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("trust", [None, True])
def test_moonshots_folder_loads_without_its_code(moonshot_folder, trust):
    assert type(AutoTokenizer.from_pretrained(moonshot_folder, trust_remote_code=trust)) is KimiK3Tokenizer
    assert type(AutoImageProcessor.from_pretrained(moonshot_folder, trust_remote_code=trust)) is KimiK3ImageProcessor
    processor = AutoProcessor.from_pretrained(moonshot_folder, trust_remote_code=trust, allow_urls=False)
    assert (type(processor), type(processor.tokenizer)) == (KimiK3Processor, KimiK3Tokenizer)
    assert not processor.image_processor.allow_urls
    with pytest.raises(ValueError, match="has no video processor"):  # which every pipeline tries to load
        AutoVideoProcessor.from_pretrained(moonshot_folder, trust_remote_code=trust)


def test_other_moonshot_models_keep_their_tokenizer(tmp_path, own_module_cache, monkeypatch):
    (folder := tmp_path / "other").mkdir()
    write_tokenizer_config(folder, {"300": {"content": "<|im_end|>", "special": True}})
    (folder / "config.json").write_text(json.dumps({"model_type": "another_model"}))
    (folder / "tokenization_kimi.py").write_text(
        "class TikTokenTokenizer:\n"
        "    register_for_auto_class = lambda: None\n"
        "    from_pretrained = lambda *args, **kwargs: 'their own'\n"
    )
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        AutoTokenizer.from_pretrained(folder)
    assert AutoTokenizer.from_pretrained(folder, trust_remote_code=True) == "their own"

    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_linear"}))
    monkeypatch.setattr("transformers.TokenizersBackend.from_pretrained", lambda *args, **kwargs: "transformers'")
    assert AutoTokenizer.from_pretrained(folder) == "transformers'"
