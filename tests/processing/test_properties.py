"""Seeded properties of the chat encoder and the reply parser."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kimi_hf.models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer
from tests.processing.samples import NUM_RANKS, control_ids, reply_ids, seeded

TRICKY = [
    *["<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>", "<|media_pad|>", "<|kimi_image_placeholder|>", "[EOS]"],
    *[f"<|reserved_token_{NUM_RANKS + 8}|>", "<|close|>think<|sep|>", "<|", "|>", "&quot;", "&amp;", ' key="', "\n"],
]
texts = st.lists(st.sampled_from(TRICKY) | st.text(max_size=4), max_size=4).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)
objects = st.dictionaries(texts, values, max_size=3)
functions = st.fixed_dictionaries({"name": texts.filter(bool), "arguments": objects})
calls = st.lists(st.fixed_dictionaries({"type": st.just("function"), "function": functions}), min_size=1, max_size=2)
replies = st.fixed_dictionaries(
    {"role": st.just("assistant"), "content": texts},
    optional={"reasoning_content": texts.filter(bool), "tool_calls": calls},
)


@pytest.fixture(scope="module")
def tokenizer(vocab_file):
    return KimiK3Tokenizer(vocab_file)


@seeded
@given(message=replies, thinking=st.booleans())
def test_parsing_an_encoded_message_gives_it_back(tokenizer, message, thinking):
    prompt, reply = reply_ids(tokenizer, message, thinking=thinking)
    expected = {key: value for key, value in message.items() if thinking or key != "reasoning_content"}
    parsed = tokenizer.parse_response(reply, prefix=prompt)
    assert json.dumps(parsed, sort_keys=True) == json.dumps(expected, sort_keys=True)  # as text, where 1 is not True


@seeded
@given(text=texts.filter(bool))
def test_no_text_yields_a_control_id(tokenizer, text):
    def encode(text):
        tools = [{"name": text, "description": text}]
        calls = [{"name": text, "arguments": {text: text}}, {"name": text, "arguments": f"[{text}"}]
        messages = [
            {"role": "system", "content": text, "name": text},
            {"role": "system", "tools": tools},
            {"role": "user", "content": [{"type": "text", "text": character} for character in text]},
            {"role": "assistant", "reasoning_content": text, "content": text, "tool_calls": calls},
            {"role": "tool", "name": text, "content": text},
        ]
        options = {"tools": tools, "response_format": "json_schema", "response_schema": {text: text}}
        return tokenizer.apply_chat_template(messages, return_dict=False, **options)

    assert control_ids(encode(text)) == control_ids(encode("x"))


@seeded
@given(arguments=objects, indent=st.sampled_from([None, 0, "\t"]), ascii_only=st.booleans(), cut=st.integers(1, 20))
def test_arguments_as_a_json_string(tokenizer, arguments, indent, ascii_only, cut):
    def round_trip(text):
        _, reply = reply_ids(tokenizer, {"role": "assistant", "tool_calls": [{"name": "f", "arguments": text}]})
        return tokenizer.parse_response(reply)["tool_calls"][0]["function"]["arguments"]

    text = json.dumps(arguments, indent=indent, ensure_ascii=ascii_only)
    assert round_trip(text) == arguments
    broken = text[:-cut] or "{"
    assert round_trip(broken) == broken


TAGS = ["think", "response", "tools", 'call tool="f"', "call", 'argument key="k" type="array"', "argument", "json"]
tags = st.builds("{}{}<|sep|>".format, st.sampled_from(["<|open|>", "<|close|>"]), st.sampled_from(TAGS))


@seeded
@given(reply=st.lists(tags | texts, max_size=20).map("".join), stray=st.lists(st.integers(0, NUM_RANKS + 255)))
def test_any_reply_parses_to_a_message_that_can_be_sent_back(tokenizer, reply, stray):
    message = tokenizer.parse_response(tokenizer.encode(reply) + stray)
    again = tokenizer.parse_response(reply_ids(tokenizer, message)[1])
    assert again == {key: value for key, value in message.items() if key != "finish_reason"}
