"""Each layout and kind of file gives the ids and labels of the same conversation, written as messages."""

import csv
import json
import tracemalloc

import pytest
import torch
from datasets import Dataset, Features, Image, List, Value

from kimi_hf import ConversationCollator, read_conversations
from kimi_hf.training.data import open_conversations
from tests.training.samples import TOOLS, pictures, record, write_lines


def said(*texts, **others):
    roles = {"s": "system", "u": "user", "a": "assistant", "t": "tool"}
    return {
        "messages": [x if isinstance(x, dict) else {"role": roles[x[0]], "content": x[2:]} for x in texts],
        **others,
    }


def shared(*turns, **others):
    return {"conversations": [dict(zip(("from", "value"), x.split(":", 1), strict=True)) for x in turns], **others}


def valued(role, weight, **parts):
    return {"role": role, "content": [{"type": x, "value": y} for x, y in parts.items()], "loss_weight": weight}


CALL = {"name": "look", "arguments": {"at": "天空"}}
CALLING = {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": CALL}]}
WITH_A_CALL = said("u:Up?", CALLING, "t:clouds", "a:Clouds.", tools=TOOLS)
UNTRAINED = {"role": "assistant", "content": "No", "loss": False}
SWIFT_CALL = [{"role": "tool_call", "content": json.dumps(CALL)}, {"role": "tool_response", "content": "clouds"}]
LAYOUTS = {
    "sharegpt": (shared("human:Hi", "gpt:Yes", system="Be brief."), said("s:Be brief.", "u:Hi", "a:Yes")),
    "sharegpt tools": (
        shared("human:Up?", f"function_call:{json.dumps(CALL)}", "observation:clouds", "gpt:Clouds.")
        | {"tools": json.dumps([TOOLS[0]["function"]])},
        WITH_A_CALL,
    ),
    "swift tools": (said("u:Up?", *SWIFT_CALL, "a:Clouds.", tools=json.dumps(TOOLS)), WITH_A_CALL),
    "alpaca": (
        {"instruction": "Add", "input": "1 2", "output": "3", "history": [["Hi", "Yes"]], "system": "Be brief."},
        said("s:Be brief.", "u:Hi", "a:Yes", "u:Add\n1 2", "a:3"),
    ),
    "alpaca without input": ({"Instruction": "Hi", "INPUT": "", "Output": "Yes"}, said("u:Hi", "a:Yes")),
    "question and response": ({"Question": "Hi", "response": "Yes"}, said("u:Hi", "a:Yes")),
    "problem and solution": ({"problem": "1+1", "solution": "It is 2", "answer": 2}, said("u:1+1", "a:It is 2")),
    "a number": ({"question": "1-1", "answer": 0}, said("u:1-1", "a:0")),
    "a number to work on": ({"instruction": "Double", "input": 2, "output": 4}, said("u:Double\n2", "a:4")),
    "a gap from pandas": ({"instruction": "Hi", "input": float("nan"), "output": "Yes"}, said("u:Hi", "a:Yes")),
    "a fraction": ({"question": "1/2", "answer": 0.5}, said("u:1/2", "a:0.5")),
    "values": (
        said(
            valued("user", 0.0, text="Hi"),
            valued("assistant", 0.0, text="No"),
            valued("user", 0.0, text="Up?"),
            valued("assistant", 1.0, reasoning="Hm", tool_call=json.dumps(CALL)),
        ),
        said("u:Hi", UNTRAINED, "u:Up?", CALLING | {"reasoning_content": "Hm"}),
    ),
    "swift": ({"query": "Hi", "response": "Yes"}, said("u:Hi", "a:Yes")),
    "completion": ({"prompt": "<|end_of_msg|>", "completion": "007"}, said("u:<|end_of_msg|>", "a:007")),
    "chat completion": (
        {"prompt": said("u:Hi", "a:No", "u:Again")["messages"], "completion": said("a:Yes")["messages"]},
        said("u:Hi", UNTRAINED, "u:Again", "a:Yes"),
    ),
}


@pytest.fixture
def collator(processor):
    return ConversationCollator(processor, thinking=False)


def assert_reads_as(file, expected, collator):
    actual, wanted = collator(list(read_conversations(file, collator))), collator(expected)
    assert actual.keys() == wanted.keys()
    assert all(torch.equal(actual[key], wanted[key]) for key in wanted.keys() - {"skip_logits"})


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_is_its_conversation(name, collator, tmp_path):
    given, expected = LAYOUTS[name]
    assert_reads_as(write_lines(tmp_path / "data.jsonl", [given]), [expected], collator)
    Dataset.from_list([given]).to_parquet(file := tmp_path / "data [1].parquet")
    assert_reads_as(file, [expected], collator)


def test_plain_text_is_learnt_whole_and_stays_text(collator, processor, tmp_path):
    file = write_lines(tmp_path / "data.jsonl", [{"text": (text := "A <|open|> door.")}])
    ids = [*processor.tokenizer.encode(text, split_special_tokens=True), processor.tokenizer.eos_token_id]
    batch = collator(list(read_conversations(file, collator)))
    assert batch["input_ids"][0].tolist() == ids
    assert batch["labels"][0, 1:].tolist() == ids[1:]


def test_tags_place_pictures_from_files_and_from_parquet(collator, tmp_path):
    images, turns = pictures(2), shared("human:<image><image>What is this?", "gpt:A shape.")
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    file = write_lines(tmp_path / "data.json", [[turns | {"images": ["0.png", "1.png"]}]])
    assert_reads_as(file, [record(images)], collator)
    columns = Features(conversations=List({"from": Value("string"), "value": Value("string")}), images=List(Image()))
    Dataset.from_list([turns | {"images": images}], columns).to_parquet(file := tmp_path / "data.parquet")
    assert_reads_as(file, [record(images)], collator)


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_spreadsheets_cells_stay_text(collator, tmp_path, encoding, end):
    with (file := tmp_path / "DATA.CSV").open("w", encoding=encoding, newline="") as text:
        rows = [[], ["Prompt ", "COMPLETION"], ['a, "b"', "007"], ["", ""], [], ["天", "None"]]
        csv.writer(text, lineterminator=end).writerows(rows)
    assert_reads_as(file, [said('u:a, "b"', "a:007"), said("u:天", "a:None")], collator)


@pytest.mark.parametrize(("heading", "answer"), [("prompt, completion", "b"), ("prompt,completion", " b")])
def test_the_heading_says_whether_a_space_follows_each_comma(collator, tmp_path, heading, answer):
    (file := tmp_path / "data.csv").write_text(f"{heading}\na, b\n")
    assert_reads_as(file, [said("u:a", f"a:{answer}")], collator)


def test_a_spreadsheets_messages_are_not_taught_as_text(collator, tmp_path):
    def written(spell):
        with (file := tmp_path / "data.csv").open("w", newline="") as text:
            rows = [("prompt", "completion"), (spell(said(x)["messages"]) for x in ("u:Hi", "a:Yes")), ("Who?", job)]
            csv.writer(text).writerows(rows)
        return file

    job = '{"role": "cook", "value": 1}'
    assert_reads_as(written(json.dumps), [said("u:Hi", "a:Yes"), said("u:Who?", f"a:{job}")], collator)
    with pytest.raises(ValueError, match=":2: `prompt` is text, but not JSON"):
        read_conversations(written(repr), collator)  # as pandas writes them


def test_compressed_data_is_not_passed_over(collator, tmp_path):
    write_lines(tmp_path / "a.jsonl", [record()])
    for name in ("a.jsonl.gz", "a.xlsx", "images.zip"):
        (tmp_path / name).touch()
    assert len(read_conversations(tmp_path, collator)) == 1
    (tmp_path / "b.jsonl.gz").touch()
    for path, advice in ((tmp_path, "b.jsonl.gz cannot .* Unpack it"), (tmp_path / "a.xlsx", "Save it as CSV")):
        with pytest.raises(ValueError, match=advice):
            read_conversations(path, collator)


def test_a_folder_gives_one_split_in_order(collator, tmp_path):
    records = [said(f"u:{index}", "a:Yes") for index in range(3)]
    for name, item in zip(("train-0", "train-1", "test"), records, strict=True):
        write_lines(tmp_path / f"{name}.jsonl", [item])
    assert_reads_as(tmp_path, records[:2], collator)
    assert [x["messages"] for x in read_conversations(tmp_path, collator, split="validation")] == [
        records[2]["messages"]
    ]


def test_a_name_on_the_hub(collator, tmp_path, monkeypatch):
    splits = {("someone/data", "zh"): {"train": Dataset.from_list([LAYOUTS["swift"][0]]), "test": None}}
    monkeypatch.setattr("datasets.load_dataset", lambda *names: splits[names])
    monkeypatch.chdir(tmp_path)
    assert_reads_as("someone/data:zh", [LAYOUTS["swift"][1]], collator)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (shared("human:Hi", "gpt:Yes") | said("u:Hi", "a:No"), "both `messages` and `conversations`"),
        ({"query": "Hi", "response": "Yes", "prompt": "Ho", "completion": "No"}, "has both"),
        ({"text": "Hi", "Text": "Ho"}, "`text` twice"),
        ({"text": "Hi", "label": "good"}, "`label`, which training would leave out"),
        ({"question": "Hi", "context": "Ho", "answer": "Yes"}, "`context`"),
        ({"Instruction": "Hi", "input": "", "output": ""}, "`output` is empty"),
        (shared("narrator:Hi", "gpt:Yes"), "narrator"),
        (shared("human:<image>Hi", "gpt:Yes"), "has no `images`"),
        (shared("human:Hi", "function_call:look()"), "not JSON"),
    ],
)
def test_what_is_ambiguous_is_named_by_its_line(collator, tmp_path, given, message):
    with pytest.raises(ValueError, match=f"data.jsonl:2: .*{message}"):
        read_conversations(write_lines(tmp_path / "data.jsonl", [record(), given]), collator)


def test_records_stay_on_disk(tmp_path):
    def held(count):
        file = write_lines(tmp_path / f"{count}.jsonl", [{"text": f"{index} " * 400} for index in range(count)])
        tracemalloc.start()
        try:
            assert sum(len(item["text"]) for item in open_conversations(file, None, "train")[-2:]) > 2000
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert held(10_000) < 1.5 * held(2000)
