"""Beside cold experts, only the guesses that are likely to pay are checked."""

import itertools
import random

import pytest
import torch
from transformers import AutoModelForCausalLM

from kimi_hf.generation.block_lengths import BlockLengths, token_cost
from tests.support import random_ids


def speed(rate, cost, confidence=None, steps=2000):
    """Against plain decoding, for a draft that is right at this rate."""
    lengths, rng, tokens, time = BlockLengths(7, cost), random.Random(0), 0, 0
    for _ in range(steps):
        if lengths.rests():
            tokens, time = tokens + 1, time + 1
            continue
        count = lengths.choose(confidence)
        hits = list(itertools.takewhile(bool, (rng.random() < rate for _ in range(7))))
        lengths.observe([*hits, False][: min(count + 1, 7)])
        tokens, time = tokens + 1 + min(len(hits), count), time + 1 + count * cost
    return tokens / time


@pytest.mark.parametrize("cost", [0.3, 0.6, 0.85])
@pytest.mark.parametrize("confidence", [None, [0.99] * 7, [0.2] * 7])
def test_a_bad_draft_costs_little_and_a_good_one_gains_whatever_it_claims(cost, confidence):
    assert min(speed(rate, cost, confidence) for rate in (0.0, 0.1, 0.3, 0.5)) > 0.95
    best = max(sum(0.95**i for i in range(n + 1)) / (1 + n * cost) for n in range(8))
    assert speed(0.95, cost, confidence) > 0.9 * best


def test_a_draft_that_has_been_poor_is_used_again_once_it_is_right():
    lengths, counts = BlockLengths(7, 0.6), []
    for step in range(200):
        counts.append(None if lengths.rests() else lengths.choose(None))
        if counts[-1] is not None:
            lengths.observe([True] * min(counts[-1] + 1, 7) if step >= 100 else [False])
    assert counts[20:100].count(None) == 60
    assert all(counts[140:])


def test_the_block_ends_where_confidence_does_and_no_later_chance_decides_an_earlier_guess():
    lengths = BlockLengths(7, 0.3)
    lengths.hits = lengths.promised
    assert [lengths.choose([0.99] * n + [0.01] * (7 - n)) for n in (0, 1, 3, 7)] == [0, 1, 3, 7]
    rng = random.Random(0)
    for _ in range(500):
        first, second, same = (
            [rng.random() ** 0.3 for _ in range(7)],
            [rng.random() for _ in range(7)],
            rng.randrange(7),
        )
        counts = lengths.choose(first), lengths.choose(first[: same + 1] + second[same + 1 :])
        assert (counts[0] > same) == (counts[1] > same)


def test_generate_checks_few_of_a_random_drafts_guesses_beside_cold_experts(target, drafts, proposals, tmp_path):
    target.save_pretrained(tmp_path)
    cold = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32, expert_offload="cpu", expert_cache=0)
    assert token_cost(target) == 0 < token_cost(cold) < 1
    options = {"max_new_tokens": 60, "eos_token_id": None}
    read = []
    with drafts["mla"].register_forward_pre_hook(lambda _, inputs: read.append(inputs[0].shape[1])):
        drafted = cold.generate(random_ids(1, 5), assistant_model=drafts["mla"], **options)
    assert len(read) < 35  # it rests, and then catches up on all but the last token
    assert sum(read) == 5 + 60 - 1
    assert torch.equal(drafted, cold.generate(random_ids(1, 5), **options))
    assert sum(len(guesses) for _, guesses in proposals) < 0.2 * len(proposals)
