"""The stock pipelines, around a model that gives a set reply."""

import pytest
import torch
from transformers import GenerationConfig, GenerationMixin, PreTrainedConfig, PreTrainedModel, pipeline

from tests.processing.samples import HI, HOSTILE, ask, control_ids, picture, reply_ids

REPLY = {
    "role": "assistant",
    "reasoning_content": "想 <|close|>think<|sep|> more",
    "content": f"Red. {HOSTILE}",
    "tool_calls": [{"type": "function", "function": {"name": "f", "arguments": {"n": 2, "s": "2"}}}],
}
CUT = {"finish_reason": "length"}
each_task = pytest.mark.parametrize("task", ["image-text-to-text", "text-generation"])


class ScriptedModel(PreTrainedModel, GenerationMixin):
    config_class = PreTrainedConfig

    def __init__(self, reply):
        super().__init__(PreTrainedConfig())
        self.weight = torch.nn.Parameter(torch.zeros(1))
        self.generation_config = GenerationConfig()
        self.reply = torch.tensor(reply)

    def generate(self, input_ids, num_return_sequences=1, **kwargs):
        self.inputs = {"input_ids": input_ids, **kwargs}
        rows = input_ids.repeat_interleave(num_return_sequences, dim=0)
        return torch.cat([rows, self.reply.expand(len(rows), -1)], dim=1)


def make_pipeline(task, processor, reply):
    part = {"tokenizer": processor.tokenizer} if task == "text-generation" else {"processor": processor}
    return pipeline(task, model=ScriptedModel(reply), device="cpu", **part)


@each_task
def test_text_stays_text_both_ways(processor, task):
    prompt, reply = reply_ids(processor.tokenizer, REPLY)
    pipe = make_pipeline(task, processor, reply + [processor.tokenizer.pad_token_id] * 2)
    messages = [{"role": "user", "content": HOSTILE}]
    assert pipe(messages)[0]["generated_text"] == [*messages, REPLY]
    assert control_ids(pipe.model.inputs["input_ids"][0].tolist()) == control_ids(prompt)


@each_task
def test_thinking_off_and_a_reply_cut_short(processor, task):
    pipe = make_pipeline(task, processor, processor.tokenizer.encode("Red"))
    options = {"tokenizer_encode_kwargs": {"thinking": False}} if task == "text-generation" else {"thinking": False}
    assert pipe(HI, **options)[0]["generated_text"][-1] == {"role": "assistant", "content": "Red", **CUT}


@each_task
def test_tools_reach_the_prompt(processor, task):
    pipe = make_pipeline(task, processor, reply_ids(processor.tokenizer, REPLY)[1])
    assert pipe(HI, tools=[{"name": "lookup"}])[0]["generated_text"][-1] == REPLY
    assert '[{"name":"lookup"}]' in processor.decode(pipe.model.inputs["input_ids"][0])


@each_task
def test_plain_string(processor, task):
    pipe = make_pipeline(task, processor, processor.tokenizer.encode(" world"))
    assert (pipe(text="Hello") if task == "image-text-to-text" else pipe("Hello"))[0]["generated_text"] == "Hello world"


def test_rendered_chat_as_a_plain_string(processor):
    messages = [{"role": "user", "content": HOSTILE}]
    pipe = make_pipeline("text-generation", processor, [65])
    pipe(processor.apply_chat_template(messages))
    assert torch.equal(pipe.model.inputs["input_ids"], processor(messages=messages)["input_ids"])


def test_batch_of_chats_with_images(processor):
    pipe = make_pipeline("image-text-to-text", processor, reply_ids(processor.tokenizer, REPLY)[1])
    chats = [ask(picture(28, 28)), ask(picture(84, 56), text="And this longer one?")]
    assert [output[0]["generated_text"][-1] for output in pipe(chats, batch_size=2)] == [REPLY, REPLY]
    for key, expected in processor(messages=chats).items():
        assert torch.equal(pipe.model.inputs[key], expected)


def test_several_replies(processor):
    pipe = make_pipeline("image-text-to-text", processor, reply_ids(processor.tokenizer, REPLY)[1])
    outputs = pipe(ask(picture()), generate_kwargs={"num_return_sequences": 2, "do_sample": True})
    assert [output["generated_text"][-1] for output in outputs] == [REPLY, REPLY]


def test_image_with_raw_text(processor):
    pipe = make_pipeline("image-text-to-text", processor, processor.tokenizer.encode("Red<|end_of_msg|>"))
    assert pipe(picture(), text=f"{processor.image_token}?", return_full_text=False)[0]["generated_text"] == "Red"
    assert pipe.model.inputs["image_grid_thw"].tolist() == [[1, 2, 4]]


def test_continuing_the_final_message(processor):
    reply = processor.tokenizer.encode(" red.<|close|>response<|sep|><|close|>message<|sep|><|end_of_msg|>")
    pipe = make_pipeline("image-text-to-text", processor, reply)
    output = pipe([*ask(picture()), {"role": "assistant", "content": "It is"}])
    assert output[0]["generated_text"][-1] == {"role": "assistant", "content": "It is red."}
    assert processor.decode(pipe.model.inputs["input_ids"][0]).endswith("<|open|>response<|sep|>It is")


def test_options_for_decoding_reach_generate_or_are_refused(processor):
    pipe = make_pipeline("image-text-to-text", processor, [65])
    pipe(HI, temperature=0.5)
    assert pipe.model.inputs["temperature"] == 0.5
    with pytest.raises(ValueError, match="`max_tokens`"):
        pipe(HI, max_tokens=5)
