"""Tool loops, with the demo model taught to call one, and the prefixes that they share."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import agents
import openai
import pytest
import torch

from kimi_hf import ConversationCollator, KimiK3Processor
from kimi_hf.demo.pictures import MODEL_FOLDER
from tests.serving.servers import PICTURES, about, serving
from tests.training.samples import demo_model

pytestmark = pytest.mark.slow
PARAMETERS = {"type": "object", "properties": {"box": {"type": "integer"}}, "required": ["box"]}
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": PARAMETERS}}]
PREAMBLE = {"role": "system", "content": "You are one of eight agents."}
BOXES = {1: "red", 2: "blue"}


@agents.function_tool
def look(box: int):
    return BOXES[box]


# As openai-agents declares it. The other clients do the same, so the model has one prompt to learn.
LOOK = {"name": "look", "description": "", "parameters": look.params_json_schema, "strict": True}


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
    tools = [{"type": "function", "function": LOOK}]
    records = [{"tools": tools, "messages": episode(box, colour)} for box in BOXES for colour in BOXES.values()]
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
    with serving(folder, "--temperature", 0, "--max-new-tokens", 200) as server:
        yield server


def with_chat(server, stream, question):
    def ask():
        options = {"model": "toy", "messages": messages, "tools": [{"type": "function", "function": LOOK}]}
        if not stream:
            return server.client().chat.completions.create(**options).choices[0].message
        with server.client().chat.completions.stream(**options) as events:
            return events.get_final_completion().choices[0].message

    messages = [{"role": "user", "content": question}]
    while (message := ask()).tool_calls:
        (call,) = message.tool_calls
        colour = BOXES[json.loads(call.function.arguments)["box"]]
        messages += [message, {"role": "tool", "tool_call_id": call.id, "content": colour}]
    return message.reasoning_content, message.content


def with_responses(server, stream, question):
    def ask():
        options = {"model": "toy", "input": items, "tools": [{"type": "function", **LOOK}]}
        if not stream:
            return server.client().responses.create(**options)
        with server.client().responses.stream(**options) as events:
            return events.get_final_response()

    items = [{"role": "user", "content": question}]
    while (call := (response := ask()).output[-1]).type == "function_call":
        colour = BOXES[json.loads(call.arguments)["box"]]
        items += [*response.output, {"type": "function_call_output", "call_id": call.call_id, "output": colour}]
    return response.output[0].content[0].text, response.output_text


def with_messages(server, stream, question):
    def ask():
        tool = {key.replace("parameters", "input_schema"): value for key, value in LOOK.items()}
        options = {"model": "toy", "messages": messages, "tools": [tool], "max_tokens": 200}
        if not stream:
            return server.anthropic().messages.create(**options)
        with server.anthropic().messages.stream(**options) as events:
            return events.get_final_message()

    messages = [{"role": "user", "content": question}]
    while (message := ask()).stop_reason == "tool_use":
        call = message.content[-1]
        result = {"type": "tool_result", "tool_use_id": call.id, "content": BOXES[call.input["box"]]}
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    return message.content[0].thinking, message.content[1].text


def with_agents(server, stream, question):
    async def run():
        async with openai.AsyncOpenAI(base_url=server.url, api_key="none") as client:
            agents.set_default_openai_client(client, use_for_tracing=False)
            agent = agents.Agent("Looker", model="toy", tools=[look])
            if not stream:
                return await agents.Runner.run(agent, question)
            async for _ in (result := agents.Runner.run_streamed(agent, question)).stream_events():
                pass
            return result

    agents.set_tracing_disabled(True)  # it would send the conversation to OpenAI
    result = asyncio.run(run())
    return result.new_items[-2].raw_item.content[0].text, result.final_output


@pytest.mark.parametrize("loop", [with_chat, with_responses, with_messages, with_agents])
def test_each_clients_tool_loop_runs_to_its_end_whole_and_streamed(taught, loop):
    for stream, (box, colour) in zip((False, True), BOXES.items(), strict=True):
        assert loop(taught, stream, f"Open {box}") == (f"I see {colour}.", f"It is {colour}.")


def turns(server, picture):
    """Yields each turn's request and response."""
    messages = [PREAMBLE, *about(picture)]
    for index in range(10):
        choice = ("auto", "required", "none")[index % 3]
        request = {"messages": messages, "tools": TOOLS, "tool_choice": choice, "max_tokens": 6, "logprobs": True}
        yield request, (reply := server.chat(**request))
        messages = [*messages, *episode(index, f"{picture.colour} {index}")[1:], {"role": "user", "content": "More"}]
        messages[-2] = messages[-2] | {"content": reply.choices[0].message.content or "None"}


@torch.no_grad()
def test_eight_agents_at_once_read_only_what_is_new_and_get_a_fresh_runs_answers(taught):
    model = demo_model().from_pretrained(folder := taught.process.args[4])
    processor = KimiK3Processor.from_pretrained(folder)
    id_of = {processor.tokenizer._vocabulary.bytes_of(x): x for x in range(len(processor.tokenizer))}
    with ThreadPoolExecutor(8) as pool:
        conversations = list(pool.map(lambda picture: list(turns(taught, picture)), PICTURES[:8]))
    preamble = processor(messages=[PREAMBLE], tools=TOOLS, add_generation_prompt=False)["input_ids"].shape[1]
    assert sum(x[0][1].usage.prompt_tokens_details.cached_tokens < preamble for x in conversations) <= 2
    for conversation in conversations:
        before = 0
        for request, reply in conversation:
            options = {key: request[key] for key in ("messages", "tools")}
            assert reply.usage.prompt_tokens_details.cached_tokens >= before
            before = processor(**options, add_generation_prompt=False)["input_ids"].shape[1]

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
