"""Replies in which K3 has left out or misspelt a marker, and replies that were cut short."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kimi_hf.models.kimi_k3.tokenization_kimi_k3 import KimiK3Tokenizer
from tests.processing.samples import HI, reply_ids, seeded

OPEN, CLOSE, SEP, END = "<|open|>", "<|close|>", "<|sep|>", "<|end_of_msg|>"
WORDS = ["At noon.", "I think", "the response", " 天空 🤔", "\n", "a call", 'say "tools"', "12", "json"]
texts = st.lists(st.sampled_from(WORDS), min_size=1, max_size=30).map(lambda words: f"«{''.join(words)}»")
arguments = st.dictionaries(
    st.sampled_from(["city", "days", "call"]), texts | st.integers() | st.lists(texts, max_size=1)
)
functions = st.fixed_dictionaries({"name": st.sampled_from(["weather", "think"]), "arguments": arguments})
calls = st.lists(st.fixed_dictionaries({"type": st.just("function"), "function": functions}), min_size=1, max_size=2)
replies = st.fixed_dictionaries(
    {"role": st.just("assistant"), "content": texts | st.just("")},
    optional={"reasoning_content": texts, "tool_calls": calls},
)
CALL = {"type": "function", "function": {"name": "weather", "arguments": {"city": "Brest"}}}


@pytest.fixture(scope="module")
def tokenizer(vocab_file):
    return KimiK3Tokenizer(vocab_file)


def damaged(tokenizer, reply):
    """(what was done, ids, whether a key or a name went with it), for each marker and each whole tag."""
    opens, closes, sep, end = tokenizer.convert_tokens_to_ids([OPEN, CLOSE, SEP, END])
    for at, index in enumerate(reply):
        where = tokenizer.decode(reply[max(0, at - 8) : at + 8])
        if index in (opens, closes, sep, end):
            yield f"dropped in {where}", reply[:at] + reply[at + 1 :], False
            yield f"doubled in {where}", reply[: at + 1] + reply[at:], False
        if index in (opens, closes):
            stop = reply.index(sep, at)
            name, space, attributes = tokenizer.decode(reply[at + 1 : stop]).partition(" ")
            yield f"tag dropped in {where}", reply[:at] + reply[stop + 1 :], bool(attributes)
            yield f"swapped in {where}", [*reply[:at], opens + closes - index, *reply[at + 1 :]], False
            for wrong in (name[:-1], name + name[-1], ""):
                misspelt = tokenizer.encode(wrong + space + attributes)
                yield f"named {wrong!r} in {where}", reply[: at + 1] + misspelt + reply[stop:], False


def streamed(tokenizer, prompt, reply):
    channels = {"reasoning": "", "content": ""}
    streamer = tokenizer.reply_streamer(lambda channel, text: channels.update({channel: channels[channel] + text}))
    for ids in ([prompt], *([index] for index in reply)):
        streamer.put(torch.tensor(ids))
    streamer.end()
    return channels


def strings_in(value):
    if isinstance(value, dict | list):
        return [x for item in (value.values() if isinstance(value, dict) else value) for x in strings_in(item)]
    return [str(value)]


@settings(seeded, max_examples=seeded.max_examples // 4)
@given(message=replies, thinking=st.booleans())
def test_no_text_and_no_complete_call_is_lost_to_one_damaged_marker(tokenizer, message, thinking):
    message = {key: value for key, value in message.items() if thinking or key != "reasoning_content"}
    prompt, reply = reply_ids(tokenizer, message, thinking=thinking)
    for damage, ids, loses_a_name in damaged(tokenizer, reply):
        parsed = tokenizer.parse_response(ids, prefix=prompt)
        found, whole = parsed.get("tool_calls", []), message.get("tool_calls", [])
        kept = "".join(strings_in(parsed)).replace("\\n", "\n").replace('\\"', '"')
        for text in strings_in([message["content"], message.get("reasoning_content", "")]):
            assert text in kept, damage
        for text in strings_in([call["function"]["arguments"] for call in whole]):
            assert text in kept, damage
        if loses_a_name:  # the other calls are whole, and this one does not pass for whole
            runnable = [call for call in found if isinstance(call["function"]["arguments"], dict)]
            assert all(call in whole for call in runnable), damage
            assert len(runnable) >= len(whole) - 1, damage
        else:
            assert found == whole, damage
            assert message["content"] in parsed["content"], damage

        stream, reasoning = streamed(tokenizer, prompt, ids), parsed.get("reasoning_content", "")
        # An answer that never left `think` has gone out as reasoning before its end shows what it is, and only so.
        if reasoning or not stream["reasoning"]:
            assert stream == {"reasoning": reasoning, "content": parsed["content"]}, damage
        else:
            assert stream["reasoning"] + stream["content"] == parsed["content"], damage


def test_tools_that_open_inside_the_reasoning(tokenizer):
    message = {"role": "assistant", "reasoning_content": "I must look.", "content": "", "tool_calls": [CALL]}
    prompt, reply = reply_ids(tokenizer, message)
    text = tokenizer.decode(reply)
    short = text.replace(f"{CLOSE}think{SEP}{OPEN}response{SEP}{CLOSE}response{SEP}", "")
    assert short != text
    assert tokenizer.parse_response(short, prefix=prompt) == message


def test_a_reply_that_is_cut_anywhere_says_so_and_gives_no_unfinished_call(tokenizer):
    message = {"role": "assistant", "reasoning_content": "I must look.", "content": "Wait.", "tool_calls": [CALL]}
    prompt, reply = reply_ids(tokenizer, message)
    for length in range(len(reply)):
        parsed = tokenizer.parse_response(reply[:length], prefix=prompt)
        assert parsed.get("tool_calls", [CALL]) == [CALL]
        if {key: value for key, value in parsed.items() if key != "finish_reason"} != message:
            assert parsed.get("finish_reason") == "length", tokenizer.decode(reply[:length])
        assert tokenizer.apply_chat_template([*HI, parsed], tokenize=False)
    assert tokenizer.parse_response(reply, prefix=prompt) == message
