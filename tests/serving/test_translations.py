"""The Responses and Messages APIs give the prompt and the reply of a chat, in their clients' own types."""

import json
import random

import anthropic
import openai
import pytest
from anthropic.types import Message, ModelInfo, RawMessageStreamEvent
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from kimi_hf.serving import app
from tests.serving.scripted import k3_reply
from tests.serving.servers import HELLO, PICTURES, about

pytestmark = pytest.mark.slow
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
EVENTS = {RESPONSES: TypeAdapter(ResponseStreamEvent), MESSAGES: TypeAdapter(RawMessageStreamEvent)}
ASKING = {RESPONSES: {"input": "Hello"}, MESSAGES: {"messages": HELLO, "max_tokens": 500}}
SCHEMA = {"type": "object", "properties": {"box": {"type": "integer"}}}
CALLS = [("look", {"box": 1}), ("look", {"box": 2, "notes": ["a\n"]})]
REPLY = k3_reply("I look.", "One moment.", CALLS)
IMAGE = about(PICTURES[0])[0]["content"][0]
URL = IMAGE["image_url"]["url"]

CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [IMAGE, {"type": "text", "text": "Open it"}]},
        {
            "role": "assistant",
            "reasoning_content": "I look.",
            "content": "Wait.",
            "tool_calls": [{"id": x, "function": {"name": "look", "arguments": {"box": len(x)}}} for x in ("a", "bb")],
        },
        {"role": "tool", "tool_call_id": "a", "content": "red"},
        {"role": "tool", "tool_call_id": "bb", "content": [IMAGE]},
        {"role": "user", "content": "And?"},
    ],
    "tools": [{"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "look"}},
    "parallel_tool_calls": False,
    "reasoning_effort": "low",
    "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
    "max_tokens": 77,
}
_INPUT_IMAGE = {"type": "input_image", "image_url": URL, "detail": "auto"}
_BLOCK_IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": URL.split(",")[1]}}
TRANSLATED = {
    RESPONSES: {
        "instructions": "Be brief.",
        "input": [
            {"role": "user", "content": [_INPUT_IMAGE, {"type": "input_text", "text": "Open it"}]},
            {
                "type": "reasoning",
                "id": "rs",
                "summary": [],
                "content": [{"type": "reasoning_text", "text": "I look."}],
            },
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "function_call", "call_id": "a", "name": "look", "arguments": '{"box": 1}'},
            {"type": "function_call", "call_id": "bb", "name": "look", "arguments": '{"box": 2}'},
            {"type": "function_call_output", "call_id": "bb", "output": [_INPUT_IMAGE]},
            {"type": "function_call_output", "call_id": "a", "output": "red"},
            {"role": "user", "content": "And?"},
        ],
        "tools": [{"type": "function", "name": "look", "description": "Looks.", "parameters": SCHEMA}],
        "tool_choice": {"type": "function", "name": "look"},
        "parallel_tool_calls": False,
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"format": {"type": "json_schema", "name": "box", "schema": SCHEMA}},
        "include": ["reasoning.encrypted_content"],
        "max_output_tokens": 77,
    },
    MESSAGES: {
        "system": [{"type": "text", "text": x} for x in ("x-anthropic-billing-header: cch=1f", "Be brief.")],
        "messages": [
            {"role": "user", "content": [_BLOCK_IMAGE, {"type": "text", "text": "Open it", "cache_control": {}}]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "I look.", "signature": "x"},
                    {"type": "text", "text": "Wait."},
                    *({"type": "tool_use", "id": x, "name": "look", "input": {"box": len(x)}} for x in ("a", "bb")),
                ],
            },
            {
                "role": "user",
                "content": [
                    {"type": "tool_result", "tool_use_id": "bb", "content": [_BLOCK_IMAGE]},
                    {"type": "tool_result", "tool_use_id": "a", "content": "red"},
                    {"type": "text", "text": "And?"},
                ],
            },
        ],
        "tools": [{"name": "look", "description": "Looks.", "input_schema": SCHEMA}],
        "tool_choice": {"type": "tool", "name": "look", "disable_parallel_tool_use": True},
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "low", "format": {"type": "json_schema", "schema": SCHEMA}},
        "max_tokens": 77,
    },
}


@pytest.fixture(params=[RESPONSES, MESSAGES])
def path(request):
    return request.param


def test_a_request_gives_the_work_and_the_count_of_the_same_chat(stage, path):
    def work():
        given = stage.engine.last.work
        return stage.engine.prompt, given.inputs["pixel_values"].tolist(), given.grammar, given.max_new_tokens

    stage.engine.script = REPLY
    count, expected = stage.send(CHAT)[1]["usage"]["prompt_tokens"], work()
    assert stage.send(TRANSLATED[path], path)[0] == 200
    assert work() == expected
    stage.engine.last = None
    counter = (
        stage.client().responses.input_tokens.count if path == RESPONSES else stage.anthropic().messages.count_tokens
    )
    assert (
        counter(model="toy", **{"messages": []} if path == MESSAGES else {}, extra_body=TRANSLATED[path]).input_tokens
        == count
    )
    assert stage.engine.last is None


def test_a_response_is_the_same_whole_and_streamed(stage):
    stage.engine.script = REPLY
    with stage.client().responses.stream(model="toy", input="Hello") as stream:
        streamed = stream.get_final_response()
    for response in (streamed, Response.model_validate(stage.send(ASKING[RESPONSES], RESPONSES)[1])):
        reasoning, _, *calls = response.output
        assert (reasoning.content[0].text, response.output_text) == ("I look.", "One moment.")
        assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
        assert (response.status, response.usage.input_tokens_details.cached_tokens) == ("completed", 2)
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


def test_a_message_is_the_same_whole_and_streamed(stage):
    stage.engine.script = REPLY
    with stage.anthropic().messages.stream(model="toy", **ASKING[MESSAGES]) as stream:
        streamed = stream.get_final_message()
    for message in (streamed, Message.model_validate(stage.send(ASKING[MESSAGES], MESSAGES)[1])):
        thinking, text, *calls = message.content
        assert (thinking.thinking, text.text, message.stop_reason) == ("I look.", "One moment.", "tool_use")
        assert [(call.name, call.input) for call in calls] == CALLS
        assert (message.usage.input_tokens + 2, message.usage.cache_read_input_tokens) == (
            stage.engine.last.prompt_tokens,
            2,
        )
    assert [ModelInfo.model_validate(x.to_dict()).id for x in stage.anthropic().models.list()] == ["toy"]


def test_every_event_is_of_its_clients_types_and_a_silence_has_empty_ones(stage, path, monkeypatch):
    monkeypatch.setattr(app, "SILENT_SECONDS", 0.01)
    start, rest = REPLY.split("notes")
    with stage.events(ASKING[path], path) as events:
        seen = [next(events) for _ in range(3)]
        assert seen[-1]["type"] in ("ping", "response.in_progress")
        stage.engine.write(job := stage.engine.jobs.get(), start)
        while seen[-1].get("delta") not in ("", {"type": "input_json_delta", "partial_json": ""}):
            seen.append(next(events))
        stage.engine.end(job, f"notes{rest}")
        seen += events
    kinds = [EVENTS[path].validate_python(event).type for event in seen if event["type"] != "ping"]
    assert kinds[-1] in ("response.completed", "message_stop")
    assert kinds.count("response.output_item.done") + kinds.count("content_block_stop") == 4


def test_a_call_that_is_cut_short_is_never_given_as_done(stage):
    stage.engine.script = REPLY.split("notes")[0]
    with stage.events(ASKING[RESPONSES], RESPONSES) as events:
        *others, last = events
    assert [x["arguments"] for x in others if x["type"] == "response.function_call_arguments.done"] == ['{"box": 1}']
    assert (last["type"], len(last["response"]["output"])) == ("response.incomplete", 3)
    message = stage.anthropic().messages.create(model="toy", **ASKING[MESSAGES])
    assert (message.stop_reason, [x.input for x in message.content[2:]]) == ("max_tokens", [{"box": 1}])


def test_a_damaged_call_never_passes_for_an_input(stage):
    stage.engine.script = REPLY.replace(' key="notes"', "")
    assert [*stage.anthropic().messages.create(model="toy", **ASKING[MESSAGES]).content[-1].input] == ["invalid_json"]
    with pytest.raises(anthropic.APIStatusError, match="not a JSON object"):
        list(stage.anthropic().messages.create(model="toy", **ASKING[MESSAGES], stream=True))


def test_a_document_keeps_its_title_and_context_and_stands_apart_from_the_question(stage):
    document = {"type": "document", "title": "Lease", "context": "Void", "source": {"type": "text", "data": "Rent"}}
    stage.engine.script, content = k3_reply(), [document, {"type": "text", "text": "Why?"}]
    assert stage.send({"messages": [{"role": "user", "content": content}]}, "/v1/messages")[0] == 200
    assert "Lease\n\nVoid\n\nRent\n\nWhy?" in stage.engine.prompt


def test_a_namespaces_function_is_called_by_its_own_name(stage):
    tools = [{"type": "namespace", "name": "boxes", "description": "", "tools": TRANSLATED[RESPONSES]["tools"]}]
    stage.engine.script = k3_reply(calls=[("boxes__look", {})])
    call = stage.client().responses.create(model="toy", input=HELLO, tools=tools).output[-1]
    assert (call.namespace, call.name) == ("boxes", "look")
    stage.client().responses.create(model="toy", input=[*HELLO, call, *HELLO], tools=tools)
    assert stage.engine.prompt.count("boxes__look") == 2


def test_a_last_message_of_the_assistants_is_continued_up_to_a_stop(stage):
    stage.engine.script, messages = " sir, hello", [*HELLO, {"role": "assistant", "content": "Dear"}]
    message = stage.anthropic().messages.create(model="toy", messages=messages, max_tokens=50, stop_sequences=[", h"])
    assert ([x.text for x in message.content], message.stop_reason, message.stop_sequence) == (
        [" sir"],
        "stop_sequence",
        ", h",
    )
    assert stage.engine.prompt.endswith("Dear")


def test_a_failure_in_a_stream_is_an_error_of_its_api(stage, path):
    with stage.events(ASKING[path], path) as events:
        stage.engine.jobs.get().emit(RuntimeError("Out of memory"))
        *_, last = events
    error = last["error"] if path == MESSAGES else EVENTS[path].validate_python(last).response.error.to_dict()
    assert (error["message"], error.get("type") or error["code"]) in [
        ("Out of memory", x) for x in ("api_error", "server_error")
    ]


def mutations(value, others=(None, 7, "x", [], [7], {}, {"type": []})):
    """Yields copies with one value replaced."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for changed in (*others, *mutations(value[key])):
            (copy := value.copy())[key] = changed
            yield copy


def test_a_body_of_the_wrong_shape_is_the_clients_error(stage, path):
    stage.engine.script = k3_reply()
    for body in random.Random(0).sample(list(mutations(TRANSLATED[path])), 60):
        status, reply = stage.send(body, path)
        assert status == 200 or (status == 400 and "' object " not in reply["error"]["message"]), reply


def with_block(block):
    return {"messages": [{"role": "user", "content": [block]}]}


def test_what_cannot_be_done_is_refused_by_the_apis_own_name_for_it(stage, tmp_path):
    PICTURES[0].image.save(file := tmp_path / "private.png")
    for fields, cause in [
        ({"previous_response_id": "resp_1"}, "keeps none"),
        ({"input": [{"type": "item_reference", "id": "x"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_id": "x"}]}]}, "input_file"),
        ({"input": [{"role": "user", "content": [_INPUT_IMAGE | {"image_url": str(file)}]}]}, "URL"),
        ({"input": [{"role": "user", "content": [_INPUT_IMAGE] * 65}]}, "`input` has 65 images"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"max_output_tokens": 0}, "`max_output_tokens`"),
        ({"n": 2}, "`n`"),
    ]:
        with pytest.raises(openai.BadRequestError, match=cause):
            stage.client().responses.create(model="toy", input="Hello", extra_body=fields)
    for fields, cause in [
        (with_block({"type": "image", "source": {"type": "url", "url": str(file)}}), "URL"),
        (with_block({"type": "document", "source": {"type": "base64", "data": ""}}), "document"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ({"stop_sequences": [1]}, "`stop_sequences`"),
        ({"messages": "Hello"}, "`messages`"),
        ({"mcp_servers": [{}]}, "`mcp_servers`"),
    ]:
        with pytest.raises(anthropic.BadRequestError, match=cause) as caught:
            stage.anthropic().messages.create(model="toy", **ASKING[MESSAGES], extra_body=fields)
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
    assert stage.engine.last is None
