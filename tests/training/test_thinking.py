"""Records with no reasoning do not teach the model to stop reasoning, and no answer is lost behind its reasoning."""

import io
import random
import shlex

import pytest
from transformers import AutoProcessor, pipeline

from kimi_hf import ConversationCollator
from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import draw_picture
from tests.processing.relatives.folders import FAMILIES, WRITE_RELEASE
from tests.training.samples import record, turn, write_lines
from tests.training.test_collator import END, trained_text
from tests.training.test_layouts import said
from tests.training.test_trl import first_batch

REASONED = {"role": "assistant", "reasoning_content": "I see. " * 8, "content": "Zebra."}


@pytest.fixture(scope="module", params=["k3", *FAMILIES])
def any_processor(request, processor, tmp_path_factory):
    if request.param == "k3":
        return processor
    return AutoProcessor.from_pretrained(WRITE_RELEASE[request.param](tmp_path_factory.mktemp("processor")))


def test_a_record_with_no_reasoning_is_taught_with_thinking_off(processor):
    batch, off = (ConversationCollator(processor, **options)([record()]) for options in ({}, {"thinking": False}))
    assert batch["input_ids"].tolist() == off["input_ids"].tolist()
    assert trained_text(processor, batch) == f"A shape.{END}"


def test_an_empty_reasoning_is_learnt_only_if_thinking_is_asked_for(any_processor):
    for given, ends in ((said("u:Hi", "a:Yes"), 0), (said("u:Hi", "a:Yes", "u:And?", REASONED), 1)):
        learnt = trained_text(any_processor, ConversationCollator(any_processor)([given]))
        assert (learnt[:3], learnt.count("think")) == ("Yes", ends)
        learnt = trained_text(any_processor, ConversationCollator(any_processor, thinking=True)([given]))
        assert learnt.count("think") == ends + 1


def test_trl_teaches_each_record_in_its_own_mode(processor, tmp_path):
    rows = [said("u:Hi", "a:Yes"), said("u:Hi", REASONED)]
    _, batch = first_batch("SFT", processor, tmp_path, rows, max_length=None)
    texts = processor.batch_decode(batch["input_ids"])
    assert sorted(("think" in text, "Zebra" in text) for text in texts) == [(False, False), (True, True)]


@pytest.mark.parametrize(
    "answer", [{}, {"content": "", "tool_calls": [{"name": "Zoom", "arguments": {}}]}], ids=["text", "call"]
)
def test_a_record_of_which_no_answer_fits_is_bad(any_processor, answer):
    given = [said("u:Hi", REASONED | answer)]
    ids = ConversationCollator(any_processor)(given)["input_ids"][0]
    start = next(n for n in range(len(ids)) if any_processor.decode(ids[: n + 1]).endswith("Z"))
    with pytest.raises(ValueError, match="beyond `max_length`"):
        ConversationCollator(any_processor, max_length=start - 1)(given)
    assert ConversationCollator(any_processor, max_length=start + 1)(given)["labels"].numel() == start + 1


def test_the_default_length_cuts_nothing(refused, tmp_path):
    write_lines(tmp_path / "train.jsonl", [record(), record(answer="z" * 8200)])
    assert "train.jsonl:2: The record has more than 8,192 tokens. Give a --max_length" in refused()


@pytest.mark.slow
def test_the_tuned_toy_still_reasons_and_shows_what_it_was_taught(finetune, tmp_path, monkeypatch, capsys):
    write_lines(tmp_path / "train.jsonl", [{"instruction": "Who are you?", "input": "", "output": "I am Bo."}])
    status, printed = finetune("--max_steps", 40, "--learning_rate", 4e-3)
    assert status == 0
    assert printed.count("--thinking off") == 2  # for `chat` and for `serve`
    command = shlex.split(printed.partition("Run it:")[2].splitlines()[0])[1:]
    monkeypatch.setattr("sys.stdin", io.StringIO("Who are you?\n"))
    assert main([*command, "--temperature", "0", "--max-new-tokens", "12"]) == 0
    assert "I am Bo." in capsys.readouterr().out

    picture, ask = draw_picture(random.Random(0)), pipeline("image-text-to-text", model="out", dtype="float32")
    reply = ask(text=turn([picture.image])[:1], max_new_tokens=12, do_sample=False)[0]["generated_text"][-1]
    assert f"{picture.colour} {picture.shape}" in reply["reasoning_content"]
