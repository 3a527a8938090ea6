import pytest
import torch

from tests.processing.samples import HI, HOSTILE, reply_ids

THINK, THOUGHT = "<|open|>think<|sep|>", "<|close|>think<|sep|>"
RESPOND, RESPONDED = "<|open|>response<|sep|>", "<|close|>response<|sep|>"
ARGUMENTS = {"city": " 北京 ", "code": "12", "days": 3, "exact": False, "at": None, "tags": ["a"], "more": {"b": 1.5}}
MESSAGE = {
    "role": "assistant",
    "reasoning_content": " 想一想 🤔\n",
    "content": "好的 ",
    "tool_calls": [{"type": "function", "function": {"name": "weather", "arguments": ARGUMENTS}}],
}


def call(body, attributes=' tool="f" index="1"'):
    return f"{THOUGHT}{RESPOND}{RESPONDED}<|open|>tools<|sep|><|open|>call{attributes}<|sep|>{body}<|close|>call<|sep|>"


def argument(attributes, body):
    return f"<|open|>argument {attributes}<|sep|>{body}<|close|>argument<|sep|>"


@pytest.mark.parametrize(
    ("thinking", "reply", "reasoning", "content"),
    [
        (True, "cut short", "cut short", ""),
        (False, "cut short", None, "cut short"),
        (None, "cut short", "cut short", ""),
        (None, f"b{RESPONDED}", None, "b"),
        (True, f"At noon.{RESPONDED}", None, "At noon."),
        (True, f"a{THOUGHT}{RESPOND}cut", "a", "cut"),
        (True, "a<|close|>thi", "a", ""),
        (True, f"{THINK}a{THOUGHT}{RESPOND}{RESPOND}b{RESPONDED}", "a", "b"),
        (False, f"{RESPOND}b{RESPONDED}", None, "b"),
        (True, f"{RESPOND}b{RESPONDED}", None, "b"),
        (True, f"{THINK}a{RESPOND}b", "a", "b"),
        (False, "b<|end_of_msg|>more[PAD]", None, "b"),
        (False, "b[PAD][PAD]", None, "b"),
        (True, "", None, ""),
    ],
)
def test_channels(tokenizer, thinking, reply, reasoning, content):
    prefix = None if thinking is None else tokenizer.apply_chat_template(HI, thinking=thinking, return_dict=False)
    message = tokenizer.parse_response(reply, prefix=prefix)
    assert (message.get("reasoning_content"), message["content"]) == (reasoning, content)


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        (argument('key="a"', "1"), {"a": "1"}),
        (argument('key="a" type="number"', "one"), {"a": "one"}),
        (argument('key="&amp;quot;&quot;" type="number"', "1e2"), {'&quot;"': 100.0}),
        (argument('key="a" type="array"', "[" * 5000 + "]" * 5000), {"a": "[" * 5000 + "]" * 5000}),
        ('<|open|>json type="object"<|sep|>{"a": <|close|>json<|sep|>', '{"a": '),
        ('<|open|>json type="object"<|sep|>{"a": 1}<|close|>json<|sep|>', {"a": 1}),
    ],
    ids=["untyped", "not JSON", "escaped key", "too deep", "broken json element", "json element"],
)
def test_arguments(tokenizer, body, arguments):
    [parsed] = tokenizer.parse_response(call(body))["tool_calls"]
    assert parsed["function"] == {"name": "f", "arguments": arguments}


@pytest.mark.parametrize("reply", [call("", attributes=""), call("").removesuffix("<|close|>call<|sep|>")])
def test_nameless_and_unfinished_calls_are_dropped(tokenizer, reply):
    assert tokenizer.parse_response(reply) == {"role": "assistant", "content": ""}


def test_continued_message_includes_its_beginning(tokenizer):
    begun = {"role": "assistant", "reasoning_content": "a", "content": "b"}
    prefix = tokenizer.apply_chat_template([*HI, begun], continue_final_message=True, return_dict=False)
    assert tokenizer.parse_response(f"c{RESPONDED}", prefix=prefix) == {**begun, "content": "bc"}


def test_batch_with_several_replies_for_each_prompt(processor):
    prompts = [processor.tokenizer.apply_chat_template(HI, thinking=on, return_dict=False) for on in (True, False)]
    messages = processor.parse_response(torch.tensor([[97], [98], [99], [100]]), prefix=prompts)
    assert [message["content"] for message in messages] == ["", "", "c", "d"]
    with pytest.raises(ValueError, match="3 replies"):
        processor.parse_response(["a", "b", "c"], prefix=prompts)


def test_marker_at_a_cut_in_long_text(tokenizer):
    reasoning = "想" * 24_995
    assert tokenizer.parse_response(f"{reasoning}{THOUGHT}{RESPOND}b")["reasoning_content"] == reasoning


def test_streaming_gives_whole_characters_and_no_markers(tokenizer):
    message = {**MESSAGE, "content": f"好的 {HOSTILE}"}
    prompt, reply = reply_ids(tokenizer, message)
    texts = {"reasoning": [], "content": []}
    streamer = tokenizer.reply_streamer(lambda channel, text: texts[channel].append(text))
    for _ in range(2):  # a streamer can be used again
        streamer.put(torch.tensor([prompt]))
        for index in reply:
            streamer.put(torch.tensor([index]))
        streamer.end()
    assert texts["reasoning"] == list(message["reasoning_content"]) * 2
    assert "".join(texts["content"]) == message["content"] * 2
    with pytest.raises(ValueError, match="one prompt at a time"):
        streamer.put(torch.tensor([prompt, prompt]))


def test_stock_parser_reads_our_template(tokenizer):
    prompt, reply = reply_ids(tokenizer, MESSAGE)
    parser = tokenizer.get_response_parser(prefix=prompt)
    parser.feed(tokenizer.decode(reply))
    assert parser.finalize()[0] == MESSAGE
