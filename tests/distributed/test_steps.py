"""Checkpointed LoRA steps on two and four gloo processes, against one."""

from functools import cache

import pytest

from tests.distributed import steps
from tests.distributed.steps import CASES
from tests.support import GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, error


@cache
def alone(folder, checkpoint, reentrant):
    return steps.accumulated(steps.adapted(folder, checkpoint, reentrant=reentrant), checkpoint, [0, 1])


def assert_same(actual, expected, batches=1):
    assert actual.keys() == expected.keys()
    for key, gradient in expected.items():
        assert error(actual[key], gradient / batches) < GRADIENT_TOLERANCE, key


@pytest.mark.parametrize(("size", "name"), [(size, name) for size in CASES for name in CASES[size]])
def test_two_batches_give_the_gradients_of_one_process(ranks, folder, size, name):
    checkpoint, settings, _, reentrant = CASES[size][name]
    for result in ranks(size, f"step {name}"):
        assert_same(result["gradients"], alone(folder, checkpoint, reentrant), settings.get("fsdp_size", 1))


def test_autograds_own_call_gives_summed_gradients_too(ranks, folder):
    for gradients in ranks(2, "by autograd"):
        assert_same(gradients, steps.by_autograd(folder))


def test_divided_layers_add_their_product_onto_the_adapters(ranks):
    """They do so as often as whole ones, which under FSDP see one batch and not two."""
    divided, whole = ranks(2, "step whole")[0]["fused"], [x["fused"] for x in ranks(2, "step fsdp")]
    assert divided == sum(whole) > 0


@pytest.mark.parametrize("checkpoint", steps.STEERED)
def test_hooks_may_steer_in_place_under_fsdp_and_nothing_warns(ranks, folder, checkpoint):
    for gradients, warned in ranks(2, f"steered {checkpoint}"):
        assert_same(gradients, steps.steered(folder, checkpoint)[0], batches=2)
        assert not warned


def test_routers_see_all_tokens_under_sequence_parallelism(ranks, folder):
    for logits in ranks(2, "router logits"):
        assert error(logits, steps.router_logits(folder)) < OUTPUT_TOLERANCE


def test_fsdp_would_keep_to_1500_collectives_at_93_layers(ranks):
    for two, four in ranks(2, "fsdp collectives"):
        assert 93 < two + 91 * (four - two) / 2 <= 1500
