"""Half a character, transparency, and the sum of a call's media, in every family's processor and tokenizer."""

import copy

import pytest
import torch
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer

from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.processing.relatives.folders import CLIP, WRITE_RELEASE, part, tone, user
from tests.processing.samples import TRANSPARENT, file_bytes, picture


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {"k3": MODEL_FOLDER} | {x: write(tmp_path_factory.mktemp(x)) for x, write in WRITE_RELEASE.items()}


@pytest.mark.parametrize("family", ["k3", "k25", "dots"])
def test_half_an_emoji_is_the_replacement_character(folders, family):
    processor, alone = AutoProcessor.from_pretrained(folders[family]), AutoTokenizer.from_pretrained(folders[family])

    def encodings(text):
        call = {"type": "function", "function": {"name": "f", "arguments": {text: text}}}
        messages = [
            *user(text),
            {"role": "assistant", "reasoning_content": text, "content": text, "tool_calls": [call]},
        ]
        yield processor(text=text)["input_ids"]
        yield processor(messages=messages)["input_ids"].tolist()
        yield processor.apply_chat_template(messages)
        for tokenizer in (processor.tokenizer, alone, copy.deepcopy(alone)):
            yield tokenizer.apply_chat_template(messages, sanitize_control_tokens=False)["input_ids"]
            yield tokenizer.encode(text), tokenizer.tokenize(text), tokenizer([text, "a"], ["b", text])["input_ids"]
            yield tokenizer([text], is_split_into_words=True)["input_ids"]
            yield tokenizer(text, split_special_tokens=True)["input_ids"]

    assert list(encodings("a\ud83d b\udd8a \ud83e\udd8a")) == list(encodings("a\ufffd b\ufffd 🦊"))


@pytest.mark.parametrize("family", ["k3", "k25", "dots"])
def test_transparency_counts_however_it_is_stored(folders, family):
    processor = AutoProcessor.from_pretrained(folders[family])

    def pixels(source):
        return torch.as_tensor(processor(messages=user(part("image", source)))["pixel_values"])

    clear, opaque = (pixels(Image.new("RGBA", (56, 56), (0, 0, 0, alpha))) for alpha in (0, 255))
    assert not torch.equal(clear, opaque)
    (black := Image.new("P", (56, 56))).putpalette([0, 0, 0, 9, 9, 9])
    (in_palette := black.copy()).putpalette([0, 0, 0, 0, 9, 9, 9, 128], "RGBA")
    files = [file_bytes(black, kind, transparency=0) for kind in ("PNG", "GIF")]
    files += file_bytes(black, transparency=b"\x00\x80"), file_bytes(Image.new("L", (56, 56)), transparency=0)
    for source in (in_palette, file_bytes(in_palette), *files, Image.new("LA", (56, 56))):
        assert torch.equal(pixels(source), clear)


@pytest.mark.parametrize(
    ("family", "kind", "source", "limit", "value"),
    [
        *((family, "image", str(TRANSPARENT), "max_total_pixels", 75 * 50) for family in ("k3", "k25", "dots")),
        ("k3", "image", picture(), "max_total_pixels", picture().width * picture().height),
        ("k25", "video", str(CLIP), "max_total_pixels", 15_000),
        ("dots", "video", str(CLIP), "max_total_video_pixels", 58 * 90 * 50),
        ("dots", "audio", tone(), "max_total_audio_seconds", 0.5),
    ],
    ids=lambda x: x if isinstance(x, str) and "/" not in x else "",
)
def test_a_limit_holds_for_a_calls_media_together(folders, family, kind, source, limit, value):
    processor = AutoProcessor.from_pretrained(folders[family], **{limit: value})
    processor(messages=user(part(kind, source)))
    with pytest.raises(ValueError, match=limit):
        processor(messages=user(*[part(kind, source)] * 2))


@pytest.mark.parametrize("family", ["k3", "k25", "dots"])
def test_a_tokenizer_takes_what_trl_means_for_a_processor(folders, family):
    encode = AutoTokenizer.from_pretrained(folders[family]).apply_chat_template
    assert encode(user("Hi"), processor_kwargs={"padding": False})["input_ids"] == encode(user("Hi"))["input_ids"]
