"""Everything that the model and the Ascend build ask of an NPU, traced on the stand-ins."""

from contextlib import suppress

import pytest
import torch
from torch._C import DispatchKey
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from kimi_hf.ops.kernel_loader import require_build
from kimi_hf.ops.self_check.cases import COMMON_FORMS
from kimi_hf.ops.self_check.choice import kernels_for
from kimi_hf.ops.self_check.samples import Samples
from tests.ascend.small_cases import SMALL_CASES
from tests.ascend.stand_in import run_on_stand_ins
from tests.ascend.wheel import supported_operators
from tests.ascend.workload import run_workload
from tests.support import tiny_model

# torch writes these in terms of other operators, for every device.
COMPOSITES = (DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeExplicitAutogradNonFunctional)


class Trace(TorchDispatchMode):
    """Follows each operator that torch_npu lacks down to the ones that torch would run in its place."""

    def __init__(self, supported):
        super().__init__()
        self.supported, self.found = supported, {"called": set(), "missing": set(), "dtypes": set()}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operator.name().removeprefix("aten::")
        devices = [getattr(x, "device", x) for x in tree_leaves((args, kwargs))]
        if not any(isinstance(device, torch.device) and device.type == "npu" for device in devices):
            return operator(*args, **kwargs)
        self.found["called"].add(name)
        if name not in self.supported:
            composite = next((key for key in COMPOSITES if operator.has_kernel_for_dispatch_key(key)), None)
            if not composite:
                self.found["missing"].add(name)
            elif not operator.is_view:  # those only change strides
                with self:
                    return operator._op_dk(composite, *args, **kwargs)
        result = operator(*args, **kwargs)
        self.found["dtypes"] |= {x.dtype for x in tree_leaves(result) if torch.is_tensor(x) and not x.is_cpu}
        return result


def trace_everything(supported):
    traces = {name: Trace(supported) for name in ("packed", "float", "kernels", "unsupported")}
    options = {"kda": {"gate_lower_bound": None}, "num_expert_group": 2, "topk_group": 1}
    for name, model in (("packed", tiny_model()), ("float", tiny_model(packed=False, **options).bfloat16())):
        model.to("npu:1").set_use_kernels(False)
        with traces[name]:
            run_workload(model, extras=True)

    def trace_kernel(name, kernel, case, dtype=torch.float16):
        arguments = getattr(Samples("cpu", dtype), name)(**case)
        arguments = tree_map_only(torch.Tensor, lambda x: x.to("npu:1"), arguments)
        with traces["kernels"]:
            kernel(*arguments)

    for name, cases in SMALL_CASES.items():
        case = {"batch": 2, "used": 9, "heads": 3} if name == "mla_decode" else cases[2 if "linear" in name else -1]
        for backend, kernel in kernels_for(name, require_build()).items():
            if backend in ("torch_npu", "bmm"):  # each of its forms takes other steps
                for form in COMMON_FORMS.get(name, [{}]):
                    with suppress(NotImplementedError):
                        trace_kernel(name, kernel, form | case, torch.bfloat16)
            elif backend != "fla":  # on a real NPU it chooses other kernels than it would here
                trace_kernel(name, kernel, case)

    with traces["unsupported"]:
        torch.special.bessel_j0(torch.ones(4, device="npu").double())
    return {name: trace.found for name, trace in traces.items()}


@pytest.fixture(scope="module")
def traces():
    return run_on_stand_ins(trace_everything, supported_operators(), kernels=True)


@pytest.mark.parametrize("part", ["packed", "float", "kernels"])
def test_only_operators_and_types_that_torch_npu_supports_are_used(traces, part):
    expected = (
        {"index_select", "floor_", "maximum"}
        if part == "kernels"
        else {"upsample_bilinear2d_backward", "argmax", "multinomial"}
    )
    assert traces[part]["called"] >= expected
    assert traces[part]["missing"] == set()
    assert "_grouped_mm" not in traces[part]["called"]
    assert not [dtype for dtype in traces[part]["dtypes"] if dtype.is_complex or dtype == torch.float64]


def test_the_trace_shows_what_is_unsupported(traces):
    assert "special_bessel_j0.out" in traces["unsupported"]["missing"]
    assert torch.float64 in traces["unsupported"]["dtypes"]
