"""Records with no reasoning do not teach the model to stop reasoning, and no answer is lost behind its reasoning."""

import copy
import io
import random
import shlex
from functools import partial

import pytest
import trl
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoProcessor, pipeline

from kimi_hf import ConversationCollator
from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import draw_picture
from kimi_hf.training.preferences import PairCollator
from tests.processing.relatives.folders import FAMILIES, WRITE_RELEASE
from tests.training.samples import demo_model, pictures, record, turn, write_lines
from tests.training.test_collator import END, trained_text
from tests.training.test_layouts import said
from tests.training.test_preferences import batch_of
from tests.training.test_trl import ON_CPU, as_parts, first_batch

PLAIN_ANSWER = {"role": "assistant", "content": "Yes"}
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


@pytest.mark.parametrize(
    "blank", [PLAIN_ANSWER | {"reasoning_content": "\n\n"}, "a:<think> </think>Yes"], ids=["key", "tags"]
)
def test_white_space_is_no_reasoning(processor, blank):
    collator = ConversationCollator(processor)
    for rest in ([], ["u:And?", REASONED]):
        given, expected = (collator([said("u:Hi", answer, *rest)]) for answer in (blank, "a:Yes"))
        assert given["labels"].tolist() == expected["labels"].tolist()


def test_trl_refuses_white_space_that_it_would_learn_as_reasoning(processor, tmp_path):
    rows = [said("u:Hi", PLAIN_ANSWER | {"reasoning_content": "\n"}, "u:And?", REASONED)]
    with pytest.raises(ValueError, match="only white space"):
        first_batch("SFT", processor, tmp_path, rows)


def test_trl_teaches_each_record_in_its_own_mode(processor, tmp_path):
    rows = [said("u:Hi", "a:Yes"), said("u:Hi", REASONED)]
    _, batch = first_batch("SFT", processor, tmp_path, rows, max_length=None)
    texts = processor.batch_decode(batch["input_ids"])
    assert sorted(("think" in text, "Zebra" in text) for text in texts) == [(False, False), (True, True)]


ASKED, PLAIN = said("u:Hi")["messages"], said("a:Yes")["messages"]
MIXED = said("a:Yes", "u:And?", REASONED)["messages"]
# A trainer, its settings, and a record in which the answer "Yes" has no reasoning and "Zebra." has some.
UNDER_TRL = {
    "messages": ("SFT", {}, {"messages": ASKED + MIXED}),
    "assistant only": ("SFT", {"assistant_only_loss": True}, {"messages": ASKED + MIXED}),
    "packed": ("SFT", {"packing": True}, {"messages": ASKED + MIXED}),
    "completion": ("SFT", {}, {"prompt": ASKED, "completion": MIXED}),
    "DPO": ("DPO", {}, {"prompt": ASKED, "chosen": MIXED, "rejected": [REASONED | {"content": "No"}]}),
    "KTO": ("KTO", {}, {"prompt": ASKED, "completion": MIXED, "label": True}),
}


def learnt_under_trl(name, settings, table, processor, folder, **parts):
    """The text of the first row that is in the loss. No step is taken, so the toy stands in for every family."""
    arguments = getattr(trl, f"{name}Config")(folder, **ON_CPU, per_device_train_batch_size=2, **settings)
    parts |= {"train_dataset": table, "processing_class": processor, "peft_config": LoraConfig()}
    batch = next(iter(getattr(trl, f"{name}Trainer")(demo_model(), args=arguments, **parts).get_train_dataloader()))
    learnt = batch["labels"] != -100 if name == "SFT" else batch["completion_mask"] != 0
    return processor.decode(batch["input_ids"][0][learnt[0]])


def closes_thinking(learnt):
    return learnt[: learnt.index("Yes")].endswith(
        ("<|close|>think<|sep|><|open|>response<|sep|>", "</think>", "</think>\n\n")
    )


@pytest.mark.parametrize(
    ("any_processor", "layout", "image"),
    [
        *(("k3", layout, False) for layout in UNDER_TRL),
        *(("k3", layout, True) for layout in ("messages", "completion", "DPO", "KTO")),
        *((family, *case) for family in FAMILIES for case in (("messages", False), ("KTO", True))),
    ],
    indirect=["any_processor"],
)
def test_trl_learns_an_empty_reasoning_only_if_thinking_is_asked_for(any_processor, tmp_path, layout, image):
    name, settings, row = copy.deepcopy(UNDER_TRL[layout])
    if image:
        row = {key: as_parts(x) if isinstance(x, list) else x for key, x in row.items()} | {"images": pictures(1)}
        row.get("prompt", row.get("messages"))[0]["content"].insert(0, {"type": "image"})
    for asked in (False, True):
        own = {"chat_template_kwargs": {"thinking": True}} if asked else {}
        table = Dataset.from_list([row | own] * 2, on_mixed_types="use_json")
        learnt = learnt_under_trl(name, settings, table, any_processor, tmp_path)
        assert "I see." in learnt
        assert closes_thinking(learnt) == asked, learnt


@pytest.mark.parametrize("form", ["text", "formatted", "ids", "stream"])
def test_nor_does_it_from_records_that_a_script_has_prepared(processor, tmp_path, form):
    def render(_, tokenize=False):
        return processor.tokenizer.apply_chat_template(ASKED + PLAIN, tokenize=tokenize, return_dict=False)

    row = {"text": {"text": render(0)}, "ids": {"input_ids": render(0, True)}}.get(form, {"messages": ASKED + PLAIN})
    table, parts = Dataset.from_list([row] * 2), {"formatting_func": render} if form == "formatted" else {}
    table = table.to_iterable_dataset().map(dict) if form == "stream" else table  # which then has no features
    learnt = learnt_under_trl("SFT", {}, table, processor, tmp_path, **parts)
    assert not closes_thinking(learnt), learnt


@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO"])
def test_trls_default_length_does_not_leave_the_reasoning_alone_to_learn(processor, tmp_path, name):
    long = [REASONED | {"reasoning_content": "z" * 1100}]
    row = {"SFT": {"completion": long}, "DPO": {"chosen": long, "rejected": [REASONED]}}
    rows = [{"prompt": ASKED} | row.get(name, {"completion": long, "label": True})] * 2
    with pytest.raises(ValueError, match="after its reasoning, and TRL would cut the record at 1024"):
        first_batch(name, processor, tmp_path, rows)
    _, batch = first_batch(name, processor, tmp_path, rows, max_length=None)
    assert "Zebra." in processor.decode(batch["input_ids"][0])


@pytest.mark.parametrize("name", ["SFT", "DPO", "KTO"])
def test_nor_does_it_cut_a_record_with_a_picture(processor, tmp_path, name):
    long, asked = as_parts([REASONED | {"reasoning_content": "z" * 1100}]), copy.deepcopy(as_parts(ASKED))
    asked[0]["content"].insert(0, {"type": "image"})
    row = {"SFT": {"completion": long}, "DPO": {"chosen": long, "rejected": as_parts([REASONED])}}
    rows = [{"prompt": asked, "images": pictures(1)} | row.get(name, {"completion": long, "label": True})] * 2
    assert "Zebra." in processor.decode(first_batch(name, processor, tmp_path, rows)[1]["input_ids"][0])
    assert first_batch(name, processor, tmp_path, rows, max_length=1000)[1]["input_ids"].shape[1] == 1000


def test_our_pairs_do_not_learn_it_either(processor, tmp_path):
    batch = batch_of(PairCollator(processor), tmp_path, [UNDER_TRL["DPO"][2]])
    assert processor.decode(batch["input_ids"][0][batch["completion_mask"][0] != 0]).startswith("Yes")


def test_a_pair_that_prefers_no_reasoning_is_refused_unless_a_mode_is_named(processor, tmp_path):
    pair = {"prompt": ASKED + MIXED + ASKED, "chosen": PLAIN, "rejected": [REASONED]}
    for read in (partial(first_batch, "DPO", processor), partial(batch_of, PairCollator(processor))):
        with pytest.raises(ValueError, match="would teach the model not to reason"):
            read(tmp_path, [pair])
        for thinking in (False, True):
            batch = read(tmp_path, [pair | {"chat_template_kwargs": {"thinking": thinking}}])
            ids = (batch[1] if isinstance(batch, tuple) else batch)["input_ids"]
            assert ("I see." in processor.decode(ids[1])) == thinking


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
