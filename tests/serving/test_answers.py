"""What the `openai` client gets from a real server."""

import json
import shutil

import pytest
import torch
from transformers import AutoProcessor, pipeline

from kimi_hf.demo.pictures import MODEL_FOLDER
from kimi_hf.processing.text_replies import ARGUMENTS, CALL, CALL_END, CALLS, CALLS_END, THINK_END
from tests.processing.relatives.folders import write_whole
from tests.serving.servers import HELLO, PICTURES, about, described, serving
from tests.support import release_folder, tiny_model

pytestmark = pytest.mark.slow
SCHEMA = {
    "type": "object",
    "properties": {"colour": {"enum": ["红", "blue"]}, "round": {"type": "boolean"}},
    "required": ["colour", "round"],
    "additionalProperties": False,
}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "shape", "schema": SCHEMA}}
PAINT = {"colour": {"type": "string", "enum": ["red", 'a "b"']}, "wet": {"type": "boolean"}}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "paint", "parameters": SCHEMA | {"properties": PAINT, "required": [*PAINT]}},
    },
    {"type": "function", "function": {"name": "note", "parameters": SCHEMA}},
]


@pytest.fixture(scope="module")
def pipe():
    return pipeline("image-text-to-text", model=str(MODEL_FOLDER), device="cpu")


def joined(chunks, key):
    return "".join(getattr(choice.delta, key, None) or "" for chunk in chunks for choice in chunk.choices)


@pytest.mark.parametrize("effort", ["max", "none"])
def test_the_pipelines_answers_whole_and_streamed(server, pipe, effort):
    for picture in PICTURES[:3]:
        (result,) = pipe(text=about(picture), thinking=effort != "none", max_new_tokens=40, do_sample=False)
        expected = result["generated_text"][-1]
        assert expected["content"] == described(picture)
        whole = server.chat(about(picture), reasoning_effort=effort)
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        chunks = list(server.chat(about(picture), reasoning_effort=effort, **streaming))
        for key in ("content", "reasoning_content"):
            assert getattr(whole.choices[0].message, key, "") == joined(chunks, key) == expected.get(key, "")
        assert whole.choices[0].finish_reason == chunks[-2].choices[0].finish_reason == "stop"
        assert chunks[-1].usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens
    assert [model.id for model in server.client().models.list()] == ["toy"]


def test_a_stop_ends_the_answer_but_not_the_reasoning(server):
    picture = PICTURES[0]
    (choice,) = server.chat(about(picture), stop=[picture.shape[1:], f"{picture.colour}!"]).choices
    assert (choice.message.content, choice.finish_reason) == (f"A {picture.colour} {picture.shape[0]}", "stop")
    assert picture.shape in choice.message.reasoning_content
    cut = server.chat(about(picture), max_completion_tokens=3)
    assert (cut.choices[0].finish_reason, cut.usage.completion_tokens) == ("length", 3)


def test_a_seed_repeats_a_sample(server):
    options = {"model": "toy", "prompt": "A", "temperature": 2, "max_tokens": 12}
    texts = [server.client().completions.create(**options, seed=seed).choices[0].text for seed in (1, 2, 1)]
    assert texts[0] == texts[2] != texts[1]


def test_log_probabilities_are_the_models(server, pipe):
    ids = pipe.processor.tokenizer.encode(text := "A red <|end_of_msg|> circle.", split_special_tokens=True)
    expected = pipe.model(torch.tensor([ids])).logits[0].float().log_softmax(-1)
    options = {"echo": True, "logprobs": 2, "max_tokens": 1, "temperature": 0}
    (choice,) = server.client().completions.create(model="toy", prompt=text, **options).choices
    wanted = [*expected[range(len(ids) - 1), ids[1:]].tolist(), expected[-1].max().item()]
    assert choice.text.startswith(text)
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(wanted, rel=0.03, abs=0.1)  # in bfloat16

    reply = server.chat(about(PICTURES[0]), logprobs=True, top_logprobs=3)
    assert len(entries := reply.choices[0].logprobs.content) == reply.usage.completion_tokens
    assert all(x.logprob == x.top_logprobs[0].logprob > x.top_logprobs[2].logprob for x in entries)


def test_a_schema_holds_after_the_reasoning(server):
    (choice,) = server.chat(about(PICTURES[0]), response_format=AS_JSON, max_tokens=400).choices
    answer = json.loads(choice.message.content)
    assert (answer["colour"] in ("红", "blue"), type(answer["round"]), choice.finish_reason) == (True, bool, "stop")
    assert choice.message.reasoning_content
    assert "{" not in choice.message.reasoning_content


@pytest.mark.parametrize(("name", "keys"), [("paint", {*PAINT}), ("note", {"colour", "round"})])
def test_a_model_that_never_saw_a_tool_calls_the_one_that_is_demanded(server, name, keys):
    options = {"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": name}}, "max_tokens": 400}
    call = server.chat(HELLO, reasoning_effort="none", **options).choices[0].message.tool_calls[0]
    assert (call.function.name, json.loads(call.function.arguments).keys()) == (name, keys)


@pytest.mark.parametrize("family", ["k25", "dots"])
def test_the_relatives_are_served(family, tmp_path):
    pipe = pipeline("image-text-to-text", model=str(folder := write_whole(family, tmp_path)), device="cpu")
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = AutoProcessor.from_pretrained(folder).apply_chat_template(about(PICTURES[0]), **options)
    expected = pipe.model.generate(**inputs, max_new_tokens=5, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    with serving(folder) as server:
        for _ in range(2):
            reply = server.chat(about(PICTURES[0]), max_tokens=5, logprobs=True)
            tokens = [entry.token for entry in reply.choices[0].logprobs.content]
            assert tokens == [pipe.processor.tokenizer.decode([token]) for token in expected.tolist()]
        assert (reply.usage.prompt_tokens_details.cached_tokens > 0) == (family == "k25")  # a window cannot go back


def test_k25_is_held_to_its_own_form_of_a_call(requests_of):
    requests = requests_of["k25"]
    (job,) = requests.chat({"messages": HELLO, "tools": TOOLS, "tool_choice": "required"})
    constraint, tokenizer = requests.grammars.start(job.work.grammar), requests.tokenizer
    arguments = '{"colour": "red", "wet": true}'
    text = f"Hm{THINK_END}{CALLS}{CALL}functions.paint:0{ARGUMENTS}{arguments}{CALL_END}{CALLS_END}"
    for token in tokenizer.encode(text, add_special_tokens=False):
        allowed = constraint.mask(torch.zeros(1, len(tokenizer)))[0].isfinite()
        assert allowed[token]
        assert not allowed[tokenizer.eos_token_id]
        constraint.add(token)
        job.reply.add(token)
    assert job.reply.end()[1]["tool_calls"][0]["function"] == {"name": "paint", "arguments": arguments}


def test_moonshots_requests_give_their_prompt_tokens_whole_and_streamed(tmp_path):
    release = release_folder()
    tiny_model(vision=False, vocab_size=163840, max_position_embeddings=2**20).save_pretrained(tmp_path)
    for name in ("tiktoken.model", "tokenizer_config.json"):
        shutil.copy(release / name, tmp_path)
    cases = (release / "vendor_verifier_cases.jsonl").read_bytes().splitlines()
    assert len(cases) == 44
    with serving(tmp_path, "--max-new-tokens", 1) as server:
        for case in map(json.loads, cases):
            status, reply = server.send(case["request"])
            assert (status, reply.get("usage", {}).get("prompt_tokens")) == (200, case["expected_prompt_tokens"]), reply
            *_, last = server.client().chat.completions.create(
                model="toy", messages=[], stream=True, extra_body=case["request"]
            )
            assert last.choices[0].usage["prompt_tokens"] == case["expected_prompt_tokens"]
