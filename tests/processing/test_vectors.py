"""Agreement with Moonshot's tokenizer, chat encoder and image processor."""

import copy
import hashlib
import math

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from kimi_hf.models.kimi_k3.image_processing_kimi_k3 import KimiK3ImageProcessor
from tests.processing.samples import CHAT_VECTORS, IMAGE_VECTORS, TEXT_VECTORS, VECTORS, each

# These depart from Moonshot's code on purpose, as does 16-bit grey. Each has a test of its own.
DEPARTURES = ("image_placeholder_in_string", "tool_choice_named_adds_nothing")
CHATS = [copy.deepcopy(case) for case in CHAT_VECTORS["cases"] if case["name"] not in DEPARTURES]
for message in (message for case in CHATS for message in case["messages"] if message.get("tools")):
    message.pop("content", None)  # Moonshot's code drops it
IMAGES = [case for case in IMAGE_VECTORS["cases"] if case["name"] != "gray16_53x47"]


def tokenizer_options(case):
    blocks = {"image_prompts": case["image_prompts"]} if "image_prompts" in case else {}
    return {"add_generation_prompt": True, **case["kwargs"], **blocks}


@each(TEXT_VECTORS["cases"])
def test_text(release_processor, case):
    tokenizer = release_processor.tokenizer
    assert tokenizer(case["text"])["input_ids"] == case["ids"]
    assert tokenizer.encode(case["text"], split_special_tokens=True) == case.get("ids_plain", case["ids"])
    assert tokenizer.decode(case["ids"]) == case["text"]


@each(TEXT_VECTORS["long_cases"])
@pytest.mark.parametrize("plain", [False, True])
def test_long_text(release_processor, case, plain):
    text = "".join(piece["text"] * piece["times"] for piece in case["pieces"])
    ids = release_processor.tokenizer.encode(text, split_special_tokens=plain)
    assert hashlib.sha256(",".join(map(str, ids)).encode()).hexdigest() == case["ids_sha256"]


@each(CHATS)
def test_chat_text(tokenizer, case):
    messages = copy.deepcopy(case["messages"])
    assert tokenizer.apply_chat_template(messages, tokenize=False, **tokenizer_options(case)) == case["text"]
    assert messages == case["messages"]


@each(CHATS)
def test_chat_ids(release_processor, case):
    tokenizer, options = release_processor.tokenizer, tokenizer_options(case)
    assert tokenizer.apply_chat_template(case["messages"], **options)["input_ids"] == case["ids"]
    assert tokenizer.encode(tokenizer.apply_chat_template(case["messages"], tokenize=False, **options)) == case["ids"]
    assert (tokenizer.encode(case["text"]) == case["ids"]) == case["one_pass_ids_equal"]


@each(CHATS, without=["image_part_without_prompts"])
def test_processor_ids(release_processor, case):
    messages = copy.deepcopy(case["messages"])
    for message in messages:
        for part in message["content"] if isinstance(message.get("content"), list) else []:
            if part["type"] in ("image", "image_url"):
                part[part["type"]] = Image.open(VECTORS / part[part["type"]])
    options = {key: value for key, value in tokenizer_options(case).items() if key != "image_prompts"}
    inputs = release_processor(messages=messages, **options)
    assert inputs["input_ids"].tolist() == [case.get("ids_expanded", case["ids"])]
    assert (inputs["image_grid_thw"].tolist() if "image_grid_thw" in inputs else None) == case.get("grid_thws")


@each(CHAT_VECTORS["error_cases"], without=["unknown_role"])  # which is "developer"
def test_chat_errors(tokenizer, case):
    with pytest.raises(ValueError, match=r"effort|role|`name`|arguments|video|image_prompts"):
        tokenizer.apply_chat_template(case["messages"], **case["kwargs"])


@each(IMAGES)
def test_pixels(case):
    assert_pixels(KimiK3ImageProcessor()(Image.open(VECTORS / case["file"])), case)


@each([case for case in IMAGES if "with_in_patch_limit_4" in case])
def test_downscaled_pixels(case):
    image, expected = Image.open(VECTORS / case["file"]), case["with_in_patch_limit_4"]
    assert_pixels(KimiK3ImageProcessor({"in_patch_limit": 4})(image), expected)
    assert_pixels(KimiK3ImageProcessor()(image, in_patch_limit=4), expected)


def assert_pixels(inputs, expected):
    assert inputs["image_grid_thw"].tolist() == [expected["grid_thw"]]
    if name := expected.get("tensor"):
        pixels = load_file(VECTORS / "image_pixels.safetensors")[name]
        pixels = (pixels.astype(np.float32) / 255 - 0.5) * 2 if pixels.dtype == np.uint8 else pixels
        np.testing.assert_array_equal(inputs["pixel_values"], pixels, strict=True)
    assert hashlib.sha256(inputs["pixel_values"].tobytes()).hexdigest() == expected["pixels_sha256"]


@each(IMAGE_VECTORS["cases"])
def test_image_block(release_processor, case):
    *header, pad, end = case["image_prompt_ids"]
    inputs = release_processor(text="<|kimi_image_placeholder|>", images=Image.open(VECTORS / case["file"]))
    assert inputs["input_ids"] == [header + [pad] * case["num_tokens"] + [end]]


@pytest.mark.parametrize("row", IMAGE_VECTORS["size_table"], ids=lambda row: "x".join(map(str, row["size"])))
def test_sizes(row):
    image_processor, (width, height) = KimiK3ImageProcessor(), row["size"]
    assert list(image_processor._layout(None, None).shrink((width, height))) == row["resized"]
    assert image_processor.get_number_of_image_patches(height, width) == math.prod(row["grid_thw"])
