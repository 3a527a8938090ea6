"""The ways that only a step of many tokens takes, each against the plain one."""

import copy
import itertools
import random
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import kimi_hf
from kimi_hf.experts.own_pairs import OwnPairs
from kimi_hf.experts.routed_experts import routed_experts
from kimi_hf.layers import projections
from kimi_hf.ops.attention import attention
from tests.ascend.stand_in_graphs import graphs_on_cpu
from tests.models.relatives.tiny import WRITERS
from tests.parallel.scenarios import load
from tests.support import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, error, random_ids, tiny_model


@pytest.mark.parametrize("seed", range(3))
def test_many_short_documents_attend_in_a_few_calls(seed):
    draw = random.Random(seed)
    lengths = [draw.choice([0, 1, *range(33, 48)]) for _ in range(40)]
    offsets, generator = [0, *itertools.accumulate(lengths)], torch.Generator().manual_seed(seed)
    inputs = [torch.randn(offsets[-1], 2, dim, generator=generator, requires_grad=True) for dim in (12, 12, 8)]
    with patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as fused:
        together = attention(*inputs, offsets, offsets, 0.3, True)
    assert fused.call_count <= 3
    parts = zip(*(x.split(lengths) for x in inputs), strict=True)
    alone = torch.cat([attention(*x, [0, len(x[0])], [0, len(x[0])], 0.3, True) for x in parts])
    found, expected = ([out, *torch.autograd.grad(out.square().sum(), inputs)] for out in (together, alone))
    assert max(map(error, found, expected)) < OUTPUT_TOLERANCE


@pytest.mark.parametrize(("others", "packs"), [(0, False), (4, False), (60, True)])
def test_a_ranks_own_pairs_sum_as_all_pairs_do(others, packs):
    draw = np.random.default_rng(0)
    chosen = np.minimum(draw.integers(8 + others, size=(300, 6)), 8)
    values = torch.from_numpy(draw.random((300 * 6, 5)) * (chosen.reshape(-1, 1) < 8))
    own = OwnPairs.of(chosen, 8)
    assert len(own.pairs) == ((chosen < 8).sum() if packs else chosen.size)
    assert np.array_equal(own.experts, chosen.ravel()[own.pairs])
    torch.testing.assert_close(own.by_token(values[own.pairs], torch.from_numpy), values.view(300, 6, 5).sum(1))


@pytest.mark.parametrize("unchosen", [0, 4])
@pytest.mark.parametrize("offload", [None, "cpu"])
def test_a_rank_with_few_of_the_experts_gives_their_part(offload, unchosen, tmp_path):
    """The choices of other ranks are those beyond its last expert."""
    tiny_model(vision=False, num_experts=4).save_pretrained(tmp_path)
    whole, part = (next(iter(routed_experts(load(tmp_path, expert_offload=x)).values())) for x in (None, offload))
    part.num_experts, generator = 32, torch.Generator().manual_seed(0)
    x, weights = (torch.randn(300, n, generator=generator, requires_grad=True) for n in (whole.spec.width, 4))
    experts = torch.rand(300, 32 - unchosen, generator=generator).topk(4).indices + unchosen
    with patch.object(OwnPairs, "by_token", autospec=True, side_effect=OwnPairs.by_token) as sums:
        outputs = part(x, experts, weights), whole(x, experts.clamp_max(3), weights * (experts < 4))
        found, expected = ([out, *torch.autograd.grad(out.square().sum(), (x, weights))] for out in outputs)
    assert {bool(call.args[0].rounds) for call in sums.call_args_list} == {True}
    assert all((a - b).norm() <= OUTPUT_TOLERANCE * b.norm() for a, b in zip(found, expected, strict=True))


@pytest.mark.parametrize(("family", "reentrant"), [("k3", False), ("k3", True), ("k25", False), ("dots", False)])
def test_adapted_layers_that_share_an_input_train_as_one_product(family, reentrant, tmp_path):
    tiny_model(vision=False).save_pretrained(tmp_path) if family == "k3" else WRITERS[family](tmp_path)
    base, ids = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32), random_ids(2, 12) % 200
    torch.manual_seed(0)
    config = LoraConfig(r=3, lora_alpha=5, target_modules="all-linear", init_lora_weights=False)
    separate = get_peft_model(base, kimi_hf.prepare_lora(base, config, routed_experts=False)).train()
    separate.activation_checkpointing_enable({"use_reentrant": reentrant})
    with graphs_on_cpu():
        projections.share_buffers(merged := copy.deepcopy(separate))

    def step(model):
        with patch.object(projections._Update, "apply", wraps=projections._Update.apply) as products:
            (loss := model(ids, labels=ids).loss).backward()
        return products.call_count, [loss, *(x.grad for x in model.parameters() if x.grad is not None)]

    many, expected = step(separate)
    with patch.object(projections, "FEWEST_MERGED", ids.numel()):
        few, found = step(merged)
    assert few < 0.8 * many
    assert len(found) == len(expected) > 20
    assert max(map(error, found, expected)) < GRADIENT_TOLERANCE
