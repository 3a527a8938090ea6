import pytest
import torch

from kimi_hf.models.kimi_k3.processing_kimi_k3 import KimiK3Processor
from kimi_hf.models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer
from tests.processing.samples import HI, HOSTILE, ask, file_bytes, picture

MARK = "<|kimi_image_placeholder|>"
SMALL, LARGE = picture(28, 28, "blue"), picture(84, 56)  # 1 and 6 tokens


def assert_same(inputs, expected):
    torch.testing.assert_close(dict(inputs), dict(expected), rtol=0, atol=0)


def test_outputs_are_the_models_inputs(processor):
    assert list(processor(messages=ask(SMALL))) == ["input_ids", "attention_mask", "pixel_values", "image_grid_thw"]
    assert list(processor(messages=HI)) == ["input_ids", "attention_mask"]
    assert list(processor(images=SMALL)) == ["pixel_values", "image_grid_thw"]


def test_every_call_gives_the_same_inputs(processor):
    text = HOSTILE + MARK
    messages, bare = ask(LARGE, SMALL, text=text), ask(None, None, text=text)
    expected = processor(messages=messages)
    assert (expected["input_ids"] == processor.image_token_id).sum() == 7
    assert_same(processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt"), expected)
    assert_same(processor(messages=bare, images=[LARGE, SMALL]), expected)
    rendered = processor.apply_chat_template(messages)
    assert_same(processor(text=[rendered], images=[[LARGE, SMALL]], return_tensors="pt"), expected)


def test_raw_text_marks_images_by_placeholder_or_block(processor):
    expected = processor(text=f"a{MARK}b", images=LARGE, return_tensors="pt")
    decoded = processor.decode(expected["input_ids"][0])
    assert decoded == f"a<|media_begin|>image 84x56<|media_content|>{'<|media_pad|>' * 6}<|media_end|>b"
    assert_same(processor(text=decoded, images=LARGE, return_tensors="pt"), expected)


@pytest.mark.parametrize("key", ["image", "url", "path", "image_url"])
def test_spellings_of_an_image_part(processor, tmp_path, key):
    LARGE.save(path := tmp_path / "a.png")
    processor.allow_paths_in_urls = key == "image_url"
    part = {"type": key, key: {"url": str(path)}} if key == "image_url" else {"type": "image", key: str(path)}
    messages = [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]
    assert_same(processor(messages=messages), processor(messages=ask(file_bytes(LARGE))))


def test_batch_with_0_1_and_3_images(processor):
    chats = [HI, ask(LARGE), ask(SMALL, LARGE, SMALL)]
    batch, singles = processor(messages=chats), [processor(messages=chat) for chat in chats]
    for ids, mask, single in zip(batch["input_ids"], batch["attention_mask"], singles, strict=True):
        assert mask[-1] == 1
        assert ids[mask == 1].tolist() == single["input_ids"][0].tolist()
        assert (ids[mask == 0] == processor.tokenizer.pad_token_id).all()
    for key in ("pixel_values", "image_grid_thw"):
        assert torch.equal(batch[key], torch.cat([single[key] for single in singles[1:]]))


def test_padding_side_is_honoured(processor, vocab_file):
    def mask(processor, **options):
        return processor(text=["a", "xyz"], padding=True, **options)["attention_mask"][0]

    assert mask(processor) == [0, 0, 1]
    assert mask(processor, padding_side="right") == mask(processor, text_kwargs={"padding_side": "right"}) == [1, 0, 0]
    chosen = KimiK3Processor(processor.image_processor, KimiK3Tokenizer(vocab_file, padding_side="right"))
    assert mask(chosen) == [1, 0, 0]


def test_images_follow_reordered_tool_results(processor):
    calls = [{"id": name, "name": name} for name in "ab"]
    results = [{**ask(image)[0], "role": "tool", "tool_call_id": name} for name, image in (("b", SMALL), ("a", LARGE))]
    inputs = processor(messages=[*HI, {"role": "assistant", "tool_calls": calls}, *results])
    assert inputs["image_grid_thw"].tolist() == [[1, 4, 6], [1, 2, 2]]
    text = processor.decode(inputs["input_ids"][0])
    assert text.index("84x56") < text.index("28x28")


def test_image_with_thousands_of_tokens(processor):
    inputs = processor(text=MARK, images=picture(1400, 1400))
    assert inputs["input_ids"][0].count(processor.image_token_id) == 2500 == len(inputs["pixel_values"]) // 4


def test_size_limit_of_one_call(processor):
    inputs = processor(messages=ask(picture(280, 280)), processor_kwargs={"images_kwargs": {"in_patch_limit": 16}})
    assert inputs["image_grid_thw"].tolist() == [[1, 4, 4]]
    assert (inputs["input_ids"] == processor.image_token_id).sum() == 4


def test_assistant_mask_leaves_out_images(processor):
    messages = [*ask(LARGE), {**ask(SMALL, text="This.")[0], "role": "assistant"}]
    inputs = processor(messages=messages, thinking=False, return_assistant_tokens_mask=True)
    trained = processor.decode(inputs["input_ids"][inputs["assistant_masks"] == 1])
    assert trained == "This.<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>"


def test_multimodal_token_types(processor):
    inputs = processor(messages=ask(LARGE), return_mm_token_type_ids=True)
    assert torch.equal(inputs["mm_token_type_ids"] == 1, inputs["input_ids"] == processor.image_token_id)


@pytest.mark.parametrize(("side", "text"), [("right", f"xy{MARK}xyz"), ("left", f"xyz{MARK}xy")])
def test_truncation_never_cuts_an_image(processor, side, text):
    processor.tokenizer.truncation_side = side
    shortest = len(processor(text=text, images=LARGE)["input_ids"][0]) - len("xyz")
    assert len(processor(text=text, images=LARGE, truncation=True, max_length=shortest)["input_ids"][0]) == shortest
    for length in range(1, shortest):
        with pytest.raises(ValueError, match="would cut an image"):
            processor(text=text, images=LARGE, truncation=True, max_length=length)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"text": "a", "images": SMALL}, "0 image placeholders, but 1"),
        ({"text": MARK}, "1 image placeholders, but 0"),
        ({"text": [MARK, MARK], "images": [[SMALL, SMALL], []]}, "Prompt 0 has 1"),
        ({"text": "<|media_pad|>" * 2, "images": SMALL}, "2 image placeholders, but 1"),
        ({"messages": ask(None)}, "1 image placeholders, but 0"),
        ({"messages": ask(SMALL, None)}, "every image part"),
        ({"messages": ask(SMALL), "images": SMALL}, "every image part"),
        ({"messages": HI, "text": "a"}, "not both"),
        ({"text": HI}, "as `messages`"),
        ({"text": "a", "videos": [[SMALL]]}, "not video"),
        ({"messages": [{"role": "user", "content": [{"type": "video", "video": "a.mp4"}]}]}, "not video"),
        ({"text": "a", "audio": [0.0]}, "not audio"),
        ({"text": ["a", ""]}, "prompt is empty"),
        ({"messages": ask([SMALL, SMALL])}, "one image, not a list"),
        ({}, "Pass `messages`"),
    ],
)
def test_refusals(processor, arguments, message):
    with pytest.raises(ValueError, match=message):
        processor(**arguments)
