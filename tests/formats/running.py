"""Loads and runs a checkpoint of any family."""

import functools

import torch
from transformers import AutoModelForImageTextToText

from tests.models.relatives.tiny import media_inputs
from tests.parallel.scenarios import image_prompt
from tests.support import random_ids

IDS = random_ids(1, 14)


def load(folder, model_class=AutoModelForImageTextToText, **options):
    return model_class.from_pretrained(folder, **{"dtype": torch.float32} | options)


@torch.no_grad()
def text_logits(model):
    """Of a prompt and of a decoded token, which take different paths."""
    prompt = model(IDS[:, :-1], use_cache=True)
    return torch.cat([prompt.logits, model(IDS[:, -1:], cache=prompt.cache).logits], 1)


@torch.no_grad()
def image_logits(model, family):
    return model(**(image_prompt("cpu") if family == "k3" else media_inputs(family))).logits


@functools.cache
def expected_logits(folder, family):
    model = load(folder)
    return text_logits(model), image_logits(model, family)
