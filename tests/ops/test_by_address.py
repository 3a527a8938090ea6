"""The kernels that find experts through a table of addresses, in the device's slots or in mapped host memory."""

import pytest
import torch

from kimi_hf.experts.store import HostBlock
from kimi_hf.ops.dispatch import TORCH_ONLY
from kimi_hf.ops.kernel_loader import require_build
from kimi_hf.ops.self_check.samples import Samples
from tests.ops.test_kernels import FLOAT32_TOLERANCE
from tests.support import error


@pytest.fixture
def address_of(device):
    """Puts a copy of an entry on the device or in mapped host memory, each apart from the others."""
    kept = []

    def place(entry, on_host):
        if not on_host:
            kept.append(entry.to(device, copy=True))
            return kept[-1].data_ptr()
        kept.append(block := HostBlock(entry.nbytes))
        block.memory.copy_(entry.flatten().view(torch.uint8))
        if device == "cuda":
            block.pin(torch.device("cuda", torch.cuda.current_device()))
        return block.device_address or block.memory.data_ptr()

    return place


@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 5), torch.uint8), ((8, 6), torch.float16), ((2, 9001), torch.int32)], ids=str
)
def test_entries_are_gathered_and_followed_by_zeros(device, address_of, shape, dtype):
    stack = torch.randint(1, 100, (3, *shape), generator=torch.Generator().manual_seed(0)).to(dtype)
    addresses = [address_of(entry, on_host) for entry, on_host in zip(stack, (True, False, True), strict=True)]
    table = torch.tensor([[1, addresses[2]], [1, 0], [1, addresses[0]], [1, addresses[1]]], device=device)
    found = require_build().gather_entries(table[:, 1], stack.to("meta")).cpu()
    assert (found.shape, found.dtype) == ((5, *shape), dtype)
    assert torch.equal(found[[2, 3, 0]], stack)
    assert not found[4].any()


@pytest.mark.parametrize("words", [1, 1024, 3000])
def test_words_go_to_pinned_memory_and_back(device, words):
    values, pinned = torch.randn(words, device=device), torch.zeros(words + 1, pin_memory=device == "cuda")
    require_build().copy_words(pinned[:words], values)
    require_build().copy_words(back := torch.zeros_like(values), pinned[:words])
    assert torch.equal(back, values)
    assert pinned.tolist() == [*values.tolist(), 0]


# One token through narrow experts has kernels of its own. So does one through wide ones, and several are sorted.
@pytest.mark.parametrize(("tokens", "narrow"), [(1, True), (1, False), (5, False)])
@pytest.mark.parametrize(("name", "coding"), [("mxfp4_experts", "e2m1"), ("int4_experts", "int4")])
def test_experts_are_multiplied_where_they_lie(device, address_of, monkeypatch, name, coding, tokens, narrow):
    build = require_build()
    monkeypatch.setattr(build.backend.target, "WIDEST_SLICE", 64 * narrow)
    torch.manual_seed(0)
    x, experts, weights, *rest = getattr(Samples("cpu", torch.float32), name)(
        tokens, experts=4, top_k=4, width=96, inner=64
    )
    stacks, activation = rest[:4], rest[4:]
    rows = [[address_of(stack[expert], expert % 2) for stack in stacks] for expert in range(4)]
    # As in a device's table, the rows have spare columns, and an expert that nobody chooses may have no address.
    rows[2] = [0] * 4
    table = torch.tensor([[*row, 0, 0] for row in (*rows, [0] * 4)], device=device)[:, :4]
    routing = (tensor.to(device) for tensor in (x, experts.masked_fill(experts == 2, 4), weights))
    found = build.experts_at(*routing, table, [stack.to("meta") for stack in stacks], coding, *activation)
    assert error(found, getattr(TORCH_ONLY, name)(x, experts, weights * (experts != 2), *rest)) < FLOAT32_TOLERANCE
