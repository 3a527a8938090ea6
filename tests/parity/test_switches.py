"""Seeded draws of the architecture's switches and of lengths: every way of running the model gives one answer."""

import json
import random
from itertools import pairwise

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, DynamicCache, StaticCache

from tests.parity.plain_model import PlainModel
from tests.support import GOLDEN, GOLDEN_NAMES, OUTPUT_TOLERANCE, error, random_ids, read_tensors, tiny_model

SWITCHES = {
    "packed": [True, False],
    "attn_res_block_size": [None, 1, 2, 3],
    "hidden_act": ["situ", "situ", "silu", "gelu"],
    "activation_situ_linear_beta": [None, 1.5],
    "q_lora_rank": [None, 48],
    "mla_use_output_gate": [True, False],
    "v_head_dim": [20, 32, 56],
    "num_experts": [None, 12, 12, 12],
    "num_experts_per_token": [1, 4],
    "num_shared_experts": [None, 0, 1, 2],
    "num_expert_group": [1, 3],
    "moe_router_activation_func": ["sigmoid", "softmax"],
    "moe_renormalize": [True, False],
    "routed_scaling_factor": [1.0, 2.5],
    "routed_expert_hidden_size": [None, 64],
    "latent_moe_use_norm": [True, False],
    "first_k_dense_replace": [0, 1],
    "moe_layer_freq": [1, 2],
    "rms_norm_eps": [1e-5, 0.05],  # large enough to show which norms use it
    "logit_scale": [1, 0.5],
}
KDA_SWITCHES = {
    "gate_lower_bound": [None, -5.0, -1, -12.0],
    "use_full_rank_gate": [True, False, None],
    "short_conv_kernel_size": [2, 4, 4],
    "head_dim": [16, 24],
    "kda_layers": [[1, 2, 3], [2, 4], [], [1, 2, 3, 4]],
}
SEEDS = range(12)


def draw(switches, seed):
    """Over the seeds, each switch takes each of its values equally often."""
    columns = {key: values * (len(SEEDS) // len(values)) for key, values in switches.items()}
    return {key: random.Random(key).sample(column, len(SEEDS))[seed] for key, column in columns.items()}


def drawn_model(seed):
    kda = draw(KDA_SWITCHES, seed)
    kda["full_attn_layers"] = sorted({1, 2, 3, 4} - set(kda["kda_layers"]))
    return tiny_model(seed, kda=kda, **draw(SWITCHES, seed))


def plain_model(folder):
    return PlainModel(json.loads((folder / "config.json").read_text())["text_config"], read_tensors(folder))


@pytest.mark.parametrize("name", GOLDEN_NAMES)
def test_the_plain_model_gives_moonshots_logits(name):
    expected = load_file(GOLDEN / name / "expected.safetensors")
    logits = plain_model(GOLDEN / name).logits(expected["text.input_ids"][0, :8])
    assert error(logits, expected["text.logits"][0, :8]) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("seed", SEEDS)
def test_a_saved_and_reloaded_model_equals_the_plain_one(seed, tmp_path):
    drawn_model(seed).save_pretrained(tmp_path)
    ids = random_ids(1, 20, seed=seed)
    logits = AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits
    assert error(logits[0], plain_model(tmp_path).logits(ids[0])) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("seed", SEEDS)
@torch.no_grad()
def test_padded_batched_chunked_and_cached_runs_agree(seed):
    model, rng = drawn_model(seed), random.Random(seed)
    length = rng.choice([17, 33, 65, 300])
    ids, columns = random_ids(4, length, seed=seed), torch.arange(length)
    holes = torch.tensor([rng.random() < 0.6 for _ in range(length)])
    mask = torch.stack([columns >= 0, columns >= rng.randrange(length), columns <= rng.randrange(length), holes])
    alone = torch.cat([model(row[real][None], use_cache=False).logits[0] for row, real in zip(ids, mask, strict=True)])
    assert error(model(ids, attention_mask=mask).logits[mask], alone) < OUTPUT_TOLERANCE

    for cache in (DynamicCache(config=model.config), StaticCache(model.config, length + 7)):
        cuts = {cut + step for cut in rng.sample(range(length - 1), 4) for step in (0, 1, 2)}  # single tokens too
        cu_seqlens = sorted({0, *cuts, length})
        pieces = [
            model(ids[:, start:end], attention_mask=mask[:, :end], cache=cache).logits
            for start, end in pairwise(cu_seqlens)
        ]
        assert error(torch.cat(pieces, 1)[mask], alone) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("seed", SEEDS[:4])
@torch.no_grad()
def test_packed_documents_equal_separate_ones(seed):
    model, lengths = drawn_model(seed), random.Random(seed).sample([1, 2, 16, 17, 40, 70], 5)
    ids = random_ids(1, sum(lengths), seed=seed)
    separate = torch.cat([model(document).logits for document in ids.split(lengths, 1)], 1)
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    assert error(model(ids, position_ids=positions).logits, separate) < OUTPUT_TOLERANCE
    assert error(model(ids, cu_seq_lens_q=torch.tensor([0, *lengths]).cumsum(0)).logits, separate) < OUTPUT_TOLERANCE
