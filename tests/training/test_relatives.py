"""The collator on K2.5 and Dots3-Note, which also take video and sound."""

import json

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from kimi_hf import ConversationCollator
from tests.prompt.relatives.folders import FAMILIES, WRITE_RELEASE, part, tone, user
from tests.relatives.tiny import WRITERS
from tests.support import OUTPUT_TOLERANCE, error
from tests.training.samples import pictures

SOURCES = {"image": [pictures(1)[0]], "video": [pictures(2)], "audio": [tone(0.3), tone(0.5)]}
ANSWER = [{"role": "assistant", "content": "Yes."}]


@pytest.fixture(scope="module", params=FAMILIES)
def loaded(request, tmp_path_factory):
    folder = WRITE_RELEASE[request.param](WRITERS[request.param](tmp_path_factory.mktemp("model"), vocab_size=527))
    processor, config = AutoProcessor.from_pretrained(folder), folder / "config.json"
    ids = {f"{kind}_token_id": getattr(processor, f"{kind}_token_id") for kind in processor.media_kinds}
    config.write_text(json.dumps(json.loads(config.read_text()) | ids))
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32), processor


@pytest.mark.parametrize("padding_free", [False, True])
@torch.no_grad()
def test_a_batch_of_each_kind_of_media_gives_the_losses_of_its_records(loaded, padding_free):
    model, processor = loaded
    asked = [user(part(kind, source), "What?") for kind in processor.media_kinds for source in SOURCES[kind]]
    records = [{"messages": messages + ANSWER} for messages in (user("Hello"), *asked)]
    collate = ConversationCollator(processor, padding_free=padding_free)
    alone = sum(model(**collate([item]), num_items_in_batch=1).loss for item in records)
    assert error(model(**collate(records), num_items_in_batch=1).loss, alone) < OUTPUT_TOLERANCE


def test_a_video_beyond_the_length_is_dropped_whole(loaded):
    first = user("Hello") + ANSWER
    expected = ConversationCollator(loaded[1])([{"messages": first}])
    collate = ConversationCollator(loaded[1], max_length=expected["labels"].numel() + 12)
    batch = collate([{"messages": first + user(part("video", SOURCES["video"][0])) + ANSWER}])
    assert batch.keys() == expected.keys()
    assert torch.equal(batch["labels"], expected["labels"])
