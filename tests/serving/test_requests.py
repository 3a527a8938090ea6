"""What clients send and get, in every family, from a server whose logits the test chooses."""

import base64
import io
import json
import shutil
import socket
from dataclasses import replace

import pytest
import torch
from PIL import Image, ImageFile

from kimi_hf.cli import serve
from kimi_hf.cli.loading import open_requests
from kimi_hf.cli.main import main
from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.processing.text_replies import ARGUMENTS, CALL, CALLS, CALLS_END
from kimi_hf.serving import app
from tests.processing.relatives.folders import CLIP
from tests.serving.servers import ENDLESS, HELLO, JSON, PICTURES, about, giving, saying, serving_here

pytestmark = pytest.mark.slow
COMPLETE = "/v1/completions"
TOOL = {"type": "function", "function": {"name": "look"}}


def written(server, count=60, **fields):
    """The spellings of a completion's tokens."""
    status, reply = server.send({"prompt": "A", "max_tokens": count, "logprobs": 0, "seed": 1} | fields, COMPLETE)
    assert status == 200, reply
    return reply["choices"][0]["logprobs"]["tokens"]


def chances(of):
    """Logits with these probabilities for the ids from 33 on, each of which is one character of ASCII."""

    def logits_of(_, logits):
        logits = torch.full_like(logits, -torch.inf)
        logits[..., 33 : 33 + len(of)] = torch.tensor(of).log()
        return logits

    return giving(logits_of)


def test_a_request_with_no_temperature_samples_with_top_p_and_no_top_k(here):
    with chances([1 / 90] * 90 + [1e-9]):
        assert len(set(written(here["k3"], 110))) > 50
    with chances([0.5, 0.46, 0.04]):
        assert len(set(written(here["k3"], 70))) == 2


@pytest.mark.parametrize(
    ("fields", "kinds"),
    [
        ({"top_p": 1, "top_k": -1}, 3),
        ({"top_k": 2}, 2),
        ({"min_p": 0.9}, 1),
        ({"temperature": 0}, 1),
        ({"temperature": 0, "repetition_penalty": 3}, 3),
    ],
    ids=str,
)
def test_vllms_sampling_fields_are_honoured(here, fields, kinds):
    with chances([0.4, 0.33, 0.27]):
        assert len(set(written(here["k3"], 20, **fields))) == kinds


@pytest.mark.parametrize("settings", [{"do_sample": False}, {"top_k": 1}, {"temperature": 0.01}], ids=str)
def test_a_checkpoint_may_say_otherwise(models, tmp_path, settings):
    file = shutil.copytree(MODEL_FOLDER, tmp_path / "model") / "generation_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    with serving_here(models["k3"], open_requests(str(file.parent), "toy", 99, 0)) as server, chances([0.6, 0.4]):
        assert len(set(written(server, 20))) == 1
        assert len(set(written(server, 20, temperature=1, top_k=0))) == 2


def test_ignore_eos_writes_past_the_end(here, requests_of, family):
    with saying(requests_of[family].grammars.ends):
        assert len(written(here[family], 5)) == 1
        for form in ({"type": "text"}, {"type": "json_schema", "json_schema": {"schema": {"const": 1}}}):
            fields = {"max_tokens": 45, "ignore_eos": True, "response_format": form, "thinking": {"budget_tokens": 0}}
            reply = here[family].send({"messages": HELLO} | fields)[1]
            assert (reply["usage"]["completion_tokens"], reply["choices"][0]["finish_reason"]) == (45, "length")


def test_a_call_of_k25s_whose_closing_marker_is_missing_is_kept(here, requests_of):
    calls = "".join(f"{CALL}functions.look:{at}{ARGUMENTS}{{}}" for at in range(2))
    with saying(requests_of["k25"].tokenizer.encode(f"</think>{CALLS}{calls}{CALLS_END}[EOS]")):
        assert len(here["k25"].chat(HELLO, tools=[TOOL]).choices[0].message.tool_calls) == 2


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_finite_are_an_error(here, family, value):
    bodies = [{"temperature": 0}, {"temperature": 1}, {"echo": True, "logprobs": 1, "max_tokens": 0}]
    with giving(lambda _, logits: logits.index_fill(-1, torch.tensor(7), value)):
        for body in bodies:
            status, reply = here[family].send({"prompt": "A red circle"} | body, COMPLETE)
            assert (status, "NaN" in reply["error"]["message"]) == (500, True)
    assert len(written(here[family], 1)) == 1


@pytest.mark.parametrize(
    "fields",
    [
        {"reasoning_effort": "minimal"},
        {"reasoning_effort": "medium"},
        {"reasoning_effort": "xhigh"},
        {"thinking": {"type": "enabled", "effort": "low", "keep": "all"}, "reasoning_effort": "max"},
        {"enable_thinking": True, "preserve_thinking": True},
        {"enable_thinking": True, "chat_template_kwargs": {"enable_thinking": True, "preserve_thinking": False}},
        {"service_tier": "auto", "stream_options": {"include_obfuscation": False}, "parallel_tool_calls": False},
        {"min_tokens": 0, "skip_special_tokens": True, "stop_token_ids": [], "echo": False},
    ],
    ids=min,
)
def test_what_clients_send_by_habit_is_taken(here, family, fields):
    assert here[family].send({"messages": HELLO, "max_tokens": 1} | fields)[0] == 200


def prompt_of(requests, messages=HELLO, **fields):
    (job,) = requests.chat({"messages": messages} | fields)
    return requests.tokenizer.decode(job.work.inputs["input_ids"][0])


def test_an_effort_becomes_the_nearest(requests_of):
    for effort, nearest in {"minimal": "low", "medium": "high", "xhigh": "max"}.items():
        assert f"thinking_effort={nearest}`" in prompt_of(requests_of["k3"], reasoning_effort=effort)


def test_earlier_reasoning_is_read_under_each_name_and_dropped_only_if_asked(requests_of, family):
    def prompt(reasoning, **fields):
        return prompt_of(
            requests_of[family], [*HELLO, {"role": "assistant", "content": "Hi"} | reasoning, *HELLO], **fields
        )

    own = {"reasoning_content": "A greeting."}
    blocks = {"thinking_blocks": [{"type": "thinking", "thinking": "A greeting.", "signature": "x"}]}
    details = {"reasoning_details": [{"type": "reasoning.text", "text": "A greeting."}, {"data": "x"}]}
    assert prompt(own) == prompt(blocks) == prompt(details) == prompt(own | blocks | details) != prompt({})
    assert prompt(own, preserve_thinking=False) == prompt({})


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"thinking": {"keep": "none"}}, "thinking.keep"),
        ({"thinking": {"budget_token": 5}}, "thinking.budget_token"),
        ({"thinking": {"budget_tokens": -1}}, "budget_tokens"),
        ({"tools": [TOOL, TOOL]}, "2 functions named 'look'"),
        ({"tools": [TOOL], "messages": [{"role": "system", "tools": [TOOL]}, *HELLO]}, "2 functions named 'look'"),
        ({"tools": [TOOL | {"function": {"name": ""}}]}, "`name`"),
        ({"tools": [{"function": TOOL["function"]}]}, "`type`"),
        ({"tools": [TOOL | {"type": "bogus"}]}, "`type`"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_would_be_ignored_is_refused(here, family, fields, cause):
    status, reply = here[family].send({"messages": HELLO, "max_tokens": 1} | fields)
    assert status == 400
    assert cause in reply["error"]["message"]


def test_a_budget_ends_the_reasoning(here, family):
    with chances([1.0]), giving(lambda _, logits: logits.clamp_min(-50)):
        reply = here[family].chat(HELLO, max_tokens=40, extra_body={"thinking": {"budget_tokens": 5}})
    assert len(reply.choices[0].message.reasoning_content) == 5
    assert reply.choices[0].message.content


def test_a_stream_has_its_usage_in_the_last_choice_or_in_a_chunk_of_its_own(here, family):
    usage = here[family].chat(HELLO, max_tokens=2).usage
    *_, last = here[family].chat(HELLO, max_tokens=2, stream=True)
    assert (last.choices[0].usage["total_tokens"], last.usage) == (usage.total_tokens, None)
    *_, last = here[family].chat(HELLO, max_tokens=2, stream=True, stream_options={"include_usage": True})
    assert (last.usage.total_tokens, last.choices) == (usage.total_tokens, [])


@pytest.mark.parametrize("echo", [True, False])
def test_offsets_count_characters_from_the_prompts_start(here, requests_of, family, echo):
    prompt, rest, encode = "🦊 is red", " 天, and", requests_of[family].tokenizer.encode
    ids = encode(rest)
    with saying(ids):
        body = {"prompt": prompt, "max_tokens": len(ids), "logprobs": 0, "echo": echo}
        (choice,) = here[family].send(body, COMPLETE)[1]["choices"]
    assert choice["text"] == prompt * echo + rest
    for token, offset in zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True):
        assert (prompt + rest)[offset] in "🦊天" if "\ufffd" in token else (prompt + rest).startswith(token, offset)
    assert choice["logprobs"]["text_offset"][0] == (0 if echo else len(prompt))


def test_the_bytes_of_a_chats_tokens_join_to_its_text(here, requests_of, family):
    with saying(ids := requests_of[family].tokenizer.encode("🦊")):
        steps = here[family].chat(HELLO, max_tokens=len(ids), logprobs=True).choices[0].logprobs.content
    assert bytes(byte for step in steps for byte in step.bytes).decode() == "🦊"


def test_a_completions_text_holds_no_control_token(requests_of, family):
    tokenizer = requests_of[family].tokenizer
    (job,) = requests_of[family].completion({"prompt": (text := "<think><|open|><|tool_call_end|>")})
    assert tokenizer.added_tokens_decoder.keys().isdisjoint(ids := job.work.inputs["input_ids"][0].tolist())
    assert tokenizer.decode(ids) == text


def test_an_answer_that_never_leaves_think_comes_once(here, requests_of):
    ids = requests_of["k3"].tokenizer.encode("It is red.<|close|>response<|sep|><|end_of_msg|>")
    with saying(ids):
        deltas = [chunk.choices[0].delta for chunk in here["k3"].chat(HELLO, stream=True)]
        whole = here["k3"].chat(HELLO, stop="red").choices[0].message
    assert "".join(getattr(x, "reasoning_content", "") + (x.content or "") for x in deltas) == "It is red."
    assert (whole.content, hasattr(whole, "reasoning_content")) == ("It is ", False)


@pytest.mark.parametrize("family", ["k25", "dots"])
def test_a_picture_and_a_video_are_answered_together(here, family):
    url = {"url": f"data:video/mp4;base64,{base64.b64encode(CLIP.read_bytes()).decode()}"}
    messages = [*about(PICTURES[0]), {"role": "user", "content": [{"type": "video_url", "video_url": url}]}]
    assert here[family].chat(messages, max_tokens=1).usage.completion_tokens == 1


def test_half_an_emoji_is_answered(here, family):
    assert here[family].send({"messages": [{"role": "user", "content": "\ud83d"}], "max_tokens": 1})[0] == 200
    assert written(here[family], 1, prompt="\ud83d")


def test_a_prompt_that_is_too_long_says_so_as_agents_expect(models, requests_of, family):
    config = type(models[family].config).from_dict(models[family].config.to_dict())
    config.get_text_config().max_position_embeddings = 400
    with serving_here(models[family], replace(requests_of[family], config=config)) as server:
        chat = {"messages": [{"role": "user", "content": "# " * 400}]}
        for reply in (server.send(chat), *(server.send({"prompt": x}, COMPLETE) for x in ("# " * 400, [5] * 400))):
            assert (reply[0], reply[1]["error"]["code"]) == (400, "context_length_exceeded")
            assert "maximum context length is 400" in reply[1]["error"]["message"]


def test_a_huge_request_is_refused_before_it_is_encoded(requests_of, family, monkeypatch):
    def only_as_text(*arguments, **options):
        assert not options.get("tokenize", True)
        return render(*arguments, **options)

    requests, text = requests_of[family], "The quick brown fox. " * 1_400_000
    for encoder in (requests.encoder, requests.tokenizer):
        render = encoder.apply_chat_template
        monkeypatch.setattr(encoder, "apply_chat_template", only_as_text)
    monkeypatch.setattr(requests.tokenizer, "encode", None)
    limit = requests.config.get_text_config().max_position_embeddings
    for ask, body in (
        (requests.chat, {"messages": [{"role": "user", "content": text}]}),
        (requests.completion, {"prompt": text}),
    ):
        with pytest.raises(ValueError, match="maximum context length") as caught:
            ask(body)
        assert int(str(caught.value).split()[-2]) < limit + 30_000  # the tokens that were counted
    with pytest.raises(ValueError, match="JSON values"):
        requests.chat({"messages": HELLO * 200_000})


def requests_of_command(monkeypatch, *words):
    """What `kimi-hf serve` has made of its options when it comes to load the model."""

    def stop(_, __, requests, ___):
        raise SystemExit(requests)

    monkeypatch.setattr(serve, "load_engine", stop)
    with pytest.raises(SystemExit) as stopped:
        main(["serve", *map(str, words), "--port", "0"])
    return stopped.value.code


def test_the_servers_thinking_holds_where_a_request_does_not_say(requests_of, monkeypatch):
    requests, usual = requests_of_command(monkeypatch, MODEL_FOLDER, "--thinking", "off"), requests_of["k3"]
    assert prompt_of(requests) == prompt_of(usual, reasoning_effort="none")
    assert prompt_of(requests, enable_thinking=True) == prompt_of(usual)
    low = replace(usual, reasoning_effort="low")
    assert prompt_of(low, thinking={"type": "enabled"}) == prompt_of(usual, reasoning_effort="low")
    for fields in ({"thinking": {"effort": "high"}}, {"thinking_effort": "high"}, {"enable_thinking": False}):
        assert prompt_of(low, **fields) == prompt_of(usual, **fields)


def test_the_pixels_of_a_request_are_bounded_before_any_is_decoded(folders, family, monkeypatch):
    requests = requests_of_command(monkeypatch, folders[family])
    Image.new("1", (7000, 7000)).save(data := io.BytesIO(), "PNG")
    url = f"data:image/png;base64,{base64.b64encode(data.getvalue()).decode()}"
    monkeypatch.setattr(ImageFile.ImageFile, "load", None)
    with pytest.raises(ValueError, match="200,000,000 pixels"):
        requests.chat({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": url}] * 63}]})


def test_a_client_that_stops_reading_loses_its_place(models, requests_of, monkeypatch):
    monkeypatch.setattr(app, "READING_SECONDS", 0.5, raising=False)
    (listener := socket.create_server(("127.0.0.1", 0))).setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    requests = replace(requests_of["k3"], max_new_tokens=10**5)
    with serving_here(models["k3"], requests, listener) as server, server.connect() as connection:
        connection.request(
            "POST", "/v1/chat/completions", json.dumps(ENDLESS | {"logprobs": True, "top_logprobs": 20}), JSON
        )
        assert connection.getresponse().status == 200  # so it has its place
        server.wait_for_queue(0)
        assert server.chat(HELLO, max_tokens=1).choices
