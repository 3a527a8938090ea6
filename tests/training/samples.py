"""Records, and the demo model to train on them."""

import json
import random

import torch
from transformers import TrainerCallback

from kimi_hf import KimiK3ForConditionalGeneration
from kimi_hf.demo.pictures import COLOURS, MODEL_FOLDER, draw_picture

QUESTION = "What colour comes next?"
NEXT = dict(zip(COLOURS, [*list(COLOURS)[1:], "red"], strict=True))
TOOLS = [{"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}]
CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "天空"}}}
WITH_TOOLS = {
    "tools": TOOLS,
    "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "What is up there?"},
        {"role": "assistant", "reasoning_content": "I must look.", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "content": "clouds"},
        {"role": "assistant", "reasoning_content": "I see.", "content": "Clouds."},
    ],
}


def demo_model(**options):
    return KimiK3ForConditionalGeneration.from_pretrained(MODEL_FOLDER, dtype=torch.float32, **options)


def pictures(count, seed=0):
    rng = random.Random(seed)
    return [draw_picture(rng).image for _ in range(count)]


def turn(images=(), question="What is this?", answer="A shape."):
    content = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": question}]
    return [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]


def record(*arguments, **texts):
    return {"messages": turn(*arguments, **texts)}


def lessons(folder, count, seed):
    rng, records = random.Random(seed), []
    for index in range(count):
        picture = draw_picture(rng)
        picture.image.save(folder / (name := f"{seed} {index}.png"))
        records.append(record([name], QUESTION, f"It is {NEXT[picture.colour]}."))
    return records


def write_lines(path, records):
    path.write_text("".join(json.dumps(item, ensure_ascii=False) + "\n" for item in records), encoding="utf-8")
    return path


def gradients(model):
    return {name: weight.grad.cpu().clone() for name, weight in model.named_parameters() if weight.grad is not None}


def joined(tensors):
    return torch.cat([tensors[name].detach().cpu().flatten() for name in sorted(tensors)])


class AtSteps(TrainerCallback):
    """Calls `action(model)` before the optimiser takes each of these steps."""

    def __init__(self, steps, action):
        self.steps, self.action = steps, action

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        if state.global_step + 1 in self.steps:
            self.action(model)


def overflow(model):
    gradient = next(weight.grad for weight in model.parameters() if weight.grad is not None)
    getattr(gradient, "to_local", lambda: gradient)().fill_(torch.inf)


class GradientLog(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_pre_optimizer_step(self, args, state, control, model, **kwargs):
        self.steps.append(gradients(model))
