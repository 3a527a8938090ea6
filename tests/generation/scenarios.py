"""Calls of `generate` that are captured by default, on any device that has graphs."""

import warnings
from typing import NamedTuple
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText

import kimi_hf
from kimi_hf.generation.step_graphs import Graphs
from tests.parallel.scenarios import EXPERT_BYTES
from tests.support import random_ids

NEW_TOKENS = 12
HALF = {"expert_offload": "cpu", "expert_cache": 20 * EXPERT_BYTES["packed"]}
_FLOAT_HALF = {"expert_offload": "cpu", "expert_cache": 20 * EXPERT_BYTES["float"]}
_COLD = {"expert_offload": "disk", "expert_cache": 0}
_DRAFT = {"assistant_model": "draft", "max_new_tokens": 18}  # the last blocks are shorter, and run eagerly


class Case(NamedTuple):
    checkpoint: str = "packed"
    loading: dict = {}
    generation: dict = {}
    rows: int = 1  # of the prompt; several are padded
    adapted: bool = False
    spread: bool = False  # over all devices


CASES = {
    "resident": Case(),
    "floats": Case("float"),
    "as trainers ask": Case(generation={"disable_compile": True}, adapted=True),
    "padded": Case(rows=3),
    "beams": Case(generation={"num_beams": 2}),
    "static cache": Case(generation={"cache_implementation": "static"}, rows=2),
    "hidden states": Case(generation={"output_hidden_states": True}),
    "offloaded": Case(loading=HALF),
    "all on disk": Case(loading=_COLD, rows=2),
    "floats offloaded": Case("float", _FLOAT_HALF),
    "adapted": Case(adapted=True),
    "adapted offloaded": Case(loading=HALF, adapted=True, rows=2),
    "draft": Case(generation=_DRAFT),
    "draft offloaded": Case(loading=HALF, generation=_DRAFT),
    "device map": Case(spread=True, rows=2),
    "device map offloaded": Case(loading=_COLD, spread=True),
    "k31": Case("k31", rows=2, spread=True),  # the reply outgrows its top-k
    "k31 static": Case("k31", generation={"cache_implementation": "static"}),
    "k31 draft offloaded": Case("k31", HALF, _DRAFT),
    "k25": Case("k25 int4", rows=2, spread=True),
    "k25 offloaded": Case("k25 int4", _COLD),
    "dots": Case("dots", rows=2, spread=True),  # the reply outgrows its window and its top-k
    "dots static": Case("dots", generation={"cache_implementation": "static"}),
    "dots offloaded": Case("dots", _COLD),
}


def load(folder, device, case=CASES["resident"]):
    options = {"dtype": torch.float32, "device_map": "balanced" if case.spread and device != "cpu" else device}
    model = AutoModelForImageTextToText.from_pretrained(folder / case.checkpoint, **options)
    if case.loading:
        options["device_map"] = getattr(model, "hf_device_map", device)
        model = AutoModelForImageTextToText.from_pretrained(folder / case.checkpoint, **options | case.loading)
    model.generation_config.eos_token_id = None
    model.generation_config.suppress_tokens = list(range(256, model.config.get_text_config().vocab_size))
    if case.adapted:
        torch.manual_seed(0)
        settings = LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False)
        model = get_peft_model(model, kimi_hf.prepare_lora(model, settings)).eval()
    return model


def reply(model, rows=1, **options):
    """With the number of steps that were replayed, and the warnings."""
    mask = torch.arange(5) >= torch.arange(rows)[:, None]
    inputs = {"input_ids": random_ids(rows, 5).to(model.device), "attention_mask": mask.long().to(model.device)}
    details = {"max_new_tokens": NEW_TOKENS, "return_dict_in_generate": True, "output_logits": True}
    counting = patch.object(Graphs, "replay", autospec=True, side_effect=Graphs.replay)
    with warnings.catch_warnings(record=True) as caught, counting as replay:
        warnings.simplefilter("always", RuntimeWarning)
        warnings.filterwarnings("ignore", module="triton.runtime.interpreter")  # a stand-in capture computes on NaN
        out = model.generate(**inputs, **details | options)
    hidden = [x[:, -1].cpu() for step in out.hidden_states or () for x in step]
    return {
        "tokens": out.sequences.cpu(),
        "values": torch.cat([x.cpu().flatten() for x in (*out.logits, *hidden)]),
        "replays": replay.call_count,
        "warnings": [str(x.message) for x in caught if x.category is RuntimeWarning],
    }


def eager_and_captured(folder, device, name):
    case = CASES[name]
    model, options = load(folder, device, case), dict(case.generation)
    if "assistant_model" in options:
        options["assistant_model"] = kimi_hf.load_draft(folder / "draft", device_map=model.device)
    return reply(model, case.rows, **options, capture=False), reply(model, case.rows, **options)
