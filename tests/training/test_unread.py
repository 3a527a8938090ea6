"""All that a record holds is in its ids, is harmless, is named by the user, or is refused."""

import copy
import io
import json
import random
import string
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from datasets import Dataset

from kimi_hf import ConversationCollator, KimiK3Processor, read_conversations
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.training.samples import WITH_TOOLS, pictures, record, write_lines
from tests.training.test_layouts import CALL, LAYOUTS, assert_reads_as, said, shared

PAIR, CHAT = {"question": "Hi", "answer": "Yes"}, said("u:Hi", "a:Yes")
ANSWER, CALLING = CHAT["messages"][1], {"role": "tool_call", "content": json.dumps(CALL)}


@pytest.fixture
def collator(processor):
    return ConversationCollator(processor)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (CHAT | {"label": False}, "KTO data.*KTOTrainer"),
        (shared("human:Hi", "gpt:Yes", kto_tag=False), "KTO data.*KTOTrainer"),
        ({"prompt": "Hi", "completion": "Yes", "Label": 0}, "KTO data"),
        ({"prompt": "Hi", "chosen": "Yes", "rejected": "No"}, "preference data.*--method dpo"),
        (CHAT | {"rejected_response": "No"}, "preference data"),
        (CHAT | {"is_correct": False}, "`is_correct`"),
        (CHAT | {"isBad": True}, "`isBad`"),
        (CHAT | {"is_correct": 0}, "`is_correct`"),
        (CHAT | {"resolved": 0.0}, "`resolved`"),
        (CHAT | {"toxic": 1}, "`toxic`"),
        (said("u:Hi", "a:I wonder.</think>Yes"), "has </think> and no <think>"),
        (said("u:Hi", 'a:<tool_call>{"name": "a"}</tool_call>', tools=WITH_TOOLS["tools"]), "another model's form"),
        (said("u:Hi", ANSWER | {"tool_calls": [{"name": "a", "arguments": "{'b': 1}"}]}), "not a JSON object"),
        (said("u:Hi", "a: \n"), "only white space"),
        (said("u:", "a:Yes"), "without a question"),
        (said("u:Is <image 1> red?", "a:Yes"), "has no `images`"),
        (said("u:<|image_pad|>Hi", "a:Yes"), "has no `images`"),
        (CHAT | {"sample_weight": 0.1}, "`sample_weight`"),
        (said("u:Hi", "a:I look.", CALLING | {"loss": False}), "only one of them is left out"),
        (said("u:Hi", CALLING, CALLING | {"weight": 0}), "only one of them is left out"),
        (said("u:Hi", ANSWER | {"train_detail": [{"begin_offset": 0, "train": False}]}), "`train_detail`"),
        (said("u:Hi", ANSWER | {"mask": True}), "`mask`"),
        (said("u:Hi", ANSWER | {"mask": 0}), "`mask`"),
        (said("u:Hi", ANSWER | {"content": [{"type": "text", "text": "Yes", "loss": False}]}), "`loss`"),
        (said("u:Hi", ANSWER | {"reasoning_content": "So.", "thinking": "Or so."}), "`thinking`"),
        (said("u:Hi", ANSWER | {"tool_calls": [{"function": {"name": "a", "parameters": {"b": 1}}}]}), "`parameters`"),
        (CHAT | {"mask": "User"}, "`mask`"),
        (PAIR | {"passage": "It is so."}, "`passage`"),
        (PAIR | {"source": "The tower was built in 1889."}, "`source`"),
        (PAIR | {"metadata": {"id": 1, "hint": "blue"}}, "`metadata`"),
        (CHAT | {"context": "It is so."}, "`context`"),
        (CHAT | {"reasoning": "It is so."}, "`reasoning`"),
        (CHAT | {"img": "a.png"}, "`img`"),
        (CHAT | {"url": "https://example.com/a.png"}, "`url`"),
        (CHAT | {"bbox": [1, 2, 3, 4]}, "`bbox`"),
        ({"text": "A long story.", "summary": "Short."}, "`summary`"),
        (said("u:<image>Hi", "a:Yes"), "has no `images`"),
        (record(question="<image>") | {"images": []}, "has no `images`"),
        (CHAT | {"chat_template_kwargs": {"sanitize_control_tokens": False}}, "cannot set"),
        (WITH_TOOLS | {"chat_template_kwargs": {"tools": [{"name": "other"}]}}, "`tools`, and another"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_training_would_not_read_is_refused(collator, tmp_path, given, cause):
    with pytest.raises(ValueError, match=f"data.jsonl:1: .*{cause}"):
        read_conversations(write_lines(tmp_path / "data.jsonl", [given]), collator)
    with pytest.raises(ValueError, match=cause):
        collator([given])


def test_so_it_is_in_other_kinds_of_file(collator, tmp_path):
    (tmp_path / "kto.csv").write_text("prompt,completion,label\nHi,Yes,TRUE\nHi,No,FALSE\n")
    (tmp_path / "unnamed.csv").write_text("prompt,completion,,\nHi,Yes,It is so.,\n")
    (tmp_path / "twice.jsonl").write_text('{"prompt": "Hi", "completion": "Yes", "completion": "No"}')
    Dataset.from_list([PAIR | {"img": pictures(1)[0]}]).to_parquet(tmp_path / "a.parquet")
    causes = {"kto.csv": "^[^\n]*:3: .*KTO", "unnamed.csv": "`column 3`", "twice.jsonl": "twice", "a.parquet": "`img`"}
    for name, cause in causes.items():
        with pytest.raises(ValueError, match=cause):
            read_conversations(tmp_path / name, collator)


def test_ids_sources_scores_and_repeats_are_harmless(collator, tmp_path):
    own = {"id": "a-7", "sampleId": "x", "source": "The Pile (2020), PubMed", "url": "https://example.com/a?b=1"}
    own |= {"score": -1.5, "n": 3, "passed": 1, "wrong_count": 1, "created_at": "2024-01-02 03:04", "label": True}
    nested = {"meta": {"dataset_name": "ours", "scores": [1, 2]}, "prompt": "Hi", "images": [], "notes": None}
    given = said("u:Hi", ANSWER | {"timestamp": 7, "annotations": [], "finish_reason": "stop"}) | own | nested
    assert_reads_as(file := write_lines(tmp_path / "data.jsonl", [given]), [CHAT], collator)
    assert read_conversations(file, collator)[0]["id"] == "a-7"
    Dataset.from_list([PAIR | own]).to_csv(tmp_path / "data.csv", index=True)
    assert_reads_as(tmp_path / "data.csv", [CHAT], collator)


def test_reasoning_beside_a_question_and_answer_is_read(collator, tmp_path):
    expected = said("u:Hi", ANSWER | {"reasoning_content": "So."})
    assert_reads_as(write_lines(tmp_path / "data.jsonl", [PAIR | {"Reasoning": "So."}]), [expected], collator)


def test_the_command_shows_what_it_leaves_out_and_takes_the_names_to_ignore(finetune, refused, tmp_path):
    given = said("u:An <image> tag?", ANSWER | {"mask": 1}) | {"id": 1, "Passage": "It is so.", "rejected": "No"}
    write_lines(tmp_path / "train.jsonl", [given, CHAT | {"id": 2}])
    assert "`Passage`, `mask`" in refused("--ignore_columns", "rejected", "<image>")
    status, printed = finetune("--ignore_columns", "passage,rejected", "--ignore_columns", "mask", "<image>")
    listed = printed.partition("Left out of training")[2].splitlines()[0]
    assert status == 0
    assert all(name in listed for name in ("`id` (2)", "`Passage` (1)", "`mask` (1)", "`rejected` (1)"))


def objects_in(value):
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [value] * isinstance(value, dict) + [found for item in inner for found in objects_in(item)]


def test_a_text_under_any_new_key_is_in_the_ids_or_is_refused(collator, processor, tmp_path):
    rng, outcomes = random.Random(0), set()
    pictures(1)[0].save(tmp_path / "a.png")
    records = [*(given for given, _ in LAYOUTS.values()), WITH_TOOLS, record(["a.png"]), {"text": "A story."}]
    records += [said("u:Hi", "a:I look.", CALLING, CALLING), {"conversation": [{"human": "Hi", "assistant": "Yes"}]}]
    known = "id source url name text content value input output system reasoning thinking refusal image tools tool"
    known += " history label score detail index path prompt response role type from weight title"
    for index in range(600):
        given, text = copy.deepcopy(rng.choice(records)), f"The word of the day is zebra{index}."
        key = rng.choice(known.split()) if index % 3 else "".join(rng.choices(string.ascii_letters + "_ 天", k=6))
        if key in (place := rng.choice(objects_in(given))):
            continue
        place[key] = rng.choice([text, text, [text], {"id": text}])
        try:
            ids = collator([given] if "a.png" not in str(given) else read(given, collator, tmp_path))["input_ids"]
        except (ValueError, TypeError, FileNotFoundError):
            outcomes.add("refused")
        else:
            assert text in processor.decode(ids[0]), given
            outcomes.add("read")
    assert outcomes == {"read", "refused"}


def read(given, collator, folder):
    return list(read_conversations(write_lines(folder / "data.jsonl", [given]), collator))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_half_an_emoji_is_read_as_the_replacement_character(collator, tmp_path, name):
    def given(half):
        return [said(f"u:Hi {half}", f"a:{half}Yes", id=half), {"text": f"Hi {half}"}]

    file, chat = tmp_path / name, {"messages": [json.dumps(given("\ud83d")[0]["messages"])]}
    if name in ("a.csv", "a.parquet"):  # which can hold it only inside JSON
        getattr(Dataset.from_dict(chat), f"to_{name[2:]}")(file)
    else:
        file.write_text(
            json.dumps(given("\ud83d")) if name == "a.json" else "\n".join(map(json.dumps, given("\ud83d")))
        )
    assert_reads_as(file, given("\ufffd")[: 2 if "json" in name else 1], collator)


def test_escape_codes_do_not_reach_the_terminal(finetune, tmp_path):
    from tests.training.scripts import run_script

    code = "\x1b]0;title\x07\x9b"
    good = said(f"u:{code}", f"a:{code}{'Yes. ' * 40}") | {f"{code} id": 1}
    status, printed = finetune("--max_length", 80, file=write_lines(tmp_path / f"{code}.jsonl", [good]))
    assert (status, printed.count(r"\x1b]0;title\x07\x9b") > 3) == (0, True)
    (broken := tmp_path / f"{code}.parquet").write_text("No table")
    for file in (write_lines(tmp_path / f"{code}.json", [good | {code: "text"}]), broken):
        with pytest.raises(SystemExit) as stop:
            run_script("finetune", {"train_file": file, "output_dir": tmp_path / "other"})
        printed += stop.value.code
    assert "\x1b]" not in printed
    assert "\x9b" not in printed


def test_a_link_out_of_the_folder_needs_leave(collator, tmp_path):
    for folder in (tmp_path / "data", tmp_path / "datasets--a--b" / "snapshots" / "1"):
        folder.mkdir(parents=True)
        write_lines(folder / "train.jsonl", [record(["a.png"])])
        (folder / "a.png").symlink_to(tmp_path / "datasets--a--b" / "blob.png")
    pictures(1)[0].save(tmp_path / "datasets--a--b" / "blob.png")
    with pytest.raises(ValueError, match="is a link that leads there"):
        read_conversations(tmp_path / "data", collator)
    assert read_conversations(tmp_path / "data", collator, image_root=tmp_path)
    assert read_conversations(folder, collator)  # as in the Hub's cache


def test_training_does_not_need_an_images_server_again(tmp_path):
    pictures(1)[0].save(data := io.BytesIO(), "png")

    class Picture(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(data.getvalue())

    collator = ConversationCollator(KimiK3Processor.from_pretrained(MODEL_FOLDER, allow_private_urls=True))
    with HTTPServer(("127.0.0.1", 0), Picture) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        records = read(record([f"http://127.0.0.1:{server.server_port}/a.png"]), collator, tmp_path)
    for again in (records, read_conversations(tmp_path / "data.jsonl", collator)):  # in an epoch, and on resuming
        assert torch.equal(collator(again)["pixel_values"], collator([record(pictures(1))])["pixel_values"])
