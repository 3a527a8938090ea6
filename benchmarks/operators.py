"""Each kernel at K3's shapes: checked against its reference, and timed beside its floor and its fastest peer."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from kimi_hf.ops.dispatch import TORCH_ONLY
from kimi_hf.ops.kernel_loader import require_build
from kimi_hf.ops.self_check.compare import results, widened
from kimi_hf.ops.self_check.samples import Samples

from . import peers
from .measuring import ROUNDS, Ceilings, Row, device, error, median_error, milliseconds

_WORKING_SET = 400e6  # bytes that a round touches, several times the L2 cache
_LEAST_TIMED = 200  # milliseconds. The first tens of them can show a short operator at half its speed.


@dataclass
class Case:
    name: str
    operator: str
    sizes: dict
    peer: Callable | None = None
    times_peer: float | None = None
    times_floor: float | None = None
    least_flops: float | None = None


def _cases() -> Iterator[Case]:
    for name, saturated in (("KDA forward, 8,192 tokens", False), ("KDA forward, gates at -5", True)):
        yield Case(name, "kda_prefill", {"lengths": [8192], "saturated": saturated}, peers.chunk_kda, 1.3)
    yield Case("KDA step, batch 1", "kda_step", {"batch": 1}, peers.fused_recurrent_kda, 2)
    yield Case("KDA step, batch 64", "kda_step", {"batch": 64}, peers.fused_recurrent_kda, times_floor=1.2)
    mix = {"tokens": 8192, "update": False}
    yield Case("Residual mix, 9 x 8,192", "residual_mix", mix, peers.fused_attnres, times_floor=1.2)
    yield Case("Residual mix with the add", "residual_mix", {"tokens": 8192})
    for name, tokens, ratio in (("1 token", 1, 3), ("32 tokens", 32, 2.5), ("8,192 tokens", 8192, 0.85)):
        yield Case(f"Experts, {name}", "mxfp4_experts", {"tokens": tokens, "experts": 128}, peers.GroupedMM(), ratio)
    for name, tokens in (("1 token", 1), ("32 tokens", 32), ("8,192 tokens", 8192)):
        sizes = {"tokens": tokens, "experts": 64}
        yield Case(f"K2.5's INT4 experts, {name}", "int4_experts", sizes, peers.SameInMxfp4(), 1 / 1.15)
    w4a8 = {"coding": "int4_rows", "block": (1, 0), "scales": torch.float32}
    for name, sizes in (("MXFP4", {}), ("MXFP4, backward", {"transposed": True}), ("W4A8", w4a8)):
        yield Case(f"Down product, 8,192 tokens, {name}", "packed_linear", {"lengths": [1024] * 128, **sizes})
    for name in ("residual_mix", "gated_rms_norm", "glu"):
        yield Case(f"{name} backward, 8,192 tokens", f"{name}_backward", {"tokens": 8192})
    yield Case("short_conv backward, 8,192 tokens", "short_conv_backward", {"lengths": [8192]})
    yield Case("Convolution, 8,192 tokens", "short_conv", {"lengths": [8192]})
    yield Case("Gated norm, 8,192 tokens", "gated_rms_norm", {"tokens": 8192})
    yield Case("SiTU, 8,192 tokens", "glu", {"tokens": 8192})
    yield Case("Routing, 8,192 tokens", "route", {"tokens": 8192})
    yield Case("MLA decode, 32K context", "mla_decode", {"batch": 1, "used": 32768})
    yield Case("MLA decode, batch 32, 1K context", "mla_decode", {"batch": 32, "used": 1024})
    for name, batch, used in (("batch 32, 32K context", 32, 32768), ("1M context", 1, 2**20)):
        yield Case(f"MLA decode, {name}", "mla_decode", {"batch": batch, "used": used}, least_flops=300e12)
    for name, queries, used in (("256 queries of 64K", 256, 2**16), ("64 queries of 1M", 64, 2**20)):
        yield Case(f"The indexer's choice, {name}", "choose_tokens", {"batch": 1, "queries": queries, "used": used})
    sizes = {"batch": 1, "queries": 256, "slots": 2**16, "count": 2048, "heads": 96}
    yield Case("Sparse MLA, 256 queries of 64K", "sparse_mla", sizes)


def _work(operator: str, arguments: tuple, outputs: object) -> tuple[float, float]:
    """Gives the fewest bytes moved, and the operations of the large products."""
    moved = sum(x.nbytes for x in tree_leaves((arguments, outputs)) if isinstance(x, Tensor))
    if operator.endswith("_experts"):
        _, chosen, _, *packed = arguments[:7]
        unused = 1 - len(chosen.unique()) / len(packed[0])
        weights = 2 * (packed[0][0].nbytes + packed[2][0].nbytes)
        return moved - unused * sum(x.nbytes for x in packed), 2 * chosen.numel() * weights
    if operator == "kda_step":  # the windows and the state are written too
        return moved + arguments[12].nbytes + arguments[13].nbytes, 0
    if operator == "residual_mix" and arguments[1] is None:  # the stream is returned, not written
        return moved - arguments[0].nbytes, 0
    if operator == "packed_linear":
        return moved, 2 * arguments[0].numel() * outputs.shape[1]
    if operator == "route":
        return moved, 2 * len(arguments[0]) * arguments[1].numel()
    if operator == "mla_decode":
        return moved, 2 * arguments[0].shape[1] * (2 * arguments[2].numel() + arguments[3].numel())
    if operator == "choose_tokens":
        return moved, 2 * arguments[0].numel() * arguments[2].shape[1]
    if operator == "sparse_mla":
        return moved, 2 * (2 * arguments[0].numel() + arguments[1].numel()) * arguments[4].shape[2]
    return moved, 0


def _result(operator: str, function: Callable, arguments: tuple, copy: Callable = torch.clone) -> Tensor:
    """Gives the main output, from copies of the arguments that an operator may change."""
    copies = tree_map_only(Tensor, lambda x: copy(x) if x.is_floating_point() else x, arguments)
    return results(operator, function, copies)[1 if operator in ("route", "residual_mix") else 0]


def _timed(calls: list[Callable]) -> float:
    first = milliseconds(calls)
    rounds = int(_LEAST_TIMED / (first * len(calls)))
    return milliseconds(calls, rounds) if rounds > ROUNDS else first


def _run(case: Case, ceilings: Ceilings, sample: Callable[[], tuple] | None = None) -> Row:
    sample = sample or partial(getattr(Samples(device(), torch.bfloat16), case.operator), **case.sizes)
    kernel, reference = getattr(require_build(), case.operator), getattr(TORCH_ONLY, case.operator)
    arguments = sample()
    moved, operations = _work(case.operator, arguments, kernel(*arguments))
    inputs = [arguments, *(sample() for _ in range(int(_WORKING_SET // moved)))]
    if case.operator.endswith("_experts") and moved < _WORKING_SET:  # other choices among the same experts
        inputs = [sample()[:3] + arguments[3:] for _ in range(8)]
    row = Row(case.name, _timed([partial(kernel, *each) for each in inputs]), floor=ceilings.floor(moved, operations))

    exact = _result(case.operator, reference, arguments, widened)
    compare = median_error if case.operator == "route" else error
    row.error, row.torch_error = (compare(_result(case.operator, f, arguments), exact) for f in (kernel, reference))

    if case.peer:
        row.peer = case.peer.__name__
        try:
            row.peer_value = _timed([case.peer(*each) for each in inputs])
        except (ImportError, RuntimeError) as reason:  # fla is optional, and an NPU may lack the operator
            row.details["peer did not run"] = str(reason)
    if case.times_floor:
        row.target, row.limit = f"{case.times_floor} x floor", case.times_floor * row.floor
    elif case.least_flops:
        row.target, row.limit = f"{case.least_flops / 1e12:.0f} TFLOP/s", 1e3 * operations / case.least_flops
    elif case.times_peer:
        row.target, row.limit = (
            f"{case.times_peer:.3g} x peer's speed",
            row.peer_value and row.peer_value / case.times_peer,
        )
    return row


def measure(ceilings: Ceilings) -> Iterator[Row]:
    return (_run(case, ceilings) for case in _cases())


def measure_experts(ceilings: Ceilings) -> Iterator[Row]:
    """Times the experts at K3's real number of them, against vLLM's kernel. All sizes share one set of weights."""
    torch.manual_seed(0)
    whole, peer = Samples(device(), torch.bfloat16).mxfp4_experts(8192), peers.Humming()
    for tokens in (8192, 2048, 512, 64, 8):
        case = Case(f"896 experts, {tokens:,} tokens", "mxfp4_experts", {}, peer, 1)
        yield _run(case, ceilings, lambda tokens=tokens: (*(x[:tokens] for x in whole[:3]), *whole[3:]))
