"""A table gives the ids of the records that it was made from, without the nulls and floats that its columns add."""

import json
import random

import pytest
import torch
from datasets import Dataset

from kimi_hf import ConversationCollator, read_conversations
from tests.training.samples import write_lines
from tests.training.test_trl import first_batch, real_rows

VALUES = {  # with a schema, and what a call may give
    "person": ({"type": "string", "description": "Who"}, ["Sam", "", "天", "7", "null"]),
    "device": ({"type": "string", "enum": ["fan", "lamp"]}, ["fan", "lamp"]),
    "on": ({"type": "boolean"}, [True, False]),
    "level": ({"type": "number", "minimum": 0}, [0, 3, 0.3, -2.5]),
    "place": ({"type": "object", "minimum": 0.5}, [{"x": 1}, {"x": 0.25}, {"x": 2, "y": 2}]),
    "days": ({"type": "array", "items": {"type": "integer"}}, [[], [1, 2]]),
    "note": ({"anyOf": [{"type": "string"}, {"type": "null"}], "default": None}, [None, "soon"]),
}


def calling(name, arguments, declares=True, **others):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    schema = {"type": "object", "properties": {key: VALUES[key][0] for key in arguments}, "required": list(arguments)}
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}}] if declares else None
    messages = [{"role": "user", "content": "Do it."}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    return {"messages": messages, "tools": tools, **others}


def random_record(rng, keys):
    """The keys have one order, which is all that a column can keep."""
    arguments = {key: rng.choice(VALUES[key][1]) for key in VALUES if key in keys}
    options = rng.choice([None, {"thinking": True}, {"thinking_effort": "low"}])
    given = calling("_".join(arguments), arguments, "note" in keys or rng.random() < 0.7, chat_template_kwargs=options)
    if rng.random() < 0.5:
        given["messages"][1]["reasoning_content"] = "I call."
        given["messages"] += [{"role": "tool", "content": '{"a": 1}'}, {"role": "assistant", "content": "42"}]
    return given


def rows_of(records, collator):
    return [{key: collator([x])[key].tolist() for key in ("input_ids", "labels")} for x in records]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("mixed", [None, "use_json"])
def test_records_give_the_same_ids_as_jsonl_parquet_and_arrow(processor, tmp_path, seed, mixed):
    rng, collator = random.Random(seed), ConversationCollator(processor)
    records = [random_record(rng, VALUES), *(random_record(rng, rng.sample([*VALUES], 2)) for _ in range(8))]
    table = Dataset.from_list(records, on_mixed_types=mixed)
    table.to_parquet(tmp_path / "data.parquet")
    table.save_to_disk(tmp_path / "arrow")
    expected = rows_of(records, collator)
    for file in (write_lines(tmp_path / "data.jsonl", records), tmp_path / "data.parquet", tmp_path / "arrow"):
        assert rows_of(read_conversations(file, collator), collator) == expected, file


RECORDS = [calling("dial", {"person": "Sam"}, False), calling("switch", {"device": "fan", "on": True}, False)]


def test_a_table_that_is_handed_to_the_collator_or_exported(processor, tmp_path):
    collator, table = ConversationCollator(processor), Dataset.from_list(RECORDS)
    table.to_json(file := tmp_path / "data.jsonl")
    expected = rows_of(RECORDS, collator)
    assert rows_of(table, collator) == rows_of(read_conversations(file, collator), collator) == expected


def test_a_null_that_was_written_stays(processor, tmp_path):
    collator, records = ConversationCollator(processor), [calling("dial", {"person": None}, False)]
    Dataset.from_list(records, on_mixed_types="use_json").to_parquet(tmp_path / "data.parquet")
    for file in (write_lines(tmp_path / "data.jsonl", records), tmp_path / "data.parquet"):
        ids = collator(read_conversations(file, collator))["input_ids"][0]
        assert 'key="person" type="null"' in processor.decode(ids)


def with_parameters(parameters, *calls):
    records = [calling("edit", {}) for _ in calls]
    for given, arguments in zip(records, calls, strict=True):
        given["messages"][1]["tool_calls"][0]["function"]["arguments"] = arguments
        given["tools"] = json.dumps([{"type": "function", "function": {"name": "edit", "parameters": parameters}}])
    return records


def test_a_required_null_stays_at_any_depth_and_one_that_repeats_a_default_goes(processor, tmp_path):
    owner = {"properties": {"name": {"type": ["string", "null"]}, "any": {}}, "required": ["name", "any"]}
    schema = {"$defs": {"owner": owner}, "properties": {"owners": {"items": {"$ref": "#/$defs/owner"}}}}
    schema["properties"]["note"] = VALUES["note"][0]
    calls = {"owners": [{"name": "Sam", "any": 1}], "note": "soon"}, {"owners": [{"name": None, "any": None}]}
    collator, records = ConversationCollator(processor), with_parameters(schema, *calls)
    Dataset.from_list(records).to_parquet(file := tmp_path / "data.parquet")
    assert rows_of(read_conversations(file, collator), collator) == rows_of(records, collator)


@pytest.mark.parametrize("owner", [{"type": ["string", "null"]}, {"enum": ["Sam", None], "default": "Sam"}])
def test_a_null_that_may_have_been_meant_is_refused(processor, tmp_path, owner):
    """`edit(id=2, owner=null)` clears the owner, and `edit(id=2)` does not."""
    schema = {"properties": {"id": {"type": "integer"}, "owner": owner}}
    records = with_parameters(schema, {"id": 1, "owner": "Sam"}, {"id": 2, "owner": None})
    Dataset.from_list(records).to_parquet(file := tmp_path / "data.parquet")
    with pytest.raises(ValueError, match="row 2: A call's `owner` may be null or left out"):
        read_conversations(file, ConversationCollator(processor))
    with pytest.raises(ValueError, match="`owner` may be null or left out"):
        first_batch("SFT", processor, tmp_path, records, mixed=None)


@pytest.mark.parametrize("name", ["SFT", "DPO"])
def test_trl_is_given_no_gaps_either(processor, tmp_path, name):
    records = [calling("dial", {"person": "Sam"}), calling("switch", {"device": "fan", "on": True})]
    pairs = [
        {"prompt": x["messages"][:1], "chosen": x["messages"][1:], "rejected": x["messages"][1:], "tools": x["tools"]}
        for x in records
    ]
    rows = records if name == "SFT" else pairs
    _, batch = first_batch(name, processor, tmp_path, rows, mixed=None, max_length=None)
    ours = ConversationCollator(processor)(records * (1 + (name == "DPO")))
    assert real_rows(batch) == real_rows(ours)
    assert not torch.equal(*ours["input_ids"][:2])
    assert "null" not in "".join(processor.batch_decode(batch["input_ids"]))
