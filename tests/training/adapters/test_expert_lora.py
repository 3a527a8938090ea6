"""LoRA on routed experts, against ordinary PEFT on a model that has a linear layer for each expert's matrices."""

import copy
import logging
import re

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

import kimi_hf
from kimi_hf.experts.routed_experts import routed_experts
from kimi_hf.experts.spec import MATRICES, read_matrix
from kimi_hf.formats.mxfp4 import Mxfp4
from kimi_hf.formats.packed_linear import PackedLinear
from kimi_hf.ops.moe import glu
from kimi_hf.training.adapters import split_key
from tests.models.relatives.tiny import WRITERS
from tests.support import (
    GRADIENT_TOLERANCE,
    OUTPUT_TOLERANCE,
    TRAINING_KERNELS,
    error,
    random_ids,
    read_tensors,
    tiny_model,
)

IDS = random_ids(2, 19)
LAYER = "language_model.model.layers.1.block_sparse_moe.experts"
SETTINGS = {"r": 4, "lora_alpha": 2, "init_lora_weights": False}


class PlainExperts(nn.ModuleList):
    """The release's own layout, expanded."""

    def __init__(self, experts):
        super().__init__(nn.ModuleDict() for _ in range(experts.num_experts))
        self.activation = experts.spec.activation
        for index, expert in enumerate(self):
            entries = {name: stack[index] for name, stack in experts.stacks.items()}
            for matrix in MATRICES:
                weight = read_matrix(experts.spec, entries, matrix, torch.float32)
                expert[matrix] = nn.Linear(*reversed(weight.shape), bias=False)
                expert[matrix].weight = nn.Parameter(weight.detach().clone())

    def forward(self, x, chosen, weights, meanwhile):
        outputs = torch.stack([e["w2"](glu(e["w1"](x), e["w3"](x), *self.activation)) for e in self], 1)
        return (outputs.take_along_dim(chosen.long().unsqueeze(-1), 1) * weights.unsqueeze(-1)).sum(1)


def by_expert(model, part):
    """`part` of each adapter parameter, under the names that a linear layer for each expert gives them."""
    found = {}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and parameter.dim() == 3:
            found |= {name.replace(".experts.", f".experts.{n}."): x for n, x in enumerate(part(parameter))}
        elif parameter.requires_grad:
            found[name] = part(parameter)
    return found


def with_plain_experts(model):
    for name, experts in routed_experts(model).items():
        model.set_submodule(name, PlainExperts(experts))
    return model


def plain_twin(base, adapted, targets):
    plain = get_peft_model(with_plain_experts(copy.deepcopy(base)), LoraConfig(target_modules=targets, **SETTINGS))
    assert not plain.load_state_dict(by_expert(adapted, torch.detach), strict=False).unexpected_keys
    return plain


def adapt(model, targets=("q_proj",), routed_experts=True, **changes):
    torch.manual_seed(0)
    config = LoraConfig(target_modules=targets if isinstance(targets, str) else list(targets), **SETTINGS | changes)
    return get_peft_model(model, kimi_hf.prepare_lora(model, config, routed_experts))


@torch.no_grad()
def logits(model):
    return model(IDS).logits


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    tiny_model(vision=False).save_pretrained(folder)
    return folder


def load(folder, **options):
    return kimi_hf.KimiK3ForConditionalGeneration.from_pretrained(folder, **options)


OFFLOADED = {"expert_offload": "disk", "expert_cache": "40KB"}  # a few experts at a time


@pytest.mark.parametrize("kind", ["packed", "float", "checkpointed", "offloaded", "offloaded in one wave", "down only"])
def test_the_losses_and_gradients_are_those_of_expanded_experts(kind, folder):
    base = tiny_model(vision=False, packed=kind != "float")
    options = {"offloaded": OFFLOADED, "offloaded in one wave": {"expert_offload": "cpu"}}
    model = load(folder, **options[kind]) if kind in options else copy.deepcopy(base)
    targets = ["w2"] if kind == "down only" else ["q_proj", *MATRICES]
    model = adapt(model, targets[:1], routed_experts=kind != "down only").train()
    if kind == "checkpointed":
        model.activation_checkpointing_enable()
    plain = plain_twin(base, model, targets).train()

    losses = [each(IDS, labels=IDS).loss for each in (model, plain)]
    sum(losses).backward()
    assert error(*losses) < OUTPUT_TOLERANCE
    actual, expected = (by_expert(each, lambda parameter: parameter.grad) for each in (model, plain))
    assert actual.keys() == expected.keys()
    assert sum(bool(grad.any()) for grad in expected.values()) > len(expected) / 2
    for name in expected:
        assert error(actual[name], expected[name]) < GRADIENT_TOLERANCE, name


@pytest.mark.filterwarnings("error:.*slower torch operator")
def test_a_step_on_the_kernels_has_the_torch_paths_gradients_and_saves_no_expanded_weight(kernels_run, device):
    base = tiny_model(vision=False, num_hidden_layers=2, kda={"kda_layers": [1], "full_attn_layers": [2]}).to(device)
    experts, ids, gradients = base.get_submodule(LAYER), IDS[:1, :3].to(device), []
    model, own = adapt(base).train(), {weight.untyped_storage().data_ptr() for weight in base.parameters()}

    def save(x):
        activation = x.untyped_storage().data_ptr() not in own and not x.requires_grad and x.dim() > 1
        assert not activation or {*x.shape[-2:]} not in ({experts.spec.width, n * experts.spec.inner} for n in (1, 2))
        return x

    for base.use_kernels in (False, True):
        model.zero_grad()
        with torch.autograd.graph.saved_tensors_hooks(save, lambda x: x):
            loss = model(ids, labels=ids).loss
        loss.backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad]))
    assert kernels_run >= TRAINING_KERNELS | {"grouped_linear", "grouped_outer"}
    assert error(*gradients) < GRADIENT_TOLERANCE


@pytest.mark.parametrize("options", [{}, OFFLOADED])
def test_decoding_runs_the_adapters(options, folder):
    model = adapt(load(folder, **options))
    with torch.no_grad():
        cache = model(IDS[:1, :-1], use_cache=True).cache
        step = model(IDS[:1, -1:], cache=cache).logits
    assert error(step, logits(model)[:1, -1:]) < OUTPUT_TOLERANCE


def test_a_new_adapter_changes_nothing_and_a_disabled_one_neither(folder):
    expected = logits(load(folder))
    for initialization in (True, "gaussian"):
        model = adapt(load(folder), init_lora_weights=initialization)
        assert error(logits(model), expected) < OUTPUT_TOLERANCE
        assert all(x.any() == ("lora_A" in name) for name, x in by_expert(model, torch.detach).items())
    model = adapt(load(folder), ["w1"])
    assert error(logits(model), expected) > 0.01
    with model.disable_adapter():
        assert torch.equal(logits(model), expected)


def test_a_saved_adapter_loads_wherever_the_experts_are(folder, tmp_path):
    model = adapt(load(folder), "all-linear")
    model.save_pretrained(tmp_path)
    for options in ({}, OFFLOADED):
        assert error(logits(kimi_hf.load_adapter(load(folder, **options), tmp_path)), logits(model)) < OUTPUT_TOLERANCE
    assert error(logits(PeftModel.from_pretrained(load(folder), tmp_path)), logits(model)) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("changes", [{}, {"rank_pattern": {"w2": 2}, "alpha_pattern": {"w1": 9}, "use_rslora": True}])
def test_an_export_is_the_adapter_of_a_model_in_the_releases_layout(changes, folder, tmp_path):
    model = adapt(load(folder), **changes, modules_to_save=["lm_head"])
    model.get_output_embeddings().modules_to_save.default.weight.data *= 2
    kimi_hf.export_adapter(model, tmp_path)
    assert (tmp_path / "adapter_model.safetensors").stat().st_mode == (tmp_path / "adapter_config.json").stat().st_mode
    exported = load_file(tmp_path / "adapter_model.safetensors")
    assert exported[f"base_model.model.{LAYER}.3.w1.lora_A.weight"].dtype == torch.float32

    plain = PeftModel.from_pretrained(with_plain_experts(load(folder)), tmp_path, strict_adapter_check="error")
    for loaded in (plain, kimi_hf.load_adapter(load(folder), tmp_path)):
        assert error(logits(loaded), logits(model)) < OUTPUT_TOLERANCE

    del exported[f"base_model.model.{LAYER}.3.w1.lora_A.weight"]
    save_file(exported, tmp_path / "adapter_model.safetensors")
    with pytest.raises(ValueError, match="lacks expert 3"):
        kimi_hf.load_adapter(load(folder), tmp_path)


@pytest.mark.parametrize("family", WRITERS)
def test_the_relatives_export_under_their_checkpoints_names(family, tmp_path):
    WRITERS[family](tmp_path / "base")
    model, fresh = (AutoModelForCausalLM.from_pretrained(tmp_path / "base", dtype=torch.float32) for _ in range(2))
    model = adapt(model, ["o_proj", "gate_proj"])
    kimi_hf.export_adapter(model, tmp_path / "adapter")
    adapted = {split_key(key)[0] for key in load_file(tmp_path / "adapter" / "adapter_model.safetensors")}
    assert {f"{module}.weight" for module in adapted} <= read_tensors(tmp_path / "base").keys()
    assert any(module.endswith(".experts.1.up_proj") for module in adapted)
    assert error(logits(kimi_hf.load_adapter(fresh, tmp_path / "adapter")), logits(model)) < OUTPUT_TOLERANCE


def test_expanded_experts_give_the_same_logits_train_and_are_saved_as_floats(folder, tmp_path):
    model = load(folder)
    expected = logits(model)
    kimi_hf.expand_experts(model)
    model(IDS, labels=IDS).loss.backward()
    assert all(weight.grad.isfinite().all() for weight in model.parameters())
    assert model.get_submodule(LAYER).down_proj.grad.any()
    model.save_pretrained(tmp_path)
    assert f"{LAYER}.0.w1.weight" in read_tensors(tmp_path)
    assert error(logits(load(tmp_path)), expected) < OUTPUT_TOLERANCE
    with pytest.raises(ValueError, match="kimi-hf convert"):
        kimi_hf.expand_experts(load(folder, **OFFLOADED))


def test_a_pattern_of_targets_gains_the_experts_and_outlives_an_export(folder, tmp_path):
    model = adapt(load(folder), r".*\.0\.self_attn\.q_proj")
    assert {name.rpartition(".")[2] for name in model.targeted_module_names} == {"q_proj", *MATRICES}
    kimi_hf.export_adapter(model, tmp_path)
    assert kimi_hf.load_adapter(load(folder), tmp_path).targeted_module_names == model.targeted_module_names


def test_merging_into_float_experts_is_exact():
    model = adapt(tiny_model(vision=False, packed=False))
    expected = logits(model)
    assert error(logits(model.merge_and_unload()), expected) < OUTPUT_TOLERANCE


@pytest.mark.parametrize("options", [{}, OFFLOADED])
def test_merging_requantises_and_reports_the_error(options, folder, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    before, model = read_tensors(folder), adapt(load(folder, **options), ["w3"], routed_experts=False)
    before = {name: tensor.clone() for name, tensor in before.items()}
    plain = plain_twin(load(folder), model, ["w3"]).merge_and_unload()
    logits(model)  # fills the cache of offloaded experts
    merged = model.merge_and_unload()
    merged.save_pretrained(tmp_path)
    assert error(logits(merged), logits(load(tmp_path))) < OUTPUT_TOLERANCE

    saved = read_tensors(tmp_path)
    wanted, stored = [], []
    for layer in (name for name, module in plain.named_modules() if isinstance(module, PlainExperts)):
        for index, expert in enumerate(plain.get_submodule(layer)):
            tensors = {part: saved[f"{layer}.{index}.w3.{part}"] for part in ("weight_packed", "weight_scale")}
            wanted.append(expert["w3"].weight)
            stored.append(Mxfp4().expand(tensors, expert["w3"].in_features, torch.float32))
    (reported,) = set(re.findall(r"or ([\d.]+)% of the weights", caplog.text))
    assert float(reported) / 100 == pytest.approx(error(torch.stack(stored), torch.stack(wanted)), abs=1e-4)
    assert 0 < float(reported) < 15
    assert all(
        torch.equal(tensor, before[name]) != (".w3.weight_packed" in name)
        for name, tensor in saved.items()
        if "w3.weight_scale" not in name
    )
    assert all(torch.equal(tensor, before[name]) for name, tensor in read_tensors(folder).items())


def test_a_quantised_linear_layer_is_adapted_and_merged():
    model = tiny_model(vision=False)
    attention = model.language_model.model.layers[0].self_attn
    layer = PackedLinear(attention.q_proj.in_features, attention.q_proj.out_features, Mxfp4())
    layer.load_state_dict(Mxfp4().quantize(attention.q_proj.weight.detach()))
    attention.q_proj.weight.data = layer.expanded(torch.float32)
    plain = adapt(copy.deepcopy(model), "all-linear", routed_experts=False)
    attention.q_proj = layer
    model = adapt(model, "all-linear", routed_experts=False)
    assert error(logits(model), logits(plain)) < OUTPUT_TOLERANCE

    before = layer.expanded(torch.float32)
    model.merge_and_unload(safe_merge=True)
    wanted = plain.merge_and_unload().language_model.model.layers[0].self_attn.q_proj.weight
    change, update = layer.expanded(torch.float32) - before, wanted.detach() - before
    assert (change * update).sum() / update.square().sum() == pytest.approx(1, abs=0.05)


def test_what_cannot_be_done_is_refused(folder):
    for changes, reason in (({"use_dora": True}, "use_dora"), ({"init_lora_weights": "pissa"}, "init_lora_weights")):
        with pytest.raises(ValueError, match=reason):
            adapt(load(folder), ["w1"], **changes)
    with pytest.warns(UserWarning, match="lora_dropout"):
        model = adapt(load(folder), ["w1"], lora_dropout=0.1).eval()
    with pytest.raises(ValueError, match="each row"):
        model(IDS, adapter_names=["default", "__base__"])
    model.merge_adapter()
    with pytest.raises(ValueError, match="cannot be undone"):
        model.unmerge_adapter()
    for targets in ([], ["q_proj"]):
        for stack in ("down_packed", "gate_up_proj"):
            config = LoraConfig(target_modules=targets, target_parameters=[f"experts.{stack}"])
            with pytest.raises(ValueError, match="target_parameters"):
                get_peft_model(load(folder), config)
