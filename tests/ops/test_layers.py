"""The kernel repo's layers in transformers' own Kimi Linear, and in our model."""

import os
import re
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from kernels import get_kernel
from transformers import AutoModelForCausalLM, KernelConfig, KimiLinearConfig

from kimi_hf.ops.kernel_loader import own_kernel_repo, require_build
from tests.ascend.small_cases import SMALL_CASES
from tests.ascend.stand_in import run_on_stand_ins
from tests.interpreter import stock_kimi_linear
from tests.support import GOLDEN, GRADIENT_TOLERANCE, OUTPUT_TOLERANCE, ROOT, error, random_ids

REPO = "someone/kimi-kernels"


def work(model):
    ids = random_ids(2, 19).to(model.device)
    generated = model.generate(ids, max_new_tokens=3, output_logits=True, return_dict_in_generate=True)
    (out := model.train()(ids, labels=ids, use_cache=False)).loss.backward()
    gradients = {f"gradient of {name}": x.grad for name, x in model.named_parameters() if ".layers.0." in name}
    return {
        name: x.detach().cpu()
        for name, x in (gradients | {"logits": out.logits, "decoded": torch.stack(generated.logits)}).items()
    }


def watch(build, ran, wrong=None):
    for name, kernel in [(name, getattr(build, name)) for name in build.__all__]:

        def watched(*arguments, name=name, kernel=kernel):
            ran.add(name)
            return kernel(*arguments) * 2 if name == wrong else kernel(*arguments)

        setattr(build, name, watched)


def follow_the_card(folder, wrong):
    os.environ["LOCAL_KERNELS"] = f"{REPO}={own_kernel_repo()}"
    watch(build := require_build(), ran := set(), wrong)
    build.layers.operators()
    check = sys.modules[f"{build.__name__}.reference.ops.self_check.compare"]
    short = {"lengths": [5]}
    check.CASES.update({name: [cases[0] | short] * 2 for name, cases in SMALL_CASES.items() if "lengths" in cases[0]})
    check._best_time = lambda kernel, *_: 1 if kernel.__name__ == "watched" else 2

    (code,) = re.findall(r"```python\n(.*?)```", (ROOT / "hub_kernels" / "CARD.md").read_text(), re.S)
    exec(code, names := {"repo": REPO, "kimi_linear": folder})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        work(names["model"])
        names["model"].eval().zero_grad()
        ran.clear()  # the checks are over
        return work(names["model"]), ran, [str(x.message) for x in caught if "back end" in str(x.message)]


@pytest.fixture(scope="module")
def kimi_linear(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "linear_num_heads": 2,
        "linear_head_dim": 16,
        "vocab_size": 256,
    }
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "kv_lora_rank": 16, "initializer_range": 0.2}
    layers = {"layer_types": ["linear_attention", "full_attention"], "mlp_layer_types": ["dense"] * 2}
    config = KimiLinearConfig(
        num_hidden_layers=2, pad_token_id=None, bos_token_id=None, eos_token_id=None, **sizes, **layers
    )
    stock_kimi_linear()(config).save_pretrained(folder := tmp_path_factory.mktemp("kimi_linear"))
    return folder


@pytest.mark.parametrize("wrong", [None, "short_conv"])
def test_kimi_linear_runs_on_our_checked_kernels_on_an_npu(wrong, kimi_linear):
    found, ran, messages = run_on_stand_ins(follow_the_card, kimi_linear, wrong, kernels=True)
    assert ran == {"kda_prefill", *([] if wrong else ["short_conv", "short_conv_backward"])}
    assert [message.split(" is switched")[0] for message in messages] == [f"The triton back end of {wrong}"] * bool(
        wrong
    )
    for name, value in work(AutoModelForCausalLM.from_pretrained(kimi_linear, use_kernels=False)).items():
        assert error(found[name], value) < (GRADIENT_TOLERANCE if "gradient" in name else OUTPUT_TOLERANCE), name


def norms_from_a_kernel_config():
    os.environ["LOCAL_KERNELS"] = f"{REPO}={own_kernel_repo()}"
    layer, calls = get_kernel(REPO, version=3).layers.RMSNorm, []
    layer.forward = lambda self, x: (
        calls.append(x) or self.weight * F.rms_norm(x, x.shape[-1:], eps=self.variance_epsilon)
    )
    config = KernelConfig({"RMSNorm": (f"{REPO}:RMSNorm", {"version": 3})}, inherit_mapping=False)
    options = {"dtype": torch.float32, "device_map": "npu:0", "kernel_config": config}
    model = AutoModelForCausalLM.from_pretrained(GOLDEN / "k3-mxfp4", **options)
    return model(random_ids(1, 5).to(model.device)).logits.cpu(), len(calls)


def test_our_model_takes_a_kernel_config():
    logits, calls = run_on_stand_ins(norms_from_a_kernel_config, kernels=True, environment={"KIMI_HF_KERNELS": "off"})
    assert calls
    plain = AutoModelForCausalLM.from_pretrained(GOLDEN / "k3-mxfp4", dtype=torch.float32)
    assert error(logits, plain(random_ids(1, 5)).logits) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("folder", [ROOT / "hub_kernels" / "torch-ext", own_kernel_repo() / "build"])
def test_the_source_and_a_build_import_without_kimi_hf_or_transformers(folder):
    program = (
        "import sys, torch, importlib; sys.modules.update(kimi_hf=None, transformers=None); "
        f"package = importlib.import_module({'torch-cpu' if folder.name == 'build' else 'kimi_kernels'!r}); "
        "print(package.layers.operators().rms_norm(torch.full((1, 4), 3.0), torch.ones(4), 0.0).tolist())"
    )
    run = subprocess.run([sys.executable, "-B", "-c", program], cwd=folder, capture_output=True, text=True)
    assert run.stdout == "[[1.0, 1.0, 1.0, 1.0]]\n", run.stderr
