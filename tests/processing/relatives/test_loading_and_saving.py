"""The Auto classes, saved folders, and K2.5's vocabulary."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from transformers import AutoImageProcessor, AutoProcessor, AutoTokenizer, Qwen2VLImageProcessorPil

from kimi_hf.auto import register_relatives_processing
from kimi_hf.models.kimi_k25.image_processing_kimi_k25 import Kimi_K25ImageProcessor
from tests.processing.relatives.folders import CLIP, K25_TOKENS, part, user, write_k25_release
from tests.processing.samples import NUM_RANKS, TEXT_VECTORS, TRANSPARENT, check_that_saving_replaces_links

WITHOUT_THE_PACKAGE = """
import json, sys
sys.modules["kimi_hf"] = None
from transformers import AutoImageProcessor, AutoProcessor
for folder in sys.argv[2:]:
    AutoProcessor.from_pretrained(folder, trust_remote_code=True).save_pretrained(folder + "-copy")
    assert not AutoImageProcessor.from_pretrained(folder + "-copy", trust_remote_code=True, allow_urls=False).allow_urls
    processor = AutoProcessor.from_pretrained(folder + "-copy", trust_remote_code=True)
    print(processor(messages=json.loads(sys.argv[1]))["input_ids"].tolist())
"""


@pytest.mark.parametrize("trust", [None, True])
def test_k25s_release_loads_without_its_code(release_folders, trust):
    register_relatives_processing()  # safe to repeat
    folder = release_folders["k25"]
    images = AutoImageProcessor.from_pretrained(folder, trust_remote_code=trust, max_patches=4, allow_urls=False)
    assert (type(images), images.max_patches, images.allow_urls) == (Kimi_K25ImageProcessor, 4, False)
    processor = AutoProcessor.from_pretrained(folder, trust_remote_code=trust)
    assert processor.video_token_id == NUM_RANKS + 256
    assert AutoTokenizer.from_pretrained(folder).encode("<|im_end|>") == [NUM_RANKS + 2]


def test_qwens_models_keep_their_image_processor(release_folders):
    assert type(AutoImageProcessor.from_pretrained(release_folders["dots"], backend="pil")) is Qwen2VLImageProcessorPil


def test_saved_folders_load_and_save_without_the_package(processors, release_folders, tmp_path):
    messages = user(part("image", str(TRANSPARENT)), part("video", str(CLIP)), "<think>")
    for family, processor in processors.items():
        processor.save_pretrained(tmp_path / family)
        for folder in (family, f"{family}-copy"):
            (tmp_path / folder).mkdir(exist_ok=True)
            shutil.copy(release_folders[family] / "config.json", tmp_path / folder)
    result = subprocess.run(
        [sys.executable, "-c", WITHOUT_THE_PACKAGE, json.dumps(messages), *(tmp_path / name for name in processors)],
        env=os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    expected = [processor(messages=messages)["input_ids"].tolist() for processor in processors.values()]
    assert list(map(json.loads, result.stdout.splitlines())) == expected


def test_saving_replaces_links(processor, tmp_path):
    check_that_saving_replaces_links(processor, tmp_path)


def test_limits_are_neither_saved_nor_read_from_a_checkpoint(load, tmp_path):
    load(allow_urls=False, max_video_seconds=3).save_pretrained(tmp_path)
    text = (tmp_path / "processor_config.json").read_text()
    assert not any(word in text for word in ("allow_urls", "max_video_seconds", "absent"))
    settings = json.loads(text)
    settings["image_processor"]["max_download_bytes"] = 10**15
    (tmp_path / "processor_config.json").write_text(json.dumps(settings))
    assert AutoProcessor.from_pretrained(tmp_path).image_processor.max_download_bytes == 100_000_000


def test_a_template_saved_on_windows(family, processor, release_folders, tmp_path):
    template = shutil.copytree(release_folders[family], tmp_path / "我的 模型") / "chat_template.jinja"
    template.write_bytes(b"\xef\xbb\xbf" + template.read_bytes().replace(b"\n", b"\r\n"))
    loaded = AutoProcessor.from_pretrained(template.parent)
    assert loaded.apply_chat_template(user("Hi")) == processor.apply_chat_template(user("Hi"))


def test_k25s_special_ids_keep_their_gaps(processors, tmp_path):
    processors["k25"].save_pretrained(tmp_path)
    for tokenizer in (processors["k25"].tokenizer, AutoProcessor.from_pretrained(tmp_path).tokenizer):
        assert tokenizer.encode("".join(K25_TOKENS.values())) == [NUM_RANKS + offset for offset in K25_TOKENS]
        assert tokenizer.decode(tokenizer.encode("</think>a<|im_end|>"), skip_special_tokens=True) == "</think>a"


def test_k25s_truncated_vocabulary_is_refused(tmp_path):
    vocabulary = write_k25_release(tmp_path) / "tiktoken.model"
    vocabulary.write_text("".join(vocabulary.read_text().splitlines(keepends=True)[:-3]))
    with pytest.raises(ValueError, match="truncated"):
        AutoProcessor.from_pretrained(tmp_path)


def test_k25_splits_text_as_moonshots_tokenizer_does(release_folder, release_processor, tmp_path):
    """K2.5 has K3's ranks, so K3's tokenizer, which is checked against Moonshot's, is the reference."""
    write_k25_release(tmp_path)
    shutil.copyfile(release_folder / "tiktoken.model", tmp_path / "tiktoken.model")
    shutil.copyfile(release_folder / "tokenizer_config.json", tmp_path / "tokenizer_config.json")
    tokenizer = AutoProcessor.from_pretrained(tmp_path).tokenizer
    texts = [case["text"] for case in TEXT_VECTORS["cases"] if "text" in case and case["text"].isprintable()]
    for text in [*texts, "中文English混排 HTTPServerError's 12345\n\n  x"]:
        assert tokenizer.encode(text) == release_processor.tokenizer.encode(text)
