import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kimi_hf.layers.norms import RMSNorm
from kimi_hf.models.kimi_k3.vision_kimi_k3 import _assign_to_ranks
from kimi_hf.ops.dispatch import TORCH_ONLY, WITH_KERNELS
from kimi_hf.ops.self_check.samples import Samples
from tests.support import (
    GRADIENT_TOLERANCE,
    INFERENCE_KERNELS,
    OUTPUT_TOLERANCE,
    TRAINING_KERNELS,
    error,
    random_ids,
    tiny_model,
)

PLACEHOLDER = 277
KINDS = ("raw", "materialized")


def picture(rows, columns):
    ids = torch.cat([random_ids(1, 3), torch.full((1, rows * columns // 4), PLACEHOLDER), random_ids(1, 3, seed=1)], 1)
    return {
        "input_ids": ids,
        "pixel_values": torch.randn(rows * columns, 3, 14, 14),
        "grid_thws": torch.tensor([[1, rows, columns]]),
    }


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.size = max([self.size, *(x.untyped_storage().nbytes() for x in tree_leaves(result) if torch.is_tensor(x))])
        return result


@pytest.mark.parametrize("workload", ["text", "padded", "continued", "image"])
@torch.no_grad()
def test_no_tensor_grows_faster_than_the_input(workload):
    model, largest = tiny_model(), []
    for scale in (1, 4):
        ids = random_ids(1, 1024 * scale)
        inputs = picture(32, 32 * scale) if workload == "image" else {"input_ids": ids}
        if workload == "padded":
            inputs["attention_mask"] = (torch.arange(ids.shape[1]) > 9)[None]
        if workload == "continued":
            inputs["cache"] = model(ids).cache
        with LargestTensor() as watch:
            model(**inputs)
        largest.append(watch.size)
    assert largest[1] < 4.1 * largest[0]


@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("bound", [-5.0, None])
def test_every_trainable_tensor_gets_a_finite_gradient_with_saturated_gates(packed, bound):
    model = tiny_model(packed=packed, kda={"gate_lower_bound": bound}).train()
    for layer in model.language_model.model.layers[::2]:
        layer.self_attn.dt_bias.data.fill_(40.0)
    inputs = picture(4, 4)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], random_ids(1, 300)], 1)
    model(**inputs, labels=inputs["input_ids"]).loss.backward()
    for name, parameter in model.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name


def test_vision_norms_use_float32_epsilon():
    norms = [module for module in tiny_model().vision_tower.modules() if isinstance(module, RMSNorm)]
    tiny = torch.full((1, 32), 1.1920929e-7**0.5)
    assert len(norms) == 5
    for norm in norms:
        assert error(norm(tiny)[0], norm.weight * 0.5**0.5) < 1e-6


def test_hidden_states_and_router_logits():
    model, ids = tiny_model(), random_ids(2, 5)
    out = model(ids, output_hidden_states=True, output_router_logits=True)
    assert [x.shape for x in out.hidden_states] == [(2, 5, 96)] * 5
    assert torch.equal(out.hidden_states[0], model.get_input_embeddings()(ids))
    assert torch.equal(model.get_output_embeddings()(out.hidden_states[-1]), out.logits)
    assert [x.shape for x in out.router_logits] == [(10, 12)] * 3
    assert torch.equal(model(ids, return_dict=False)[0], out.logits)


def test_raw_and_materialized_states_are_what_the_layers_add_up_and_read():
    model, ids, added, read = tiny_model(), random_ids(2, 5), [], []
    decoder = model.get_decoder()
    for index, layer in enumerate(decoder.layers):
        for part in (layer.self_attn, layer.block_sparse_moe if index else layer.mlp):
            part.register_forward_hook(lambda _, x, out: added.append(out))
    norms = [*(layer.input_layernorm for layer in decoder.layers), decoder.norm]
    for norm in norms:
        norm.register_forward_hook(lambda _, x, out: read.append(out))
    raw, mixed = (model(ids, output_hidden_states=True, hidden_states_kind=kind).hidden_states for kind in KINDS)

    for index, first in ((1, 0), (2, 0), (3, 4), (4, 4)):  # the sum starts again in layers 0 and 2
        assert error(raw[index], sum(added[first : 2 * index])) < 1e-6
    for state, norm, expected in zip(mixed, norms, read, strict=False):
        assert error(TORCH_ONLY.rms_norm(state, norm.weight, norm.variance_epsilon), expected) < 1e-6
    # Before the norm: it lies on the line between its two sources.
    sources, offset = raw[1] - raw[0], mixed[1] - raw[0]
    assert error(offset, sources * (offset * sources).sum(-1, True) / sources.square().sum(-1, True)) < 1e-5
    assert error(mixed[1], raw[1]) > 0.1


@pytest.mark.parametrize("kind", [None, *KINDS])
@torch.no_grad()
def test_only_the_chosen_hidden_states_are_kept(kind):
    model, ids, streams, alive = tiny_model(), random_ids(1, 5), [], []
    every = model(ids, output_hidden_states=True, hidden_states_kind=kind).hidden_states
    decoder = model.get_decoder()
    for layer in decoder.layers:
        layer.register_forward_hook(lambda _, x, out: streams.append(weakref.ref(out)))
    decoder.norm.register_forward_hook(lambda *_: alive.extend(stream() is not None for stream in streams))
    chosen = model(ids, output_hidden_states=[3, -1], hidden_states_kind=kind).hidden_states
    assert [state is not None for state in chosen] == [False, False, False, True, True]
    assert all(torch.equal(chosen[index], every[index]) for index in (3, 4))
    assert alive == [False, False, False, True]
    options = {"output_hidden_states": [3], "hidden_states_kind": kind, "return_dict_in_generate": True}
    assert torch.equal(model.generate(ids, **options, max_new_tokens=1).hidden_states[0][3], every[3])
    with pytest.raises(ValueError, match="states 0 to 4"):
        model(ids, output_hidden_states=[5])
    with pytest.raises(ValueError, match="`hidden_states_kind` is 'mixed'"):
        model(ids, output_hidden_states=True, hidden_states_kind="mixed")


@pytest.mark.parametrize("heads", [1, 2])
def test_a_long_context_is_expanded_a_few_heads_at_a_time(heads, monkeypatch):
    model, ids, widths = tiny_model(), random_ids(1, 40), []
    whole = model(ids).logits
    attention = WITH_KERNELS.attention
    monkeypatch.setattr("kimi_hf.layers.mla.KEYS_AT_ONCE", 40 * heads)
    cache = model(ids[:, :30]).cache
    monkeypatch.setattr(WITH_KERNELS, "attention", lambda q, *rest: widths.append(q.shape[1]) or attention(q, *rest))
    assert error(model(ids[:, 30:], cache=cache).logits, whole[:, 30:]) < OUTPUT_TOLERANCE
    assert max(widths) == heads


@pytest.mark.parametrize("packed", [True, False])
def test_autocast_trains_and_generates(packed):
    model, ids = tiny_model(packed=packed), random_ids(2, 9)
    exact = model(ids, labels=ids).loss
    with torch.autocast("cpu", dtype=torch.bfloat16):
        loss = model(ids, labels=ids).loss
        assert model.generate(ids, max_new_tokens=3).shape == (2, 12)
    loss.backward()
    assert 0 < error(loss, exact) < 0.05
    assert model.get_input_embeddings().weight.grad.isfinite().all()


def test_the_mask_that_cuda_is_given_aligns_the_last_query_with_the_last_key(monkeypatch):
    q, k = torch.randn(5, 2, 8), torch.randn(12, 2, 8)
    arguments = q, k, k, [0, 5], [0, 12], 0.3, True
    on_cpu = TORCH_ONLY.attention(*arguments)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    assert error(TORCH_ONLY.attention(*arguments), on_cpu) < 1e-6


def test_absorbed_decoding_honours_a_wrapped_projection():
    model, ids = tiny_model(), random_ids(1, 6)
    attention = model.language_model.model.layers[1].self_attn
    attention.kv_b_proj = torch.nn.Sequential(torch.nn.Linear(32, 32, bias=False), attention.kv_b_proj)
    step = model(ids[:, 5:], cache=model(ids[:, :5]).cache).logits
    assert error(step, model(ids).logits[:, 5:]) < OUTPUT_TOLERANCE


def test_the_model_on_kernels_equals_the_model_on_torch(kernels_run, device):
    model, inputs = tiny_model().to(device), {key: x.to(device) for key, x in picture(2, 2).items()}
    results = []
    for use_kernels in (False, True):
        assert not kernels_run
        model.use_kernels = use_kernels
        model.zero_grad()
        out = model(**inputs, labels=inputs["input_ids"])
        out.loss.backward()
        with torch.no_grad():
            step = model(inputs["input_ids"][:, :1], cache=out.cache).logits
        results.append((out.logits, step, torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])))
    assert kernels_run == INFERENCE_KERNELS | TRAINING_KERNELS
    for on_kernels, on_torch, tolerance in zip(
        *results, (OUTPUT_TOLERANCE, OUTPUT_TOLERANCE, GRADIENT_TOLERANCE), strict=True
    ):
        assert error(on_kernels, on_torch) < tolerance


def test_arguments_beyond_a_kernels_limits_go_to_the_reference_with_a_warning(device):
    arguments = Samples(device, torch.float32).residual_mix(tokens=2, banked=9, width=32)
    with pytest.warns(RuntimeWarning, match="residual_mix .* at most 8 banked states"):
        assert torch.equal(WITH_KERNELS.residual_mix(*arguments)[1], TORCH_ONLY.residual_mix(*arguments)[1])


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("residual_mix", {"tokens": 2, "banked": 1, "update": False, "width": 32}),
        ("route", {"tokens": 2, "width": 32}),
        ("mxfp4_experts", {"tokens": 2, "experts": 2, "top_k": 1, "width": 32, "inner": 32}),
        ("short_conv", {"lengths": [2, 3], "width": 8}),
        ("kda_prefill", {"lengths": [2, 3], "heads": 1, "dim": 8}),
        ("kda_step", {"batch": 2, "heads": 1, "dim": 8}),
        ("mla_decode", {"batch": 2, "used": 3, "heads": 1, "rank": 8, "dim": 8}),
    ],
)
def test_custom_ops_declare_their_outputs_and_what_they_change(name, sizes):
    arguments = getattr(Samples("cpu", torch.bfloat16), name)(**sizes)
    checks = torch.library.opcheck(
        getattr(torch.ops.kimi_hf, name), arguments, test_utils=("test_schema", "test_faketensor")
    )
    assert set(checks.values()) == {"SUCCESS"}


def test_ranks_get_even_shares_of_the_pictures_also_when_compiled():
    compiled = torch.compile(lambda x: (x + 1, _assign_to_ranks([4, 8, 16], 2)), backend="eager")
    assert compiled(torch.ones(1))[1] == _assign_to_ranks([4, 8, 16], 2) == [[2], [1, 0]]
