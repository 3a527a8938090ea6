"""The chat options, and what the vectors leave out."""

import dataclasses
import json

import pytest
from transformers.utils import get_json_schema

from tests.processing.samples import HI, HOSTILE, control_ids

ANSWER = {"role": "assistant", "reasoning_content": "Hmm.", "content": "Hello"}
END = "<|close|>message<|sep|><|end_of_msg|>"


def weather(city: str, days: int = 1):
    """Look up the weather.

    Args:
        city: Where.
        days: How far ahead.
    """


def render(tokenizer, messages, **options):
    return tokenizer.apply_chat_template(messages, tokenize=False, **options)


def calling(arguments):
    return [*HI, {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def test_generation_prompt_is_added_unless_the_assistant_spoke_last(tokenizer):
    asked, answered = render(tokenizer, [HI, [*HI, ANSWER]])
    assert asked.endswith('role="assistant"<|sep|><|open|>think<|sep|>')
    assert answered.endswith(END)


def test_enable_thinking_is_thinking(tokenizer):
    assert (
        render(tokenizer, HI, enable_thinking=False) == render(tokenizer, HI, thinking=False) != render(tokenizer, HI)
    )


def test_functions_as_tools(tokenizer):
    assert render(tokenizer, HI, tools=[weather]) == render(tokenizer, HI, tools=[get_json_schema(weather)])
    assert "How far ahead." in render(tokenizer, HI, tools=[weather])


def test_messages_as_objects(tokenizer):
    message = dataclasses.make_dataclass("Message", ["role", "content"])("user", "Hi")
    assert render(tokenizer, [message]) == render(tokenizer, HI)


@pytest.mark.parametrize("thinking", [True, False])
def test_continuing_content(tokenizer, thinking):
    options = {"thinking": thinking, "tool_choice": "none"}
    reasoning = "Hmm.<|close|>think<|sep|><|open|>response<|sep|>" if thinking else ""
    continued = render(tokenizer, [*HI, ANSWER], continue_final_message=True, **options)
    assert continued == render(tokenizer, HI, **options) + reasoning + "Hello"


def test_continuing_reasoning(tokenizer):
    messages = [*HI, {**ANSWER, "content": ""}]
    assert render(tokenizer, messages, continue_final_message="reasoning_content") == render(tokenizer, HI) + "Hmm."


def test_placeholder_in_a_message_stays_text(tokenizer):
    messages = [{"role": "user", "content": "Left <|kimi_image_placeholder|> right"}]
    ids = tokenizer.apply_chat_template(messages, image_prompts=[], return_dict=False)
    assert control_ids(ids) == control_ids(tokenizer.apply_chat_template(HI, return_dict=False))


def test_rendered_text_keeps_messages_plain_when_sliced_or_extended(tokenizer):
    messages = [{"role": "user", "content": HOSTILE}]
    ids = tokenizer.apply_chat_template(messages, return_dict=False)
    text = render(tokenizer, messages)
    assert tokenizer.encode(text[len("<|open|>") :]) == ids[1:]
    assert tokenizer.encode("[BOS]" + text + "a") == [tokenizer.bos_token_id, *ids, ord("a")]


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("side", ["left", "right"])
def test_assistant_mask_is_what_the_model_writes(tokenizer, thinking, side):
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "f", "arguments": {"x": 1}}]}
    messages = [*HI, call, {"role": "tool", "content": HOSTILE}, ANSWER]
    options = {"thinking": thinking, "return_dict": False}
    expected = [0] * len(tokenizer.apply_chat_template(messages, **options))
    for turn in (1, 3):
        start, stop = (len(tokenizer.apply_chat_template(messages[:end], **options)) for end in (turn, turn + 1))
        expected[start:stop] = [1] * (stop - start)

    batch = tokenizer.apply_chat_template(
        [messages, HI],
        thinking=thinking,
        return_assistant_tokens_mask=True,
        padding="max_length",
        padding_side=side,
        max_length=len(expected) + 2,
        return_tensors="pt",
    )
    assert batch["assistant_masks"][0].tolist() == ([0, 0, *expected] if side == "left" else [*expected, 0, 0])
    assert not batch["assistant_masks"][1].any()


@pytest.mark.parametrize(("side", "kept"), [("right", slice(30)), ("left", slice(-30, None))])
def test_truncation(tokenizer, side, kept):
    tokenizer.truncation_side = side
    whole = tokenizer.apply_chat_template([*HI, ANSWER], return_assistant_tokens_mask=True)
    cut = tokenizer.apply_chat_template(
        [*HI, ANSWER], return_assistant_tokens_mask=True, truncation=True, max_length=30
    )
    assert dict(cut) == {key: row[kept] for key, row in whole.items()}


def test_json_may_nest_to_the_limit(tokenizer):
    assert render(tokenizer, calling(nested(100))) == render(tokenizer, calling(json.dumps(nested(100))))


def test_brackets_in_strings_are_not_nesting(tokenizer):
    arguments = {"code": '\\"' + "[" * 500}
    assert render(tokenizer, calling(json.dumps(arguments))) == render(tokenizer, calling(arguments))


@pytest.mark.parametrize(
    ("messages", "options", "message"),
    [
        (calling(nested(101)), {}, "100 levels"),
        (calling('{"a":' + "[" * 100_000), {}, "100 levels"),
        (HI, {"tools": [nested(101)]}, "100 levels"),
        (HI, {"response_format": "json_schema", "response_schema": nested(101)}, "100 levels"),
        (HI, {"tools": {"name": "f"}}, "must be a list"),
        (HI, {"thinking": True, "enable_thinking": False}, "same option"),
        (HI, {"thinking": "false"}, "True or False"),
        (HI, {"chat_template": "{{ messages }}"}, "built in"),
        (HI, {"return_assistant_tokens_mask": True}, "requires `tokenize=True`"),
        (HI, {"continue_final_message": True, "add_generation_prompt": True}, "cannot both"),
        ([], {"continue_final_message": True}, "is empty"),
        (calling({}), {"continue_final_message": True}, "cannot be continued"),
        ([*HI, ANSWER], {"continue_final_message": "reasoning_content"}, "already has content"),
        ("Hi", {}, "list of messages"),
        ([{"role": "user", "content": 3}], {}, "string or a list"),
        ([{"role": "user", "content": ["Hi"]}], {}, "must be a dict"),
        ([{"role": "user", "content": [{"type": "audio", "audio": "a.wav"}]}], {}, "takes text and images"),
        ([{"role": "assistant", "tool_calls": [{"arguments": {}}]}], {}, "needs a `name`"),
    ],
)
def test_refusals(tokenizer, messages, options, message):
    with pytest.raises(ValueError, match=message):
        render(tokenizer, messages, **options)
