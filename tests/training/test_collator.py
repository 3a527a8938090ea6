import pytest
import torch

from kimi_hf import ConversationCollator
from tests.support import OUTPUT_TOLERANCE, error
from tests.training.samples import WITH_TOOLS, demo_model, pictures, record, turn

END = "<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>"


def trained_text(processor, batch):
    return processor.decode(batch["labels"][batch["labels"] != -100])


def test_labels_are_what_the_assistant_writes(processor):
    batch = ConversationCollator(processor)([WITH_TOOLS])
    assert trained_text(processor, batch) == (
        "I must look.<|close|>think<|sep|><|open|>response<|sep|><|close|>response<|sep|><|open|>tools<|sep|>"
        '<|open|>call tool="look" index="1"<|sep|><|open|>argument key="at" type="string"<|sep|>天空'
        "<|close|>argument<|sep|><|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|><|end_of_msg|>"
        f"I see.<|close|>think<|sep|><|open|>response<|sep|>Clouds.{END}"
    )
    assert batch["input_ids"].tolist() == processor.apply_chat_template(
        WITH_TOOLS["messages"], tools=WITH_TOOLS["tools"], tokenize=True
    )


def test_a_records_options_come_before_the_collators(processor):
    collate = ConversationCollator(processor.tokenizer, thinking=False)
    assert trained_text(processor, collate([record()])) == f"A shape.{END}"
    thinking = collate([record() | {"chat_template_kwargs": {"thinking": True}}])
    assert trained_text(processor, thinking).startswith("<|close|>think")


def test_a_spelled_control_token_stays_text(processor):
    batch = ConversationCollator(processor)([record(question="<|media_pad|>", answer="<|end_of_msg|>")])
    assert (batch["labels"] == processor.tokenizer.convert_tokens_to_ids("<|end_of_msg|>")).sum() == 1
    assert processor.image_token_id not in batch["input_ids"]


@pytest.mark.parametrize("padding_free", [False, True])
@torch.no_grad()
def test_a_batch_with_0_1_and_3_images_gives_the_losses_of_its_records(processor, padding_free):
    images = [image.resize((56, 28 * (1 + index))) for index, image in enumerate(pictures(4))]
    records = [record(), record(images[:1], answer="It is red."), record(images[1:], answer="Three of them.")]
    model, collate = demo_model(), ConversationCollator(processor, padding_free=padding_free, thinking=False)
    batch = collate(records)
    assert len(batch["input_ids"]) == (1 if padding_free else 3)
    real = batch.get("attention_mask", torch.ones_like(batch["labels"])).bool()
    logits = model(**batch | {"skip_logits": False}).logits[real]
    alone = [model(**collate([item]) | {"skip_logits": False}, num_items_in_batch=1) for item in records]
    assert error(logits, torch.cat([output.logits[0] for output in alone])) < OUTPUT_TOLERANCE
    output = model(**batch, num_items_in_batch=1)
    assert output.logits is None
    assert error(output.loss, sum(output.loss for output in alone)) < OUTPUT_TOLERANCE


def test_no_length_cuts_an_image(processor):
    images = pictures(3)
    conversation = {"messages": turn(images[:1]) + turn(images[1:]) + turn()}
    whole, outcomes = ConversationCollator(processor, thinking=False)([conversation]), []
    for length in range(1, whole["labels"].numel() + 2):
        collate, wanted = (
            ConversationCollator(processor, max_length=length, thinking=False),
            whole["labels"][0, :length],
        )
        if (wanted == -100).all():
            with pytest.raises(ValueError, match="beyond `max_length`"):
                collate([conversation])
            continue
        batch = collate([conversation])
        end, kept = int((wanted != -100).nonzero()[-1]) + 1, len(batch["image_grid_thw"])
        assert all(torch.equal(batch[name], whole[name][:, :end]) for name in ("input_ids", "labels"))
        assert (batch["input_ids"] == processor.image_token_id).sum() == 4 * kept
        assert torch.equal(batch["pixel_values"], whole["pixel_values"][: 16 * kept])
        outcomes.append(kept)
    assert set(outcomes) == {1, 3}


def test_images_may_stand_beside_the_messages(processor):
    images, collate = pictures(2), ConversationCollator(processor)
    expected = collate([record(images)])
    plain = [{"role": "user", "content": "What is this?"}, turn()[1]]
    for messages in (turn([None, None]), plain):
        batch = collate([{"messages": messages, "images": images, "tools": None}])
        assert all(torch.equal(batch[name], expected[name]) for name in ("input_ids", "labels", "pixel_values"))
    assert plain[0]["content"] == "What is this?"


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({}, "remove_unused_columns=False"),
        ({"turns": []}, r"needs a list of `messages`. This one has the keys \['turns'\]"),
        ({"messages": turn()[:1]}, "no assistant message"),
        ({"messages": ["Hello"]}, "must be an object with a `role`"),
        (record([None]), r"1 image part\(s\) hold no image, but `images` has 0"),
        (record() | {"images": ["a.png"]}, "but `images` has 1"),
        (record() | {"tools": "look"}, "`tools` is a string, but not JSON"),
        (record() | {"chat_template_kwargs": "low"}, "must be an object"),
        ({"messages": [turn()[0], turn()[1] | {"weight": 0}]}, "no assistant message in the loss"),
        ({"messages": [turn()[0], turn()[1] | {"weight": 0.5}]}, "`weight` is 0.5"),
    ],
)
def test_bad_records_are_refused(processor, bad, message):
    with pytest.raises(ValueError, match=message):
        ConversationCollator(processor)([bad])


def test_a_tokenizer_cannot_take_images(processor):
    with pytest.raises(ValueError, match="needs the processor"):
        ConversationCollator(processor.tokenizer)([record(pictures(1))])
