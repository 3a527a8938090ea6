"""The closed form for routing, against a seeded simulation and against published figures."""

from functools import cache

import numpy as np
import pytest
import torch

from kimi_hf.parallel.expert_use import counts_on_a_rank, expert_use, mean_of_largest

LAYERS, LENGTH, SETTLED, HALF_LIFE = 4, 768, 384, 256


@cache
def choices(experts, top_k, texts):
    """[texts, LENGTH, LAYERS, top_k]. An expert is popular in all texts, in one, in a passage and for a word."""
    generator = torch.Generator().manual_seed(experts)

    def noise(*shape, memory=0.0):
        x = torch.randn(*shape, LAYERS, experts, generator=generator).numpy()
        for at in range(1, LENGTH) if memory else ():
            x[at] = memory * x[at - 1] + (1 - memory**2) ** 0.5 * x[at]
        return torch.from_numpy(x)

    def gumbel(x):
        return -(-torch.special.ndtr(x).clamp_max(1 - 1e-7).log()).log()

    def text():
        word = 0.793**0.5 * noise(LENGTH, memory=0.688) + 0.207**0.5 * noise(LENGTH)
        scores = common + 0.84 * gumbel(noise()) + 0.887 * noise(LENGTH, memory=0.97) + gumbel(word)
        return scores.topk(top_k).indices.numpy()

    common = 0.678 * gumbel(noise())
    return np.stack([text() for _ in range(texts)])


def rows_of(chosen, experts):
    """[LAYERS, experts]"""
    flat = (chosen + experts * np.arange(LAYERS)[:, None]).ravel()
    return np.bincount(flat, minlength=LAYERS * experts).reshape(LAYERS, experts)


def counted(rows, uses, hot_share, ranks=16):
    """The experts that are used, the cold ones, their share of the choices, and the most on one rank."""
    order = np.argsort(-uses, 1, kind="stable")
    cold = np.take_along_axis(rows, order, 1)[:, round(hot_share * uses.shape[1]) :]
    busiest = np.max([(cold[:, rank::ranks] > 0).sum(1) for rank in range(ranks)], 0)  # ranks have equal room
    return (rows > 0).sum(1).mean(), (cold > 0).sum(1).mean(), cold.sum() / rows.sum(), busiest.mean()


def estimated(experts, top_k, hot_share, texts, tokens, ranks=16, **options):
    use = expert_use(experts, top_k, hot_share, texts, tokens, **options)
    busiest = mean_of_largest(*counts_on_a_rank(use.cold, experts * (1 - hot_share), ranks), ranks)
    return use.hot + use.cold, use.cold, use.cold_share, busiest


SHAPES = [(896, 16), (384, 8), (256, 8)]  # K3, K2.5 and Dots3-Note
HOT_SHARES = (0.1, 0.25, 0.55, 0.7)


@pytest.mark.parametrize(("texts", "tokens"), [(1, 1), (1, 8), (8, 1), (4, 8)])
@pytest.mark.parametrize(("experts", "top_k"), SHAPES)
def test_steps_follow_the_simulation(experts, top_k, texts, tokens):
    found = []
    for group in np.split(choices(experts, top_k, 8), 8 // texts):
        uses = np.random.default_rng(0).random((LAYERS, experts)) * 1e-6
        for at in range(0, LENGTH, tokens):
            rows = rows_of(group[:, at : at + tokens], experts)
            if at >= SETTLED and at % 4 == 0:
                found.append([counted(rows, uses, share) for share in HOT_SHARES])
            uses = uses * 0.5 ** (texts * tokens / HALF_LIFE) + rows
    expected = [estimated(experts, top_k, share, texts, tokens) for share in HOT_SHARES]
    assert np.array(expected) == pytest.approx(np.mean(found, 0), rel=0.2)


@pytest.mark.parametrize("tokens", [16, 128, 768])
@pytest.mark.parametrize(("experts", "top_k"), SHAPES)
def test_a_prompt_meets_the_hot_set_of_another_text(experts, top_k, tokens):
    texts = choices(experts, top_k, 8)
    pairs = [(rows_of(texts[at, :tokens], experts), rows_of(texts[at - 1], experts)) for at in range(8)]
    for share in HOT_SHARES:
        found = np.mean([counted(*pair, share) for pair in pairs], 0)
        assert estimated(experts, top_k, share, 1, tokens, followed=False) == pytest.approx(found, rel=0.2)


@pytest.mark.parametrize(("tokens", "used"), [(16, 116), (64, 263), (256, 478)])
def test_the_experts_that_traces_of_the_real_model_use(tokens, used):
    """From heyobi/LazyLora, docs/measurement_note.md."""
    assert estimated(896, 16, 0.5, 1, tokens, followed=False)[0] == pytest.approx(used, rel=0.1)


@pytest.mark.parametrize(
    ("texts", "tokens", "figures"),
    [(1, 1, (16, 0.9, 0.6)), (1, 8, (65, 7, 1.9)), (8, 1, (111, 14, 2.8)), (16, 1, (197, 31, 4.6))],
)
def test_the_benchmarks_routing_with_500_hot_experts(texts, tokens, figures):
    used, cold, _, busiest = estimated(896, 16, 500 / 896, texts, tokens)
    assert (used, cold, busiest) == pytest.approx(figures, rel=0.1)


def test_even_routing_is_a_draw_by_chance():
    chance = np.random.default_rng(0)
    draws = (chance.random((1, 8, LAYERS, 896)).argsort(-1)[..., :16] for _ in range(200))
    found = np.mean([counted(rows_of(x, 896), np.zeros((LAYERS, 896)), 0.5) for x in draws], 0)
    assert estimated(896, 16, 0.5, 1, 8, even=True) == pytest.approx(found, rel=0.03)
    assert estimated(896, 16, 0.5, 1, 8, even=True)[:3] == estimated(896, 16, 0.5, 8, 1, even=True)[:3]


@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (4, 4), (8, 2), (12, 5), (896, 16)])
@pytest.mark.parametrize("followed", [True, False])
def test_any_layer_gives_counts_that_can_be(experts, top_k, followed):
    for texts, tokens in ((1, 1), (1, 8), (64, 1), (3, 10**6)):
        shares = np.linspace(0, 1, 12)
        uses = [expert_use(experts, top_k, x, texts, tokens, followed=followed) for x in shares]
        for share, use in zip(shares, uses, strict=True):
            assert top_k - 1e-6 <= use.hot + use.cold <= min(experts, texts * tokens * top_k) + 1e-6
            assert use.cold <= expert_use(experts, top_k, share, texts, tokens, even=True).cold + 1e-6
        assert (uses[0].hot, uses[0].cold_share, uses[-1].cold) == pytest.approx((0, 1, 0))
        assert [use.cold for use in uses] == sorted((use.cold for use in uses), reverse=True)
