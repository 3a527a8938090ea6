"""Offload on a GPU: real streams, pinned memory and the kernel."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.placement.scenarios import EXPERT_BYTES, assert_same, behaviour, load, offloaded
from tests.support import OUTPUT_TOLERANCE, error, random_ids

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:.*slower torch operator")]


@pytest.mark.parametrize(("place", "slots"), [("cpu", 0), ("cpu", 36), ("disk", 6)])
def test_logits_tokens_and_gradients_are_those_of_resident_experts(checkpoints, kernels_run, place, slots):
    expected = behaviour(load(checkpoints["packed"], device_map="cuda"), "cuda")
    kernels_run.clear()
    model = load(
        checkpoints["packed"], device_map="cuda", expert_offload=place, expert_cache=slots * EXPERT_BYTES["packed"]
    )
    assert_same(behaviour(model, "cuda", cache_implementation="static"), expected)
    assert "mxfp4_experts" in kernels_run
    assert [layer.store.read(0)["down_packed"][0].is_pinned() for layer in offloaded(model)] == [place == "cpu"] * 3


@pytest.mark.parametrize("place", ["cpu", "disk"])
def test_threads_on_slow_streams_of_their_own_get_their_own_answers(checkpoints, place):
    folder, options = checkpoints["float"], {"device_map": "cuda", "experts_implementation": "eager"}
    model = load(folder, expert_offload=place, expert_cache=4 * EXPERT_BYTES["float"], **options)
    layers = [m.get_decoder().layers[1].block_sparse_moe for m in (model, load(folder, **options))]
    gate = layers[1].experts._apply_gate
    # The device falls far behind the host, so that a copy which does not wait overwrites a slot in use.
    layers[0].experts.arithmetic._apply_gate = lambda x: (torch.cuda._sleep(2_000_000), gate(x))[1]

    @torch.no_grad()
    def compare(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.randn(1, 1 + 2 * seed, 96, device="cuda")
            return max(error(layers[0](x), layers[1](x)) for _ in range(3))

    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as threads:
        assert max(threads.map(compare, range(4))) < OUTPUT_TOLERANCE


@torch.no_grad()
def test_whole_layers_on_the_host(checkpoints):
    ids, plain = random_ids(2, 9).cuda(), load(checkpoints["packed"], device_map="cuda")
    model = load(checkpoints["packed"], device_map="auto", max_memory={0: "1.5MB", "cpu": "1GB"})
    assert "cpu" in model.hf_device_map.values()
    assert error(model(ids).logits, plain(ids).logits) < OUTPUT_TOLERANCE
    assert torch.equal(model.generate(ids, max_new_tokens=4), plain.generate(ids, max_new_tokens=4))
