"""The options that choose a run's records, and the files that are no JSON."""

import json

import pytest

from kimi_hf import ConversationCollator, read_conversations
from kimi_hf.cli import finetune_trainer
from tests.training.samples import pictures, record, turn, write_lines


@pytest.fixture
def read(finetune, monkeypatch):
    """Returns what a dry run printed, and the records of each data set, as the collator gets them."""

    def run(*words, **names):
        found, stock = [], finetune_trainer._read_data
        monkeypatch.setattr(finetune_trainer, "_read_data", lambda *x: found.append(stock(*x)[1]))
        sizes = "--per_device_train_batch_size", 1, "--per_device_eval_batch_size", 1
        status, printed = finetune("--dry_run", *sizes, *words, **names, loads=False)
        assert status == 0, printed
        return printed, *map(list, found[0].values())

    return run


def test_files_are_limited_split_and_weighted(read, tmp_path):
    (tmp_path / "more").mkdir()
    pictures(1)[0].save(tmp_path / "more" / "a.png")
    write_lines(tmp_path / "a.jsonl", [*[record()] * 10, {"bad": "beyond the limit"}])
    write_lines(tmp_path / "more" / "b.jsonl", [record(["a.png"])] * 5)
    options = "model: x\ntrain_file: [a.jsonl, more]\ntrain_weights: [0.5, 2]\neval_share: 0.2\nmax_records: 10"
    (tmp_path / "run.yaml").write_text(options)
    _, training, held_out = read("--config", "run.yaml", file=["a.jsonl", "more"])
    trained, held = ([x.source for x in records] for records in (training, held_out))
    assert [x[0] for x in trained + held] == [*"aaaa", *"m" * 8, *"aam"]
    assert (len({*trained}), {*trained} & {*held}) == (8, set())


def test_bad_records_are_skipped_and_listed(finetune, refused, tmp_path):
    lines = [json.dumps(x) for x in (record(), record(["a.png"]), record(), record(["b.png"]))]
    pictures(1)[0].save(tmp_path / "b.png")
    lines[2] = lines[2][:-9]
    (tmp_path / "train.jsonl").write_text("\n".join([*lines, *["{}"] * 20]))
    printed = finetune("--skip_bad_records")[1]
    assert "22 bad record(s) are skipped" in printed
    assert "2 records of" in printed
    listed = (tmp_path / "out" / "skipped_records.log").read_text().splitlines()
    assert [int(line.split(":")[1]) for line in listed] == [2, 3, *range(5, 25)]
    assert "Not valid JSON" in listed[1]
    (tmp_path / "b.png").rename(tmp_path / "a.png")  # with other records, the steps that are done would be others
    assert "train.jsonl:4: There is no image" in refused("--skip_bad_records", "--max_steps", 2)
    pictures(1)[0].save(tmp_path / "b.png")
    printed = finetune("--skip_bad_records", "--max_steps", 2, "--dry_run")[1]
    assert "train.jsonl:2: The record was bad when the run began" in printed
    assert "2 records of" in printed


def test_columns_are_renamed_and_earlier_turns_left_out_of_the_loss(read, tmp_path):
    write_lines(tmp_path / "train.jsonl", [{"Chat": [*turn(answer="First."), *turn(answer="Last.")], "messages": None}])
    printed = read("--rename_columns", "chat=messages", "--last_turn_only")[0]
    assert "⟦Last." in printed
    assert "⟦First." not in printed


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--train_weights 1 2", "a number for each of the 1"),
        ("--train_weights nan", "must be above 0"),
        ("--eval_share 5", "between 0 and 1"),
        ("--eval_share 0.9", "leaves none"),
        ("--eval_share 0.5 --eval_file train.jsonl", "not both"),
        ("--eval_share 0.5 --eval_strategy no", "evaluation is off"),
        ("--max_records 0", "must be positive"),
        ("--rename_columns a", "as in q=question"),
        ("--rename_columns messages=a --skip_bad_records", "train.jsonl:2: "),
        ("--max_batch_tokens 9 --per_device_train_batch_size 2", "takes no --per_device"),
    ],
)
def test_a_mistake_is_found_before_the_load(refused, words, cause):
    assert cause in refused(*words.split())


@pytest.mark.parametrize(
    "text", ['sep=;\nquestion;answer\n1,5 + 1;"2,5; so"', '"question"\t"answer"\r\n1,5 + 1\t2,5; so']
)
def test_a_spreadsheet_may_have_other_separators(processor, tmp_path, text):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8-sig")
    (found,) = read_conversations(tmp_path / "a.csv", ConversationCollator(processor))
    assert [message["content"] for message in found["messages"]] == ["1,5 + 1", "2,5; so"]


def test_a_text_file_has_a_record_on_each_line_unless_it_lies_beside_other_data(processor, tmp_path):
    (tmp_path / "a.txt").write_text(' One.\r\n\r\n{"two": 2}', encoding="utf-16")
    found = read_conversations(tmp_path, collator := ConversationCollator(processor))
    assert [(x.source[-1], x["text"]) for x in found] == [("1", " One."), ("3", '{"two": 2}')]
    write_lines(tmp_path / "b.jsonl", [record()])
    assert len(read_conversations(tmp_path, collator)) == 1
