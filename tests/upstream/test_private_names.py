"""Each private name of another library that we use is still what we take it for, and is used in `upstream/` alone."""

import ast
import inspect
import pydoc
import re
import runpy
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from accelerate import cpu_offload
from packaging.version import Version
from torch import nn

import kimi_hf
from kimi_hf.upstream import methods, torch_internals, transformers_internals, versions
from tests.support import ROOT

SOURCE = Path(kimi_hf.__file__).parent
GROUPS = [group for group in vars(methods).values() if isinstance(getattr(group, "owner", None), str)]
METHODS = [(group.owner, x) for group in GROUPS for x in vars(group).values() if isinstance(x, methods.Method)]
# The guide to adding a model tells each one to define these.
FOR_SUBCLASSES = {"_init_weights", "_keys_to_ignore_on_load_unexpected"}
# A library's file, and the attributes that `upstream/` reads or sets for it.
ATTRIBUTES = {
    "transformers.distributed.mixin": "_mesh_manager _device_mesh _tp_size _fsdp_size _tp_plan "
    "_is_distributed_loading_by_transformers",
    "transformers.distributed.fsdp": "_is_fsdp_managed_module",
    "transformers.integrations.peft": "_hf_peft_config_loaded",
    "transformers.configuration_utils": "_attn_implementation",
    "transformers.generation.utils": "_mask_length",
    "transformers.pipelines.base": "_preprocess_params",
    "transformers.tokenization_utils_tokenizers": "_tokenizer",
    "transformers.utils.hub": "_raise_exceptions_for_missing_entries",
    "transformers.trainer": "_signature_columns",
    "peft.tuners.lora.model": "_hf_tp_plan",
    "torch.distributed.tensor._api": "_local_tensor",
}


@pytest.mark.parametrize(("owner", "method"), METHODS, ids=[method.name for _, method in METHODS])
def test_a_private_method_has_the_parameters_that_we_know(owner, method):
    parameters = inspect.signature(getattr(pydoc.locate(owner), method.name)).parameters
    found, known = [name for name in parameters if name != "self"], method.parameters.split()
    assert ([*found[: len(known) - 1], "..."] if known[-1:] == ["..."] else found) == known


@pytest.mark.parametrize(("module", "names"), ATTRIBUTES.items())
def test_a_library_still_has_a_private_attribute(module, names):
    assert set(names.split()) <= set(re.findall(r"\w+", inspect.getsource(pydoc.locate(module))))


def test_torchs_internals_do_what_we_need():
    layer, x, seen = nn.Linear(2, 2), torch.ones(2), []
    assert not torch_internals.has_hooks(layer)
    for register in (layer.register_full_backward_hook, layer.register_full_backward_pre_hook):
        with register(print):
            assert torch_internals.has_hooks(layer)
    with layer.register_forward_pre_hook(print), nn.modules.module.register_module_forward_hook(repr):
        found = [[list(hooks.values()) for hooks in torch_internals.forward_hooks(at)] for at in (layer, None)]
    assert found == [[[print], []], [[], [repr]]]
    assert torch_internals.with_parameters(layer, {"weight": x}).weight is x
    assert torch_internals.own_parameters(layer) == dict(layer.named_parameters())
    assert torch_internals.storage_address(x[1:]) == x.data_ptr()
    assert [torch_internals.is_view(y) for y in (x[1:], x, x.detach())] == [True, False, False]
    assert [len(table) for table in torch_internals.module_tables(layer)[1:]] == [2, 0, 0, 0, 0]
    assert (torch_internals.both_halves(1).dim, torch_internals.both_halves(1).split_factor) == (1, 2)

    layer.weight.register_hook(lambda _: torch_internals.after_backward_pass(lambda: seen.append("after")))
    layer.bias.register_hook(lambda _: seen.append(torch_internals.current_backward_pass() >= 0))
    layer(x).sum().backward()
    assert seen == [True, "after"]

    q, v = torch.empty(1, 2, 3, 16, device="meta"), torch.empty(1, 2, 5, 16, device="meta")
    assert [x.shape for x in torch_internals.cudnn_attention(q, v, v, False, 1.0)] == [(1, 2, 3, 16), (1, 2, 3, 1)]


def test_the_other_internals_do_what_we_need():
    (layer,) = cpu_offload(nn.Sequential(nn.Linear(2, 2)), execution_device=torch.device("cpu"))
    assert transformers_internals.execution_device(layer) == torch.device("cpu")
    assert transformers_internals.template_variables("{{ a }}{% set b = 1 %}") == {"a"}
    assert transformers_internals.is_on_hub_mount(ROOT) is False

    weight, trainers = nn.Parameter(torch.ones(1)), mock.Mock(__module__=transformers.Trainer.__module__)
    for hook in (trainers, print):
        weight.register_post_accumulate_grad_hook(hook)
    transformers_internals.drop_trainers_averaging(weight)
    assert list(weight._post_accumulate_grad_hooks.values()) == [print]
    assert "register_post_accumulate_grad_hook" in inspect.getsource(transformers.Trainer)


def private_names(tree):
    """Those that a file defines, and those that it reads or imports."""
    defined, used = set(), set()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Attribute | ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(getattr(node, "attr", None) or node.id)
        elif isinstance(node, ast.Attribute):
            used.add(node.attr)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            used |= {*node.module.split("."), *(alias.name for alias in node.names)}
    return ({name for name in names if re.match(r"_[a-zA-Z]", name)} for names in (defined, used))


def test_no_other_file_uses_or_overrides_one():
    files = [path for path in SOURCE.rglob("*.py") if not {"upstream", "kernel_repo"} & {*path.parts}]
    defined, used = (
        set().union(*names) for names in zip(*(private_names(ast.parse(x.read_text())) for x in files), strict=True)
    )
    assert used - defined - FOR_SUBCLASSES == {
        "_replace",
        "_asdict",
        "_fields",
        "_exit",
    }  # a named tuple's and `os`'s are public
    inherited = {
        name for owner, _ in METHODS for name, member in inspect.getmembers(pydoc.locate(owner)) if callable(member)
    }
    assert defined & inherited <= FOR_SUBCLASSES


def test_the_examples_use_public_names_only():
    for path in (ROOT / "examples").glob("*.py"):
        defined, used = private_names(tree := ast.parse(text := path.read_text()))
        imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom) and "kimi_hf" in node.module]
        assert {node.module for node in imports} <= {"kimi_hf"}, path
        named = {alias.name for node in imports for alias in node.names} | set(re.findall(r"kimi_hf\.(\w+)", text))
        assert (named - set(kimi_hf.__all__), used - defined) == (set(), set()), path


def test_the_version_check_is_the_packages_requirement():
    assert f'"transformers{versions.TRANSFORMERS}"' in (ROOT / "pyproject.toml").read_text()


def test_ci_pins_the_oldest_versions_that_are_allowed():
    pins = re.search(r"^oldest=\((.*)\)", (ROOT / ".ci" / "run").read_text(), re.MULTILINE)[1].split()
    for name, pinned in (pin.split("==") for pin in pins):
        assert Version(re.search(rf'"{name}>=([\d.]+)', (ROOT / "pyproject.toml").read_text())[1]) == Version(pinned)


def test_a_newer_transformers_is_refused_only_for_what_differs(monkeypatch):
    monkeypatch.setattr(versions, "_FOUND", "5.28.0")
    source = SOURCE / "upstream" / "methods.py"
    runpy.run_path(source, run_name="kimi_hf.upstream.again")
    monkeypatch.setattr(transformers.GenerationMixin, "_prefill", lambda self, input_ids, settings: None)
    with pytest.raises(
        RuntimeError, match=r"5.28.0, whose `transformers.GenerationMixin._prefill` takes \(input_ids, s"
    ):
        runpy.run_path(source, run_name="kimi_hf.upstream.again")
    monkeypatch.delattr(transformers.GenerationMixin, "_prefill")
    with pytest.raises(RuntimeError, match=r"has no `transformers.GenerationMixin._prefill`. Run `pip install"):
        methods.check_transformers(methods.Generation)
