"""Records as other tools write them give the batch of the same conversation in our form, or are bad."""

import pytest
import torch

from kimi_hf import ConversationCollator, read_conversations
from tests.training.samples import CALL, pictures, turn, write_lines

ASKED = {"role": "user", "content": "Why?"}
A, B = pictures(2)


def answer(**fields):
    return {"messages": [ASKED, {"role": "assistant", **fields}]}


def plain(question):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": "A shape."}]


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (answer(content=None, function_call=CALL["function"]), answer(tool_calls=[CALL])),
        (answer(content="<think>Why.</think>Blue."), answer(reasoning_content="Why.", content="Blue.")),
        (answer(content="<think>\nWhy.\n</think>\n\nBlue."), answer(reasoning_content="Why.", content="Blue.")),
        (
            {"system": "Be brief.", "messages": turn()},
            {"messages": [{"role": "system", "content": "Be brief."}, *turn()]},
        ),
        (
            {"messages": plain("<image>This?") + plain("<image>That?"), "images": [A, B]},
            {"messages": turn([A], "This?") + turn([B], "That?")},
        ),
        (
            {"messages": turn(), "reasoning_effort": "none"},
            {"messages": turn(), "chat_template_kwargs": {"thinking": False}},
        ),
    ],
    ids=["function_call", "think tags", "think tags on lines", "system", "image tags", "option"],
)
def test_another_spelling(processor, theirs, ours):
    actual, expected = (ConversationCollator(processor)([record]) for record in (theirs, ours))
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[key], x) for key, x in expected.items() if isinstance(x, torch.Tensor))


@pytest.mark.parametrize("mark", [{"loss": False}, {"weight": 0}, {"train": False}], ids=str)
def test_an_answer_that_is_left_out_of_the_loss(processor, mark):
    first, collate = turn(answer="Wrong."), ConversationCollator(processor)
    whole = collate([{"messages": first + turn()}])
    batch = collate([{"messages": [first[0], first[1] | mark, *turn()]}])
    alone = collate([{"messages": turn()}])["labels"]
    assert torch.equal(batch["input_ids"], whole["input_ids"])
    assert torch.equal(batch["labels"][batch["labels"] >= 0], alone[alone >= 0])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (answer(Content="Blue."), "no answer in `content`.*'Content'"),
        (answer(content=None), "no answer"),
        (answer(content="<think>Why."), "never closes"),
        ({"messages": turn(), "videos": ["a.mp4"]}, "video"),
        ({"messages": turn(), "history": [["a", "b"]]}, "`history`"),
        ({"messages": plain("<image><image>"), "images": ["a.png"]}, "`images` has 1"),
        ({"messages": [{"role": "system", "content": "a"}, *turn()], "system": "b"}, "`system`"),
    ],
)
def test_a_bad_record_is_named_by_its_line(processor, tmp_path, record, cause):
    file = write_lines(tmp_path / "train.jsonl", [{"messages": turn(), "id": 7, "source": "ours"}, record])
    with pytest.raises(ValueError, match=f"train.jsonl:2: .*{cause}"):
        read_conversations(file, ConversationCollator(processor))


def test_a_files_own_paths_are_read_also_from_openais_parts(processor, tmp_path):
    A.save(tmp_path / "a.png")
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}, turn()[1]]
    collate = ConversationCollator(processor)
    assert "pixel_values" in collate(read_conversations(write_lines(tmp_path / "a", [{"messages": messages}]), collate))
