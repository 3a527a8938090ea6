"""The collator on K2.5 and Dots3-Note, which also take video and sound."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from kimi_hf import ConversationCollator
from tests.processing.relatives.folders import FAMILIES, part, tone, user, write_whole
from tests.support import OUTPUT_TOLERANCE, error
from tests.training.samples import pictures, record, write_lines
from tests.training.scripts import run_script

SOURCES = {"image": [pictures(1)[0]], "video": [pictures(2)], "audio": [tone(0.3), tone(0.5)]}
ANSWER = [{"role": "assistant", "content": "Yes."}]


@pytest.fixture(scope="module", params=FAMILIES)
def loaded(request, tmp_path_factory):
    folder = write_whole(request.param, tmp_path_factory.mktemp("model"))
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    return model, AutoProcessor.from_pretrained(folder)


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


@pytest.mark.parametrize("loaded", ["dots"], indirect=True)  # whose causal language model has no towers
def test_the_script_trains_on_the_images(loaded, tmp_path):
    model, processor = loaded
    pictures(1)[0].save(tmp_path / "1.png")
    data = write_lines(tmp_path / "train.jsonl", [record([str(tmp_path / "1.png")])])
    options = {"model": model.name_or_path, "train_file": data, "output_dir": tmp_path / "tuned", "max_steps": 1}
    trainer = run_script("finetune", options)
    wanted = model(**ConversationCollator(processor)(trainer.train_dataset)).loss.item()
    assert trainer.state.log_history[-1]["train_loss"] == pytest.approx(wanted, rel=OUTPUT_TOLERANCE)
