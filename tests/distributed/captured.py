"""Default `generate` on ranks whose devices have graphs: the stand-in NPUs, or a GPU."""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest.mock import patch

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForImageTextToText, DistributedConfig

import kimi_hf
from kimi_hf.experts import memory_budget
from kimi_hf.experts.host_products import Rates
from kimi_hf.experts.routed_experts import routed_experts
from kimi_hf.generation.step_graphs import Graphs
from tests.generation.scenarios import reply
from tests.generation.speculative.plain_draft import PlainDraft
from tests.models.relatives.tiny import write_k25
from tests.support import OUTPUT_TOLERANCE, error, tiny_model

INNER, NEW_TOKENS = 64, 6
SLICE = 3264  # bytes of half an expert
COLD = {"expert_offload": "cpu", "expert_cache": 14 * SLICE}  # of the 24 that a rank has


class Case(NamedTuple):
    loading: dict = COLD
    settings: dict = {"tp_size": 2}
    checkpoint: str = "k3"
    link_share: float = 0.0  # of the cold experts, those that the device reads. The host's cores have the others.
    adapter: str | None = None
    draft: bool = False
    rows: int = 2  # of the prompt. With one, the prompt is a captured step too.


CASES = {
    "resident": Case(loading={}, rows=1),
    "read in place": Case(link_share=1.0),
    "callback": Case(),
    "adapter": Case(adapter="dense", link_share=0.5),
    "draft": Case(draft=True, rows=1),
    "whole experts": Case(settings={"tp_size": 2, "ep_size": 2}),
    "adapter on experts": Case(COLD | {"expert_cache": 18 * SLICE}, link_share=1.0, adapter="experts"),
}
MORE_CASES = {
    "on disk": Case(COLD | {"expert_offload": "disk"}),
    "k31": Case(checkpoint="k31"),  # the reply outgrows its top-k
    "k25": Case({}, checkpoint="k25"),
    "stages": Case({}, {"pp_size": 2, "tp_size": 2, "enable_sequence_parallel": True}),
}


def write_checkpoints(folder):
    sizes = {"num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": INNER}
    k3 = sizes | {"num_hidden_layers": 3, "kda": {"num_heads": 2, "full_attn_layers": [2]}, "vision": False}
    tiny_model(**k3).save_pretrained(folder / "k3")
    tiny_model(**k3, top_k=8).save_pretrained(folder / "k31")
    write_k25(folder / "k25", num_hidden_layers=2, **sizes)
    PlainDraft("mla", target_layer_ids=[0, 1, 2], target_num_hidden_layers=3).save(folder / "draft")
    for name in ("dense", "experts"):
        model = AutoModelForImageTextToText.from_pretrained(folder / "k3")
        torch.manual_seed(0)
        config = LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
        get_peft_model(model, kimi_hf.prepare_lora(model, config, name == "experts")).save_pretrained(folder / name)


@contextmanager
def steered(case):
    """At these sizes the rates would always choose the link, and the buffers would hold too few experts to gather."""
    with ExitStack() as stack:
        stack.enter_context(patch.object(Rates, "link_share", lambda *_: case.link_share))
        if case.adapter == "experts":
            stack.enter_context(patch.object(memory_budget, "transit_bytes", lambda _, each: 12 * each))
        yield


def load(folder, case, device=None):
    """On the ranks, or with a `device` all of it there."""
    spread = {"distributed_config": DistributedConfig(**case.settings), **case.loading}
    options = {"dtype": torch.float32} | (spread if device is None else {"device_map": device})
    model = AutoModelForImageTextToText.from_pretrained(folder / case.checkpoint, **options)
    model.generation_config.eos_token_id = None
    model.generation_config.suppress_tokens = list(range(256, model.config.get_text_config().vocab_size))
    return kimi_hf.load_adapter(model, folder / case.adapter) if case.adapter else model


def alone(folder, case, device):
    """One process's eager reply, without a draft."""
    return reply(load(folder, case, device), case.rows, max_new_tokens=NEW_TOKENS, capture=False)


def captures_of(model):
    """For each shape of step, its graphs and the calls between them."""
    return [(len(x.graphs), x.graphs.calls) for x in model.get_decoder()._runner.captures.values()]


def on_ranks(folder, case):
    """The model, and its reply with what its graphs hold."""
    with steered(case):
        return (model := load(folder, case)), _observed(model, folder, case)


def _observed(model, folder, case):
    draft = {"assistant_model": kimi_hf.load_draft(folder / "draft", device_map=model.device)} if case.draft else {}
    with patch.object(Graphs, "before_collective", autospec=True, side_effect=Graphs.before_collective) as recorded:
        result = reply(model, case.rows, max_new_tokens=NEW_TOKENS, **draft)
    layers = [x.hot for x in model.get_decoder()._offloaded]
    hot_sets = {x.budget.hot_set for x in layers}
    return result | {
        "captures": captures_of(model),
        "callbacks": any(route and route.job for x in layers for route in x.routes.values()),
        "collectives": recorded.call_count,
        "channels": {x.own_spec.inner for x in routed_experts(model).values()},
        "hot and cold": (sum(x.hits for x in hot_sets), sum(x.misses for x in hot_sets)),
    }


def assert_same(actual, expected):
    assert torch.equal(actual["tokens"], expected["tokens"])
    assert error(actual["values"], expected["values"]) < OUTPUT_TOLERANCE


def assert_captured(case, actual, expected, cut=False):
    """Unless it is `cut`, each step is one graph."""
    assert_same(actual, expected)
    assert actual["warnings"] == []
    assert actual["replays"] >= NEW_TOKENS - 2
    assert actual["channels"] == {INNER if "ep_size" in case.settings else INNER // case.settings["tp_size"]}
    assert actual["collectives"] >= 2 * len(actual["captures"]) > 0
    assert (set(actual["captures"]) != {(1, 0)}) == cut
    if case.loading:
        assert min(actual["hot and cold"]) > 0
        assert actual["callbacks"] == (case.link_share < 1 and not cut)
