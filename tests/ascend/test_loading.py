"""Loading each format onto the stand-in NPUs: the checks before it, the repacking after it, and a decoding step."""

import contextlib
import io
import os
import signal
import warnings

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForImageTextToText, DynamicCache, StaticCache

from kimi_hf.ops.kernel_loader import require_build
from kimi_hf.ops.self_check import choice as backend_choice
from kimi_hf.ops.self_check import compare as self_check
from kimi_hf.ops.self_check.cases import CASES
from kimi_hf.parallel import placement as placed_loading
from tests.ascend.documented import OPERATORS
from tests.ascend.stand_in import run_on_stand_ins
from tests.formats.builders import quantize_checkpoint, read_weights
from tests.models.relatives.tiny import write_dots, write_k25
from tests.support import error, random_ids, tiny_model

pytestmark = pytest.mark.slow

# torch_npu's attention takes no other widths.
MLA = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
FORMATS = {"mxfp4": "k3", "w4a8": "k3", "w4a8_mxfp": "k3", "float": "k3", "int4": "k25", "fp8": "dots"}
OFFLOADED = {"expert_offload": "cpu", "expert_cache": "24KB"}
# By CANN's operator repositories, these have kernels only for the AI CPU, the second kind for integers.
AI_CPU = ("searchsorted", "bucketize", "bincount", "histc", "unique", "nonzero", "masked_select", "shift", "index_put")
AI_CPU_FOR_INTEGERS = ("sort", "topk", "cumsum")
COPIES = ("cat", "stack", "clone", "_to_copy", "copy_", "index_select", "index", "gather", "constant_pad_nd", "where")


class Step(TorchDispatchMode):
    """Notes what a decoding step's layers should not do. The guards around a pass may read the device."""

    def __init__(self, cache, layers=()):
        super().__init__()
        self.in_layers = not layers
        for layer in layers[:1]:
            layer.register_forward_pre_hook(lambda *_: setattr(self, "in_layers", True))
            layers[-1].register_forward_hook(lambda *_: setattr(self, "in_layers", False))
        whole = [x for layer in cache.layers for x in (getattr(layer, "keys", None), getattr(layer, "values", None))]
        sliding = [layer.keys for layer in cache.layers if getattr(layer, "is_sliding", False)]
        self.cached = {x.data_ptr(): x.numel() for x in whole if x is not None and not sliding}
        self.found = {"AI CPU": [], "cache copies": [], "read back": []}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result, name = operator(*args, **kwargs or {}), operator.overloadpacket.__name__
        read = args[1:2] if name == "copy_" else args
        if not (inputs := [x for x in tree_leaves(read) if torch.is_tensor(x) and x.device.type == "npu"]):
            return result
        if any(word in name for word in AI_CPU + (() if inputs[0].is_floating_point() else AI_CPU_FOR_INTEGERS)):
            self.found["AI CPU"].append(name)
        if name in COPIES and any(x.numel() >= self.cached.get(x.untyped_storage().data_ptr(), 1e99) for x in inputs):
            self.found["cache copies"].append(name)
        if self.in_layers and any(not torch.is_tensor(x) or x.is_cpu for x in tree_leaves(result)):
            self.found["read back"].append(name)
        return result


def quick_checks():
    """Notes the checks, in which torch_npu is the fastest, or Triton in float32, which its interpreter has."""
    build, checked, check = require_build(), [], backend_choice.check
    vendors = [getattr(build.vendor, name) for name in build.vendor.__all__]
    CASES.update({name: [cases[0] | ({"used": 9} if "used" in cases[0] else {})] * 2 for name, cases in CASES.items()})
    CASES["sparse_mla"] = [{"batch": 1, "queries": 1, "slots": 9, "count": 5}] * 2

    def declared_time(kernel, arguments, device):
        if kernel in vendors:
            return 3 if arguments[0].dtype == torch.float32 else 1
        return 4 if getattr(kernel, "__module__", "").startswith("kimi_hf") else 2

    self_check._best_time = declared_time
    backend_choice.check = lambda reference, *rest: checked.append(reference.__name__) or check(reference, *rest)
    return checked


def load(folder, device="npu:1", dtype=torch.bfloat16, **options):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype, device_map={"": device}, **options)


@torch.no_grad()
def decode(model):
    """The logits of a prompt and of a step, and what the step did."""
    ids = random_ids(1, 13).to(model.device)
    prompt = model(ids[:, :12], use_cache=True)
    with Step(prompt.past_key_values, model.get_decoder().layers) as step:
        logits = model(ids[:, 12:], past_key_values=prompt.past_key_values).logits
    return torch.cat([prompt.logits, logits], 1).float().cpu(), step.found


@torch.no_grad()
def padded_steps(model):
    """What a padded batch's step does, on a dynamic cache and on a static one."""
    ids, mask = (x.to(model.device) for x in (random_ids(2, 7), torch.arange(7) >= torch.tensor([[0], [3]])))
    for cache in (DynamicCache(config=model.config), StaticCache(model.config, 20)):
        model(ids[:, :6], attention_mask=mask[:, :6], cache=cache)
        with Step(cache, model.get_decoder().layers) as step:
            model(ids[:, 6:], attention_mask=mask, cache=cache)
        yield step.found


def note_operators():
    called = set()
    for name, operator in OPERATORS.items():

        def noting(*args, operator=operator, **kwargs):
            four_bit = any(getattr(x, "dtype", None) == torch.int32 for x in tree_leaves(args[1:2]))
            called.add(operator.__name__ + " of INT4" * (four_bit and "matmul" in operator.__name__))
            return operator(*args, **kwargs)

        setattr(torch.ops.npu, name, noting)
    return called


def load_and_decode(jobs, out):
    checked, called, found = quick_checks(), note_operators(), {}
    for label, (folder, options) in jobs.items():
        os.environ["KIMI_HF_QUANTIZE_ACTIVATIONS"] = "1" if "rounded" in label else ""
        with warnings.catch_warnings(record=True) as caught, contextlib.redirect_stderr(io.StringIO()) as shown:
            warnings.simplefilter("always")
            model = load(folder, **options)
            checked.clear(), called.clear()
            logits, step = decode(model)
        found[label] = {"logits": logits, "late checks": list(checked), "called": set(called), **step}
        found[label] |= {
            "shown": shown.getvalue(),
            "warnings": [str(x.message) for x in caught if "kimi_hf" in x.filename],
        }
        for original in (True, False) if "int4" in label else (True,):
            model.save_pretrained(out / f"{label} {original}", save_original_format=original)
        if label in ("mxfp4", "mxfp4 float32"):
            found[label]["padded"] = list(padded_steps(model))
        if label == "int4":
            state = model.state_dict()
            before = {name: x.clone() for name, x in state.items() if ".experts." in name}
            for name in before:
                state[name].zero_()
            model.load_state_dict(load_file(next((out / "int4 True").glob("*.safetensors"))))
            found[label]["restored"] = all(torch.equal(state[name].cpu(), x.cpu()) for name, x in before.items())
    return found


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root, layers = tmp_path_factory.mktemp("formats"), {"kda_layers": [1], "full_attn_layers": [2]}
    sizes = {"num_hidden_layers": 2, "num_experts": 8, "num_experts_per_token": 2, **MLA}
    tiny_model(packed=False, kda=layers, **sizes).bfloat16().save_pretrained(root / "k3")
    write_k25(root / "k25", num_hidden_layers=2, moe_intermediate_size=64, **MLA)
    write_dots(root / "dots")
    for recipe, family in (FORMATS | {"int4_fp16": "k25"}).items():
        quantize_checkpoint(root / family, root / recipe, recipe)
    return root


def jobs_in(folders, labels):
    options = {"offloaded": OFFLOADED, "float32": {"dtype": torch.float32}}
    jobs = {x: (folders / x.split()[0], options.get(x.split()[-1], {})) for x in labels}
    return jobs | {x: (jobs[x][0], OFFLOADED | {"expert_cache": "60KB"}) for x in jobs.keys() & {"w4a8 offloaded"}}


WITH_TRITON = [*FORMATS, "int4_fp16", "mxfp4 offloaded", "w4a8 offloaded", "int4 offloaded", "w4a8 rounded"]
WITH_TRITON += ["mxfp4 float32", "int4 float32"]
WITHOUT_TRITON = ["mxfp4", "w4a8", "int4", "mxfp4 rounded"]
RUNS = [*((True, label) for label in WITH_TRITON), *((False, label) for label in WITHOUT_TRITON)]


@pytest.fixture(scope="module")
def found(folders):
    return {
        True: run_on_stand_ins(load_and_decode, jobs_in(folders, WITH_TRITON), folders / "saved", kernels=True),
        False: run_on_stand_ins(
            load_and_decode, jobs_in(folders, WITHOUT_TRITON), folders / "950", kernels="torch_npu", chip="Ascend950PR"
        ),
    }


@pytest.mark.parametrize(("triton", "label"), RUNS)
def test_all_checks_come_before_the_weights_with_a_progress_bar(triton, label, found):
    assert found[triton][label]["late checks"] == []
    assert 0 <= found[triton][label]["shown"].find("Checking kernels") < found[triton][label]["shown"].find("Loading")


@pytest.mark.parametrize(("triton", "label"), RUNS)
def test_the_logits_are_as_good_as_the_cpus(triton, label, found, folders):
    model = load(folders / label.split()[0], "cpu", use_kernels=False)
    on_cpu, exact = decode(model)[0], decode(load(folders / label.split()[0], "cpu", torch.float32))[0]
    assert error(found[triton][label]["logits"], exact) < (0.1 if "rounded" in label else 2 * error(on_cpu, exact))


@pytest.mark.parametrize(("triton", "label"), RUNS)
def test_a_step_needs_no_ai_cpu_no_copy_of_the_cache_and_no_reading_back(triton, label, found):
    step = found[triton][label]
    assert (step["AI CPU"], step["cache copies"], step["read back"]) == ([], [], [])


@pytest.mark.parametrize(("triton", "label"), [(True, "mxfp4 float32"), (False, "mxfp4")])
def test_nor_does_that_of_a_padded_batch_or_on_a_static_cache(triton, label, found):
    assert found[triton][label]["padded"] == [{"AI CPU": [], "cache copies": [], "read back": []}] * 2


def commit_each_fault():
    cache, x = DynamicCache(), torch.ones(1, 1, 4, 2, device="npu")
    cache.update(x, x, 0)
    with Step(cache) as step:
        cache.update(x, x, 0), x.int().sort(), x.sort(), x.sum().item(), x.cpu()
    return step.found


def test_the_trace_shows_each_fault():
    faults = {"AI CPU": ["sort"], "cache copies": ["cat", "cat"], "read back": ["_local_scalar_dense", "_to_copy"]}
    assert run_on_stand_ins(commit_each_fault) == faults


@pytest.mark.parametrize("label", ["w4a8", "int4", "w4a8 offloaded"])
def test_integer_experts_go_to_the_vendors_operators(label, found):
    wanted = {"npu_grouped_matmul of INT4", "npu_moe_init_routing_v2", "npu_moe_token_unpermute"}
    assert found[True][label]["called"] >= wanted | {"npu_fused_infer_attention_score_v2"}
    assert not found[True][label]["called"] & {"npu_dynamic_quant", "npu_dynamic_mx_quant"}
    assert all(x.startswith("The triton") for x in found[True][label]["warnings"])  # interpreted bfloat16 is wrong


@pytest.mark.parametrize("label", ["mxfp4 float32", "int4 float32"])
def test_tritons_kernels_were_traced_too(label, found):
    assert (found[True][label]["called"], found[True][label]["warnings"]) == ({"npu_fusion_attention"}, [])


def test_scales_that_bfloat16_would_round_are_not_repacked(found):
    assert "npu_grouped_matmul of INT4" not in found[True]["int4_fp16"]["called"]


def test_activations_are_rounded_when_that_is_asked_for(found):
    assert found[True]["w4a8 rounded"]["called"] >= {"npu_dynamic_quant", "npu_quant_matmul", "npu_format_cast"}
    assert "npu_dynamic_mx_quant" in found[False]["mxfp4 rounded"]["called"] - found[False]["mxfp4"]["called"]


def test_without_triton_mxfp4_runs_on_grouped_products_and_a_warning_says_why(found):
    assert "npu_grouped_matmul" in found[False]["mxfp4"]["called"]
    (warning,) = found[False]["mxfp4"]["warnings"]
    assert warning.startswith("Triton does not load")
    assert "triton-ascend is missing" in warning


@pytest.mark.parametrize("label", ["w4a8", "w4a8 offloaded", "int4", "int4 offloaded", "int4_fp16"])
def test_saving_writes_the_original_bytes(label, found, folders, tmp_path):
    model = load(folders / label.split()[0], "cpu")
    for original in (True, False) if "int4" in label else (True,):
        model.save_pretrained(tmp_path / str(original), save_original_format=original)
        saved, expected = (
            read_weights(folders / "saved" / f"{label} {original}"),
            read_weights(tmp_path / str(original)),
        )
        torch.testing.assert_close(saved, expected, rtol=0, atol=0)


def test_saved_weights_load_into_a_repacked_model(found):
    assert found[True]["int4"]["restored"]


def load_with_a_fatal_kernel(folder, note):
    quick_checks()
    require_build().vendor.rms_norm = lambda *_: signal.raise_signal(signal.SIGKILL)
    placed_loading.Placement._fill = lambda *_, fill=placed_loading.Placement._fill: note.touch() or fill(*_)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return decode(load(folder, **OFFLOADED))[0], [str(warning.message) for warning in caught]


def test_a_fatal_kernel_costs_no_load_and_the_next_start_goes_on_without_it(folders, tmp_path):
    call = load_with_a_fatal_kernel, folders / "mxfp4", tmp_path / "weights were read"
    options = {"kernels": "torch_npu", "environment": {"KIMI_HF_CACHE": str(tmp_path)}}
    assert run_on_stand_ins(*call, dies=True, **options) == -signal.SIGKILL
    assert not call[2].exists()
    logits, messages = run_on_stand_ins(*call, **options)
    assert any("torch_npu back end of rms_norm is switched off" in x and "ended the process" in x for x in messages)
    assert call[2].exists()
    assert logits.isfinite().all()
