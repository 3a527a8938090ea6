"""What a chat's client gets while the reply is written, and what the server makes of earlier and unfinished replies."""

import json
import random

import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from kimi_hf.processing.text_replies import ARGUMENTS, CALL, CALL_END, CALLS, CALLS_END
from kimi_hf.serving import app
from kimi_hf.serving.reasoning_memory import ReasoningMemory
from tests.serving.scripted import END, THOUGHT, k3_reply, scripted
from tests.serving.servers import HELLO

TOOLS = [{"type": "function", "function": {"name": "write"}}]
ARGUMENTS_OF_A_FILE = {
    "path": 'a "b".py',
    "lines": 2,
    "text": "🦊\\\n\tcall argument",
    "edits": [{"old": 'x"\\', "new": "y"}],
}


def streamed_calls(pieces):
    calls = []
    for channel, text in pieces:
        if channel == "call":
            calls.append([text, ""])
        elif channel == "arguments":
            calls[-1][1] += text
    return calls


def read(requests, ids):
    (job,) = requests.chat({"messages": HELLO})
    pieces = [piece for token in ids for piece in job.reply.add(token)]
    last, message = job.reply.end()
    return streamed_calls(pieces + last), [call["function"] for call in message.get("tool_calls", ())]


def as_object(text):
    try:
        return json.loads(text)
    except ValueError:
        return None


def test_a_call_that_is_cut_or_damaged_streams_as_json_only_if_it_is_whole_and_then_as_the_message_has_it(requests_of):
    requests, generator = requests_of["k3"], random.Random(0)
    ids = requests.tokenizer.encode(k3_reply(calls=[("write", ARGUMENTS_OF_A_FILE), ("write", {})]))
    assert [as_object(text) for _, text in read(requests, ids)[0]] == [ARGUMENTS_OF_A_FILE, {}]
    for at in generator.sample(range(len(ids)), 70):
        for damaged in (ids[:at], ids[:at] + ids[-1:], ids[:at] + ids[at + 1 :]):
            streamed, whole = read(requests, damaged)
            assert len(streamed) - len(whole) in (0, 1)
            for (name, text), call in zip(streamed, [*whole, None], strict=False):
                if call is None or isinstance(call["arguments"], str):
                    assert as_object(text) is None
                elif not isinstance(call["arguments"].get("edits"), str):
                    assert (name, as_object(text)) == (call["name"], call["arguments"])


@pytest.mark.parametrize(("body", "value"), [('["a\nb"]', {"x": ["a\nb"]}), ('[1], "y": 2', None)])
def test_a_streamed_array_is_strict_json_and_adds_no_argument(requests_of, body, value):
    reply = k3_reply(calls=[("write", {"x": []})]).replace("[]", body)
    ((_, text),), _ = read(requests_of["k3"], requests_of["k3"].tokenizer.encode(reply))
    assert as_object(text) == value


@pytest.mark.slow
class TestOverHttp:
    @pytest.mark.parametrize("family", ["k3", "k25"])
    def test_a_calls_name_and_arguments_come_before_its_end(self, requests_of, family):
        arguments = {"text": "first line, SECOND"}
        k25 = f"</think>{CALLS}{CALL}functions.write:0{ARGUMENTS}{json.dumps(arguments)}{CALL_END}{CALLS_END}[EOS]"
        start, rest = (k3_reply(calls=[("write", arguments)]) if family == "k3" else k25).split("SECOND")
        with (
            scripted(requests_of[family]) as server,
            server.client().chat.completions.stream(model="toy", messages=HELLO, tools=TOOLS) as stream,
        ):
            server.engine.write(job := server.engine.jobs.get(), start)
            early = next(x for x in stream if "first line" in getattr(x, "arguments", ""))
            assert early.name == "write"
            server.engine.end(job, f"SECOND{rest}")
            (choice,) = stream.get_final_completion().choices
        (call,) = choice.message.tool_calls
        assert (json.loads(call.function.arguments), choice.finish_reason) == (arguments, "tool_calls")

    def test_a_waiting_stream_gets_empty_chunks_and_no_role(self, stage, monkeypatch):
        monkeypatch.setattr(app, "SILENT_SECONDS", 0.01)
        with stage.events({"messages": HELLO}) as events:
            for _ in range(2):
                assert ChatCompletionChunk.model_validate(next(events)).choices[0].delta.to_dict() == {}
            stage.engine.end(stage.engine.jobs.get(), k3_reply(content="Hi"))
            deltas = [delta for event in events if (delta := event["choices"][0]["delta"])]
        assert deltas[0]["role"] == "assistant"
        assert "".join(delta.get("content", "") for delta in deltas) == "Hi"

    def test_choices_run_together_and_count_their_prompt_once(self, stage):
        with stage.events({"messages": HELLO, "n": 3, "seed": 7, "stream_options": {"include_usage": True}}) as events:
            jobs = [stage.engine.jobs.get() for _ in range(3)]
            for index in (2, 0, 1):
                stage.engine.end(jobs[index], k3_reply(content=str(index)))
            *chunks, last = events
        texts = {x["index"]: text for chunk in chunks for x in chunk["choices"] if (text := x["delta"].get("content"))}
        assert texts == {0: "0", 1: "1", 2: "2"}
        assert (jobs[0].work.seed, len({job.work.seed for job in jobs})) == (7, 3)
        encode = stage.engine.tokenizer.encode
        assert last["usage"]["prompt_tokens"] == jobs[0].prompt_tokens
        assert last["usage"]["completion_tokens"] == 3 * len(encode(k3_reply(content="0")))
        assert last["usage"]["completion_tokens_details"]["reasoning_tokens"] == 3 * len(
            encode("Hm.<|close|>think<|sep|>")
        )

    @pytest.mark.parametrize("calls", [[], [("write", {"text": "x"})]], ids=["text", "call"])
    def test_dropped_reasoning_is_restored_for_its_own_conversation_and_caller(self, stage, calls):
        def is_restored(earlier, message, **fields):
            assert stage.send({"messages": [*earlier, message, *HELLO]} | fields)[0] == 200
            return "My own thought" in stage.engine.prompt

        stage.engine.script = k3_reply("My own thought", "Hi", calls)
        message = ChatCompletion.model_validate(stage.send({"messages": HELLO})[1]).choices[0].message.to_dict()
        stage.engine.script, other = k3_reply(), [{"role": "user", "content": "Other"}]
        del message["reasoning_content"]
        assert is_restored(HELLO, message)
        as_text = [{"type": "text", "text": f"Hi\nCalling tools: {message.get('tool_calls')}"}]
        assert is_restored(HELLO, {"role": "assistant", "content": as_text})
        assert is_restored(other, message) == bool(calls)  # a call's id is enough
        assert not is_restored(HELLO, {"role": "assistant", "content": "Bye"})
        assert not is_restored(HELLO, message | {"reasoning_content": "Another"})
        assert not is_restored(HELLO, message, cache_salt="theirs")
        assert not is_restored(HELLO, message, preserve_thinking=False)

    @pytest.mark.parametrize("stream", [False, True])
    def test_a_partial_reply_is_continued_and_not_repeated(self, stage, stream):
        def ask(script, **begun):
            stage.engine.script, messages = script, [*HELLO, {"role": "assistant", "partial": True} | begun]
            if stream:
                given = [chunk.choices[0].delta for chunk in stage.chat(messages, stream=True)]
            else:
                given = [stage.chat(messages).choices[0].message]
            return ["".join(getattr(x, key, None) or "" for x in given) for key in ("reasoning_content", "content")]

        assert ask(f" sir<|close|>response<|sep|>{END}", reasoning_content="Be kind.", content="Dear") == ["", " sir"]
        assert stage.engine.prompt.endswith(f"Be kind.{THOUGHT}Dear")
        assert ask(k3_reply(" kind.", "Hi"), reasoning_content="Be") == [" kind.", "Hi"]
        assert stage.engine.prompt.endswith("<|open|>think<|sep|>Be")


@pytest.mark.parametrize("key", ["content", "reasoning_content"])
def test_every_family_continues_a_partial_reply(requests_of, family, key):
    requests, begun = requests_of[family], {"role": "assistant", "content": "", "partial": True}
    (job,) = requests.chat({"messages": [*HELLO, begun | {key: "Well, it is a"}]})
    assert requests.tokenizer.decode(job.work.inputs["input_ids"][0]).endswith("Well, it is a")
    for token in requests.tokenizer.encode("Z", add_special_tokens=False):
        job.reply.add(token)
    assert job.reply.end()[1][key] == "Z"


@pytest.mark.parametrize(("family", "effort"), [("k3", "none"), ("k3", "max"), ("k25", "max")])
def test_an_empty_partial_message_starts_the_reply_as_usual(requests_of, family, effort):
    def prompt(messages):
        (job,) = requests_of[family].chat({"messages": messages, "reasoning_effort": effort})
        return job.work.inputs["input_ids"].tolist()

    assert prompt([*HELLO, {"role": "assistant", "content": "", "partial": True}]) == prompt(HELLO)


def test_the_memory_of_reasoning_is_bounded_and_keeps_what_is_in_use():
    def has(index):
        messages = [{"role": "user", "content": str(index)}, {"role": "assistant", "content": "Hi"}]
        return "reasoning_content" in memory.restore(messages, "")[0][1]

    memory = ReasoningMemory(5000)
    for index in range(20):
        _, history = memory.restore([{"role": "user", "content": str(index)}], "")
        memory.remember(history, {"content": "Hi", "reasoning_content": "x" * 1000})
        assert has(0)
    assert list(filter(has, range(20))) == [0, 18, 19]
