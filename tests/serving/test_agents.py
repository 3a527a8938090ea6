"""Tool loops, with the demo model taught to call one, and the prefixes that they share."""

import json

import pytest
import torch

from kimi_hf import ConversationCollator, KimiK3Processor
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.serving.servers import PICTURES, about, serving
from tests.training.samples import demo_model

pytestmark = pytest.mark.slow
PARAMETERS = {"type": "object", "properties": {"box": {"type": "integer"}}, "required": ["box"]}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": PARAMETERS}}]
BOXES = {1: "red", 2: "blue"}


def episode(box, colour):
    call = {"type": "function", "function": {"name": "look", "arguments": {"box": box}}}
    return [
        {"role": "user", "content": f"Open {box}"},
        {"role": "assistant", "reasoning_content": "I look.", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": colour},
        {"role": "assistant", "reasoning_content": f"I see {colour}.", "content": f"It is {colour}."},
    ]


@pytest.fixture(scope="module")
def taught(tmp_path_factory):
    torch.manual_seed(0)
    model, processor = demo_model().train(), KimiK3Processor.from_pretrained(MODEL_FOLDER)
    records = [{"tools": TOOLS, "messages": episode(box, colour)} for box in BOXES for colour in BOXES.values()]
    batch = ConversationCollator(processor)(records)
    optimizer = torch.optim.Adam([x for x in model.parameters() if x.requires_grad], 3e-3, (0.8, 0.9))
    for _ in range(200):
        (loss := model(**batch).loss).backward()
        if loss < 0.004:
            break
        optimizer.step()
        optimizer.zero_grad()
    for part in (model, processor):
        part.save_pretrained(folder := tmp_path_factory.getbasetemp() / "taught")
    with serving(folder) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_runs_to_its_end(taught, stream):
    def ask(messages):
        if not stream:
            return taught.chat(messages, tools=TOOLS, max_tokens=200).choices[0]
        options = {"model": "toy", "tools": TOOLS, "temperature": 0, "max_tokens": 200}
        with taught.client().chat.completions.stream(messages=messages, **options) as events:
            return events.get_final_completion().choices[0]

    for box, colour in BOXES.items():
        first = ask(messages := episode(box, colour)[:1])
        (call,) = first.message.tool_calls
        assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", "I look.")
        assert (call.function.name, json.loads(call.function.arguments)) == ("look", {"box": box})
        last = ask([*messages, first.message, {"role": "tool", "tool_call_id": call.id, "content": colour}])
        assert (last.finish_reason, last.message.content) == ("stop", f"It is {colour}.")


def turns(server, picture):
    """Yields each turn's request and response."""
    messages = about(picture)
    for index in range(10):
        choice = ("auto", "required", "none")[index % 3]
        request = {"messages": messages, "tools": TOOLS, "tool_choice": choice, "max_tokens": 6, "logprobs": True}
        yield request, (reply := server.chat(**request))
        messages = [*messages, *episode(index, f"{picture.colour} {index}")[1:], {"role": "user", "content": "More"}]
        messages[-2] = messages[-2] | {"content": reply.choices[0].message.content or "None"}


@torch.no_grad()
def test_two_agents_that_take_turns_read_only_what_is_new_and_get_a_fresh_runs_answers(taught):
    model = demo_model().from_pretrained(folder := taught.process.args[4])
    processor, before = KimiK3Processor.from_pretrained(folder), [None, None]
    id_of = {processor.tokenizer._vocabulary.bytes_of(x): x for x in range(len(processor.tokenizer))}
    for pair in zip(turns(taught, PICTURES[0]), turns(taught, PICTURES[1]), strict=True):
        for client, (request, reply) in enumerate(pair):
            options = {key: request[key] for key in ("messages", "tools")}
            if before[client] is not None:
                assert reply.usage.prompt_tokens_details.cached_tokens >= before[client]
            before[client] = processor(**options, add_generation_prompt=False)["input_ids"].shape[1]

            inputs = processor(**options, tool_choice=request["tool_choice"])
            steps = reply.choices[0].logprobs.content
            assert len(steps) == reply.usage.completion_tokens > 1
            ids = torch.tensor([[id_of[bytes(step.bytes)] for step in steps]])
            inputs["input_ids"] = torch.cat([inputs["input_ids"], ids], 1)[:, :-1]
            fresh = model(**dict(inputs, attention_mask=None), logits_to_keep=len(steps)).logits[0].log_softmax(-1)
            assert [step.logprob for step in steps] == pytest.approx(
                fresh.gather(1, ids.T).flatten().tolist(), abs=1e-3
            )
            if request["tool_choice"] == "auto":  # otherwise a grammar may forbid the likeliest
                assert torch.equal(fresh.argmax(-1), ids[0])
