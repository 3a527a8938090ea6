import base64
import json
import logging
import pickle

import pytest
import torch
from transformers.testing_utils import CaptureLogger

from kimi_hf import ConversationCollator, read_conversations
from tests.training.samples import WITH_TOOLS, pictures, record, write_lines

NAME = "图 片/一 号.png"
RECORDS = [record([NAME], answer="红色\u2028的"), WITH_TOOLS]
LINES = [json.dumps(item, ensure_ascii=False) for item in RECORDS]


@pytest.fixture
def collator(processor):
    return ConversationCollator(processor, thinking=False)


@pytest.fixture
def file(tmp_path):
    (image := tmp_path / "my data" / NAME).parent.mkdir(parents=True)
    pictures(1)[0].save(image)
    return tmp_path / "my data" / "训练.jsonl"


def assert_same_batch(actual, expected):
    assert all(torch.equal(actual[name], expected[name]) for name in ("input_ids", "labels", "pixel_values"))


@pytest.mark.parametrize(
    ("text", "encoding", "lines"),
    [
        ("\n".join(LINES), "utf-8", [1, 2]),
        ("\r\n" + "\r\n \r\n".join(LINES) + "\r\n\r\n", "utf-8-sig", [2, 4]),
        ("\r".join(LINES), "utf-16", [1, 2]),
        ("\n\ufeff".join(LINES), "utf-8-sig", [1, 2]),
        ("[\n" + " ,\n".join(LINES) + "\n]\n", "utf-8", [2, 3]),
        (json.dumps(RECORDS), "utf-8", [1, 1]),
        ("\n".join(json.dumps(item, indent=1) for item in RECORDS), "utf-8", [1, 22]),
    ],
)
def test_files_as_people_save_them(collator, file, text, encoding, lines):
    file.write_bytes(text.encode(encoding))
    records = pickle.loads(pickle.dumps(read_conversations(file, collator)))  # as for a data loader's workers
    assert [item.source for item in records] == [f"{file}:{line}" for line in lines]
    assert_same_batch(collator(records), collator([record(pictures(1), answer="红色\u2028的"), WITH_TOOLS]))


def test_each_way_to_name_an_image(collator, file):
    image = file.parent / NAME
    parts = [
        {"type": "image", "path": str(image)},
        {"type": "image", "image": NAME.replace("/", "\\")},
        {"type": "image_url", "image_url": {"url": f"./{NAME}"}},
        {"type": "image", "url": image.as_uri()},
        {"type": "image", "base64": base64.b64encode(image.read_bytes()).decode()},
    ]
    records = [record([None]) | {"images": [NAME]}, record([None]) | {"image": NAME}]
    for part in parts:
        records.append(record([None]))
        records[-1]["messages"][0]["content"][0] = part
    read = read_conversations(write_lines(file, records), collator)
    assert_same_batch(collator(read), collator([record(pictures(1))] * len(records)))


def test_an_image_outside_the_folder_needs_leave(collator, file):
    pictures(1)[0].save(outside := file.parents[1] / "outside.png")
    for name in ("../outside.png", str(outside), outside.as_uri()):
        write_lines(file, [record([name])])
        with pytest.raises(ValueError, match=r":1: .* lies outside"):
            read_conversations(file, collator)
        assert len(read_conversations(file, collator, image_root=file.parents[1])) == 1


def test_every_bad_record_is_reported_with_its_line(collator, file):
    (file.parent / "cut.png").write_bytes((file.parent / NAME).read_bytes()[:100])
    bad = [record(["none.png"]), record(["cut.png"]), {"messages": [{"role": "human"}]}, "text", record([7]), {}]
    with pytest.raises(ValueError, match="no image file") as raised:
        read_conversations(write_lines(file, [record(), *bad]), collator)
    causes = ["no image file", "is damaged", "'human'", "not str", "must be a path", "needs a list of `messages`"]
    for line, (said, cause) in enumerate(zip(str(raised.value).splitlines(), causes, strict=True), start=2):
        assert said.startswith(f"{file}:{line}: ")
        assert cause in said


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "has no records"),
        (f"{LINES[0]}\n{LINES[1][:-1]}\n{LINES[0]}".encode(), ":2: Not valid JSON"),
        (f"[{LINES[0]}\n{LINES[0]}]".encode(), ":1: Not valid JSON. Expecting ',' or ']'"),
        (f"[{LINES[0]},\n{LINES[0]},".encode(), ":2: The file ends inside its array"),
        (f"{{}}\n{LINES[1]}".encode("gbk"), ":2: The text is not UTF-8"),
        (b"{}\n" * 100, "The rest of the file was not checked"),
    ],
    ids=range(6),
)
def test_broken_files(collator, file, data, message):
    file.write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_conversations(file, collator)


def test_an_image_that_goes_missing_later_is_named_by_its_line(collator, file):
    records = read_conversations(write_lines(file, RECORDS[::-1]), collator)
    (file.parent / NAME).unlink()
    with pytest.raises(ValueError, match=":2: There is no image file"):
        collator(records)


def test_truncation_is_reported(processor, file):
    write_lines(file, [record(), record(answer="A shape. " * 50)])
    with CaptureLogger(logging.getLogger("transformers")) as said:
        read_conversations(file, ConversationCollator(processor, max_length=64, thinking=False))
    assert "1 of 2 records" in said.out
    assert f"The first is {file}:2" in said.out
